"""Runs steps as CUDA graphs, so that Python's kernel launches are not the bottleneck.

A step of up to 1,024 tokens, prefills included, is padded to one of a few shapes. Each shape has a
graph for each of a few sets of target modules, which launches no LoRA kernels for the others. So a
step skips the projections that none of its adapters changes.

The kernels read ranks and offsets from the adapter table, so no load, eviction or mix of ranks
makes a graph stale.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lorabay.ops import TokenChunk
from lorabay.ops.gpu.batch import (
    NO_ACTIVE_MODULES,
    SMALL_BATCH_TOKENS,
    Batch,
    BatchBuffer,
    BatchShape,
)
from lorabay.ops.gpu.lora import BUFFERED_RANKS, module_mask
from lorabay.ops.gpu.tracing import OpCall
from lorabay.ops.patch import ActiveModules

# Beyond the last size, the GPU takes longer for a step than Python takes to launch it.
_CAPTURE_SIZES = (1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024)
_MAX_PREFILLS = 16
# Steps with more chunks or prefills are rarer, so they get fewer sizes.
_GENERAL_SIZES = (64, 128, 256, 384, 512, 768, 1024)


def capture_shapes(max_num_tokens: int) -> list[BatchShape]:
    """Lists the shapes that get graphs. A step is padded to the first one that holds it.

    Every padding entry launches idle programs, so the commonest steps get the tightest shapes.
    The general shapes hold any step of their size, such as one of many drafts or short prompts."""
    sizes = sorted({min(size, max_num_tokens) for size in _CAPTURE_SIZES})
    general_sizes = {min(size, max_num_tokens) for size in _GENERAL_SIZES}
    shapes = []
    for size in sizes:
        if size <= SMALL_BATCH_TOKENS:
            shapes.append(BatchShape(size, num_chunks=size, num_prefills=0))
        max_prefills = size // 2  # a chunk of one token attends like a decode
        if size >= min(_MAX_PREFILLS, max_num_tokens):
            num_chunks = min(size, SMALL_BATCH_TOKENS)
            shapes.append(BatchShape(size, num_chunks, min(max_prefills, _MAX_PREFILLS)))
        if size in general_sizes:
            shapes.append(BatchShape(size, num_chunks=size, num_prefills=max_prefills))
    return list(dict.fromkeys(shapes))


def capture_module_sets(calls: Sequence[OpCall]) -> list[ActiveModules]:
    """Lists the sets of target modules that get graphs. Each includes those before it.

    They are: none; q, k and v; all of attention; all but the experts; all; and lastly all again,
    with the slow paths for replaced rows and very high ranks."""
    qkv_mask = 0
    o_proj_mask = 0
    linear_mask = 0
    expert_mask = 0
    last_linear_mask = 0
    follows_attention = False
    for name, arguments in calls:
        if name in ("linear", "linear_with_activation"):
            last_linear_mask = module_mask(arguments["slices"])
            linear_mask |= last_linear_mask
            if follows_attention:
                o_proj_mask |= last_linear_mask
            follows_attention = False
        elif name == "attention":
            qkv_mask |= last_linear_mask
            follows_attention = True
        elif name == "experts":
            expert_mask |= module_mask(arguments["experts"].slices)

    full_mask = linear_mask | expert_mask
    module_sets = [NO_ACTIVE_MODULES]
    for mask in dict.fromkeys((qkv_mask, qkv_mask | o_proj_mask, linear_mask, full_mask)):
        if mask:
            module_sets.append(ActiveModules(mask, replaced_rows_mask=0, max_rank=BUFFERED_RANKS))
    if full_mask:
        module_sets.append(ActiveModules(full_mask, replaced_rows_mask=full_mask))
    return module_sets


class GraphRunner:
    """Captures a shape's graphs, on first use unless `capture_all` has, and replays them.

    A graph keeps reading the batch that it was captured on, whose tables later steps overwrite."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        buffer: BatchBuffer,
        max_num_tokens: int,
        module_sets: Sequence[ActiveModules],
        device: torch.device,
    ) -> None:
        self._forward = forward
        self._buffer = buffer
        self._shapes = capture_shapes(max_num_tokens)
        self._module_sets = module_sets
        is_cuda = device.type == "cuda"
        self._graph_pool = torch.cuda.graph_pool_handle() if is_cuda else None
        # cuBLAS keeps a workspace for each stream, which must live as long as these graphs.
        self._stream = torch.cuda.Stream() if is_cuda else None
        self._replays: dict[BatchShape, list[Callable[[], object]]] = {}  # one per module set
        # All graphs share one output, as none is read after the next step has run.
        self._out: Tensor | None = None

    def capture_all(self) -> None:
        # The largest graph comes first, so that the others fit in its memory.
        for shape in reversed(self._shapes):
            self._replays_of(shape)

    def run(self, chunks: Sequence[TokenChunk]) -> Tensor:
        needed = BatchShape.of(chunks)
        shape = next((shape for shape in self._shapes if shape.holds(needed)), None)
        if not shape:
            return self._forward(self._buffer.fill(chunks))
        replays = self._replays_of(shape)
        batch = self._buffer.fill(chunks, shape)
        replays[self._choose_module_set(batch.active_modules)]()
        assert self._out is not None
        return self._out[: needed.num_tokens]

    def _choose_module_set(self, active: ActiveModules) -> int:
        """Returns the index of the smallest module set that covers a batch's adapters."""
        # The kernels of other modules, such as norms and embeddings, never skip an adapter.
        skippable = self._module_sets[-1].module_mask
        mask = active.module_mask & skippable
        max_rank = active.max_rank if mask else 0
        needed = ActiveModules(mask, active.replaced_rows_mask & skippable, max_rank)
        return next(i for i, modules in enumerate(self._module_sets) if modules | needed == modules)

    def _replays_of(self, shape: BatchShape) -> list[Callable[[], object]]:
        if shape in self._replays:
            return self._replays[shape]
        # Capturing runs the forward pass. On real tokens, that would advance a recurrent state.
        padding = self._buffer.fill([], shape)
        replays = []
        for modules in self._module_sets:
            batch = replace(padding, active_modules=modules)
            replays.append(self._capture(partial(self._forward_into_output, batch)))
        self._replays[shape] = replays
        return replays

    def _forward_into_output(self, batch: Batch) -> None:
        out = self._forward(batch)[: batch.num_tokens]
        if self._out is None:
            self._out = out.new_empty(self._shapes[-1].num_tokens, out.shape[1])
        self._out[: batch.num_tokens] = out

    def _capture(self, run: Callable[[], None]) -> Callable[[], object]:
        """Captures `run` in a graph, and returns the function that replays it."""
        if self._graph_pool is None:  # in Triton's interpreter
            return run
        run()  # compiles the kernels, which is not allowed during a capture
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # a collection might free an old graph, which would break the capture
        try:
            # NCCL has a thread that polls CUDA events meanwhile.
            with torch.cuda.graph(
                graph, self._graph_pool, self._stream, capture_error_mode="thread_local"
            ):
                run()
        finally:
            gc.enable()
        return graph.replay
