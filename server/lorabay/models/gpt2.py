"""GPT-2: LayerNorm, learned positions and an MLP without a gate.

Its checkpoints store every matrix transposed, as `Conv1D` does.
"""

from lorabay.layers.attention import Attention
from lorabay.layers.kv_cache import AttentionSpec
from lorabay.layers.mlp import MLP
from lorabay.model_loader.hf_config import HFConfig, read_activation, require
from lorabay.models.builder import ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.ops import Activation, AttentionConfig, LayerCache, Norm, Ops, T


class GPT2Block:
    def __init__(
        self, builder: ModelBuilder, config: HFConfig, index: int, activation: Activation
    ) -> None:
        prefix = f"transformer.h.{index}"
        hidden_size = config.n_embd
        intermediate_size = config.n_inner or 4 * hidden_size
        heads = builder.shard_heads(_read_heads(config, index))

        self.ln_1 = _layer_norm(builder, config, f"{prefix}.ln_1")
        self.attention = Attention(
            qkv_proj=builder.column_parallel(
                hidden_size,
                {f"{prefix}.attn.c_attn": [hidden_size] * 3},
                bias=True,
                transposed=True,
            ),
            o_proj=builder.row_parallel(
                f"{prefix}.attn.c_proj", hidden_size, hidden_size, bias=True, transposed=True
            ),
            cache_spec=AttentionSpec(heads),
        )
        self.ln_2 = _layer_norm(builder, config, f"{prefix}.ln_2")
        self.mlp = MLP(
            up_proj=builder.column_parallel(
                hidden_size, {f"{prefix}.mlp.c_fc": [intermediate_size]}, bias=True, transposed=True
            ),
            activation=activation,
            down_proj=builder.row_parallel(
                f"{prefix}.mlp.c_proj", intermediate_size, hidden_size, bias=True, transposed=True
            ),
        )

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.ln_1)
        hidden_states = self.attention(ops, hidden_states, cache)
        hidden_states = ops.add_norm(residual, hidden_states, self.ln_2)
        return self.mlp(ops, hidden_states)


class GPT2Family:
    def __init__(self, config: HFConfig) -> None:
        require(config, "add_cross_attention", False)
        require(config, "per_layer_config", {})
        self.config = config
        self.activation = read_activation(config, "activation_function")

    def build(self, builder: ModelBuilder) -> Decoder:
        config = self.config
        is_tied = config.tie_word_embeddings and builder.tie_weights("transformer.wte", "lm_head")
        wte = builder.embedding("transformer.wte", config.vocab_size, config.n_embd)
        wpe = builder.embedding(
            "transformer.wpe", config.n_positions, config.n_embd, by_position=True, role="sensitive"
        )
        blocks = [
            GPT2Block(builder, config, index, self.activation) for index in range(config.n_layer)
        ]
        ln_f = _layer_norm(builder, config, "transformer.ln_f")
        lm_head = builder.lm_head("lm_head", wte, is_tied)
        return Decoder(
            embed_tokens=wte,
            embed_positions=wpe,
            layers=blocks,
            norm=ln_f,
            lm_head=lm_head,
            target_modules=builder.target_modules(wte, lm_head),
            context_length=config.n_positions,
        )


def _read_heads(config: HFConfig, layer_index: int) -> AttentionConfig:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= layer_index + 1
    return AttentionConfig(config.n_head, config.n_head, head_dim, scale)


def _layer_norm(builder: ModelBuilder, config: HFConfig, name: str) -> Norm:
    return builder.norm(name, "layer", config.n_embd, config.layer_norm_epsilon, bias=True)
