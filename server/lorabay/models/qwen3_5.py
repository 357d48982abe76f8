"""Qwen3.5 and its successors, in which most layers have a gated DeltaNet in place of attention."""

import torch

from lorabay.layers.attention import TokenMixer
from lorabay.layers.kv_cache import RecurrentStateSpec
from lorabay.layers.mlp import FeedForward
from lorabay.layers.rotary import RotaryEmbedding
from lorabay.model_loader.hf_config import HFConfig, require, unsupported
from lorabay.models.builder import FusedModules
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import FULL_ATTENTION, LlamaDecoderLayer, LlamaFamily, LlamaMLP
from lorabay.models.qwen3 import Qwen3Attention
from lorabay.models.rope_config import with_mrope
from lorabay.ops import LayerCache, LinearAttentionConfig, Ops, T

LINEAR_ATTENTION = "linear_attention"


class Qwen35Attention(Qwen3Attention):
    """Multiplies the attention's output by the sigmoid of gates that `q_proj` also computes."""

    def __init__(self, layer: LayerBuilder) -> None:
        super().__init__(layer)
        heads = self.cache_spec.heads
        columns = torch.arange(self.qkv_proj.weight.outputs)
        q_proj_columns, kv_columns = columns.tensor_split([2 * heads.num_heads * heads.head_dim])
        # Each head of `q_proj` has its queries, and then as many gates.
        by_head = q_proj_columns.view(heads.num_heads, 2, heads.head_dim)
        self.qkv_columns = layer.builder.to_device(torch.cat([by_head[:, 0].flatten(), kv_columns]))
        self.gate_columns = layer.builder.to_device(by_head[:, 1].flatten())

    def qkv_modules(self, q_size: int, kv_size: int) -> FusedModules:
        return super().qkv_modules(2 * q_size, kv_size)

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T:
        projected = self.qkv_proj(ops, hidden_states)
        qkv = ops.select(projected, self.qkv_columns)
        self.transform_qkv(ops, qkv)
        hidden_states = ops.attention(qkv, self.cache_spec.heads, cache)
        ops.gate(hidden_states, ops.select(projected, self.gate_columns), "sigmoid")
        return self.o_proj(ops, hidden_states)

    @property
    def columns(self) -> int:
        return 2 * self.qkv_proj.weight.outputs  # the projection, and the copies of its columns


class Qwen35GatedDeltaNet:
    """Computes linear attention, which keeps a recurrent state in place of keys and values."""

    def __init__(self, layer: LayerBuilder) -> None:
        builder = layer.builder
        config = layer.config
        hidden_size = config.hidden_size
        num_v_heads = config.linear_num_value_heads
        key_size = config.linear_num_key_heads * config.linear_key_head_dim
        value_size = num_v_heads * config.linear_value_head_dim
        qkv_sizes = [key_size, key_size, value_size]

        num_k_heads = builder.group.divide(
            config.linear_num_key_heads, "linear attention key heads"
        )
        conv_shape = (sum(qkv_sizes), 1, config.linear_conv_kernel_dim)
        conv_weight = layer.parameter("linear_attn.conv1d.weight", conv_shape, qkv_sizes)
        a_log = layer.parameter("linear_attn.A_log", (num_v_heads,), [num_v_heads])
        dt_bias = layer.parameter("linear_attn.dt_bias", (num_v_heads,), [num_v_heads])
        self.heads = LinearAttentionConfig(
            recurrence="gated_delta",
            num_k_heads=num_k_heads,
            num_v_heads=num_v_heads // builder.group.size,
            head_k_dim=config.linear_key_head_dim,
            head_v_dim=config.linear_value_head_dim,
            convolution=builder.to_device(conv_weight[:, 0].T),
            decay_rates=builder.to_device(a_log.exp()),
            dt_bias=builder.to_device(dt_bias),
        )
        self.cache_spec = RecurrentStateSpec(self.heads.state_elements)

        self.in_proj_qkv = layer.column_parallel(
            hidden_size, {"linear_attn.in_proj_qkv": qkv_sizes}
        )
        self.in_proj_ba = layer.column_parallel(
            hidden_size,
            {"linear_attn.in_proj_b": [num_v_heads], "linear_attn.in_proj_a": [num_v_heads]},
        )
        self.in_proj_z = layer.column_parallel(hidden_size, {"linear_attn.in_proj_z": [value_size]})
        # Unlike the family's other norms, this one adds no offset to its weight.
        self.norm = builder.norm(
            f"{layer.prefix}.linear_attn.norm", "rms", self.heads.head_v_dim, config.rms_norm_eps
        )
        self.out_proj = layer.row_parallel("linear_attn.out_proj", value_size, hidden_size)

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T:
        qkv = self.in_proj_qkv(ops, hidden_states)
        ba = self.in_proj_ba(ops, hidden_states)
        output = ops.linear_attention(qkv, ba, self.heads, cache)
        ops.norm_groups(output, 0, self.out_proj.weight.inputs, self.norm)
        ops.gate(output, self.in_proj_z(ops, hidden_states), "silu")
        output = ops.add(output, None)  # casts it to the dtype of a matmul's input
        return self.out_proj(ops, output)

    @property
    def columns(self) -> int:
        return self.in_proj_qkv.weight.outputs + self.in_proj_z.weight.outputs


class Qwen35SparseMoeBlock:
    """Adds a gated shared expert, which every token takes, to the routed experts."""

    def __init__(self, layer: LayerBuilder) -> None:
        config = layer.config
        self.moe = layer.moe(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.moe_intermediate_size,
        )
        self.shared_expert = LlamaMLP(
            layer, "mlp.shared_expert", config.shared_expert_intermediate_size
        )
        self.shared_expert_gate = layer.replicated("mlp.shared_expert_gate", config.hidden_size, 1)
        # Selecting column 0 for every output column broadcasts the gate.
        self.gate_columns = layer.builder.to_device(
            torch.zeros(config.hidden_size, dtype=torch.int64)
        )

    def __call__(self, ops: Ops[T], hidden_states: T) -> T:
        output = self.moe(ops, hidden_states)
        shared_output = self.shared_expert(ops, hidden_states)
        gates = ops.select(self.shared_expert_gate(ops, hidden_states), self.gate_columns)
        ops.gate(shared_output, gates, "sigmoid")
        ops.add(output, shared_output)
        return output

    @property
    def columns(self) -> int:
        return self.moe.columns + self.shared_expert.columns


class Qwen35DecoderLayer(LlamaDecoderLayer):
    def build_attention(self, layer: LayerBuilder) -> TokenMixer:
        if layer.config.layer_types[layer.index] == LINEAR_ATTENTION:
            return Qwen35GatedDeltaNet(layer)
        return Qwen35Attention(layer)

    def build_mlp(self, layer: LayerBuilder) -> FeedForward:
        if layer.config.model_type == "qwen3_5_moe_text":
            return Qwen35SparseMoeBlock(layer)
        return LlamaMLP(layer)


class Qwen35Family(LlamaFamily):
    layer_class = Qwen35DecoderLayer
    supports_partial_rope = True

    def __init__(self, config: HFConfig, prefix: str = "model") -> None:
        super().__init__(config, prefix, unused_modules=("visual.", "mtp."))

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        require(config, "hidden_act", "silu", "swish")
        layer_types = config.layer_types
        unknown_types = set(layer_types) - {LINEAR_ATTENTION, FULL_ATTENTION}
        if len(layer_types) != config.num_hidden_layers or unknown_types:
            raise unsupported("layer_types", layer_types)
        if config.linear_conv_kernel_dim < 2:
            raise unsupported("linear_conv_kernel_dim", config.linear_conv_kernel_dim)
        if config.linear_num_value_heads % config.linear_num_key_heads:
            raise unsupported("linear_num_key_heads", config.linear_num_key_heads)
        return DecoderSpec(
            qkv_bias=config.attention_bias, o_bias=config.attention_bias, norm_offset=1.0
        )

    def read_layer_types(self, config: HFConfig) -> list[str]:
        """A DeltaNet layer ignores its attention spec, so all get that of full attention."""
        return [FULL_ATTENTION for _ in config.layer_types]

    def read_rope(self, config: HFConfig, layer_type: str, head_dim: int) -> RotaryEmbedding:
        rotary = super().read_rope(config, layer_type, head_dim)
        return with_mrope(rotary, config, is_interleaved=True, default_sections=[11, 11, 10])


class Qwen35MultimodalFamily(Qwen35Family):
    def __init__(self, config: HFConfig) -> None:
        # transformers ties the head by either config, depending on the class that is loaded.
        config.text_config.tie_word_embeddings |= config.tie_word_embeddings
        super().__init__(config.text_config, prefix="model.language_model")
