"""What enters the residual stream besides the tokens' embeddings.

A recorded pass reads it from buffers, which are filled before each step."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lorabay.layers.context import ExecutionContext
from lorabay.layers.embedding import Embedding
from lorabay.models.base import RequestChunk
from lorabay.multimodal.inputs import mrope_positions
from lorabay.ops import LayerCache, Ops, T, TokenChunk
from lorabay.utils.memory import TensorAllocator, copy_to_device


class InputEmbeddings:
    """This one adds nothing."""

    def fill(self, chunks: Sequence[RequestChunk]) -> None:
        pass

    def __call__(self, ops: Ops[T], residual: T, layer: int) -> None:
        """Before each block, and after the last."""


class PositionAndTypeEmbeddings(InputEmbeddings):
    """An encoder's. Each is looked up in a pass of its own, whose tokens are its ids."""

    def __init__(
        self,
        positions: Embedding,
        types: Embedding,
        padding: int | None,
        runtime: ExecutionContext,
        caches: Sequence[LayerCache],
    ) -> None:
        """RoBERTa counts positions from its `padding`, and skips that token."""
        rows, backend = runtime.max_num_tokens, runtime.backend
        self._padding, self._last_type = padding, min(types.weight.outputs - 1, 1)
        self._positions, self._types = (
            backend.capture(table, rows, runtime.pool_memory, runtime.adapter_table)
            for table in (positions, types)
        )
        width = positions.weight.inputs * positions.group.size
        self._sum = TensorAllocator(backend.format.device).zeros((rows, width), torch.float32)

    def fill(self, chunks: Sequence[RequestChunk]) -> None:
        positions = self._positions([_looking_up(self._position_ids(c), c) for c in chunks])
        types = self._types([_looking_up(self._type_ids(c), c) for c in chunks])
        torch.add(positions, types, out=self._sum[: len(positions)])

    def __call__(self, ops: Ops[T], residual: T, layer: int) -> None:
        if layer == 0:
            ops.eager(Tensor.add_, residual, ops.input(self._sum))

    def _position_ids(self, chunk: RequestChunk) -> list[int]:
        if (padding := self._padding) is None:
            return list(range(len(chunk.tokens)))
        counts = zip(chunk.tokens, accumulate(id != padding for id in chunk.tokens), strict=True)
        return [padding + count * (id != padding) for id, count in counts]

    def _type_ids(self, chunk: RequestChunk) -> list[int]:
        first = len(chunk.tokens) if chunk.pair_start is None else chunk.pair_start
        return [0] * first + [self._last_type] * (len(chunk.tokens) - first)


def _looking_up(ids: list[int], chunk: RequestChunk) -> TokenChunk:
    return TokenChunk(ids, 0, chunk.slot, [], active_modules=chunk.active_modules)


class ImageEmbeddings(InputEmbeddings):
    """They replace their tokens' embeddings. Qwen3-VL adds further levels to the next layers'."""

    def __init__(
        self,
        shape: tuple[int, int],
        is_bidirectional: bool,
        axes: Tensor | None,
        runtime: ExecutionContext,
        caches: Sequence[LayerCache],
    ) -> None:
        """`shape` has the levels and their width. `axes` are those of `RotaryEmbedding`."""
        (levels, width), rows = shape, runtime.max_num_tokens
        self._device, self._is_bidirectional = runtime.backend.format.device, is_bidirectional
        self._features = TensorAllocator(self._device).zeros((levels, rows, width), torch.float32)
        self._is_text, self._is_blank = torch.ones(rows, 1, device=self._device), True
        self._axes, self._first_spare = axes, runtime.max_model_len
        self._rotary = next((cache.rotary for cache in caches if cache.rotary is not None), None)

    def fill(self, chunks: Sequence[RequestChunk]) -> None:
        if not self._is_blank:
            self._features.zero_()
            self._is_text.fill_(1)
            self._is_blank = True
        for row, chunk in zip(
            accumulate((len(c.tokens) for c in chunks), initial=0), chunks, strict=False
        ):
            if chunk.images:
                self._place(chunk, row)
                self._rotate(chunk, row)
                chunk.bidirectional = [each.run for each in chunk.images if self._is_bidirectional]

    def __call__(self, ops: Ops[T], residual: T, layer: int) -> None:
        if layer == 0:
            ops.eager(_replace, residual, ops.input(self._is_text), ops.input(self._features[0]))
        elif layer < len(self._features):
            ops.eager(Tensor.add_, residual, ops.input(self._features[layer]))

    def _place(self, chunk: RequestChunk, row: int) -> None:
        for image in chunk.images:
            own = slice(
                *image.positions.searchsorted([chunk.start, chunk.start + len(chunk.tokens)])
            )
            if own.start < own.stop:
                rows = copy_to_device(
                    torch.from_numpy(image.positions[own] + row - chunk.start), self._device
                )
                features = copy_to_device(
                    torch.from_numpy(image.features[own].copy()), self._device
                )
                self._features[:, rows] = features.view(
                    len(rows), len(self._features), -1
                ).transpose(0, 1)
                self._is_text.index_fill_(0, rows, 0)
                self._is_blank = False

    def _rotate(self, chunk: RequestChunk, row: int) -> None:
        """The rotary table has a spare row for each of a step's, and the chunk is sent to those."""
        if self._axes is None or self._rotary is None:
            return
        first, count = self._first_spare + row, len(chunk.tokens)
        positions = mrope_positions(chunk.images, chunk.start, chunk.start + count)
        by_column = torch.from_numpy(positions[:, np.tile(self._axes.numpy(), 2)])
        self._rotary[first : first + count] = self._rotary.gather(
            0, copy_to_device(by_column, self._device)
        )
        chunk.rotary_shift = first - chunk.start


def _replace(residual: Tensor, is_text: Tensor, features: Tensor) -> None:
    torch.addcmul(features, residual, is_text, out=residual)
