from lorabay.layers.decoder_layers import DecoderLayer, PostNormLayer
from lorabay.layers.qk_norm import QkNorms, QkTransform, SplitQkNorms
from lorabay.model_loader.hf_config import HFConfig
from lorabay.models import llama
from lorabay.models.builder import BuildModel


def describe(config: HFConfig) -> BuildModel:
    traits = llama.DecoderSpec(
        block=_block,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_transform=_norms_over_all_heads,
        has_rotary_by_layer_type=True,
    )
    return llama.describe_decoder(config, traits)


def _block(parts: llama.LayerBuilder) -> DecoderLayer:
    return PostNormLayer(
        attention=parts.attention(),
        post_attention_norm=parts.norm("post_attention_layernorm"),
        mlp=parts.mlp(),
        post_mlp_norm=parts.norm("post_feedforward_layernorm"),
    )


def _norms_over_all_heads(parts: llama.LayerBuilder) -> QkTransform:
    heads, group = parts.whole.heads, parts.make.group
    own = QkNorms(
        parts.norm("self_attn.q_norm", heads.num_heads * heads.head_dim, is_split=True),
        parts.norm("self_attn.k_norm", heads.num_kv_heads * heads.head_dim, is_split=True),
    )
    return own if group.size == 1 else SplitQkNorms(own, group)
