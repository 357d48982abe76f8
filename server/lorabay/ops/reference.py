"""The reference backend: each op in plain, slow PyTorch. Tests compare the kernels with it."""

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
    LayerCache,
    LinearAttentionConfig,
    Norm,
    OutputSlice,
    SwigluOai,
    TokenChunk,
    count_tokens,
    positions_of,
)
from lorabay.ops.matrix import Matrix, WeightFormat
from lorabay.ops.patch import Patch

BLOCK_SIZE = 64


@dataclass
class ReferenceBackend:
    """Implements `Backend` by running the forward pass in Python at every step."""

    format: WeightFormat
    samples: Tensor | None = None  # the previous step's samples, which placeholder ids refer to
    name: str = "reference"
    threads: int = 1
    max_logits_rows: int = 64
    bytes_per_position: int = 0

    def kv_block_shape(self, config: AttentionConfig) -> tuple[int, int]:
        # It stores keys and values as activations, which may be wider than the cache's dtype.
        width = self.format.activation_dtype.itemsize // self.format.dtype.itemsize
        return BLOCK_SIZE, BLOCK_SIZE * 2 * config.num_kv_heads * config.head_dim * width

    def capture(
        self,
        forward: ForwardFn[Tensor],
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> CapturedForward:
        return lambda chunks: forward(
            _ReferenceOps(chunks, pool_memory, adapter_table, self.format, self.samples)
        )

    def eager_ops(
        self,
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> EagerOpsFactory:
        return lambda chunks: _ReferenceOps(
            chunks, pool_memory, adapter_table, self.format, self.samples
        )


@dataclass
class _ReferenceOps:
    """Implements `Ops` for one batch, a chunk at a time."""

    chunks: Sequence[TokenChunk]
    pool_memory: Tensor
    adapter_table: Tensor
    format: WeightFormat
    samples: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.format.activation_dtype

    @property
    def _num_tokens(self) -> int:
        return count_tokens(self.chunks)

    def input(self, buffer: Tensor) -> Tensor:
        return buffer

    def embed(
        self,
        weight: Matrix,
        module_index: int,
        by_position: bool,
        scale: float,
        aliases: Tensor | None,
    ) -> Tensor:
        alias_of = {} if aliases is None else dict(aliases.tolist())
        out = []
        for chunk in self.chunks:
            patch = self._patch(chunk, module_index, None) or Patch(weight.inputs)
            replaced_ids = [] if patch.row_ids is None else patch.row_ids.tolist()
            for position, token_id in enumerate(chunk.tokens, chunk.start):
                if token_id < 0 and self.samples is not None:
                    token_id = int(self.samples[~token_id])
                index = position if by_position else alias_of.get(token_id, token_id)
                if patch.rows is not None and index in replaced_ids:
                    y = patch.rows[replaced_ids.index(index)].float()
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
        out = [self._normalize(chunk, rows, norm) for chunk, rows in self._by_chunk(residual)]
        return torch.cat(out).to(self.dtype)

    def norm_groups(self, x: Tensor, start: int, end: int, norm: Norm) -> None:
        for chunk, rows in self._by_chunk(x):
            groups = rows[:, start:end].unflatten(1, (-1, len(norm.weight)))
            groups.copy_(self._normalize(chunk, groups.float(), norm))

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        width = width or weight.outputs
        matrix = weight.dense().float()
        out = []
        for chunk, rows in self._by_chunk(x.float()):
            chunk_out = functional.pad(rows @ matrix.T, (0, width - weight.outputs))
            for module_index, start, end in slices:
                patch = self._patch(chunk, module_index, weight.inputs) or Patch(end - start)
                y = chunk_out[:, start : start + patch.outputs]
                if patch.row_ids is not None and patch.rows is not None:
                    y[:, patch.row_ids] = rows @ patch.rows.float().T
                self._add_lora(y, rows, patch)
                if patch.gain is not None:
                    y *= patch.gain
                if patch.bias is not None:
                    y += patch.bias
                elif bias is not None:
                    y += bias[start:end]
            out.append(chunk_out)
        return torch.cat(out)

    def linear_with_activation(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        activation: Activation,
        gated: bool = True,
    ) -> Tensor:
        return self.activate(self.linear(x, weight, bias, slices, None), activation, gated)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return _act_and_mul(x.float(), activation, torch.ones(())).to(self.dtype)
        gate, up = x.float().chunk(2, dim=1)
        return _act_and_mul(gate, activation, up).to(self.dtype)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        x.copy_(_act_and_mul(gates.float(), activation, x.float()))

    def select(self, x: Tensor, columns: Tensor) -> Tensor:
        return x[:, columns]

    def attention(self, qkv: Tensor, config: AttentionConfig, cache: LayerCache) -> Tensor:
        chunks = self._by_chunk(qkv.float())
        out = [self._attend(chunk, rows, config, cache) for chunk, rows in chunks]
        return torch.cat(out).to(self.dtype)

    def _attend(
        self, chunk: TokenChunk, qkv: Tensor, config: AttentionConfig, cache: LayerCache
    ) -> Tensor:
        num_tokens = len(qkv)
        end = chunk.start + num_tokens
        window = config.window or end
        key_positions = torch.arange(max(chunk.start + 1 - window, 0), end)
        query_positions = key_positions[-num_tokens:]
        block_ids = torch.tensor(chunk.blocks[cache.group])[key_positions // BLOCK_SIZE]
        slot_mapping = block_ids * BLOCK_SIZE + key_positions % BLOCK_SIZE

        qkv = qkv.view(num_tokens, -1, config.head_dim).clone()
        if cache.rotary is not None:
            qk = qkv[:, : config.num_heads + config.num_kv_heads]
            qk.copy_(_apply_rotary(qk, cache.rotary[query_positions + chunk.rotary_shift]))
        q = qkv[:, : config.num_heads]
        kv = qkv[:, config.num_heads :]

        kv_cache = cache.blocks.view(self.dtype).view(-1, 2, config.num_kv_heads, config.head_dim)
        if kv.numel():
            kv_cache[slot_mapping[-num_tokens:]] = kv.unflatten(1, (2, -1)).to(self.dtype)
        context = kv_cache[slot_mapping].float()
        context = context.repeat_interleave(config.num_heads // config.num_kv_heads, dim=2)
        keys, values = context.permute(1, 2, 0, 3)

        scores = q.to(self.dtype).float().transpose(0, 1) @ keys.mT * config.scale
        if config.cap:
            self.cap(scores, config.cap)
        distances = query_positions[:, None] - key_positions
        if config.alibi_slopes:
            scores -= torch.tensor(config.alibi_slopes)[:, None, None] * distances
        is_future = distances < 0
        for span_start, span_end in chunk.bidirectional if config.is_causal else [(0, end)]:
            is_future &= ~((span_start <= query_positions[:, None]) & (key_positions < span_end))
        is_outside_window = (distances if config.is_causal else distances.abs()) >= window
        scores.masked_fill_(is_future | is_outside_window, -torch.inf)
        if config.sinks is not None:
            sinks = config.sinks[:, None, None].expand(-1, num_tokens, 1)
            scores = torch.cat([scores, sinks], -1)
        weights = scores.softmax(dim=-1)[..., : len(key_positions)]
        out: Tensor = weights @ values
        return out.transpose(0, 1).flatten(1)

    def linear_attention(
        self, qkv: Tensor, gates: Tensor, config: LinearAttentionConfig, cache: LayerCache
    ) -> Tensor:
        conv_bias = 0 if config.convolution_bias is None else config.convolution_bias
        out = []
        for chunk, rows in self._by_chunk(torch.cat([qkv, gates], dim=1).float()):
            block = cache.blocks[chunk.blocks[cache.group][-1]]
            if not chunk.start:
                block.zero_()
            conv_state, state = block.tensor_split([config.convolution[1:].numel()])
            conv_state = conv_state.view(-1, qkv.shape[1])
            state = state.view(config.num_v_heads, config.head_k_dim, config.head_v_dim)
            for row in rows:
                x, token_gates = row.split([qkv.shape[1], config.num_gates])
                conv_inputs = torch.cat([conv_state, x[None]])
                conv_state.copy_(conv_inputs[1:])
                x = functional.silu((conv_inputs * config.convolution).sum(dim=0) + conv_bias)
                out.append(_recurrent_update(state, x, token_gates, config))
        return torch.stack(out)

    def experts(self, x: Tensor, router_logits: Tensor, experts: FusedExperts) -> Tensor:
        probs = router_logits[: self._num_tokens].float().softmax(dim=1)
        topk_weights, topk_ids = probs.topk(experts.top_k)
        if experts.renormalize:
            topk_weights /= topk_weights.sum(dim=1, keepdim=True)
        if experts.scales is not None:
            topk_weights *= experts.scales[topk_ids]
        out = torch.zeros(self._num_tokens, experts.down_proj.outputs)
        offset = 0
        for chunk, rows in self._by_chunk(x.float()):
            chunk_topk_ids = topk_ids[offset : offset + len(rows)]
            for expert in chunk_topk_ids.unique().tolist():
                tokens, choices = torch.where(chunk_topk_ids == expert)
                y = self._expert_mlp(chunk, rows[tokens], experts, expert)
                out[offset + tokens] += topk_weights[offset + tokens, choices, None] * y
            offset += len(rows)
        return out

    def _expert_mlp(
        self, chunk: TokenChunk, x: Tensor, experts: FusedExperts, expert: int
    ) -> Tensor:
        def linear(
            x: Tensor, weight: Matrix, bias: Tensor | None, slices: list[OutputSlice]
        ) -> Tensor:
            y = x @ weight[expert].dense().float().T
            for module_index, start, end in slices:
                if patch := self._patch(chunk, module_index, weight.inputs, len(weight)):
                    self._add_lora(y[:, start:end], x, patch.of_expert(expert))
            return y if bias is None else y + bias[expert]

        gate_up, gate, up, down = experts.slices
        x = linear(x, experts.gate_up_proj, experts.gate_up_bias, [gate_up, gate, up])
        x = self.activate(x, experts.activation, gated=True).float()
        return linear(x, experts.down_proj, experts.down_bias, [down])

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def cap(self, x: Tensor, limit: float) -> None:
        x.div_(limit).tanh_().mul_(limit)

    def positions(self) -> Tensor:
        return positions_of(self.chunks)

    def empty(self, columns: int) -> Tensor:
        return torch.empty(self._num_tokens, columns)

    def eager(self, function: Callable[..., object], *activations: Tensor) -> None:
        function(*(x[: self._num_tokens] for x in activations))

    def _add_lora(self, y: Tensor, x: Tensor, patch: Patch) -> None:
        if patch.a is not None and patch.b is not None:
            shrunk = (x @ patch.a.float().T * patch.scale).to(self.dtype)
            y += shrunk.float() @ patch.b.float().T

    def _normalize(self, chunk: TokenChunk, x: Tensor, norm: Norm) -> Tensor:
        patch = self._patch(chunk, norm.module_index, None) or Patch(len(norm.weight))
        weight = norm.weight if patch.gain is None else patch.gain
        if norm.kind == "rms":
            return functional.rms_norm(x, weight.shape, weight, norm.epsilon)
        bias = norm.bias if patch.bias is None else patch.bias
        return functional.layer_norm(x, weight.shape, weight, bias, norm.epsilon)

    def _by_chunk(self, x: Tensor) -> Iterator[tuple[TokenChunk, Tensor]]:
        """Pairs each chunk with a view of its rows of `x`."""
        lengths = [len(chunk.tokens) for chunk in self.chunks]
        return zip(self.chunks, torch.split(x[: sum(lengths)], lengths), strict=True)

    def _patch(
        self, chunk: TokenChunk, module_index: int, inputs: int | None, num_experts: int = 0
    ) -> Patch | None:
        """Reads what the chunk's adapter changes in a module, if it changes anything."""
        if chunk.slot is None or not self.adapter_table[chunk.slot, module_index, 0]:
            return None
        entry = self.adapter_table[chunk.slot, module_index].tolist()
        return Patch.read(entry, self.pool_memory, self.format, inputs, num_experts)


def _recurrent_update(
    state: Tensor, qkv: Tensor, gates: Tensor, config: LinearAttentionConfig
) -> Tensor:
    """Applies one token to every head's state in place, and returns the token's output."""
    num_v_heads = config.num_v_heads
    qk, v = qkv.tensor_split([2 * config.num_k_heads * config.head_k_dim])
    qk = qk.view(2, config.num_k_heads, 1, -1)
    if config.is_delta_rule:
        qk = qk * (qk.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
        qk[0] *= config.head_k_dim**-0.5
    q, k = qk.repeat_interleave(num_v_heads // config.num_k_heads, dim=1)
    v = v.view(num_v_heads, 1, -1)

    dt = functional.softplus(gates[-num_v_heads:] + config.dt_bias)
    state *= (-config.decay_rates * dt).exp()[:, None, None]
    if config.is_delta_rule:
        state += k.mT @ ((v - k @ state) * gates[:num_v_heads, None, None].sigmoid())
    else:
        state += k.mT @ (v * dt[:, None, None])
    out: Tensor = q @ state
    if config.skip is not None:
        out += config.skip[:, None, None] * v
    return out.flatten()


def _act_and_mul(gate: Tensor, activation: Activation, up: Tensor) -> Tensor:
    match activation:
        case SwigluOai(alpha, limit):
            gate = gate.clamp(max=limit)
            return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
        case "sigmoid":
            return gate.sigmoid() * up
        case "silu":
            return functional.silu(gate) * up
        case "gelu":
            return functional.gelu(gate) * up
    return functional.gelu(gate, approximate="tanh") * up


def _apply_rotary(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Applies NeoX-style RoPE to as many of each head's dimensions as `cos_sin` covers."""
    rotary_dim = cos_sin.shape[1]
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    x1, x2 = x[..., :rotary_dim].chunk(2, dim=-1)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, x[..., rotary_dim:]], dim=-1)
