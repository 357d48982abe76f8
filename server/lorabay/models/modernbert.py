"""ModernBERT: an encoder with RoPE and a gated MLP, most of whose layers attend within a window."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn import functional

from lorabay.layers.attention import Attention
from lorabay.layers.decoder_layers import norm_in_place
from lorabay.layers.kv_cache import AttentionSpec
from lorabay.layers.mlp import MLP
from lorabay.model_loader.hf_config import HFConfig, read_activation, require, unsupported
from lorabay.models.builder import ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.models.llama import FULL_ATTENTION, SLIDING_ATTENTION
from lorabay.models.rope_config import read_rotary
from lorabay.ops import Activation, AttentionConfig, LayerCache, Norm, Ops, T
from lorabay.pooling.task import PoolerNorm, PoolerSpec

_MASKED_LM_HEAD = "decoder"
_HEAD_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class ModernBertLayer:
    """Runs attention and then the MLP, each on the normalised residual stream.

    The first layer has no norm of its own. It applies that of the embeddings, which also replaces
    the residual stream.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        config: HFConfig,
        index: int,
        spec: AttentionSpec,
        activation: Activation,
    ) -> None:
        prefix = f"layers.{index}"
        hidden_size = config.hidden_size
        intermediate_size = config.intermediate_size
        self.is_first = index == 0
        norm_name = "embeddings.norm" if self.is_first else f"{prefix}.attn_norm"
        self.attn_norm = _layer_norm(builder, config, norm_name)
        self.attention = Attention(
            cache_spec=replace(spec, heads=builder.shard_heads(spec.heads)),
            qkv_proj=builder.column_parallel(
                hidden_size, {f"{prefix}.attn.Wqkv": [hidden_size] * 3}, config.attention_bias
            ),
            o_proj=builder.row_parallel(
                f"{prefix}.attn.Wo", hidden_size, hidden_size, config.attention_bias
            ),
        )
        self.mlp_norm = _layer_norm(builder, config, f"{prefix}.mlp_norm")
        self.mlp = MLP(
            up_proj=builder.column_parallel(
                hidden_size, {f"{prefix}.mlp.Wi": [intermediate_size] * 2}, config.mlp_bias
            ),
            activation=activation,
            gated=True,
            down_proj=builder.row_parallel(
                f"{prefix}.mlp.Wo", intermediate_size, hidden_size, config.mlp_bias
            ),
        )

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.attn_norm)
        if self.is_first:
            norm_in_place(ops, residual, self.attn_norm)
        hidden_states = self.attention(ops, hidden_states, cache)
        hidden_states = ops.add_norm(residual, hidden_states, self.mlp_norm)
        return self.mlp(ops, hidden_states)


class ModernBertFamily:
    def __init__(self, config: HFConfig) -> None:
        require(config, "is_causal", False)
        require(config, "per_layer_config", {})
        layer_types = config.layer_types
        unknown_types = set(layer_types) - {FULL_ATTENTION, SLIDING_ATTENTION}
        if len(layer_types) != config.num_hidden_layers or unknown_types:
            raise unsupported("layer_types", layer_types)
        self.config = config
        self.activation = read_activation(config, "hidden_activation")
        self.specs_by_type = {name: _read_attention(config, name) for name in set(layer_types)}
        self.pooler = PoolerSpec(
            "head.dense",
            has_bias=config.classifier_bias,
            activation=_HEAD_ACTIVATIONS[read_activation(config, "classifier_activation")],
            norm=PoolerNorm("head.norm", config.norm_eps, config.norm_bias),
            mode=config.classifier_pooling,
            mode_field="classifier_pooling",
            in_token_classifier=True,
        )

    def build(self, builder: ModelBuilder) -> Decoder:
        config = self.config
        embedding_name = "embeddings.tok_embeddings"
        if config.tie_word_embeddings:  # the checkpoint may have only the head's copy
            builder.tie_weights(embedding_name, _MASKED_LM_HEAD)
        embed_tokens = builder.embedding(embedding_name, config.vocab_size, config.hidden_size)
        layers = [
            ModernBertLayer(builder, config, index, self.specs_by_type[name], self.activation)
            for index, name in enumerate(config.layer_types)
        ]
        norm = _layer_norm(builder, config, "final_norm")
        rotaries = [spec.rotary for spec in self.specs_by_type.values() if spec.rotary]
        return Decoder(
            embed_tokens=embed_tokens,
            layers=layers,
            norm=norm,
            lm_head=None,
            pooler=self.pooler,
            target_modules=builder.target_modules(embed_tokens, None, (_MASKED_LM_HEAD,)),
            context_length=min(rotary.context_length for rotary in rotaries),
        )


def _read_attention(config: HFConfig, layer_type: str) -> AttentionSpec:
    """Returns the heads of all shards together, and the RoPE, for layers of one type."""
    num_heads = config.num_attention_heads
    if config.hidden_size % num_heads:
        raise unsupported("num_attention_heads", num_heads)
    head_dim = config.hidden_size // num_heads
    rotary = read_rotary(config, head_dim, layer_type)
    if 2 * len(rotary.frequencies) != head_dim:
        raise unsupported("rope_parameters", config.rope_parameters)
    # A token sees half of `local_attention` on each side, and a window also counts the token.
    window = config.local_attention // 2 + 1 if layer_type == SLIDING_ATTENTION else None
    heads = AttentionConfig(num_heads, num_heads, head_dim, head_dim**-0.5, window, is_causal=False)
    return AttentionSpec(heads, rotary)


def _layer_norm(builder: ModelBuilder, config: HFConfig, name: str) -> Norm:
    return builder.norm(name, "layer", config.hidden_size, config.norm_eps, bias=config.norm_bias)
