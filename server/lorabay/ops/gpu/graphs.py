"""Steps as CUDA graphs, so that Python's launches do not set the pace.

A step is padded to one of a few shapes. Each shape has a graph for each of a few sets of sites,
which skips the adapters' kernels at all others.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lorabay.ops import TokenChunk
from lorabay.ops.gpu.batch import FEW_ROWS, NOTHING, Batch, BatchShape, Tables
from lorabay.ops.gpu.calls import Call
from lorabay.ops.gpu.lora import BUFFERED_RANKS
from lorabay.ops.patch import ActiveModules

# Beyond the last, the GPU takes longer for a step than Python does.
_ROWS = (1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024)
_PROMPTS = 16


def capture_shapes(max_rows: int) -> list[BatchShape]:
    """A step takes the first that holds it."""
    sizes = sorted({min(size, max_rows) for size in _ROWS})
    decodes = [BatchShape(size, size, 0) for size in sizes if size <= FEW_ROWS]
    mixed = [size for size in sizes if size >= min(_PROMPTS, max_rows)]
    return decodes + [
        BatchShape(size, min(size, FEW_ROWS), min(size // 2, _PROMPTS)) for size in mixed
    ]


def usual_reaches(calls: Sequence[Call]) -> list[ActiveModules]:
    """Each includes those before it: none, q, k and v, attention, all but experts, and all."""
    inputs = outputs = linears = experts = last = 0
    is_after_attention = False
    for name, arguments in calls:
        if name == "linear":
            linears |= (last := sum(1 << part.site for part in arguments[2]))
            outputs |= last * is_after_attention
            is_after_attention = False
        elif name == "attention":
            inputs, is_after_attention = inputs | last, True
        elif name == "experts":
            experts |= 0b1111 << arguments[0].site
    every = linears | experts
    usual = dict.fromkeys((inputs, inputs | outputs, linears, every))
    lean = [ActiveModules(sites, 0, BUFFERED_RANKS) for sites in usual if sites]
    return [NOTHING, *lean, *[ActiveModules(every, every)] * bool(every)]


class Graphs:
    """A graph keeps the batch that it was captured on, whose tables later steps overwrite."""

    def __init__(
        self,
        compute: Callable[[Batch], Tensor],
        tables: Tables,
        max_rows: int,
        reaches: Sequence[ActiveModules],
        device: torch.device,
    ) -> None:
        self._compute, self._tables = compute, tables
        self._shapes, self._reaches = capture_shapes(max_rows), reaches
        is_real = device.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if is_real else None
        # cuBLAS keeps a workspace for each stream, which must live as long as these graphs.
        self._stream = torch.cuda.Stream() if is_real else None
        self._replays: dict[BatchShape, list[Callable[[], object]]] = {}
        self._out: Tensor | None = None  # of them all, since none is read after the next has run

    def run(self, spans: Sequence[TokenChunk]) -> Tensor:
        needed = BatchShape.of(spans)
        shape = next((s for s in self._shapes if all(map(int.__ge__, s, needed))), None)
        if not shape:
            return self._compute(self._tables.fill(spans))
        if shape not in self._replays:
            # On nothing but padding, as a capture runs the pass, and so advances a state.
            blank = self._tables.fill([], shape)
            self._replays[shape] = [
                self._capture(partial(self._store, replace(blank, reach=reach)))
                for reach in self._reaches
            ]
        self._replays[shape][self._covering(self._tables.fill(spans, shape).reach)]()
        assert self._out is not None
        return self._out[: needed.rows]

    def _covering(self, reach: ActiveModules) -> int:
        every = self._reaches[-1].module_mask  # the kernels of other sites never skip an adapter
        sites = reach.module_mask & every
        own = ActiveModules(sites, reach.replaced_rows_mask & every, reach.max_rank if sites else 0)
        return next(index for index, usual in enumerate(self._reaches) if usual | own == usual)

    def _store(self, batch: Batch) -> None:
        out = self._compute(batch)[: batch.rows]
        if self._out is None:
            self._out = out.new_empty(self._shapes[-1].rows, out.shape[1])
        self._out[: batch.rows] = out

    def _capture(self, compute: Callable[[], None]) -> Callable[[], object]:
        if self._pool is None:
            return compute
        compute()  # compiles the kernels, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # it might free an old graph, which would break the capture
        try:
            # NCCL has a thread that asks CUDA about events meanwhile.
            with torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            ):
                compute()
        finally:
            gc.enable()
        return graph.replay
