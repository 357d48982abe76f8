"""The ops in plain PyTorch: slow, and the oracle for the other back ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorabay.ops import (
    Activation,
    AttentionConfig,
    CapturedForward,
    EagerOpsFactory,
    ForwardFn,
    FusedExperts,
    GatedDeltaNetConfig,
    LayerCache,
    Norm,
    OutputSlice,
    SwigluOai,
    TokenChunk,
    positions_of,
)
from lorabay.ops.matrix import Matrix, WeightFormat
from lorabay.ops.patch import Patch

BLOCK_SIZE = 64


@dataclass
class ReferenceBackend:
    format: WeightFormat
    samples: Tensor | None = None  # of the last step, if its tokens are not yet known to the host
    name: str = "reference"
    threads: int = 1
    max_logits_rows: int = 64
    bytes_per_position: int = 0

    def kv_block_shape(self, heads: AttentionConfig) -> tuple[int, int]:
        return BLOCK_SIZE, BLOCK_SIZE * 2 * heads.num_kv_heads * heads.head_dim

    def capture(
        self,
        forward: ForwardFn[Tensor],
        max_rows: int,
        arena: Tensor,
        table: Tensor,
        longest: int = 0,
    ) -> CapturedForward:
        return lambda spans: forward(_Step(spans, arena, table, self.format, self.samples))

    def eager_ops(
        self, max_rows: int, arena: Tensor, table: Tensor, longest: int = 0
    ) -> EagerOpsFactory:
        return lambda spans: _Step(spans, arena, table, self.format, self.samples)


@dataclass
class _Step:
    spans: Sequence[TokenChunk]
    arena: Tensor
    table: Tensor
    format: WeightFormat
    samples: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.format.dtype

    @property
    def _rows(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    def input(self, rows: Tensor) -> Tensor:
        return rows

    def embed(
        self, weight: Matrix, site: int, by_position: bool, scale: float, aliases: Tensor | None
    ) -> Tensor:
        out, others = [], {} if aliases is None else dict(aliases.tolist())
        for span in self.spans:
            patch = self._patch(span, site, None) or Patch(weight.inputs)
            own_ids = [] if patch.row_ids is None else patch.row_ids.tolist()
            for position, token in enumerate(span.tokens, span.start):
                if token < 0 and self.samples is not None:
                    token = int(self.samples[~token])
                index = position if by_position else others.get(token, token)
                if patch.rows is not None and index in own_ids:
                    y = patch.rows[own_ids.index(index)].float()
                else:
                    y = weight.dense(index, index + 1)[0].float()
                if patch.a is not None and patch.b is not None:
                    y = y + patch.scale * patch.b.float() @ patch.a[index].float()
                out.append(y if patch.gain is None else y * patch.gain)
        return torch.stack(out) * scale

    def add(self, residual: Tensor, hidden_states: Tensor | None) -> Tensor:
        if hidden_states is not None:
            residual += hidden_states
        return residual.to(self.dtype, copy=True)

    def add_norm(self, residual: Tensor, hidden_states: Tensor | None, norm: Norm) -> Tensor:
        self.add(residual, hidden_states)
        rows = [self._normalise(span, rows, norm) for span, rows in self._split(residual)]
        return torch.cat(rows).to(self.dtype)

    def norm_groups(self, x: Tensor, start: int, end: int, norm: Norm) -> None:
        for span, rows in self._split(x):
            groups = rows[:, start:end].unflatten(1, (-1, len(norm.weight)))
            groups.copy_(self._normalise(span, groups.float(), norm))

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        width = width or weight.outputs
        matrix = weight.dense().float()
        out = []
        for span, rows in self._split(x.float()):
            base = functional.pad(rows @ matrix.T, (0, width - weight.outputs))
            for site, start, end in parts:
                patch = self._patch(span, site, weight.inputs) or Patch(end - start)
                y = base[:, start : start + patch.outputs]
                if patch.row_ids is not None and patch.rows is not None:
                    y[:, patch.row_ids] = rows @ patch.rows.float().T
                self._add_lora(y, rows, patch)
                if patch.gain is not None:
                    y *= patch.gain
                if patch.bias is not None:
                    y += patch.bias
                elif bias is not None:
                    y += bias[start:end]
            out.append(base)
        return torch.cat(out)

    def gated_linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        function: Activation,
        gated: bool = True,
    ) -> Tensor:
        return self.activate(self.linear(x, weight, bias, parts, None), function, gated)

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        x, factors = x.float().chunk(2, dim=1) if gated else (x.float(), torch.ones(()))
        return _activated(x, function, factors).to(self.dtype)

    def gate(self, x: Tensor, gates: Tensor, function: Activation) -> None:
        x.copy_(_activated(gates.float(), function, x.float()))

    def select(self, x: Tensor, columns: Tensor) -> Tensor:
        return x[:, columns]

    def attention(self, qkv: Tensor, heads: AttentionConfig, cache: LayerCache) -> Tensor:
        tokens = cache.blocks.view(-1, 2, heads.num_kv_heads, heads.head_dim)
        out = []
        for span, rows in self._split(qkv.float()):
            end = span.start + len(rows)
            window = heads.window or end
            positions = torch.arange(max(span.start + 1 - window, 0), end)
            blocks = torch.tensor(span.blocks[cache.group])[positions // BLOCK_SIZE]
            slot_mapping, new = (
                blocks * BLOCK_SIZE + positions % BLOCK_SIZE,
                positions[-len(rows) :],
            )
            rows = rows.view(len(rows), -1, heads.head_dim).clone()
            if cache.rotary is not None:
                q_and_k = rows[:, : heads.num_heads + heads.num_kv_heads]
                q_and_k.copy_(_rotate(q_and_k, cache.rotary[new + span.rotary_shift]))
            q, kv = rows[:, : heads.num_heads], rows[:, heads.num_heads :]
            if kv.numel():
                tokens[slot_mapping[-len(rows) :]] = kv.unflatten(1, (2, -1)).to(self.dtype)
            stored = tokens[slot_mapping].float()
            stored = stored.repeat_interleave(heads.num_heads // heads.num_kv_heads, dim=2)
            keys, values = stored.permute(1, 2, 0, 3)
            scores = q.to(self.dtype).float().transpose(0, 1) @ keys.mT * heads.scale
            if heads.cap:
                self.cap(scores, heads.cap)
            age = new[:, None] - positions
            is_ahead = age < 0
            for first, last in span.bidirectional if heads.is_causal else [(0, end)]:
                is_ahead &= ~((first <= new[:, None]) & (positions < last))
            scores.masked_fill_(is_ahead | (age >= window), -torch.inf)
            if heads.sinks is not None:
                scores = torch.cat([scores, heads.sinks[:, None, None].expand(-1, len(q), 1)], -1)
            weights = scores.softmax(dim=-1)[..., : len(positions)]
            out.append((weights @ values).transpose(0, 1).flatten(1))
        return torch.cat(out).to(self.dtype)

    def gated_delta_rule(
        self, qkv: Tensor, ba: Tensor, heads: GatedDeltaNetConfig, cache: LayerCache
    ) -> Tensor:
        out, key_width = [], heads.num_k_heads * heads.head_k_dim
        for span, rows in self._split(torch.cat([qkv, ba], dim=1).float()):
            block = cache.blocks[span.blocks[cache.group][-1]]
            if not span.start:
                block.zero_()
            history, state = block.tensor_split([heads.convolution[1:].numel()])
            history = history.view(-1, qkv.shape[1])
            state = state.view(heads.num_v_heads, heads.head_k_dim, heads.head_v_dim)
            for row in rows:
                x, b, a = row.split([qkv.shape[1], heads.num_v_heads, heads.num_v_heads])
                history.copy_((seen := torch.cat([history, x[None]]))[1:])
                x = functional.silu((seen * heads.convolution).sum(dim=0))
                qk = x[: 2 * key_width].view(2, heads.num_k_heads, 1, -1)
                qk = qk * (qk.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
                q, k = qk.repeat_interleave(heads.num_v_heads // heads.num_k_heads, dim=1)
                v = x[2 * key_width :].view(heads.num_v_heads, 1, -1)
                decay = (-heads.decay_rates * functional.softplus(a + heads.dt_bias)).exp()
                state *= decay[:, None, None]
                state += k.mT @ ((v - k @ state) * b.sigmoid()[:, None, None])
                out.append((q @ state).flatten() * heads.head_k_dim**-0.5)
        return torch.stack(out)

    def experts(self, x: Tensor, router_logits: Tensor, experts: FusedExperts) -> Tensor:
        weights, chosen = router_logits[: self._rows].float().softmax(dim=1).topk(experts.top_k)
        if experts.renormalize:
            weights /= weights.sum(dim=1, keepdim=True)
        if experts.scales is not None:
            weights *= experts.scales[chosen]
        out, first = torch.zeros(self._rows, experts.down_proj.outputs), 0
        for span, rows in self._split(x.float()):
            own = chosen[first : first + len(rows)]
            for expert in own.unique().tolist():
                tokens, choices = torch.where(own == expert)
                y = self._expert(span, rows[tokens], experts, expert)
                out[first + tokens] += weights[first + tokens, choices, None] * y
            first += len(rows)
        return out

    def _expert(self, span: TokenChunk, x: Tensor, experts: FusedExperts, expert: int) -> Tensor:
        def project(
            x: Tensor, stack: Matrix, bias: Tensor | None, parts: list[OutputSlice]
        ) -> Tensor:
            y = x @ stack[expert].dense().float().T
            for site, start, end in parts:
                if patch := self._patch(span, site, stack.inputs, len(stack)):
                    self._add_lora(y[:, start:end], x, patch.of_expert(expert))
            return y if bias is None else y + bias[expert]

        site, half = experts.site, experts.down_proj.inputs
        parts = [
            OutputSlice(site, 0, 2 * half),
            OutputSlice(site + 1, 0, half),
            OutputSlice(site + 2, half, 2 * half),
        ]
        x = project(x, experts.gate_up_proj, experts.gate_up_bias, parts)
        x = self.activate(x, experts.activation, gated=True).float()
        down = OutputSlice(site + 3, 0, experts.down_proj.outputs)
        return project(x, experts.down_proj, experts.down_bias, [down])

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def cap(self, x: Tensor, limit: float) -> None:
        x.div_(limit).tanh_().mul_(limit)

    def positions(self) -> Tensor:
        return positions_of(self.spans)

    def empty(self, columns: int) -> Tensor:
        return torch.empty(self._rows, columns)

    def eager(self, function: Callable[..., object], *activations: Tensor) -> None:
        function(*(x[: self._rows] for x in activations))

    def _add_lora(self, y: Tensor, x: Tensor, patch: Patch) -> None:
        if patch.a is not None and patch.b is not None:
            shrunk = (x @ patch.a.float().T * patch.scale).to(self.dtype)
            y += shrunk.float() @ patch.b.float().T

    def _normalise(self, span: TokenChunk, x: Tensor, norm: Norm) -> Tensor:
        patch = self._patch(span, norm.site, None) or Patch(len(norm.weight))
        gain = norm.weight if patch.gain is None else patch.gain
        if norm.kind == "rms":
            return functional.rms_norm(x, gain.shape, gain, norm.epsilon)
        shift = norm.bias if patch.bias is None else patch.bias
        return functional.layer_norm(x, gain.shape, gain, shift, norm.epsilon)

    def _split(self, x: Tensor) -> Iterator[tuple[TokenChunk, Tensor]]:
        counts = [len(span.tokens) for span in self.spans]
        return zip(self.spans, torch.split(x[: sum(counts)], counts), strict=True)

    def _patch(
        self, span: TokenChunk, site: int, inputs: int | None, experts: int = 0
    ) -> Patch | None:
        if span.slot is None or not self.table[span.slot, site, 0]:
            return None
        entry = self.table[span.slot, site].tolist()
        return Patch.read(entry, self.arena, self.format, inputs, experts)


def _activated(x: Tensor, function: Activation, factors: Tensor) -> Tensor:
    match function:
        case SwigluOai(alpha, limit):
            x = x.clamp(max=limit)
            return x * (alpha * x).sigmoid() * (factors.clamp(-limit, limit) + 1)
        case "sigmoid":
            return x.sigmoid() * factors
        case "silu":
            return functional.silu(x) * factors
        case "gelu":
            return functional.gelu(x) * factors
    return functional.gelu(x, approximate="tanh") * factors


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = x[..., : angles.shape[1]].chunk(2, dim=-1)
    rest = x[..., angles.shape[1] :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
