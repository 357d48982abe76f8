"""Runs an op on a back end's kernels and on the PyTorch reference, with the same inputs."""

import os
from dataclasses import is_dataclass, replace
from importlib.util import find_spec

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lorabay.ops import LayerCache, Norm, TokenChunk
from lorabay.ops.matrix import ConcatenatedMatrix, PanelMatrix, RowMajorMatrix
from lorabay.ops.patch import TABLE_FIELDS, ActiveModules, Patch
from lorabay.ops.reference import ReferenceBackend
from lorabay.utils.memory import CPU

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
sizes = st.integers(1, 150)
# Of each span: its length, and its adapter. Slot 2 changes nothing.
batches = st.lists(
    st.tuples(st.sampled_from([1, 1, 1, 2, 7, 66]), st.sampled_from([None, 0, 1, 2])),
    min_size=1,
    max_size=5,
)
short_batches = batches.map(lambda batch: [(min(count, 3), slot) for count, slot in batch])
DECODES = [(1, 0), (1, 0), (1, 1), (1, None), (1, 2)]
MAX_ROWS = 330
# In 16 bits, a sum that differs in its last bit can round to the neighbouring value.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-6}
BACKENDS = [("triton", dtype) for dtype in TOLERANCES]
if find_spec("lorabay._native"):
    from lorabay._native import instruction_sets

    BACKENDS += [
        (s, dtype) for s in instruction_sets() for dtype in (torch.float32, torch.bfloat16)
    ]


class Bench:
    def __init__(self, backend):
        self.format, self.dtype = backend.format, backend.format.dtype
        self.backends = [backend, ReferenceBackend(backend.format._replace(device=CPU))]

    def random(self, *shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(self.dtype)

    def product(self, *shape):
        """As this back end's `linear` returns them."""
        return torch.randn(shape).to(torch.float32 if self.format.in_panels else self.dtype)

    def matrix(self, outputs, inputs):
        if not self.format.in_panels:
            return RowMajorMatrix(self.random(outputs, inputs))
        out = torch.zeros(PanelMatrix.shape(outputs, inputs, self.dtype), dtype=self.dtype)
        return PanelMatrix.pack(self.random(outputs, inputs), out)

    def full_patch(self, outputs, a, row_length, row_count):
        """Of rank 3, with every tensor that a patch can have."""
        ids = torch.randperm(row_count)[: row_count // 3 + 1].sort().values
        vectors = {"gain": 1 + torch.randn(outputs) / 4, "bias": torch.randn(outputs)}
        rows = {"row_ids": ids, "rows": self.random(len(ids), row_length)}
        return Patch(outputs, 0.7, a, self.random(outputs, 3), **vectors, **rows)

    def program(self, backend, forward, inputs, patches, rows, longest=320):
        """`patches` is by slot and site. Batches are padded, so their last segments are empty."""
        arena = torch.zeros(8 << 20, dtype=torch.uint8)
        table, offset = torch.zeros(3, 5, TABLE_FIELDS, dtype=torch.int64), 64
        for place, patch in patches.items():
            table[place] = torch.tensor(patch.write(arena, offset, self.format))
            offset += patch.size(self.format)
        target_modules = torch.arange(table.shape[1])
        reaches = [
            ActiveModules.of(target_modules[row[:, 0] > 0], row[row[:, 0] > 0]) for row in table
        ]
        arena, table, *own = (copy(x, backend.format.device) for x in (arena, table, *inputs))
        program = backend.capture(lambda ops: forward(ops, *own), rows, arena, table, longest)
        return lambda spans: program(
            [replace(s, active_modules=reaches[s.slot or 0]) for s in spans]
        ), own

    def compare(self, forward, inputs, spans, patches=None):
        programs = [
            self.program(b, forward, inputs, patches or {}, MAX_ROWS) for b in self.backends
        ]
        self.assert_close(spans, *(program(spans) for program, _ in programs))

    def assert_close(self, spans, *outputs):
        rows, tolerance = sum(len(span.tokens) for span in spans), TOLERANCES[self.dtype]
        actual, expected = (output[:rows].float().cpu() for output in outputs)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def copy(value, device):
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


def generated(*strategies, also=(), on_rust=25, on_triton=5):
    """Triton gets fewer cases and no shrinking, as it takes seconds over each."""

    def decorate(check):
        def test(bench):
            count = on_rust if bench.format.in_panels else on_triton
            if IS_INTERPRETED and bench.dtype == torch.float16:  # only its rounding is new
                count = min(count, 2)
            phases = [Phase.generate] + [Phase.shrink] * bench.format.in_panels

            @settings(
                max_examples=count or 1,
                derandomize=True,
                deadline=None,
                database=None,
                phases=phases,
            )
            @given(st.tuples(*strategies))
            def check_one(arguments):
                check(bench, *arguments)

            if count:
                check_one()
            for arguments in also:
                check(bench, *arguments)

        return test

    return decorate


def spans_of(batch, vocabulary=1):
    torch.manual_seed(len(batch))
    return [TokenChunk(torch.randint(vocabulary, (n,)).tolist(), 0, slot, []) for n, slot in batch]
