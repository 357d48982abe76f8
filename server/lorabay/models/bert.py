"""BERT, and RoBERTa with XLM-R, which differ from it in their positions and their heads."""

from functools import partial

from lorabay.layers.attention import Attention
from lorabay.layers.decoder_layers import norm_in_place
from lorabay.layers.kv_cache import AttentionSpec
from lorabay.layers.mlp import MLP
from lorabay.model_loader.hf_config import HFConfig, read_activation, refuse, require, unsupported
from lorabay.models.builder import ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.models.input_embeddings import PositionAndTypeEmbeddings
from lorabay.ops import Activation, AttentionConfig, LayerCache, Norm, Ops, T
from lorabay.pooling.task import PoolerSpec

_PRETRAINING_HEADS = ("cls.", "lm_head.", "pooler.")


class BertLayer:
    """Normalises the residual stream itself, after each addition.

    A layer leaves its last addition to the next one, so it begins with the LayerNorm that
    transformers counts to the previous layer, or to the embeddings.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        config: HFConfig,
        index: int,
        heads: AttentionConfig,
        activation: Activation,
    ) -> None:
        prefix = f"encoder.layer.{index}"
        hidden_size = config.hidden_size
        intermediate_size = config.intermediate_size
        qkv_modules = {
            f"{prefix}.attention.self.{name}": [hidden_size] for name in ("query", "key", "value")
        }
        self.input_norm = _norm_before_layer(builder, config, index)
        self.attention = Attention(
            qkv_proj=builder.column_parallel(hidden_size, qkv_modules, bias=True),
            o_proj=builder.row_parallel(
                f"{prefix}.attention.output.dense", hidden_size, hidden_size, bias=True
            ),
            cache_spec=AttentionSpec(heads),
        )
        self.post_attention_norm = _layer_norm(builder, config, f"{prefix}.attention.output")
        self.mlp = MLP(
            up_proj=builder.column_parallel(
                hidden_size, {f"{prefix}.intermediate.dense": [intermediate_size]}, bias=True
            ),
            activation=activation,
            down_proj=builder.row_parallel(
                f"{prefix}.output.dense", intermediate_size, hidden_size, bias=True
            ),
        )

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.input_norm)
        norm_in_place(ops, residual, self.input_norm)
        hidden_states = self.attention(ops, hidden_states, cache)

        hidden_states = ops.add_norm(residual, hidden_states, self.post_attention_norm)
        norm_in_place(ops, residual, self.post_attention_norm)
        return self.mlp(ops, hidden_states)


class BertFamily:
    pooler = PoolerSpec("pooler.dense")
    padding_idx: int | None = None  # RoBERTa's positions start after it

    def __init__(self, config: HFConfig) -> None:
        require(config, "is_decoder", False)
        refuse(config, "is_causal")
        require(config, "add_cross_attention", False)
        require(config, "position_embedding_type", "absolute")
        require(config, "per_layer_config", {})
        self.config = config
        self.activation = read_activation(config, "hidden_act")

    def build(self, builder: ModelBuilder) -> Decoder:
        config = self.config
        hidden_size = config.hidden_size
        num_positions = config.max_position_embeddings
        num_heads = config.num_attention_heads
        head_dim = hidden_size // num_heads
        heads = builder.shard_heads(
            AttentionConfig(num_heads, num_heads, head_dim, head_dim**-0.5, is_causal=False)
        )

        words = builder.embedding("embeddings.word_embeddings", config.vocab_size, hidden_size)
        positions = builder.embedding(
            "embeddings.position_embeddings", num_positions, hidden_size, role="sensitive"
        )
        token_types = builder.embedding(
            "embeddings.token_type_embeddings",
            config.type_vocab_size,
            hidden_size,
            role="sensitive",
        )
        layers = [
            BertLayer(builder, config, index, heads, self.activation)
            for index in range(config.num_hidden_layers)
        ]
        norm = _norm_before_layer(builder, config, config.num_hidden_layers)
        first_position = 0 if self.padding_idx is None else self.padding_idx + 1
        return Decoder(
            embed_tokens=words,
            input_embeddings=partial(
                PositionAndTypeEmbeddings, positions, token_types, self.padding_idx
            ),
            layers=layers,
            norm=norm,
            lm_head=None,
            pooler=self.pooler,
            target_modules=builder.target_modules(words, None, _PRETRAINING_HEADS),
            context_length=num_positions - first_position,
        )


class RobertaFamily(BertFamily):
    pooler = PoolerSpec("classifier.dense")

    def __init__(self, config: HFConfig) -> None:
        if config.pad_token_id not in range(config.max_position_embeddings - 2):
            raise unsupported("pad_token_id", config.pad_token_id)
        super().__init__(config)
        self.padding_idx = config.pad_token_id


def _norm_before_layer(builder: ModelBuilder, config: HFConfig, index: int) -> Norm:
    parent = f"encoder.layer.{index - 1}.output" if index else "embeddings"
    return _layer_norm(builder, config, parent)


def _layer_norm(builder: ModelBuilder, config: HFConfig, parent: str) -> Norm:
    name = f"{parent}.LayerNorm"
    return builder.norm(name, "layer", config.hidden_size, config.layer_norm_eps, bias=True)
