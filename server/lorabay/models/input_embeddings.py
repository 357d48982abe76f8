"""Adds to the residual stream what the token embeddings lack: positions, token types and images.

A captured pass takes only tokens, so it reads these from buffers that are filled before each step.
Qwen's rotary angles for images go into spare rows of the rotary table in the same way.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorabay.layers.context import ExecutionContext
from lorabay.layers.embedding import Embedding
from lorabay.models.base import RequestChunk
from lorabay.multimodal.inputs import mrope_positions
from lorabay.ops import LayerCache, Ops, T, TokenChunk
from lorabay.utils.memory import TensorAllocator, copy_to_device


class InputEmbeddings:
    """The base class, which adds nothing."""

    def prepare(self, chunks: Sequence[RequestChunk]) -> Sequence[RequestChunk]:
        """Fills the buffers for a step, and returns the chunks that the pass is to run."""
        return chunks

    def __call__(self, ops: Ops[T], residual: T, layer: int) -> None:
        """Changes the residual stream. The pass calls it before each layer, and after the last."""


class PositionAndTypeEmbeddings(InputEmbeddings):
    """Adds an encoder's embeddings of positions and token types.

    Adapters may change both, so each is looked up in a pass of its own, whose tokens are its ids.
    """

    def __init__(
        self,
        positions: Embedding,
        types: Embedding,
        padding_id: int | None,
        context: ExecutionContext,
        caches: Sequence[LayerCache],
    ) -> None:
        """RoBERTa counts positions from its `padding_id`, and skips that token."""
        backend = context.backend
        max_rows = context.max_num_tokens
        self._padding_id = padding_id
        self._second_type = min(types.weight.outputs - 1, 1)
        pool_memory = context.pool_memory
        adapter_table = context.adapter_table
        self._embed_positions = backend.capture(positions, max_rows, pool_memory, adapter_table)
        self._embed_types = backend.capture(types, max_rows, pool_memory, adapter_table)
        hidden_size = positions.weight.inputs * positions.group.size
        allocator = TensorAllocator(backend.format.device)
        self._sum = allocator.zeros((max_rows, hidden_size), torch.float32)

    def prepare(self, chunks: Sequence[RequestChunk]) -> Sequence[RequestChunk]:
        position_chunks = [_lookup(self._position_ids(chunk), chunk) for chunk in chunks]
        type_chunks = [_lookup(self._type_ids(chunk), chunk) for chunk in chunks]
        positions = self._embed_positions(position_chunks)
        types = self._embed_types(type_chunks)
        torch.add(positions, types, out=self._sum[: len(positions)])
        return chunks

    def __call__(self, ops: Ops[T], residual: T, layer: int) -> None:
        if layer == 0:
            ops.eager(Tensor.add_, residual, ops.input(self._sum))

    def _position_ids(self, chunk: RequestChunk) -> list[int]:
        padding_id = self._padding_id
        if padding_id is None:
            return list(range(len(chunk.tokens)))
        position_ids = []
        position = padding_id
        for token_id in chunk.tokens:
            if token_id == padding_id:
                position_ids.append(padding_id)
            else:
                position += 1
                position_ids.append(position)
        return position_ids

    def _type_ids(self, chunk: RequestChunk) -> list[int]:
        num_first = len(chunk.tokens) if chunk.pair_start is None else chunk.pair_start
        return [0] * num_first + [self._second_type] * (len(chunk.tokens) - num_first)


def _lookup(ids: list[int], chunk: RequestChunk) -> TokenChunk:
    """Returns a chunk that embeds these ids with the adapter of `chunk`."""
    return TokenChunk(ids, 0, chunk.slot, [], active_modules=chunk.active_modules)


class ImageEmbeddings(InputEmbeddings):
    """Replaces the embeddings of images' tokens by their features.

    Qwen3-VL has further levels of features, which are added after the first layers (DeepStack).
    """

    def __init__(
        self,
        context: ExecutionContext,
        caches: Sequence[LayerCache],
        *,
        levels: int,
        hidden_size: int,
        is_bidirectional: bool,
        mrope_axes: Tensor | None,
    ) -> None:
        """`mrope_axes` are the `axes` of the model's `RotaryEmbedding`."""
        max_rows = context.max_num_tokens
        self._device = context.backend.format.device
        self._is_bidirectional = is_bidirectional
        allocator = TensorAllocator(self._device)
        self._features = allocator.zeros((levels, max_rows, hidden_size), torch.float32)
        self._is_text = torch.ones(max_rows, 1, device=self._device)
        self._holds_features = False
        self._mrope_axes = mrope_axes
        self._first_spare_row = context.max_model_len
        self._rotary = next((cache.rotary for cache in caches if cache.rotary is not None), None)

    def prepare(self, chunks: Sequence[RequestChunk]) -> Sequence[RequestChunk]:
        if self._holds_features:
            self._features.zero_()
            self._is_text.fill_(1)
            self._holds_features = False
        prepared = []
        first_row = 0
        for chunk in chunks:
            if chunk.images:
                self._write_features(chunk, first_row)
                rotary_shift = self._write_angles(chunk, first_row)
                spans = [image.span for image in chunk.images] if self._is_bidirectional else []
                prepared.append(replace(chunk, rotary_shift=rotary_shift, bidirectional=spans))
            else:
                prepared.append(chunk)
            first_row += len(chunk.tokens)
        return prepared

    def __call__(self, ops: Ops[T], residual: T, layer: int) -> None:
        if layer == 0:
            is_text = ops.input(self._is_text)
            ops.eager(_replace_image_rows, residual, is_text, ops.input(self._features[0]))
        elif layer < len(self._features):
            ops.eager(Tensor.add_, residual, ops.input(self._features[layer]))

    def _write_features(self, chunk: RequestChunk, first_row: int) -> None:
        chunk_end = chunk.start + len(chunk.tokens)
        for image in chunk.images:
            start, end = image.positions.searchsorted([chunk.start, chunk_end])
            if start == end:
                continue
            rows = self._upload(image.positions[start:end] + first_row - chunk.start)
            features = self._upload(image.features[start:end].copy())
            by_level = features.view(len(rows), len(self._features), -1).transpose(0, 1)
            self._features[:, rows] = by_level
            self._is_text.index_fill_(0, rows, 0)
            self._holds_features = True

    def _write_angles(self, chunk: RequestChunk, first_row: int) -> int:
        """Writes the chunk's M-RoPE angles, and returns the `rotary_shift` that leads to them.

        The rotary table has a spare row for each row of a step.
        """
        if self._mrope_axes is None or self._rotary is None:
            return chunk.rotary_shift
        start = self._first_spare_row + first_row
        count = len(chunk.tokens)
        positions = mrope_positions(chunk.images, chunk.start, chunk.start + count)
        by_column = positions[:, np.tile(self._mrope_axes.numpy(), 2)]
        self._rotary[start : start + count] = self._rotary.gather(0, self._upload(by_column))
        return start - chunk.start

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return copy_to_device(torch.from_numpy(array), self._device)


def _replace_image_rows(residual: Tensor, is_text: Tensor, features: Tensor) -> None:
    torch.addcmul(features, residual, is_text, out=residual)
