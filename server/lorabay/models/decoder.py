"""A native model: the forward pass that all families share, and what runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorabay.memory import Region, upload
from lorabay.models.attention import Mixer
from lorabay.models.blocks import Block
from lorabay.models.cache import PagedSpec, StateSpec
from lorabay.models.layers import Embedding, Linear
from lorabay.models.mlp import FeedForward
from lorabay.models.paged import allocate_caches, copy_block
from lorabay.models.protocol import Chunk, Head, Runner, Runtime
from lorabay.models.rotary import Rotary
from lorabay.models.sites import Sites
from lorabay.ops import Cache, Forward, Norm, Ops, Program, Span, T
from lorabay.ops.matrix import LANES


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embed_tokens: Embedding
    embed_positions: Embedding | None = None
    blocks: Sequence[Block]
    norm: Norm
    lm_head: Linear
    sites: Sites
    context_length: int
    logit_scale: float = 1.0
    logit_cap: float | None = None
    weight_bytes: int = 0

    def forward(self, ops: Ops[T], caches: Sequence[Cache]) -> T:
        """Everything but the head, which only some tokens need."""
        residual = self.embed_tokens(ops)
        hidden_states = self.embed_positions(ops) if self.embed_positions else None
        for block, cache in zip(self.blocks, caches, strict=True):
            hidden_states = block(ops, residual, hidden_states, cache)
        return ops.add_norm(residual, hidden_states, self.norm)

    def logits(self, ops: Ops[T], hidden_states: T, width: int) -> T:
        logits = self.lm_head(ops, hidden_states, width)
        if self.logit_scale != 1:
            ops.scale(logits, self.logit_scale)
        if self.logit_cap:
            ops.cap(logits, self.logit_cap)
        return logits

    @property
    def cache_specs(self) -> list[PagedSpec | StateSpec]:
        return [block.attention.cache_spec for block in self.blocks]

    @property
    def rotaries(self) -> set[Rotary]:
        return {s.rotary for s in self.cache_specs if isinstance(s, PagedSpec) and s.rotary}

    @property
    def short_context(self) -> int | None:
        return next((rotary.short_context for rotary in self.rotaries), None)

    @property
    def position_bytes(self) -> int:
        return sum(rotary.position_bytes for rotary in self.rotaries)

    def activation_bytes(self, rows: int, head_rows: int) -> int:
        """All blocks share a few buffers."""
        vocabulary_size, hidden_size = self.sites.tokens.shape
        widest = sum({part.columns for part in self._parts})
        elements = rows * (2 * widest + 4 * hidden_size) + head_rows * vocabulary_size
        return elements * torch.float32.itemsize

    @property
    def _parts(self) -> list[Mixer | FeedForward]:
        return [part for block in self.blocks for part in (block.attention, block.mlp)]

    def bind(self, runtime: Runtime) -> Runner:
        return _Runner(self, runtime)


class _Runner:
    def __init__(self, model: Decoder, runtime: Runtime) -> None:
        self._model, self._runtime, backend = model, runtime, runtime.backend
        dtype, _, device = backend.format
        region, split = Region(device), model.sites.head.split
        # The columns of the hidden states that this shard's head takes.
        self._columns = split.runs(model.lm_head.group.rank)[0] if split else slice(None)
        self._selected = region.zeros((backend.head_rows, model.lm_head.weight.inputs), dtype)
        self._caches = allocate_caches(model.cache_specs, runtime)
        body = partial(model.forward, caches=self._caches)
        self._body = self._capture(body, runtime.max_rows, runtime.longest)
        self._width = 0
        self.widen(model.sites.vocabulary_size)

    def widen(self, vocabulary_size: int) -> None:
        """A wider head takes fewer rows at a time, and so no more memory."""
        if vocabulary_size <= self._width:
            return
        model, selected = self._model, self._selected
        self._width = width = -(-vocabulary_size // LANES) * LANES
        self.head_rows = max(len(selected) * model.sites.vocabulary_size // vocabulary_size, 1)
        self._logits = self._capture(
            lambda ops: model.logits(ops, ops.input(selected), width), self.head_rows
        )

    def copy_block(self, group: int, source: int, target: int) -> None:
        copy_block(self._caches, group, source, target)

    def forward(self, chunks: Sequence[Chunk]) -> Head:
        hidden_states = self._body(chunks)[:, self._columns]
        spans = {chunk.slot: Span([0], 0, chunk.slot, [], reach=chunk.reach) for chunk in chunks}

        def head(tokens: Sequence[int], slots: Sequence[int | None]) -> Tensor:
            indices = upload(torch.tensor(tokens), hidden_states.device)
            torch.index_select(hidden_states, 0, indices, out=self._selected[: len(tokens)])
            return self._logits([spans[slot] for slot in slots])

        return head

    def _capture(self, forward: Forward[Any], max_rows: int, longest: int = 0) -> Program:
        runtime = self._runtime
        return runtime.backend.capture(forward, max_rows, runtime.arena, runtime.table, longest)
