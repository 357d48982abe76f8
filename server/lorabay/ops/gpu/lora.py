"""Launches the LoRA kernels, shrink and expand, for one linear layer.

cuBLAS's kernels take all registers of nearly all multiprocessors, so little else runs beside them.
On an H100 with the layers of an 8B model, these approaches did not help:

- fusing the expand into the next norm or RoPE, which gained about 1 µs each;
- expanding token by token without tensor cores;
- giving the side stream a high priority;
- prefetching weights into the L2 cache.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from lorabay.ops import Activation, OutputSlice
from lorabay.ops.gpu.batch import SEGMENT_ROWS, SMALL_BATCH_TOKENS, Batch
from lorabay.ops.gpu.kernels import lora_expand, lora_shrink
from lorabay.ops.gpu.kernels.activation import activation_spec
from lorabay.ops.gpu.kernels.dependent_launch import launch

BUFFERED_RANKS: int = lora_shrink.BUFFERED_RANKS.value
_MAX_SLICES = 3


class Tiling(NamedTuple):
    programs_per_multiprocessor: int  # as many as run there at once
    tile_bytes: int  # how much of a row one iteration reads
    num_warps: int
    num_stages: int


# These are the fastest that were found on an H100.
SHRINK_TILING = Tiling(programs_per_multiprocessor=4, tile_bytes=512, num_warps=2, num_stages=3)
EXPAND_TILING = Tiling(programs_per_multiprocessor=4, tile_bytes=256, num_warps=4, num_stages=3)
# A large batch launches further programs, rather than give each more tiles than this.
_MAX_TILES_PER_EXPAND_PROGRAM = 12


def module_mask(slices: Sequence[OutputSlice]) -> int:
    """Returns the bits of these projections, as in `ActiveModules.module_mask`."""
    return sum(1 << output_slice.module_index for output_slice in slices)


def has_adapter(batch: Batch, slices: Sequence[OutputSlice]) -> bool:
    """Returns whether any adapter in the batch may change one of these projections."""
    return bool(batch.active_modules.module_mask & module_mask(slices))


class LoraLauncher:
    """Applies the adapters and the bias of one linear layer, to one batch.

    Call `shrink`, or run the base matmul within `shrinking`. Then pass that matmul's output to
    either `expand` or `expand_and_activate`."""

    def __init__(
        self,
        batch: Batch,
        pool_memory: Tensor,
        adapter_table: Tensor,
        x: Tensor,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
    ) -> None:
        if len(slices) > _MAX_SLICES:
            raise ValueError(
                f"a GPU fuses at most {_MAX_SLICES} projections, and not {len(slices)}"
            )
        self._batch = batch
        self._pool_memory = pool_memory
        self._x = x
        self._bias = bias
        self._slices = slices
        self._has_adapter = has_adapter(batch, slices)
        active = batch.active_modules
        replaces_rows = bool(active.replaced_rows_mask & module_mask(slices))
        exceeds_buffer = active.max_rank > BUFFERED_RANKS
        self._skips_slow_paths = not (self._has_adapter and (replaces_rows or exceeds_buffer))
        # Both buffers are allocated here, since the allocator keeps each stream's memory apart.
        self._partials = x.new_empty(
            self._max_partials(), SEGMENT_ROWS, BUFFERED_RANKS, dtype=torch.float32
        )
        self._shared_arguments: dict[str, Any] = {
            "shrunk": x.new_empty(batch.num_tokens, len(slices), BUFFERED_RANKS),
            "segments": batch.segments,
            "num_segments": batch.num_segments,
            "adapter_table": adapter_table,
            "first_module_index": slices[0].module_index,
            "num_modules": adapter_table.shape[1],
            "INPUTS": x.shape[1],
            "NUM_SLICES": len(slices),
        }

    def shrink(self) -> None:
        """Computes the scaled x Aᵀ into the buffer."""
        if not self._has_adapter:
            return
        tiling = SHRINK_TILING
        max_partials = len(self._partials)
        arguments = self._shared_arguments | {
            "partials": self._partials,
            "max_partials": max_partials,
            "BLOCK_INPUTS": tiling.tile_bytes // self._x.itemsize,
        }
        max_tasks = max(max_partials, self._max_results())
        likely_tasks = self._likely_segments() * len(self._slices)
        num_programs = max(self._resident_programs(tiling), likely_tasks)
        launch(
            lora_shrink.shrink,
            (min(num_programs, max_tasks),),
            x=self._x,
            pool_memory=self._pool_memory,
            **arguments,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )
        # A result is split only if it gets at least two of the partials.
        if max_split_results := min(self._max_results(), max_partials // 2):
            launch(lora_shrink.sum_splits, (max_split_results,), **arguments)

    @contextmanager
    def shrinking(self) -> Iterator[None]:
        """Shrinks on a side stream, beside what is launched meanwhile, if this is for a graph.

        Outside a graph, switching streams would cost Python more than it saves the GPU."""
        if not (self._has_adapter and self._batch.is_padded):
            yield
            self.shrink()
            return
        device_module = torch.get_device_module(self._x.device)
        main_stream = device_module.current_stream()
        side_stream = _side_stream(self._x.device)
        side_stream.wait_stream(main_stream)
        yield
        with device_module.stream(side_stream):
            self.shrink()
        main_stream.wait_stream(side_stream)

    def expand(self, out: Tensor) -> None:
        """Applies the adapters and the bias to the base matmul's output, in place."""
        self._launch_expand(out, activated=None, activation=None)

    def can_activate(self, gate_up: Tensor) -> bool:
        """Returns whether no slice starts within either half, as `expand_and_activate` needs."""
        width = gate_up.shape[1]
        return all(2 * output_slice.start in (0, width) for output_slice in self._slices)

    def expand_and_activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Does `expand` and a gated activation in one kernel, and leaves `gate_up` unchanged.

        That saves writing and reading back `gate_up`, which is a layer's widest activation."""
        activated = self._x.new_empty(self._batch.num_tokens, gate_up.shape[1] // 2)
        self._launch_expand(gate_up, activated, activation)
        return activated

    def _launch_expand(
        self, out: Tensor, activated: Tensor | None, activation: Activation | None
    ) -> None:
        tiling = EXPAND_TILING
        width = out.shape[1]
        half = 0 if activated is None else activated.shape[1]
        starts = [output_slice.start for output_slice in self._slices]
        _, second_start, third_start = starts + [width] * (_MAX_SLICES - len(starts))
        block_columns = tiling.tile_bytes // self._x.itemsize
        tiles = cdiv(half or width, block_columns)
        spans = cdiv(tiles, _MAX_TILES_PER_EXPAND_PROGRAM) + (0 if half else len(starts) - 1)
        max_tasks = len(self._batch.segments) * (tiles + len(starts) - 1)
        num_programs = max(self._resident_programs(tiling), self._likely_segments() * spans)
        launch(
            lora_expand.expand,
            (min(num_programs, max_tasks),),
            **self._shared_arguments,
            x=self._x,
            out=out,
            activated=activated,
            bias=self._bias,
            pool_memory=self._pool_memory,
            second_start=second_start,
            third_start=third_start,
            width=width,
            half=half,
            BLOCK_COLUMNS=block_columns,
            NUM_STAGES=tiling.num_stages if self._skips_slow_paths else 1,
            SKIP_SLOW_PATHS=self._skips_slow_paths,
            ACTIVATION=None if activation is None else activation_spec(activation),
            num_warps=tiling.num_warps,
            num_stages=1,
        )

    def _max_partials(self) -> int:
        """Returns how many tasks the shrink may have by splitting the inputs, or 0 for no split."""
        batch = self._batch
        programs = self._resident_programs(SHRINK_TILING)
        fills_gpu = 2 * self._likely_segments() * len(self._slices) > programs
        # Python limits the speed of such a step, and `sum_splits` would be one more launch.
        is_small_and_eager = not batch.is_padded and batch.num_tokens <= SMALL_BATCH_TOKENS
        if not self._has_adapter or fills_gpu or is_small_and_eager:
            return 0
        return min(programs, self._max_results() * int(lora_shrink.MAX_SPLITS.value))

    def _max_results(self) -> int:
        return len(self._batch.segments) * len(self._slices)

    def _likely_segments(self) -> int:
        """Returns the number of segments, or for a padded batch about the least."""
        batch = self._batch
        return cdiv(batch.num_tokens, SEGMENT_ROWS) if batch.is_padded else len(batch.segments)

    def _resident_programs(self, tiling: Tiling) -> int:
        return tiling.programs_per_multiprocessor * _num_multiprocessors(self._x.device)


@cache
def _num_multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":  # in Triton's interpreter
        return 8
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()
