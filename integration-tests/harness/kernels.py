"""Runs an op on a backend's kernels and on the PyTorch reference, with the same inputs."""

import os
from dataclasses import is_dataclass, replace
from importlib.util import find_spec

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lorabay.ops import LayerCache, Norm, TokenChunk
from lorabay.ops.matrix import ConcatenatedMatrix, pack_matrix
from lorabay.ops.patch import TABLE_FIELDS, ActiveModules, Patch
from lorabay.ops.reference import ReferenceBackend
from lorabay.utils.memory import CPU, TensorAllocator

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
sizes = st.integers(1, 150)
# A batch lists each chunk's length and adapter slot. The adapter in slot 2 changes nothing.
batches = st.lists(
    st.tuples(st.sampled_from([1, 1, 1, 2, 7, 66]), st.sampled_from([None, 0, 1, 2])),
    min_size=1,
    max_size=5,
)
short_batches = batches.map(lambda batch: [(min(count, 3), slot) for count, slot in batch])
DECODES = [(1, 0), (1, 0), (1, 1), (1, None), (1, 2)]
MAX_NUM_TOKENS = 330
# In 16 bits, a sum that differs in its last bit can round to the neighbouring value.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-6}
FIXED_POINT_TOLERANCE = 2**-9


def backend_params(is_triton_slow=False):
    """Returns a pytest parameter for each backend and dtype.

    `make test` runs Triton in float32, and Rust on the instruction set that a shard would use."""

    def param(name, dtype, is_slow):
        marks = [pytest.mark.slow] if is_slow else []
        return pytest.param((name, dtype), marks=marks, id=f"{name}-{dtype}")

    params = [
        param("triton", dtype, is_triton_slow or dtype != torch.float32) for dtype in TOLERANCES
    ]
    if find_spec("lorabay._native"):
        from lorabay._native import instruction_sets

        for name in instruction_sets():
            is_slow = name != instruction_sets()[0]
            params += [param(name, dtype, is_slow) for dtype in (torch.float32, torch.bfloat16)]
    return params


# For a kernel test that takes several seconds in Triton's interpreter even in float32.
SLOW_ON_TRITON = pytest.mark.parametrize(
    "tester", backend_params(is_triton_slow=True), indirect=True
)


class KernelTester:
    """Compares a backend with the reference, and makes inputs in that backend's format."""

    def __init__(self, backend):
        self.format = backend.format
        self.dtype = backend.format.activation_dtype
        is_fixed_point = backend.format.is_fixed_point
        self.tolerance = FIXED_POINT_TOLERANCE if is_fixed_point else TOLERANCES[self.dtype]
        self.backend = backend
        self.reference = ReferenceBackend(backend.format._replace(device=CPU))
        self.backends = [self.backend, self.reference]

    def random(self, *shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(self.dtype)

    def linear_output(self, *shape):
        """Returns random numbers in the dtype that this backend's `linear` returns."""
        return torch.randn(shape).to(self.dtype)

    def matrix(self, outputs, inputs):
        format = self.format._replace(device=CPU)
        return pack_matrix([self.random(outputs, inputs)], format, TensorAllocator())

    def full_patch(self, outputs, a, row_length, row_count):
        """Returns a patch of rank 3, with every tensor that a patch can have."""
        ids = torch.randperm(row_count)[: row_count // 3 + 1].sort().values
        vectors = {"gain": 1 + torch.randn(outputs) / 4, "bias": torch.randn(outputs)}
        rows = {"row_ids": ids, "rows": self.random(len(ids), row_length)}
        return Patch(outputs, 0.7, a, self.random(outputs, 3), **vectors, **rows)

    def capture(self, backend, forward, inputs, patches, max_num_tokens, max_model_len=320):
        """Captures `forward(ops, *inputs)`, and returns it with the backend's copy of the inputs.

        `patches` is keyed by slot and module index. Batches are padded, so their last segments are
        empty."""
        memory = torch.zeros(8 << 20, dtype=torch.uint8)
        table = torch.zeros(3, 5, TABLE_FIELDS, dtype=torch.int64)
        offset = 64
        for (slot, module_index), patch in patches.items():
            table[slot, module_index] = torch.tensor(patch.write(memory, offset, self.format))
            offset += patch.size(self.format)
        active_modules = []
        for entries in table:
            is_changed = entries[:, 0] > 0
            module_indices = torch.arange(len(entries))[is_changed]
            active_modules.append(ActiveModules.of(module_indices, entries[is_changed]))

        memory, table, *inputs = (copy(x, backend.format.device) for x in (memory, table, *inputs))
        captured = backend.capture(
            lambda ops: forward(ops, *inputs), max_num_tokens, memory, table, max_model_len
        )

        def run(chunks):
            return captured(
                [replace(chunk, active_modules=active_modules[chunk.slot or 0]) for chunk in chunks]
            )

        return run, inputs

    def compare(self, forward, inputs, chunks, patches=None):
        """Asserts that the backend and the reference give the same output for `forward`."""
        outputs = []
        for backend in self.backends:
            run, _ = self.capture(backend, forward, inputs, patches or {}, MAX_NUM_TOKENS)
            outputs.append(run(chunks))
        self.assert_close(chunks, *outputs)

    def assert_close(self, chunks, *outputs):
        num_tokens = sum(len(chunk.tokens) for chunk in chunks)
        actual, expected = (output[:num_tokens].float().cpu() for output in outputs)
        torch.testing.assert_close(actual, expected, atol=self.tolerance, rtol=self.tolerance)


def copy(value, device):
    """Copies every tensor in an op's argument to the device."""
    match value:
        case torch.Tensor():
            return value.to(device, copy=True)
        case Norm() | LayerCache():
            return type(value)(*(copy(field, device) for field in value))
        case ConcatenatedMatrix():
            return ConcatenatedMatrix(tuple(copy(piece, device) for piece in value.pieces))
        case _ if is_dataclass(value):
            return replace(value, **{name: copy(x, device) for name, x in vars(value).items()})
    return value


def kernel_test(*strategies, examples=(), rust_cases=25, triton_cases=5):
    """Makes a test that runs on Hypothesis's arguments, and on the fixed `examples`.

    Triton gets fewer cases and no shrinking, as its interpreter takes seconds over each."""

    def decorate(check):
        def test(tester):
            count = rust_cases if tester.format.in_panels else triton_cases
            if IS_INTERPRETED and tester.dtype == torch.float16:  # only its rounding is new
                count = min(count, 2)
            phases = [Phase.generate, Phase.shrink] if tester.format.in_panels else [Phase.generate]

            @settings(
                max_examples=count or 1,
                derandomize=True,
                deadline=None,
                database=None,
                phases=phases,
            )
            @given(st.tuples(*strategies))
            def check_one(arguments):
                check(tester, *arguments)

            if count:
                check_one()
            for arguments in examples:
                check(tester, *arguments)

        return test

    return decorate


def make_chunks(batch, vocab_size=1):
    """Returns a chunk of random tokens for each length and adapter slot of the batch."""
    torch.manual_seed(len(batch))
    return [
        TokenChunk(torch.randint(vocab_size, (length,)).tolist(), 0, slot, [])
        for length, slot in batch
    ]
