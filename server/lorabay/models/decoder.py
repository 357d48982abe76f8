"""A native model: the forward pass that all families share, and what runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lorabay.memory import Region, upload
from lorabay.models.attention import Mixer
from lorabay.models.blocks import Block
from lorabay.models.cache import PagedSpec, StateSpec
from lorabay.models.feeds import Feed
from lorabay.models.layers import Embedding, Linear
from lorabay.models.mlp import FeedForward
from lorabay.models.paged import allocate_caches, copy_block
from lorabay.models.protocol import Chunk, Pass, Runner, Runtime
from lorabay.models.rotary import Rotary
from lorabay.models.sites import Sites
from lorabay.ops import Cache, Forward, Norm, Ops, Program, Span, T
from lorabay.ops.matrix import LANES

if TYPE_CHECKING:
    from lorabay.models.generic.tower import Tower


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Also an encoder, whose tokens all see each other, and which has no `lm_head`."""

    embed_tokens: Embedding
    embed_positions: Embedding | None = None
    feed: Callable[[Runtime, Sequence[Cache]], Feed] = lambda *_: Feed()
    blocks: Sequence[Block]
    norm: Norm
    lm_head: Linear | None
    pooler_name: str | None = None  # of an encoder's `Sites.pooler`
    tower: "Tower | None" = None
    sites: Sites
    context_length: int
    logit_scale: float = 1.0
    logit_cap: float | None = None
    weight_bytes: int = 0

    def forward(self, ops: Ops[T], caches: Sequence[Cache], feed: Feed) -> T:
        """Everything but the head, which only some tokens need."""
        feed(ops, residual := self.embed_tokens(ops), 0)
        hidden_states = self.embed_positions(ops) if self.embed_positions else None
        for count, (block, cache) in enumerate(zip(self.blocks, caches, strict=True), 1):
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
    def cache_specs(self) -> list[PagedSpec | StateSpec]:
        return [block.attention.cache_spec for block in self.blocks]

    @property
    def rotaries(self) -> set[Rotary]:
        return {s.rotary for s in self.cache_specs if isinstance(s, PagedSpec) and s.rotary}

    @property
    def short_context(self) -> int | None:
        return next((rotary.short_context for rotary in self.rotaries), None)

    @property
    def longest_unit(self) -> int:
        if self.pooler_name:
            return self.context_length
        return self.tower.unit if self.tower else 0

    @property
    def position_bytes(self) -> int:
        return sum(rotary.position_bytes for rotary in self.rotaries)

    def activation_bytes(self, rows: int, head_rows: int) -> int:
        """All blocks share a few buffers."""
        vocabulary_size, hidden_size = self.sites.tokens.shape
        widest = sum({part.columns for part in self._parts})
        elements = rows * (2 * widest + 4 * hidden_size) + (
            head_rows * vocabulary_size if self.lm_head else 0
        )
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
        self._columns = split.runs(model.embed_tokens.group.rank)[0] if split else slice(None)
        self._selected = region.zeros((backend.head_rows, model.sites.head.own_inputs), dtype)
        self._caches = allocate_caches(model.cache_specs, runtime)
        self._feed = model.feed(runtime, self._caches)
        body = partial(model.forward, caches=self._caches, feed=self._feed)
        self._body = self._capture(body, runtime.max_rows, runtime.longest)
        self._width, self.head_rows = 0, backend.head_rows
        self.widen(model.sites.vocabulary_size)

    def widen(self, vocabulary_size: int) -> None:
        """A wider head takes fewer rows at a time, and so no more memory."""
        if vocabulary_size <= self._width or not self._model.lm_head:
            return
        model, selected = self._model, self._selected
        self._width = width = -(-vocabulary_size // LANES) * LANES
        self.head_rows = max(len(selected) * model.sites.vocabulary_size // vocabulary_size, 1)
        self._logits = self._capture(
            lambda ops: model.logits(ops, ops.input(selected), width), self.head_rows
        )

    def copy_block(self, group: int, source: int, target: int) -> None:
        copy_block(self._caches, group, source, target)

    def forward(self, chunks: Sequence[Chunk]) -> Pass:
        self._feed.fill(chunks)
        hidden_states = self._body(chunks)
        spans = {chunk.slot: Span([0], 0, chunk.slot, [], reach=chunk.reach) for chunk in chunks}

        def head(tokens: Sequence[int], slots: Sequence[int | None]) -> Tensor:
            indices = upload(torch.tensor(tokens), hidden_states.device)
            own = hidden_states[:, self._columns]
            torch.index_select(own, 0, indices, out=self._selected[: len(tokens)])
            return self._logits([spans[slot] for slot in slots])

        return Pass(head, hidden_states)

    def _capture(self, forward: Forward[Any], max_rows: int, longest: int = 0) -> Program:
        runtime = self._runtime
        return runtime.backend.capture(forward, max_rows, runtime.arena, runtime.table, longest)
