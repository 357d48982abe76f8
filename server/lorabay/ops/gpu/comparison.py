"""Runs an op on the GPU and on the reference backend with the same random inputs, and compares."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lorabay.ops import TokenChunk
from lorabay.ops.gpu.batch import BLOCK_SIZE, BatchBuffer
from lorabay.ops.gpu.ops import GpuOps
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import ActiveModules, Patch, write_pool
from lorabay.ops.reference import ReferenceBackend
from lorabay.utils.errors import StartupError
from lorabay.utils.memory import CPU

# Each step has a token count for up to three requests. Together, the steps use every tiling.
STEPS = [(290, 3, 2), (1, 70, 1), (1, 1, 1), (1,)]
REQUEST_SLOTS = (0, None, 1)  # each request's adapter
SLOT_RANKS = (16, 37)  # each adapter's rank
_NUM_MODULES = 4
# The error allowed in a row, relative to its norm. Rounding to bfloat16 gives about a tenth of it.
_TOLERANCE = 0.04

Patches = dict[tuple[int, int], Patch]  # by slot and module index


class Case(NamedTuple):
    """One side of a comparison."""

    run: Callable[..., Tensor]  # takes the ops, and then the activations
    patches: Patches


def blocks_per_request() -> int:
    return sum(map(max, STEPS)) // BLOCK_SIZE + 1


class Comparison:
    """Compares cases on one device, with inputs from one seeded generator."""

    def __init__(self, format: WeightFormat) -> None:
        self._format = format
        self._generator = torch.Generator().manual_seed(0)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._format.dtype)

    def random_matrix(self, outputs: int, inputs: int) -> Tensor:
        """Returns a matrix that preserves the magnitude of what it multiplies."""
        return self.randn(outputs, inputs) / math.sqrt(inputs)

    def run(
        self,
        op_name: str,
        input_widths: Sequence[int],
        on_gpu: Case,
        on_reference: Case,
        steps: Sequence[Sequence[int]] | None = None,
        vocab_size: int = 1,
    ) -> None:
        """Runs both cases for each step, and raises `StartupError` if their results differ."""
        dtype, _, device = self._format
        pool_memory, adapter_table = (t.to(device) for t in self._write_pool(on_gpu.patches))
        buffer = BatchBuffer(max(map(sum, STEPS)), blocks_per_request() * BLOCK_SIZE, device)
        reference = ReferenceBackend(self._format._replace(device=CPU))
        reference_ops = reference.eager_ops(0, *self._write_pool(on_reference.patches))
        # Patches with a gain select the expand kernel that has the slow paths.
        if all(patch.gain is None for patch in on_gpu.patches.values()):
            active_modules = ActiveModules(replaced_rows_mask=0, max_rank=max(SLOT_RANKS))
        else:
            active_modules = ActiveModules()
        unread_samples = adapter_table[0, 0]

        positions = [0] * len(REQUEST_SLOTS)
        for token_counts in steps or STEPS:
            chunks = []
            for request, count in enumerate(token_counts):
                token_ids = torch.randint(vocab_size, (count,), generator=self._generator)
                blocks = range(request * blocks_per_request(), (request + 1) * blocks_per_request())
                chunk = TokenChunk(
                    token_ids.tolist(),
                    positions[request],
                    REQUEST_SLOTS[request],
                    [blocks],
                    active_modules=active_modules,
                )
                chunks.append(chunk)
                positions[request] += count
            inputs = [self.randn(sum(token_counts), width) for width in input_widths]
            gpu_ops = GpuOps(buffer.fill(chunks), pool_memory, adapter_table, unread_samples, dtype)
            actual = on_gpu.run(gpu_ops, *(x.to(device, copy=True) for x in inputs))
            assert_close(op_name, actual, on_reference.run(reference_ops(chunks), *inputs))

    def _write_pool(self, patches: Patches) -> tuple[Tensor, Tensor]:
        return write_pool(patches, len(SLOT_RANKS), _NUM_MODULES, self._format)


def assert_close(op_name: str, actual: Tensor, expected: Tensor) -> None:
    """Raises `StartupError` if any row of `actual` is too far from that of `expected`."""
    actual = actual.float().cpu()
    expected = expected.float()
    norms = expected.norm(dim=1)
    error = float(((actual - expected).norm(dim=1) / norms.maximum(norms.mean())).max())
    if not error <= _TOLERANCE and not actual.equal(expected):  # the first also catches NaN
        raise StartupError(
            f"the GPU's {op_name} differs from the reference by {error:.0%}, so its answers "
            "would be wrong; try other versions of Triton, PyTorch or the driver"
        )
