"""Each op as launches of kernels, over one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv, next_power_of_2

from lorabay.ops import (
    Activation,
    AttentionConfig,
    FusedExperts,
    GatedDeltaNetConfig,
    LayerCache,
    Norm,
    OutputSlice,
)
from lorabay.ops.gpu.attention import attend, padded
from lorabay.ops.gpu.batch import FEW_ROWS, Batch
from lorabay.ops.gpu.kernels import delta_rule, rowwise
from lorabay.ops.gpu.kernels.overlap import launch
from lorabay.ops.gpu.lora import Patching, touches
from lorabay.ops.gpu.products import arguments, grouped_product, product
from lorabay.ops.gpu.routing import Routing
from lorabay.ops.matrix import Matrix, matrix_pieces
from lorabay.ops.packed import QuantizedMatrix


@dataclass(frozen=True)
class GpuOps:
    batch: Batch
    arena: Tensor
    table: Tensor
    samples: Tensor
    dtype: torch.dtype

    def input(self, rows: Tensor) -> Tensor:
        return rows

    def embed(
        self, weight: Matrix, site: int, by_position: bool, scale: float, aliases: Tensor | None
    ) -> Tensor:
        batch, width, block = self.batch, weight.inputs, 256
        ids, out = batch.positions if by_position else batch.tokens, self._new(width, torch.float32)
        count = 0 if aliases is None or by_position else len(aliases)
        [piece], dtype = matrix_pieces(weight), getattr(tl, str(self.dtype).removeprefix("torch."))
        data, values, layout = arguments(piece)
        positions = piece.positions if isinstance(piece, QuantizedMatrix) else None
        launch(
            rowwise.embed,
            (batch.rows, cdiv(width, block)),
            *(ids, self.samples, aliases, data, values, positions, out, batch.adapter_slots),
            *(self.arena, self.table, site, self._sites, weight.outputs, scale, layout, dtype),
            *(count, width, block),
        )
        return out

    def add(self, residual: Tensor, hidden_states: Tensor | None) -> Tensor:
        if hidden_states is not None:
            residual += hidden_states
        return residual.to(self.dtype, copy=True)

    def add_norm(self, residual: Tensor, hidden_states: Tensor | None, norm: Norm) -> Tensor:
        out = self._new(residual.shape[1], self.dtype)
        self._normalise(residual, hidden_states, out, 0, 1, norm)
        return out

    def norm_groups(self, x: Tensor, start: int, end: int, norm: Norm) -> None:
        self._normalise(x, None, x, start, (end - start) // len(norm.weight), norm)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        out, patching = self.start_linear(x, weight, bias, parts, width)
        if patching:
            patching.finish()
        return out

    def gated_linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        function: Activation,
        gated: bool = True,
    ) -> Tensor:
        gate_up, patching = self.start_linear(x, weight, bias, parts, None)
        if patching and gated and patching.has_halves:
            return patching.activated(function)
        if patching:
            patching.finish()
        return self.activate(gate_up, function, gated)

    def start_linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        width: int | None,
    ) -> tuple[Tensor, Patching | None]:
        """The base product, and what is left to do to it."""
        x, added = x[: self.batch.rows], width - weight.outputs if width else 0
        bias = pad(bias, (0, added)) if added and bias is not None else bias
        patching = self._patching(x, bias, parts)
        out = product(x, weight, torch.float32 if width else self.dtype)
        out = pad(out, (0, added)) if added else out
        if patching:
            patching.shrink()
            patching.out = out
        return out, patching

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        out = self._new(width := x.shape[1] // (2 if gated else 1), self.dtype)
        self._activate(x, function, x[:, width:] if gated else None, out)
        return out

    def gate(self, x: Tensor, gates: Tensor, function: Activation) -> None:
        self._activate(gates, function, x, x)

    def select(self, x: Tensor, columns: Tensor) -> Tensor:
        return x[: self.batch.rows].index_select(1, columns)

    def attention(self, qkv: Tensor, heads: AttentionConfig, cache: LayerCache) -> Tensor:
        return attend(self.batch, qkv, heads, cache, self.dtype)

    def gated_delta_rule(
        self, qkv: Tensor, ba: Tensor, heads: GatedDeltaNetConfig, cache: LayerCache
    ) -> Tensor:
        spans, (taps, width), block = self.batch.spans, heads.convolution.shape, 128
        states = cache.blocks, spans, self.batch.blocks, cache.group, cache.blocks.shape[1]
        convolved = self._new(width, torch.float32)
        delta_rule.convolve[len(spans), cdiv(width, block)](
            qkv,
            convolved,
            heads.convolution,
            *states,
            width,
            taps,
            next_power_of_2(taps),
            16,
            block,
        )
        out, block = self._new(heads.num_v_heads * heads.head_v_dim, self.dtype), 32
        delta_rule.recur[len(spans), heads.num_v_heads, cdiv(heads.head_v_dim, block)](
            *(convolved, ba, out, heads.decay_rates, heads.dt_bias, *states),
            *(heads.num_k_heads, heads.num_v_heads, heads.head_k_dim, heads.head_v_dim),
            *(padded(heads.head_k_dim), block),
        )
        return out

    def experts(self, x: Tensor, router_logits: Tensor, experts: FusedExperts) -> Tensor:
        batch, site, half = self.batch, experts.site, experts.down_proj.inputs
        routing = Routing(batch, router_logits[: batch.rows], experts)
        has_bias = experts.gate_up_bias is not None or experts.down_bias is not None
        is_patched = has_bias or touches(batch, [OutputSlice(site + n, 0, 0) for n in range(4)])
        copies = replace(self, batch=routing.batch(is_patched))
        y = grouped_product(
            x := routing.copy(x), experts.gate_up_proj, routing.ends, batch.rows > FEW_ROWS
        )
        copies._patch(x, y, experts.gate_up_bias, [OutputSlice(site, 0, 2 * half)])
        copies._patch(
            x, y, None, [OutputSlice(site + 1, 0, half), OutputSlice(site + 2, half, 2 * half)]
        )
        x = copies.activate(y, experts.activation, gated=True)
        y = grouped_product(x, experts.down_proj, routing.ends, batch.rows > FEW_ROWS)
        copies._patch(x, y, experts.down_bias, [OutputSlice(site + 3, 0, y.shape[1])])
        return routing.combine(y)

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def cap(self, x: Tensor, limit: float) -> None:
        x.div_(limit).tanh_().mul_(limit)

    def positions(self) -> Tensor:
        return self.batch.positions[:, None].float()

    def empty(self, columns: int) -> Tensor:
        return self._new(columns, torch.float32)

    def eager(self, function: Callable[..., object], *activations: Tensor) -> None:
        function(*(x[: self.batch.rows] for x in activations))

    def _normalise(
        self, x: Tensor, added: Tensor | None, out: Tensor, start: int, groups: int, norm: Norm
    ) -> None:
        block = next_power_of_2(width := len(norm.weight))
        launch(
            rowwise.norm,
            (self.batch.rows, groups),
            *(x, added, out, norm.weight, norm.bias, self.batch.adapter_slots, self.arena),
            *(self.table, norm.site, self._sites, x.shape[1], start, norm.epsilon, width, block),
            norm.kind == "layer",
            # No more warps than have columns of their own, since the kernel works in place.
            num_warps=min(max(block // 512, 1), 16),
        )

    def _activate(
        self, x: Tensor, function: Activation, factors: Tensor | None, out: Tensor
    ) -> None:
        width, block, constants = out.shape[1], 1024, rowwise.activation_constants(function)
        grid = self.batch.rows, cdiv(width, block)
        launch(rowwise.activate, grid, x, factors, out, x.shape[1], width, constants, block)

    def _patching(
        self, x: Tensor, bias: Tensor | None, parts: Sequence[OutputSlice]
    ) -> Patching | None:
        if bias is None and not touches(self.batch, parts):
            return None
        return Patching(self.batch, self.arena, self.table, x, bias, parts)

    def _patch(
        self, x: Tensor, out: Tensor, bias: Tensor | None, parts: Sequence[OutputSlice]
    ) -> None:
        if patching := self._patching(x, bias, parts):
            patching.shrink()
            patching.out = out
            patching.finish()

    @property
    def _sites(self) -> int:
        return self.table.shape[1]

    def _new(self, columns: int, dtype: torch.dtype) -> Tensor:
        return self.table.new_empty(self.batch.rows, columns, dtype=dtype)
