from lorabay.models import modern
from lorabay.models.blocks import Block, PostNormBlock
from lorabay.models.builder import Build
from lorabay.models.config import Config
from lorabay.models.queries import QkNorms, QkTransform, SplitQkNorms


def describe(config: Config) -> Build:
    traits = modern.Traits(
        block=_block,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_transform=_norms_over_all_heads,
        has_rotary_by_layer_type=True,
    )
    return modern.describe(config, traits)


def _block(parts: modern.Parts) -> Block:
    return PostNormBlock(
        attention=parts.attention(),
        post_attention_norm=parts.norm("post_attention_layernorm"),
        mlp=parts.mlp(),
        post_mlp_norm=parts.norm("post_feedforward_layernorm"),
    )


def _norms_over_all_heads(parts: modern.Parts) -> QkTransform:
    heads, group = parts.whole.heads, parts.make.group
    own = QkNorms(
        parts.norm("self_attn.q_norm", heads.num_heads * heads.head_dim, is_split=True),
        parts.norm("self_attn.k_norm", heads.num_kv_heads * heads.head_dim, is_split=True),
    )
    return own if group.size == 1 else SplitQkNorms(own, group)
