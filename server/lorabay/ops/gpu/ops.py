"""Implements each op as kernel launches over one batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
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
    LayerCache,
    LinearAttentionConfig,
    Norm,
    OutputSlice,
)
from lorabay.ops.gpu.attention import padded_head_dim, paged_attention
from lorabay.ops.gpu.batch import SMALL_BATCH_TOKENS, Batch
from lorabay.ops.gpu.kernels.activation import activate, activation_spec
from lorabay.ops.gpu.kernels.dependent_launch import launch
from lorabay.ops.gpu.kernels.embedding import embed
from lorabay.ops.gpu.kernels.linear_attention import causal_conv1d, recurrent_update
from lorabay.ops.gpu.kernels.norm import norm as norm_kernel
from lorabay.ops.gpu.lora import LoraLauncher, has_adapter
from lorabay.ops.gpu.matmul import grouped_matmul, kernel_weight, matmul
from lorabay.ops.gpu.moe import ExpertRouting
from lorabay.ops.matrix import Matrix, matrix_pieces
from lorabay.ops.quantized_matrix import QuantizedMatrix
from lorabay.utils.memory import dtype_name

# The columns that one program of each kernel takes.
_EMBED_BLOCK = 256
_ACTIVATE_BLOCK = 1024
_CONV_BLOCK = 128
_RECURRENCE_BLOCK = 32


@dataclass(frozen=True)
class GpuOps:
    """Implements `Ops` for one batch. Its activations are tensors."""

    batch: Batch
    pool_memory: Tensor
    adapter_table: Tensor
    samples: Tensor
    dtype: torch.dtype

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
        out = self._new(weight.inputs, torch.float32)
        [piece] = matrix_pieces(weight)
        data, code_values, layout = kernel_weight(piece)
        launch(
            embed,
            (self.batch.num_tokens, cdiv(weight.inputs, _EMBED_BLOCK)),
            ids=self.batch.positions if by_position else self.batch.token_ids,
            samples=self.samples,
            aliases=aliases,
            weight=data,
            code_values=code_values,
            stored_positions=piece.positions if isinstance(piece, QuantizedMatrix) else None,
            out=out,
            adapter_slots=self.batch.adapter_slots,
            pool_memory=self.pool_memory,
            adapter_table=self.adapter_table,
            module_index=module_index,
            num_modules=self.adapter_table.shape[1],
            num_embeddings=weight.outputs,
            scale=scale,
            LAYOUT=layout,
            DTYPE=getattr(tl, dtype_name(self.dtype)),
            NUM_ALIASES=0 if aliases is None or by_position else len(aliases),
            WIDTH=weight.inputs,
            BLOCK=_EMBED_BLOCK,
        )
        return out

    def add(self, residual: Tensor, hidden_states: Tensor | None) -> Tensor:
        if hidden_states is not None:
            residual += hidden_states
        return residual.to(self.dtype, copy=True)

    def add_norm(self, residual: Tensor, hidden_states: Tensor | None, norm: Norm) -> Tensor:
        out = self._new(residual.shape[1], self.dtype)
        self._launch_norm(residual, hidden_states, out, norm, start=0, num_groups=1)
        return out

    def norm_groups(self, x: Tensor, start: int, end: int, norm: Norm) -> None:
        self._launch_norm(x, None, x, norm, start, num_groups=(end - start) // len(norm.weight))

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        x = x[: self.batch.num_tokens]
        extra_columns = width - weight.outputs if width else 0
        if extra_columns and bias is not None:
            bias = pad(bias, (0, extra_columns))
        lora = self._lora_launcher(x, bias, slices)
        with lora.shrinking() if lora else nullcontext():
            out = self._matmul(x, weight, torch.float32 if width else self.dtype)
        if extra_columns:
            out = pad(out, (0, extra_columns))
        if lora:
            lora.expand(out)
        return out

    def linear_with_activation(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        activation: Activation,
        gated: bool = True,
    ) -> Tensor:
        x = x[: self.batch.num_tokens]
        lora = self._lora_launcher(x, bias, slices)
        with lora.shrinking() if lora else nullcontext():
            gate_up = self._matmul(x, weight, self.dtype)
        if lora:
            if gated and lora.can_activate(gate_up):
                return lora.expand_and_activate(gate_up, activation)
            lora.expand(gate_up)
        return self.activate(gate_up, activation, gated)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        width = x.shape[1] // (2 if gated else 1)
        out = self._new(width, self.dtype)
        self._launch_activate(x, activation, x[:, width:] if gated else None, out)
        return out

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        self._launch_activate(gates, activation, factors=x, out=x)

    def select(self, x: Tensor, columns: Tensor) -> Tensor:
        return x[: self.batch.num_tokens].index_select(1, columns)

    def attention(self, qkv: Tensor, config: AttentionConfig, cache: LayerCache) -> Tensor:
        return paged_attention(self.batch, qkv, config, cache, self.dtype)

    def linear_attention(
        self, qkv: Tensor, gates: Tensor, config: LinearAttentionConfig, cache: LayerCache
    ) -> Tensor:
        num_chunks = len(self.batch.chunks)
        kernel_size, width = config.convolution.shape
        state_arguments = {
            "cache": cache.blocks,
            "chunks": self.batch.chunks,
            "block_tables": self.batch.block_tables,
            "cache_group": cache.group,
            "STATE_ELEMENTS": cache.blocks.shape[1],
        }
        # These two kernels do not call `pdl_wait`, so they must not go through `launch`.
        convolved = self._new(width, torch.float32)
        causal_conv1d[num_chunks, cdiv(width, _CONV_BLOCK)](
            qkv=qkv,
            out=convolved,
            weight=config.convolution,
            bias=config.convolution_bias,
            **state_arguments,
            WIDTH=width,
            KERNEL_SIZE=kernel_size,
            BLOCK_TAPS=next_power_of_2(kernel_size),
            BLOCK_TOKENS=16,
            BLOCK_COLUMNS=_CONV_BLOCK,
        )
        out = self._new(config.num_v_heads * config.head_v_dim, self.dtype)
        grid = (num_chunks, config.num_v_heads, cdiv(config.head_v_dim, _RECURRENCE_BLOCK))
        recurrent_update[grid](
            qkv=convolved,
            gates=gates,
            out=out,
            decay_rates=config.decay_rates,
            dt_bias=config.dt_bias,
            skip=config.skip,
            **state_arguments,
            IS_DELTA_RULE=config.is_delta_rule,
            NUM_K_HEADS=config.num_k_heads,
            NUM_V_HEADS=config.num_v_heads,
            HEAD_K_DIM=config.head_k_dim,
            HEAD_V_DIM=config.head_v_dim,
            BLOCK_DIMS=padded_head_dim(config.head_k_dim),
            BLOCK_COLUMNS=_RECURRENCE_BLOCK,
        )
        return out

    def experts(self, x: Tensor, router_logits: Tensor, experts: FusedExperts) -> Tensor:
        batch = self.batch
        gate_up, gate, up, down = experts.slices
        is_large_batch = batch.num_tokens > SMALL_BATCH_TOKENS
        routing = ExpertRouting(batch, router_logits[: batch.num_tokens], experts)
        # The LoRA kernels also add the biases.
        has_bias = experts.gate_up_bias is not None or experts.down_bias is not None
        needs_segments = has_bias or has_adapter(batch, [gate_up, gate, up, down])
        copy_ops = replace(self, batch=routing.batch_of_copies(needs_segments))

        # The LoRA kernels read the segments before `pdl_wait`. They are complete by then, because
        # this is an ordinary launch, which waits for all before it.
        x = routing.dispatch(x)
        y = grouped_matmul(x, experts.gate_up_proj, routing.expert_ends, is_large_batch)
        copy_ops._apply_adapters(x, y, experts.gate_up_bias, [gate_up])
        copy_ops._apply_adapters(x, y, None, [gate, up])
        x = copy_ops.activate(y, experts.activation, gated=True)
        y = grouped_matmul(x, experts.down_proj, routing.expert_ends, is_large_batch)
        copy_ops._apply_adapters(x, y, experts.down_bias, [down])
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
        function(*(x[: self.batch.num_tokens] for x in activations))

    def _matmul(self, x: Tensor, weight: Matrix, out_dtype: torch.dtype) -> Tensor:
        """Runs the base matmul of a linear layer. A benchmark's candidate may override it."""
        return matmul(x, weight, out_dtype)

    def _launch_norm(
        self, x: Tensor, added: Tensor | None, out: Tensor, norm: Norm, start: int, num_groups: int
    ) -> None:
        width = len(norm.weight)
        block = next_power_of_2(width)
        launch(
            norm_kernel,
            (self.batch.num_tokens, num_groups),
            x=x,
            added=added,
            out=out,
            weight=norm.weight,
            bias=norm.bias,
            adapter_slots=self.batch.adapter_slots,
            pool_memory=self.pool_memory,
            adapter_table=self.adapter_table,
            module_index=norm.module_index,
            num_modules=self.adapter_table.shape[1],
            stride=x.shape[1],
            start=start,
            epsilon=norm.epsilon,
            WIDTH=width,
            BLOCK=block,
            IS_LAYER_NORM=norm.kind == "layer",
            # The kernel works in place, so no two warps may hold the same columns.
            num_warps=min(max(block // 512, 1), 16),
        )

    def _launch_activate(
        self, x: Tensor, activation: Activation, factors: Tensor | None, out: Tensor
    ) -> None:
        width = out.shape[1]
        launch(
            activate,
            (self.batch.num_tokens, cdiv(width, _ACTIVATE_BLOCK)),
            x=x,
            factors=factors,
            out=out,
            STRIDE=x.shape[1],
            WIDTH=width,
            ACTIVATION=activation_spec(activation),
            BLOCK=_ACTIVATE_BLOCK,
        )

    def _lora_launcher(
        self, x: Tensor, bias: Tensor | None, slices: Sequence[OutputSlice]
    ) -> LoraLauncher | None:
        """Returns None if the base matmul is all that this layer needs."""
        if bias is None and not has_adapter(self.batch, slices):
            return None
        return LoraLauncher(self.batch, self.pool_memory, self.adapter_table, x, bias, slices)

    def _apply_adapters(
        self, x: Tensor, out: Tensor, bias: Tensor | None, slices: Sequence[OutputSlice]
    ) -> None:
        """Applies the adapters and the bias to the base matmul's output, in place."""
        if lora := self._lora_launcher(x, bias, slices):
            lora.shrink()
            lora.expand(out)

    def _new(self, columns: int, dtype: torch.dtype) -> Tensor:
        return self.adapter_table.new_empty(self.batch.num_tokens, columns, dtype=dtype)
