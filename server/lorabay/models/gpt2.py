from functools import partial

from lorabay.layers.attention import Attention
from lorabay.layers.decoder_layers import DecoderLayer, PreNormLayer
from lorabay.layers.kv_cache import AttentionSpec
from lorabay.layers.mlp import MLP
from lorabay.model_loader.hf_config import HFConfig, read_activation, require
from lorabay.models.builder import BuildModel, ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.ops import Activation, AttentionConfig, Norm


def describe(config: HFConfig) -> BuildModel:
    require(config, "add_cross_attention", False)
    require(config, "per_layer_config", {})
    return partial(_build, config, read_activation(config, "activation_function"))


def _build(config: HFConfig, activation: Activation, make: ModelBuilder) -> Decoder:
    hidden_size, num_heads, context_length = config.n_embd, config.n_head, config.n_positions
    intermediate_size, head_dim = config.n_inner or 4 * hidden_size, hidden_size // num_heads
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    column_parallel = partial(make.column_parallel, bias=True, transposed=True)
    row_parallel = partial(make.row_parallel, bias=True, transposed=True)

    def norm(name: str) -> Norm:
        return make.norm(name, "layer", hidden_size, config.layer_norm_epsilon, bias=True)

    def block(index: int) -> DecoderLayer:
        layer = f"transformer.h.{index}"
        divisor = index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        heads = make.heads(AttentionConfig(num_heads, num_heads, head_dim, scale / divisor))
        return PreNormLayer(
            attention_norm=norm(f"{layer}.ln_1"),
            attention=Attention(
                qkv_proj=column_parallel(hidden_size, {f"{layer}.attn.c_attn": [hidden_size] * 3}),
                o_proj=row_parallel(f"{layer}.attn.c_proj", hidden_size, hidden_size),
                cache_spec=AttentionSpec(heads),
            ),
            mlp_norm=norm(f"{layer}.ln_2"),
            mlp=MLP(
                up_proj=column_parallel(hidden_size, {f"{layer}.mlp.c_fc": [intermediate_size]}),
                activation=activation,
                down_proj=row_parallel(f"{layer}.mlp.c_proj", intermediate_size, hidden_size),
            ),
        )

    is_tied = config.tie_word_embeddings and make.tie("transformer.wte", "lm_head")
    return Decoder(
        embed_tokens=(tokens := make.embedding("transformer.wte", config.vocab_size, hidden_size)),
        embed_positions=make.embedding(
            "transformer.wpe", context_length, hidden_size, by_position=True, role="sensitive"
        ),
        layers=[block(index) for index in range(config.n_layer)],
        norm=norm("transformer.ln_f"),
        lm_head=(head := make.head("lm_head", tokens, is_tied)),
        target_modules=make.target_modules(tokens, head),
        context_length=context_length,
    )
