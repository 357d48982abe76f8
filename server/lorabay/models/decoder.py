"""The forward pass that all families share."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lorabay.models.layers import Embedding, Linear, Norm, Site
from lorabay.ops import Activation, Heads, Ops


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    tokens: Embedding
    positions: Embedding | None
    blocks: list[Block]
    norm: Norm
    head: Linear
    heads: Heads
    activation: Activation
    gated: bool
    context_length: int
    sites: list[Site]

    @property
    def vocabulary_size(self) -> int:
        return self.tokens.weight.outputs

    @property
    def width(self) -> int:
        return self.tokens.weight.inputs

    @property
    def token_site(self) -> Site:
        return self.sites[self.tokens.site]

    @property
    def head_site(self) -> Site:
        return self.sites[self.head.parts[0].site]

    @property
    def is_tied(self) -> bool:
        return self.head.weight is self.tokens.weight

    def forward(self, ops: Ops, caches: Sequence[Tensor]) -> Tensor:
        """Everything but the head, which only some rows need."""
        x = self.tokens(ops)
        if self.positions:
            x = ops.add(x, self.positions(ops))
        for block, cache in zip(self.blocks, caches, strict=True):
            y = block.qkv(ops, block.attention_norm(ops, x))
            x = ops.add(x, block.attention_out(ops, ops.attention(y, self.heads, cache)))
            y = block.up(ops, block.mlp_norm(ops, x))
            x = ops.add(x, block.down(ops, ops.activate(y, self.activation, self.gated)))
        return self.norm(ops, x)
