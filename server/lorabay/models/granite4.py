"""Granite 4: a Granite that may have experts beside its MLP, and Mamba-2 in place of attention."""

import math
from dataclasses import replace

import torch

from lorabay.layers.attention import TokenMixer
from lorabay.layers.kv_cache import RecurrentStateSpec
from lorabay.layers.mlp import MLP, FeedForward
from lorabay.layers.split_norm import SplitNorm
from lorabay.layers.target_modules import ReplicatedSection
from lorabay.model_loader.hf_config import HFConfig, require, unsupported
from lorabay.models.granite import GraniteDecoderLayer, GraniteFamily, with_multipliers
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import FULL_ATTENTION, LlamaAttention
from lorabay.ops import LayerCache, LinearAttentionConfig, Ops, T

_MAMBA = "linear_attention"


class Granite4Mamba:
    """Computes Mamba-2, which keeps a recurrent state in place of keys and values.

    `in_proj` yields the gate z, the values x, the key B, the query C and the time steps dt. Shards
    divide the heads. All heads have the same B and C, so each shard computes those whole.
    """

    def __init__(self, layer: LayerBuilder) -> None:
        config = layer.config
        builder = layer.builder
        inner_size = config.mamba_expand * config.hidden_size
        state_size = ReplicatedSection(config.mamba_d_state)
        conv_sections = [inner_size, state_size, state_size]
        self.heads = _load_heads(layer, conv_sections)
        self.cache_spec = RecurrentStateSpec(self.heads.state_elements)

        sections = [inner_size, *conv_sections, config.mamba_n_heads]
        self.in_proj = layer.column_parallel(
            config.hidden_size, {"mamba.in_proj": sections}, config.mamba_proj_bias
        )
        norm = layer.rms_norm("mamba.norm", inner_size, is_split=True)
        self.norm = SplitNorm((norm,), builder.group)
        self.out_proj = layer.row_parallel(
            "mamba.out_proj", inner_size, config.hidden_size, config.mamba_proj_bias
        )

        conv_width = self.heads.convolution.shape[1]
        widths = [self.out_proj.weight.inputs, conv_width, self.heads.num_v_heads]
        z, xbc, dt = torch.arange(sum(widths)).split(widths)
        self.z_columns = builder.to_device(z)
        self.qkv_columns = builder.to_device(_in_qkv_order(xbc, state_size))
        self.dt_columns = builder.to_device(dt)

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T:
        projected = self.in_proj(ops, hidden_states)
        qkv = ops.select(projected, self.qkv_columns)
        dt = ops.select(projected, self.dt_columns)
        output = ops.linear_attention(qkv, dt, self.heads, cache)
        ops.gate(output, ops.select(projected, self.z_columns), "silu")
        self.norm(ops, output)
        output = ops.add(output, None)  # casts it to the dtype of a matmul's input
        return self.out_proj(ops, output)

    @property
    def columns(self) -> int:
        return 2 * self.in_proj.weight.outputs  # the projection, and the copies of its columns


def _load_heads(layer: LayerBuilder, conv_sections: list[int]) -> LinearAttentionConfig:
    """Loads the convolution, and the parameters of this shard's Mamba heads."""
    config = layer.config
    builder = layer.builder
    num_heads = builder.group.divide(config.mamba_n_heads, "Mamba heads")

    def per_head(name: str) -> torch.Tensor:
        return layer.parameter(f"mamba.{name}", (config.mamba_n_heads,), [config.mamba_n_heads])

    def per_channel(name: str, *shape: int) -> torch.Tensor:
        tensor = layer.parameter(f"mamba.{name}", (sum(conv_sections), *shape), conv_sections)
        return _in_qkv_order(tensor, config.mamba_d_state)

    conv_weight = per_channel("conv1d.weight", 1, config.mamba_d_conv)
    conv_bias = builder.to_device(per_channel("conv1d.bias")) if config.mamba_conv_bias else None
    return LinearAttentionConfig(
        recurrence="mamba2",
        num_k_heads=1,
        num_v_heads=num_heads,
        head_k_dim=config.mamba_d_state,
        head_v_dim=config.mamba_d_head,
        convolution=builder.to_device(conv_weight[:, 0].T),
        convolution_bias=conv_bias,
        decay_rates=builder.to_device(per_head("A_log").exp()),
        dt_bias=builder.to_device(per_head("dt_bias")),
        skip=builder.to_device(per_head("D")),
    )


def _in_qkv_order(xbc: torch.Tensor, state_size: int) -> torch.Tensor:
    """Reorders the first axis from Mamba's x, B and C to query, key and value."""
    x, b, c = xbc.tensor_split([-2 * state_size, -state_size])
    return torch.cat([c, b, x])


class Granite4SparseMoeBlock:
    """Adds the shared MLP, which every token takes, to the routed experts."""

    def __init__(self, layer: LayerBuilder) -> None:
        self.moe = layer.moe(
            num_experts=layer.config.num_local_experts,
            top_k=layer.config.num_experts_per_tok,
            intermediate_size=layer.config.intermediate_size,
            router_name="block_sparse_moe.router",
            experts_name="block_sparse_moe.experts",
        )
        self.shared_mlp = _shared_mlp(layer)

    def __call__(self, ops: Ops[T], hidden_states: T) -> T:
        output = self.moe(ops, hidden_states)
        ops.add(output, self.shared_mlp(ops, hidden_states))
        return output

    @property
    def columns(self) -> int:
        return self.moe.columns + self.shared_mlp.columns


def _shared_mlp(layer: LayerBuilder) -> MLP:
    hidden_size = layer.config.hidden_size
    size = layer.config.shared_intermediate_size
    return MLP(
        up_proj=layer.column_parallel(hidden_size, {"shared_mlp.input_linear": [size, size]}),
        activation=layer.activation,
        gated=True,
        down_proj=layer.row_parallel("shared_mlp.output_linear", size, hidden_size),
    )


class Granite4DecoderLayer(GraniteDecoderLayer):
    def build_attention(self, layer: LayerBuilder) -> TokenMixer:
        if layer.config.layer_types[layer.index] == _MAMBA:
            return Granite4Mamba(layer)
        return LlamaAttention(layer)

    def build_mlp(self, layer: LayerBuilder) -> FeedForward:
        if layer.config.num_local_experts:
            return Granite4SparseMoeBlock(layer)
        return _shared_mlp(layer)


class Granite4Family(GraniteFamily):
    layer_class = Granite4DecoderLayer

    def __init__(self, config: HFConfig) -> None:
        super().__init__(config)
        if config.position_embedding_type != "rope":
            self.attention_specs = [replace(spec, rotary=None) for spec in self.attention_specs]

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        layer_types = config.layer_types
        # The KV cache is measured in blocks of attention, so some layer must have that.
        is_supported = set(layer_types) - {_MAMBA} == {FULL_ATTENTION}
        if len(layer_types) != config.num_hidden_layers or not is_supported:
            raise unsupported("layer_types", layer_types)
        if _MAMBA in layer_types:
            _check_mamba(config)
        spec = DecoderSpec(qkv_bias=config.attention_bias, o_bias=config.attention_bias)
        return with_multipliers(spec, config)

    def read_layer_types(self, config: HFConfig) -> list[str]:
        """A Mamba layer ignores its attention spec, so all get that of full attention."""
        return [FULL_ATTENTION for _ in config.layer_types]


def _check_mamba(config: HFConfig) -> None:
    require(config, "hidden_act", "silu", "swish")
    require(config, "mamba_n_groups", 1)  # several would each have a norm of their own
    require(config, "time_step_limit", [0, math.inf], (0, math.inf))
    if config.mamba_d_conv < 2:
        raise unsupported("mamba_d_conv", config.mamba_d_conv)
