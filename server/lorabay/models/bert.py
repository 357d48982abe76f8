"""BERT, and RoBERTa with XLM-R, which differ in their positions and their heads."""

from functools import partial

from lorabay.layers.attention import Attention
from lorabay.layers.decoder_layers import DecoderLayer, EncoderLayer
from lorabay.layers.kv_cache import AttentionSpec
from lorabay.layers.mlp import MLP
from lorabay.model_loader.hf_config import HFConfig, read_activation, require, unsupported
from lorabay.models.builder import BuildModel, ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.models.input_embeddings import PositionAndTypeEmbeddings
from lorabay.ops import Activation, AttentionConfig, Norm

_IDLE = ("cls.", "lm_head.", "pooler.")  # those of pretraining


def describe(config: HFConfig) -> BuildModel:
    return _describe(config, "pooler.dense", None)


def describe_roberta(config: HFConfig) -> BuildModel:
    if config.pad_token_id not in range(config.max_position_embeddings - 2):
        raise unsupported("pad_token_id", config.pad_token_id)
    return _describe(config, "classifier.dense", config.pad_token_id)


def _describe(config: HFConfig, pooler_name: str, padding: int | None) -> BuildModel:
    require(config, "is_decoder", False)
    require(config, "is_causal")
    require(config, "add_cross_attention", False)
    require(config, "position_embedding_type", "absolute")
    require(config, "per_layer_config", {})
    return partial(_build, config, read_activation(config, "hidden_act"), pooler_name, padding)


def _build(
    config: HFConfig,
    activation: Activation,
    pooler_name: str,
    padding: int | None,
    make: ModelBuilder,
) -> Decoder:
    hidden_size, intermediate_size = config.hidden_size, config.intermediate_size
    num_heads, head_dim = config.num_attention_heads, hidden_size // config.num_attention_heads
    heads = make.heads(
        AttentionConfig(num_heads, num_heads, head_dim, head_dim**-0.5, is_causal=False)
    )
    column_parallel = partial(make.column_parallel, bias=True)
    row_parallel = partial(make.row_parallel, bias=True)

    def norm(module: str) -> Norm:
        return make.norm(
            f"{module}.LayerNorm", "layer", hidden_size, config.layer_norm_eps, bias=True
        )

    def norm_before(index: int) -> Norm:
        return norm(f"encoder.layer.{index - 1}.output" if index else "embeddings")

    def block(index: int) -> DecoderLayer:
        layer = f"encoder.layer.{index}"
        qkv = {
            f"{layer}.attention.self.{name}": [hidden_size] for name in ("query", "key", "value")
        }
        return EncoderLayer(
            input_norm=norm_before(index),
            attention=Attention(
                qkv_proj=column_parallel(hidden_size, qkv),
                o_proj=row_parallel(f"{layer}.attention.output.dense", hidden_size, hidden_size),
                cache_spec=AttentionSpec(heads),
            ),
            mlp_norm=norm(f"{layer}.attention.output"),
            mlp=MLP(
                up_proj=column_parallel(
                    hidden_size, {f"{layer}.intermediate.dense": [intermediate_size]}
                ),
                activation=activation,
                down_proj=row_parallel(f"{layer}.output.dense", intermediate_size, hidden_size),
            ),
        )

    tokens = make.embedding("embeddings.word_embeddings", config.vocab_size, hidden_size)
    positions, types = (
        make.embedding(f"embeddings.{name}_embeddings", count, hidden_size, role="sensitive")
        for name, count in (
            ("position", config.max_position_embeddings),
            ("token_type", config.type_vocab_size),
        )
    )
    return Decoder(
        embed_tokens=tokens,
        input_embeddings=partial(PositionAndTypeEmbeddings, positions, types, padding),
        layers=[block(index) for index in range(config.num_hidden_layers)],
        norm=norm_before(config.num_hidden_layers),
        lm_head=None,
        pooler_name=pooler_name,
        target_modules=make.target_modules(tokens, None, _IDLE),
        context_length=config.max_position_embeddings - (0 if padding is None else padding + 1),
    )
