"""Gemma 4. Its sizes differ in which of these they have: layers that share a KV cache, keys that
double as values, experts beside the MLP, and per-layer embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lorabay.layers.attention import TokenMixer
from lorabay.layers.decoder_layers import norm_in_place
from lorabay.layers.embedding import Embedding
from lorabay.layers.kv_cache import AttentionSpec, RecurrentStateSpec
from lorabay.layers.mlp import FeedForward
from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.hf_config import (
    HFConfig,
    read_activation,
    read_text_config,
    require,
    unsupported,
)
from lorabay.models.builder import FusedModules, ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.models.input_embeddings import InputEmbeddings
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import FULL_ATTENTION, LlamaAttention, LlamaFamily, LlamaMLP
from lorabay.ops import Activation, AttentionConfig, LayerCache, Ops, T

_TOWERS = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder.")


class Gemma4Attention(LlamaAttention):
    """Normalises each head's queries, keys and values.

    A layer that shares an earlier layer's KV cache computes only queries.
    """

    def __init__(self, layer: LayerBuilder, shares_kv: bool) -> None:
        config = layer.config
        head_dim = layer.attention_spec.heads.head_dim
        is_full = config.layer_types[layer.index] == FULL_ATTENTION
        self.shares_kv = shares_kv
        self.keys_are_values = not shares_kv and config.attention_k_eq_v and is_full

        self.q_norm = layer.rms_norm("self_attn.q_norm", head_dim)
        if not shares_kv:
            self.k_norm = layer.rms_norm("self_attn.k_norm", head_dim)
            self.v_norm = layer.builder.fixed_norm(
                f"{layer.prefix}.self_attn.v_norm", torch.ones(head_dim), config.rms_norm_eps
            )
        super().__init__(layer)
        if self.keys_are_values:
            queries, keys = self.qkv_proj.output_slices
            columns = torch.cat([torch.arange(keys.end), torch.arange(queries.end, keys.end)])
            self.qkv_columns = layer.builder.to_device(columns)

    def qkv_modules(self, q_size: int, kv_size: int) -> FusedModules:
        if self.shares_kv:
            return {"self_attn.q_proj": [q_size]}
        if self.keys_are_values:
            return {"self_attn.q_proj": [q_size], "self_attn.k_proj": [kv_size]}
        return super().qkv_modules(q_size, kv_size)

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T:
        heads = self.cache_spec.heads
        q_size = heads.num_heads * heads.head_dim
        kv_size = heads.num_kv_heads * heads.head_dim
        qkv = self.qkv_proj(ops, hidden_states)
        if self.keys_are_values:
            qkv = ops.select(qkv, self.qkv_columns)
        ops.norm_groups(qkv, 0, q_size, self.q_norm)
        if not self.shares_kv:
            ops.norm_groups(qkv, q_size, q_size + kv_size, self.k_norm)
            ops.norm_groups(qkv, q_size + kv_size, q_size + 2 * kv_size, self.v_norm)
        hidden_states = ops.attention(qkv, heads, cache)
        return self.o_proj(ops, hidden_states)

    @property
    def columns(self) -> int:
        return self.qkv_proj.weight.outputs * (2 if self.keys_are_values else 1)


class Gemma4MoeBlock:
    """Runs experts beside the MLP. They and their router each normalise the residual stream."""

    def __init__(self, layer: LayerBuilder) -> None:
        config = layer.config
        router_scale = layer.parameter("router.scale", (config.hidden_size,))
        expert_scales = layer.parameter("router.per_expert_scale", (config.num_experts,))
        moe = layer.moe(
            num_experts=config.num_experts,
            top_k=config.top_k_experts,
            intermediate_size=config.moe_intermediate_size,
            router_name="router.proj",
            router_role="auxiliary",
            experts_name="experts",
        )
        experts = replace(moe.experts, scales=layer.builder.to_device(expert_scales))
        self.moe = replace(moe, experts=experts)
        self.post_mlp_norm = layer.rms_norm("post_feedforward_layernorm_1")
        self.router_norm = layer.builder.fixed_norm(
            f"{layer.prefix}.router.norm",
            router_scale * config.hidden_size**-0.5,
            config.rms_norm_eps,
        )
        self.pre_moe_norm = layer.rms_norm("pre_feedforward_layernorm_2")
        self.post_moe_norm = layer.rms_norm("post_feedforward_layernorm_2")

    def add_to(self, ops: Ops[T], mlp_output: T, residual: T) -> None:
        """Normalises `mlp_output` in place, and adds the experts' normalised output to it."""
        moe_input = ops.add_norm(residual, None, self.pre_moe_norm)
        router_input = ops.add_norm(residual, None, self.router_norm)
        moe_output = self.moe(ops, moe_input, router_input)
        norm_in_place(ops, moe_output, self.post_moe_norm)
        norm_in_place(ops, mlp_output, self.post_mlp_norm)
        ops.add(mlp_output, moe_output)


class Gemma4PerLayerEmbedding:
    """Computes each token's per-layer inputs for all layers, side by side."""

    def __init__(
        self,
        builder: ModelBuilder,
        config: HFConfig,
        prefix: str,
        token_aliases: dict[int, int] | None,
    ) -> None:
        size = config.hidden_size_per_layer_input
        total_size = config.num_hidden_layers * size
        self.embed_tokens = builder.embedding(
            f"{prefix}.embed_tokens_per_layer",
            config.vocab_size_per_layer_input,
            total_size,
            scale=size**0.5,
            aliases=token_aliases,
        )
        self.projection = builder.replicated(
            f"{prefix}.per_layer_model_projection", config.hidden_size, total_size
        )
        self.norm = builder.norm(
            f"{prefix}.per_layer_projection_norm", "rms", size, config.rms_norm_eps
        )

    def __call__(self, ops: Ops[T], input_embeddings: T) -> T:
        weight = self.projection.weight
        projected = self.projection(ops, ops.add(input_embeddings, None))
        ops.scale(projected, weight.inputs**-0.5)
        ops.norm_groups(projected, 0, weight.outputs, self.norm)
        per_layer_inputs = self.embed_tokens(ops)
        ops.add(per_layer_inputs, projected)
        ops.scale(per_layer_inputs, 2**-0.5)
        return per_layer_inputs


class Gemma4PerLayerInput:
    """Gates one layer's columns of the per-layer inputs, and projects them to the hidden size."""

    def __init__(self, layer: LayerBuilder) -> None:
        hidden_size = layer.config.hidden_size
        size = layer.config.hidden_size_per_layer_input
        self.input_columns = layer.builder.to_device(layer.index * size + torch.arange(size))
        self.gate = layer.replicated("per_layer_input_gate", hidden_size, size)
        self.activation = layer.activation
        self.projection = layer.replicated("per_layer_projection", size, hidden_size)
        self.norm = layer.rms_norm("post_per_layer_input_norm")

    def __call__(self, ops: Ops[T], hidden_states: T, per_layer_inputs: T) -> T:
        layer_input = ops.select(per_layer_inputs, self.input_columns)
        ops.gate(layer_input, self.gate(ops, hidden_states), self.activation)
        output = self.projection(ops, ops.add(layer_input, None))
        norm_in_place(ops, output, self.norm)
        return output


class Gemma4DecoderLayer:
    def __init__(self, layer: LayerBuilder) -> None:
        config = layer.config
        shares_kv = layer.index >= config.num_hidden_layers - config.num_kv_shared_layers
        intermediate_size = config.intermediate_size
        if shares_kv and config.use_double_wide_mlp:
            intermediate_size *= 2

        self.input_layernorm = layer.rms_norm("input_layernorm")
        self.attention = Gemma4Attention(layer, shares_kv)
        self.post_attention_layernorm = layer.rms_norm("post_attention_layernorm")
        self.pre_feedforward_layernorm = layer.rms_norm("pre_feedforward_layernorm")
        self.mlp = LlamaMLP(layer, intermediate_size=intermediate_size)
        self.moe_block = Gemma4MoeBlock(layer) if config.enable_moe_block else None
        self.post_feedforward_layernorm = layer.rms_norm("post_feedforward_layernorm")
        has_per_layer_input = config.hidden_size_per_layer_input
        self.per_layer_input = Gemma4PerLayerInput(layer) if has_per_layer_input else None
        self.layer_scalar = layer.parameter("layer_scalar", (1,)).item()

    def __call__(
        self,
        ops: Ops[T],
        residual: T,
        hidden_states: T | None,
        cache: LayerCache,
        per_layer_inputs: T | None = None,
    ) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.input_layernorm)
        hidden_states = self.attention(ops, hidden_states, cache)
        norm_in_place(ops, hidden_states, self.post_attention_layernorm)

        hidden_states = ops.add_norm(residual, hidden_states, self.pre_feedforward_layernorm)
        hidden_states = self.mlp(ops, hidden_states)
        if self.moe_block:
            self.moe_block.add_to(ops, hidden_states, residual)
        norm_in_place(ops, hidden_states, self.post_feedforward_layernorm)

        if self.per_layer_input and per_layer_inputs is not None:
            hidden_states = ops.add(residual, hidden_states)
            hidden_states = self.per_layer_input(ops, hidden_states, per_layer_inputs)

        # The scalar applies to the sum of the two, which the next layer computes.
        ops.scale(residual, self.layer_scalar)
        ops.scale(hidden_states, self.layer_scalar)
        return hidden_states


@dataclass(frozen=True, kw_only=True)
class Gemma4Decoder(Decoder):
    layers: Sequence[Gemma4DecoderLayer]
    per_layer_embedding: Gemma4PerLayerEmbedding | None
    kv_layers: list[int]  # for each layer, the layer whose KV cache it reads

    def forward(
        self, ops: Ops[T], caches: Sequence[LayerCache], input_embeddings: InputEmbeddings
    ) -> T:
        residual = self.embed_tokens(ops)
        per_layer_inputs = None
        if self.per_layer_embedding:
            per_layer_inputs = self.per_layer_embedding(ops, residual)
        hidden_states = None
        for layer, kv_layer in zip(self.layers, self.kv_layers, strict=True):
            hidden_states = layer(ops, residual, hidden_states, caches[kv_layer], per_layer_inputs)
        return ops.add_norm(residual, hidden_states, self.norm)

    @property
    def _sublayers(self) -> list[TokenMixer | FeedForward]:
        moes = [layer.moe_block.moe for layer in self.layers if layer.moe_block]
        return super()._sublayers + moes

    @property
    def cache_specs(self) -> list[AttentionSpec | RecurrentStateSpec]:
        return super().cache_specs[: max(self.kv_layers) + 1]


class Gemma4Family(LlamaFamily):
    layer_class = Gemma4DecoderLayer
    has_rope_per_layer_type = True

    def __init__(
        self, config: HFConfig, prefix: str = "model", token_aliases: dict[int, int] | None = None
    ) -> None:
        require(config, "use_bidirectional_attention", "vision")
        if config.model_type == "gemma4_unified_text":  # whose config lacks these fields
            config = config.replace(hidden_size_per_layer_input=0, enable_moe_block=False)
        has_per_layer_input = config.hidden_size_per_layer_input
        if has_per_layer_input and config.vocab_size_per_layer_input < config.vocab_size:
            raise unsupported("vocab_size_per_layer_input", config.vocab_size_per_layer_input)
        self.token_aliases = token_aliases
        self.kv_layers = _read_kv_layers(config)
        self.overrides_by_layer_type = _read_overrides_by_layer_type(config)

        unused_modules = list(_TOWERS)
        for index, kv_layer in enumerate(self.kv_layers):
            if kv_layer != index:
                # Earlier releases of transformers saved these modules, and never called them.
                for name in ("k_proj", "v_proj", "k_norm"):
                    unused_modules.append(f"layers.{index}.self_attn.{name}")
        super().__init__(config.replace(per_layer_config=None), prefix, tuple(unused_modules))

    def build(self, builder: ModelBuilder) -> Decoder:
        per_layer_embedding = None
        if self.config.hidden_size_per_layer_input:
            per_layer_embedding = Gemma4PerLayerEmbedding(
                builder, self.config, self.prefix, self.token_aliases
            )
        decoder = super().build(builder)
        target_modules = replace(decoder.target_modules, can_add_tokens=not per_layer_embedding)
        decoder = replace(decoder, target_modules=target_modules)
        return Gemma4Decoder(
            **vars(decoder), per_layer_embedding=per_layer_embedding, kv_layers=self.kv_layers
        )

    def build_embedding(self, builder: ModelBuilder, name: str) -> Embedding:
        return builder.embedding(
            name,
            self.config.vocab_size,
            self.config.hidden_size,
            scale=self.spec.embedding_scale,
            aliases=self.token_aliases,
        )

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        return DecoderSpec(
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            embedding_scale=config.hidden_size**0.5,
            logit_cap=config.final_logit_softcapping,
        )

    def read_activation(self, config: HFConfig) -> Activation:
        return read_activation(config, "hidden_activation")

    def read_heads(self, config: HFConfig, layer_type: str) -> AttentionConfig:
        config = config.replace(**self.overrides_by_layer_type.get(layer_type, {}))
        return replace(super().read_heads(config, layer_type), scale=1.0)


class Gemma4MultimodalFamily(Gemma4Family):
    """Runs only the text model, and embeds the placeholder tokens of media as padding."""

    def __init__(self, config: HFConfig) -> None:
        text_config = read_text_config(config)
        pad_token_id = text_config.pad_token_id
        if pad_token_id not in range(text_config.vocab_size):
            raise unsupported("pad_token_id", pad_token_id)
        placeholders = {config.image_token_id, config.video_token_id, config.audio_token_id}
        token_aliases = dict.fromkeys(placeholders - {None}, pad_token_id)
        super().__init__(text_config, "model.language_model", token_aliases)


def _read_kv_layers(config: HFConfig) -> list[int]:
    """Returns, for each layer, the layer whose KV cache it reads.

    Each of the last `num_kv_shared_layers` reads that of the last layer of its type that has one.
    """
    first_shared = config.num_hidden_layers - config.num_kv_shared_layers
    last_with_cache: dict[str, int] = {}
    kv_layers = []
    for index, layer_type in enumerate(config.layer_types):
        if index < first_shared:
            last_with_cache[layer_type] = index
        if layer_type not in last_with_cache:
            raise unsupported("num_kv_shared_layers", config.num_kv_shared_layers)
        kv_layers.append(last_with_cache[layer_type])
    return kv_layers


def _read_overrides_by_layer_type(config: HFConfig) -> dict[str, ConfigDict]:
    """Reads `per_layer_config`. Only the heads may vary, and only between layer types."""
    per_layer_config = getattr(config, "per_layer_config", None) or {}
    by_layer = {int(index): overrides for index, overrides in per_layer_config.items()}
    by_layer_type: dict[str, ConfigDict] = {}
    for index, layer_type in enumerate(config.layer_types):
        overrides = by_layer.get(index, {})
        is_uniform = by_layer_type.setdefault(layer_type, overrides) == overrides
        if not is_uniform or overrides.keys() - {"head_dim", "num_key_value_heads"}:
            raise unsupported("per_layer_config", per_layer_config)
    return by_layer_type
