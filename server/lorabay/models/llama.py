"""Llama: RMSNorm, grouped-query attention with RoPE, and a gated MLP.

Most other families subclass these classes. A layer's constructor loads this shard's slice of its
weights, and `__call__` is its forward pass. Activations are opaque values that only `ops` can work
on, and `ops` applies each token's adapter.

The order in which modules are built sets their indices, on which adapters' digests depend.
"""

from collections.abc import Callable
from dataclasses import replace

from lorabay.layers.attention import TokenMixer
from lorabay.layers.decoder_layers import DecoderLayer
from lorabay.layers.embedding import Embedding
from lorabay.layers.kv_cache import AttentionSpec
from lorabay.layers.mlp import FeedForward
from lorabay.layers.rotary import RotaryEmbedding
from lorabay.model_loader.hf_config import HFConfig, read_activation, require, unsupported
from lorabay.models.builder import FusedModules, ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.rope_config import read_rotary
from lorabay.ops import Activation, AttentionConfig, LayerCache, Ops, T
from lorabay.utils.errors import StartupError

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"


class LlamaMLP:
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    def __init__(
        self, layer: LayerBuilder, name: str = "mlp", intermediate_size: int | None = None
    ) -> None:
        hidden_size = layer.config.hidden_size
        intermediate_size = intermediate_size or layer.config.intermediate_size
        self.gate_up_proj = layer.column_parallel(
            hidden_size, self.gate_up_modules(name, intermediate_size), bias=layer.spec.mlp_bias
        )
        self.down_proj = layer.row_parallel(
            f"{name}.down_proj", intermediate_size, hidden_size, bias=layer.spec.mlp_bias
        )
        self.activation = layer.activation

    def gate_up_modules(self, name: str, intermediate_size: int) -> FusedModules:
        """Names the checkpoint's modules that `gate_up_proj` fuses."""
        return {f"{name}.gate_proj": [intermediate_size], f"{name}.up_proj": [intermediate_size]}

    def __call__(self, ops: Ops[T], hidden_states: T) -> T:
        hidden_states = self.gate_up_proj.with_activation(
            ops, hidden_states, self.activation, gated=True
        )
        return self.down_proj(ops, hidden_states)

    @property
    def columns(self) -> int:
        return self.gate_up_proj.weight.outputs


class LlamaAttention:
    """Computes grouped-query attention over the paged KV cache."""

    def __init__(self, layer: LayerBuilder) -> None:
        hidden_size = layer.config.hidden_size
        heads = layer.attention_spec.heads
        q_size = heads.num_heads * heads.head_dim
        kv_size = heads.num_kv_heads * heads.head_dim
        self.cache_spec = replace(layer.attention_spec, heads=layer.builder.shard_heads(heads))
        self.qkv_proj = layer.column_parallel(
            hidden_size, self.qkv_modules(q_size, kv_size), bias=layer.spec.qkv_bias
        )
        self.o_proj = layer.row_parallel(
            "self_attn.o_proj", q_size, hidden_size, bias=layer.spec.o_bias
        )

    def qkv_modules(self, q_size: int, kv_size: int) -> FusedModules:
        """Names the checkpoint's modules that `qkv_proj` fuses."""
        return {
            "self_attn.q_proj": [q_size],
            "self_attn.k_proj": [kv_size],
            "self_attn.v_proj": [kv_size],
        }

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T:
        qkv = self.qkv_proj(ops, hidden_states)
        self.transform_qkv(ops, qkv)
        # This one op applies RoPE, writes the KV cache and attends.
        hidden_states = ops.attention(qkv, self.cache_spec.heads, cache)
        return self.o_proj(ops, hidden_states)

    def transform_qkv(self, ops: Ops[T], qkv: T) -> None:
        """Lets a subclass change `qkv` in place before RoPE, as Qwen3's QK norm does."""

    @property
    def columns(self) -> int:
        return self.qkv_proj.weight.outputs


class LlamaDecoderLayer:
    """Runs attention and then the MLP, each on the normalised residual stream."""

    def __init__(self, layer: LayerBuilder) -> None:
        self.input_layernorm = layer.rms_norm("input_layernorm")
        self.attention = self.build_attention(layer)
        self.post_attention_layernorm = layer.rms_norm("post_attention_layernorm")
        self.mlp = self.build_mlp(layer)

    def build_attention(self, layer: LayerBuilder) -> TokenMixer:
        return LlamaAttention(layer)

    def build_mlp(self, layer: LayerBuilder) -> FeedForward:
        return LlamaMLP(layer)

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        # `add_norm` adds `hidden_states` to `residual` in place, and returns the normalised sum.
        hidden_states = ops.add_norm(residual, hidden_states, self.input_layernorm)
        hidden_states = self.attention(ops, hidden_states, cache)
        hidden_states = ops.add_norm(residual, hidden_states, self.post_attention_layernorm)
        return self.mlp(ops, hidden_states)


class LlamaFamily:
    """Checks a config, and assembles the model that it describes.

    The constructor runs before any weights are downloaded, and refuses a config that asks for an
    unimplemented feature. `build` then loads the layers into a `Decoder`, which runs them in turn.
    """

    layer_class: Callable[[LayerBuilder], DecoderLayer] = LlamaDecoderLayer
    default_layer_type = FULL_ATTENTION  # applies if the config has no `layer_types`
    has_rope_per_layer_type = False  # whether `rope_parameters` has an entry for each layer type
    supports_partial_rope = False

    def __init__(
        self, config: HFConfig, prefix: str = "model", unused_modules: tuple[str, ...] = ()
    ) -> None:
        """A multimodal model passes its decoder's `prefix`, and the modules that text skips."""
        self.config = config
        self.prefix = prefix
        self.unused_modules = unused_modules
        self.spec = self.read_spec(config)
        require(config, "per_layer_config", {})
        self.attention_specs, self.context_length = self._read_attention_specs(config)
        self.activation = self.read_activation(config)

    def build(self, builder: ModelBuilder) -> Decoder:
        """Loads this shard's slice of the model."""
        config = self.config
        # Check the heads first, so that an error about --num-shard names them.
        builder.shard_heads(self.attention_specs[0].heads)
        embedding_name = f"{self.prefix}.embed_tokens"
        is_tied = config.tie_word_embeddings and builder.tie_weights(embedding_name, "lm_head")

        embed_tokens = self.build_embedding(builder, embedding_name)
        layers = [
            self.layer_class(self._layer_builder(builder, index))
            for index in range(config.num_hidden_layers)
        ]
        norm = builder.norm(
            f"{self.prefix}.norm",
            "rms",
            config.hidden_size,
            config.rms_norm_eps,
            offset=self.spec.norm_offset,
        )
        lm_head = builder.lm_head("lm_head", embed_tokens, is_tied)
        return Decoder(
            embed_tokens=embed_tokens,
            layers=layers,
            norm=norm,
            lm_head=lm_head,
            target_modules=builder.target_modules(embed_tokens, lm_head, self.unused_modules),
            context_length=self.context_length,
            logit_scale=self.spec.logit_scale,
            logit_cap=self.spec.logit_cap,
        )

    def build_embedding(self, builder: ModelBuilder, name: str) -> Embedding:
        config = self.config
        return builder.embedding(
            name, config.vocab_size, config.hidden_size, scale=self.spec.embedding_scale
        )

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        """Refuses what this family does not implement, and returns its options."""
        require(config, "layer_types", [FULL_ATTENTION] * config.num_hidden_layers)
        return DecoderSpec(
            qkv_bias=config.attention_bias, o_bias=config.attention_bias, mlp_bias=config.mlp_bias
        )

    def read_activation(self, config: HFConfig) -> Activation:
        return read_activation(config, "hidden_act")

    def read_layer_types(self, config: HFConfig) -> list[str]:
        """Returns full or sliding attention for each layer."""
        num_layers = config.num_hidden_layers
        layer_types = getattr(config, "layer_types", None) or [self.default_layer_type] * num_layers
        if len(layer_types) != num_layers or set(layer_types) - {FULL_ATTENTION, SLIDING_ATTENTION}:
            raise unsupported("layer_types", layer_types)
        return layer_types

    def read_heads(self, config: HFConfig, layer_type: str) -> AttentionConfig:
        """Returns the attention heads of all shards together, for layers of one type."""
        num_heads = config.num_attention_heads
        num_kv_heads = config.num_key_value_heads
        if num_heads % num_kv_heads:
            raise StartupError(
                f"num_key_value_heads = {num_kv_heads} does not divide the {num_heads} heads"
            )
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
        is_sliding = layer_type == SLIDING_ATTENTION
        window = getattr(config, "sliding_window", None) if is_sliding else None
        return AttentionConfig(num_heads, num_kv_heads, head_dim, head_dim**-0.5, window)

    def read_rope(self, config: HFConfig, layer_type: str, head_dim: int) -> RotaryEmbedding:
        rotary = read_rotary(config, head_dim, layer_type if self.has_rope_per_layer_type else None)
        if 2 * len(rotary.frequencies) != head_dim and not self.supports_partial_rope:
            raise StartupError("partial_rotary_factor in the model's config.json is not supported")
        return rotary

    def _read_attention_specs(self, config: HFConfig) -> tuple[list[AttentionSpec], int]:
        """Returns each layer's heads and RoPE, and the context length."""
        layer_types = self.read_layer_types(config)
        specs_by_type = {}
        rotaries: list[RotaryEmbedding] = []
        for layer_type in sorted(set(layer_types)):  # full attention comes first, if there is any
            heads = self.read_heads(config, layer_type)
            rotaries.append(self.read_rope(config, layer_type, heads.head_dim))
            # Layers with the same `RotaryEmbedding` object share one table.
            rotary = rotaries[-1] if self.has_rope_per_layer_type else rotaries[0]
            specs_by_type[layer_type] = AttentionSpec(heads, rotary)
        specs = [specs_by_type[layer_type] for layer_type in layer_types]
        return specs, rotaries[0].context_length

    def _layer_builder(self, builder: ModelBuilder, index: int) -> LayerBuilder:
        return LayerBuilder(
            builder=builder,
            config=self.config,
            spec=self.spec,
            index=index,
            prefix=f"{self.prefix}.layers.{index}",
            attention_spec=self.attention_specs[index],
            activation=self.activation,
        )
