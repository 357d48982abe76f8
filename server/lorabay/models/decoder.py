"""A native model: the forward pass that all families share, and what runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorabay.layers.attention import TokenMixer
from lorabay.layers.context import ExecutionContext
from lorabay.layers.decoder_layers import DecoderLayer
from lorabay.layers.embedding import Embedding
from lorabay.layers.kv_cache import AttentionSpec, RecurrentStateSpec, allocate_caches, copy_block
from lorabay.layers.linear import Linear
from lorabay.layers.mlp import FeedForward
from lorabay.layers.rotary import RotaryEmbedding
from lorabay.layers.target_modules import TargetModules
from lorabay.models.base import BoundModel, ForwardOutput, RequestChunk, VisionTower
from lorabay.models.input_embeddings import InputEmbeddings
from lorabay.ops import CapturedForward, ForwardFn, LayerCache, Norm, Ops, T, TokenChunk
from lorabay.ops.matrix import LANES
from lorabay.utils.memory import TensorAllocator, copy_to_device


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Also an encoder, whose tokens all see each other, and which has no `lm_head`."""

    embed_tokens: Embedding
    embed_positions: Embedding | None = None
    input_embeddings: Callable[[ExecutionContext, Sequence[LayerCache]], InputEmbeddings] = (
        lambda *_: InputEmbeddings()
    )
    layers: Sequence[DecoderLayer]
    norm: Norm
    lm_head: Linear | None
    pooler_name: str | None = None  # of an encoder's `TargetModules.pooler`
    tower: VisionTower | None = None
    target_modules: TargetModules
    context_length: int
    logit_scale: float = 1.0
    logit_cap: float | None = None
    weight_bytes: int = 0

    def forward(self, ops: Ops[T], caches: Sequence[LayerCache], feed: InputEmbeddings) -> T:
        """Everything but the head, which only some tokens need."""
        feed(ops, residual := self.embed_tokens(ops), 0)
        hidden_states = self.embed_positions(ops) if self.embed_positions else None
        for count, (block, cache) in enumerate(zip(self.layers, caches, strict=True), 1):
            hidden_states = block(ops, residual, hidden_states, cache)
            feed(ops, residual, count)
        return ops.add_norm(residual, hidden_states, self.norm)

    def logits(self, ops: Ops[T], hidden_states: T, width: int) -> T:
        assert self.lm_head
        logits = self.lm_head(ops, hidden_states, width)
        if self.logit_scale != 1:
            ops.scale(logits, self.logit_scale)
        if self.logit_cap:
            ops.cap(logits, self.logit_cap)
        return logits

    @property
    def cache_specs(self) -> list[AttentionSpec | RecurrentStateSpec]:
        return [block.attention.cache_spec for block in self.layers]

    @property
    def rotaries(self) -> set[RotaryEmbedding]:
        return {s.rotary for s in self.cache_specs if isinstance(s, AttentionSpec) and s.rotary}

    @property
    def longrope_threshold(self) -> int | None:
        return next((rotary.longrope_threshold for rotary in self.rotaries), None)

    @property
    def max_bidirectional_span(self) -> int:
        if self.pooler_name:
            return self.context_length
        return self.tower.max_bidirectional_span if self.tower else 0

    @property
    def bytes_per_position(self) -> int:
        return sum(rotary.bytes_per_position for rotary in self.rotaries)

    def activation_bytes(self, rows: int, max_logits_rows: int) -> int:
        """All blocks share a few buffers."""
        vocab_size, hidden_size = self.target_modules.embed_tokens.shape
        widest = sum({part.columns for part in self._parts})
        elements = rows * (2 * widest + 4 * hidden_size) + (
            max_logits_rows * vocab_size if self.lm_head else 0
        )
        return elements * torch.float32.itemsize

    @property
    def _parts(self) -> list[TokenMixer | FeedForward]:
        return [part for block in self.layers for part in (block.attention, block.mlp)]

    def bind(self, runtime: ExecutionContext) -> BoundModel:
        return _Runner(self, runtime)


class _Runner:
    def __init__(self, model: Decoder, runtime: ExecutionContext) -> None:
        self._model, self._runtime, backend = model, runtime, runtime.backend
        dtype, _, device = backend.format
        region, split = TensorAllocator(device), model.target_modules.lm_head.split
        # The columns of the hidden states that this shard's head takes.
        self._columns = split.runs(model.embed_tokens.group.rank)[0] if split else slice(None)
        self._selected = region.zeros(
            (backend.max_logits_rows, model.target_modules.lm_head.inputs_per_shard), dtype
        )
        self._caches = allocate_caches(model.cache_specs, runtime)
        self._feed = model.input_embeddings(runtime, self._caches)
        body = partial(model.forward, caches=self._caches, feed=self._feed)
        self._body = self._capture(body, runtime.max_num_tokens, runtime.max_model_len)
        self._width, self.max_logits_rows = 0, backend.max_logits_rows
        self.grow_vocabulary(model.target_modules.vocab_size)

    def grow_vocabulary(self, vocab_size: int) -> None:
        """A wider head takes fewer rows at a time, and so no more memory."""
        if vocab_size <= self._width or not self._model.lm_head:
            return
        model, selected = self._model, self._selected
        self._width = width = -(-vocab_size // LANES) * LANES
        self.max_logits_rows = max(len(selected) * model.target_modules.vocab_size // vocab_size, 1)
        self._logits = self._capture(
            lambda ops: model.logits(ops, ops.input(selected), width), self.max_logits_rows
        )

    def copy_block(self, group: int, source: int, target: int) -> None:
        copy_block(self._caches, group, source, target)

    def forward(self, chunks: Sequence[RequestChunk]) -> ForwardOutput:
        self._feed.fill(chunks)
        hidden_states = self._body(chunks)
        spans = {
            chunk.slot: TokenChunk([0], 0, chunk.slot, [], active_modules=chunk.active_modules)
            for chunk in chunks
        }

        def head(tokens: Sequence[int], slots: Sequence[int | None]) -> Tensor:
            indices = copy_to_device(torch.tensor(tokens), hidden_states.device)
            own = hidden_states[:, self._columns]
            torch.index_select(own, 0, indices, out=self._selected[: len(tokens)])
            return self._logits([spans[slot] for slot in slots])

        return ForwardOutput(head, hidden_states)

    def _capture(self, forward: ForwardFn[Any], max_rows: int, longest: int = 0) -> CapturedForward:
        runtime = self._runtime
        return runtime.backend.capture(
            forward, max_rows, runtime.pool_memory, runtime.adapter_table, longest
        )
