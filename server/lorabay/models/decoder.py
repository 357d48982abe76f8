"""The forward pass that all families share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lorabay.models.layers import Embedding, Linear, Site
from lorabay.models.rotary import Rotary
from lorabay.ops import Activation, Heads, Norm, Ops
from lorabay.spellings import Names, stem


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: Linear
    heads: Heads
    out: Linear
    rotary: Rotary | None = None  # `heads` gets its table from `Decoder.reaching`
    head_norms: tuple[Norm, Norm] | None = None  # of each query, and of each key
    out_norm: Norm | None = None

    def __call__(self, ops: Ops, x: Tensor, cache: Tensor) -> Tensor:
        qkv, heads = self.qkv(ops, x), self.heads
        if self.head_norms:
            keys = heads.queries * heads.size
            ops.norm_groups(qkv, 0, keys, self.head_norms[0])
            ops.norm_groups(qkv, keys, keys + heads.keys * heads.size, self.head_norms[1])
        return _normed(ops, self.out(ops, ops.attention(qkv, heads, cache)), self.out_norm)


@dataclass(frozen=True)
class Mlp:
    norm: Norm
    up: Linear
    activation: Activation
    down: Linear
    out_norm: Norm | None = None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        gated = self.up.weight.outputs == 2 * self.down.weight.inputs
        y = ops.activate(self.up(ops, x), self.activation, gated)
        return _normed(ops, self.down(ops, y), self.out_norm)


@dataclass(frozen=True)
class Decoder:
    tokens: Embedding
    positions: Embedding | None
    blocks: list[tuple[Attention, Mlp]]
    norm: Norm
    head: Linear
    context_length: int
    sites: list[Site]
    rank: int  # of the shard
    logit_cap: float | None = None
    idle_modules: tuple[str, ...] = ()  # how the stems begin of those that text never reaches

    @property
    def vocabulary_size(self) -> int:
        return self.token_site.shape[0]

    @property
    def width(self) -> int:
        return self.token_site.shape[1]

    @property
    def heads(self) -> Heads:
        """Their number and size are the same in every block."""
        return self.blocks[0][0].heads

    @property
    def token_site(self) -> Site:
        return self.sites[self.tokens.site]

    @property
    def head_site(self) -> Site:
        return self.sites[self.head.parts[0].site]

    @property
    def head_columns(self) -> slice:
        """Those of the hidden state that this shard's head takes."""
        return split.runs(self.rank)[0] if (split := self.head_site.split) else slice(None)

    @property
    def is_tied(self) -> bool:
        return self.head.weight is self.tokens.weight

    @cached_property
    def site_names(self) -> Names:
        return Names(site.name for site in self.sites)

    @property
    def rotaries(self) -> set[Rotary]:
        return {attention.rotary for attention, _ in self.blocks if attention.rotary}

    def is_idle(self, name: str) -> bool:
        return stem(name).startswith(self.idle_modules)

    def reaching(self, positions: int, device: torch.device) -> "Decoder":
        """With the rotary tables that `forward` needs, for requests of up to that many tokens."""
        tables = {rotary: rotary.table(positions).to(device) for rotary in self.rotaries}
        blocks = [
            (replace(a, heads=replace(a.heads, rotary=tables[a.rotary])) if a.rotary else a, mlp)
            for a, mlp in self.blocks
        ]
        return replace(self, blocks=blocks)

    def forward(self, ops: Ops, caches: Sequence[Tensor]) -> Tensor:
        """Everything but the head, which only some rows need."""
        x = self.tokens(ops)
        term = self.positions(ops) if self.positions else None
        for (attention, mlp), cache in zip(self.blocks, caches, strict=True):
            term = attention(ops, ops.add_norm(x, term, attention.norm), cache)
            term = mlp(ops, ops.add_norm(x, term, mlp.norm))
        return ops.add_norm(x, term, self.norm)

    def logits(self, ops: Ops, hidden: Tensor, width: int) -> Tensor:
        logits = self.head(ops, hidden, width)
        if self.logit_cap:
            ops.cap(logits, self.logit_cap)
        return logits


def _normed(ops: Ops, x: Tensor, norm: Norm | None) -> Tensor:
    if norm:
        ops.norm_groups(x, 0, len(norm.weight), norm)
    return x
