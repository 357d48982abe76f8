"""Llama, whose decoder most families share: RMSNorm, RoPE, GQA and a gated MLP."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from operator import methodcaller

from torch import Tensor

from lorabay.layers.attention import Attention, TokenMixer
from lorabay.layers.decoder_layers import DecoderLayer, PreNormLayer
from lorabay.layers.kv_cache import AttentionSpec
from lorabay.layers.mlp import MLP, FeedForward
from lorabay.layers.moe import SparseMoE
from lorabay.layers.qk_norm import QkNorms, QkTransform
from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.experts import ExpertsLoader
from lorabay.model_loader.hf_config import HFConfig, read_activation, require, unsupported
from lorabay.model_loader.quantization.base import WeightRole
from lorabay.models.builder import BuildModel, ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.models.rope_config import read_rotary
from lorabay.ops import Activation, AttentionConfig, Norm
from lorabay.utils.errors import StartupError

FULL, SLIDING = "full_attention", "sliding_attention"
VISION = ("vision_tower.", "multi_modal_projector.")


def pre_norm_block(parts: "LayerBuilder") -> DecoderLayer:
    return PreNormLayer(
        attention_norm=parts.norm("input_layernorm"),
        attention=parts.traits.attention(parts),
        mlp_norm=parts.norm("post_attention_layernorm"),
        mlp=parts.traits.mlp(parts),
        residual_multiplier=parts.traits.residual_multiplier,
    )


def head_norms(parts: "LayerBuilder") -> QkTransform:
    head_dim = parts.whole.heads.head_dim
    return QkNorms(
        parts.norm("self_attn.q_norm", head_dim), parts.norm("self_attn.k_norm", head_dim)
    )


@dataclass(frozen=True)
class DecoderSpec:
    """How a family departs from the plainest Llama."""

    block: Callable[["LayerBuilder"], DecoderLayer] = pre_norm_block
    # The parts of that block.
    attention: Callable[["LayerBuilder"], TokenMixer] = methodcaller("attention")
    mlp: Callable[["LayerBuilder"], FeedForward] = methodcaller("mlp")
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    activation_key: str = "hidden_act"
    activation: Activation | None = None  # where no field of the config names it
    is_saved_fused: bool = False  # as qkv_proj and gate_up_proj
    qk_transform: Callable[["LayerBuilder"], QkTransform] | None = None
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    token_aliases: Mapping[int, int] | None = None  # as in `Ops.embed`
    residual_multiplier: float = 1.0
    score_scale: float | None = None
    score_cap: float | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None
    rotates_part: bool = False
    image_axes: Callable[[HFConfig, int], Tensor] | None = None  # for a number of frequencies
    layer_type: str = FULL  # of every layer, where the config has no `layer_types`
    has_rotary_by_layer_type: bool = False
    heads_by_layer_type: Mapping[str, ConfigDict] = field(
        default_factory=dict
    )  # fields of the config
    layers_without_rotary: Collection[int] = ()
    prefix: str = "model"
    unused_modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class LayerBuilder:
    """Makes the modules of one block."""

    make: ModelBuilder
    config: HFConfig
    traits: DecoderSpec
    index: int
    whole: AttentionSpec  # of all shards together
    activation: Activation

    @property
    def name(self) -> str:
        return f"{self.traits.prefix}.layers.{self.index}"

    def norm(self, name: str, size: int | None = None, is_split: bool = False) -> Norm:
        return _norm(self.make, self.config, self.traits, f"{self.name}.{name}", size, is_split)

    def attention(self, q: int = 1, k: int = 1, v: int = 1) -> Attention:
        """Each projection has that many outputs for each of its heads' features, or is absent."""
        make, traits, whole = self.make, self.traits, self.whole.heads
        q_size, kv_size = whole.num_heads * whole.head_dim, whole.num_kv_heads * whole.head_dim
        sizes = {"q": q * q_size, "k": k * kv_size, "v": v * kv_size}
        qkv = self._fused("self_attn", "qkv", {name: size for name, size in sizes.items() if size})
        o_proj, hidden_size = f"{self.name}.self_attn.o_proj", self.config.hidden_size
        return Attention(
            cache_spec=replace(self.whole, heads=make.heads(whole)),
            qkv_proj=make.column_parallel(hidden_size, qkv, traits.qkv_bias),
            o_proj=make.row_parallel(o_proj, q_size, hidden_size, traits.out_bias),
            qk_transform=traits.qk_transform(self) if traits.qk_transform else None,
        )

    def mlp(self, module: str = "mlp", intermediate_size: int | None = None) -> MLP:
        hidden_size, size = (
            self.config.hidden_size,
            intermediate_size or self.config.intermediate_size,
        )
        up = self._fused(module, "gate_up", {"gate": size, "up": size})
        down, bias = f"{self.name}.{module}.down_proj", self.traits.mlp_bias
        return MLP(
            up_proj=self.make.column_parallel(hidden_size, up, bias),
            activation=self.activation,
            down_proj=self.make.row_parallel(down, size, hidden_size, bias),
        )

    def moe(
        self,
        *,
        count: int,
        top_k: int,
        intermediate_size: int,
        renormalize: bool = True,
        router: str = "mlp.gate",
        router_role: WeightRole = "sensitive",
        experts: str = "mlp.experts",
        **layout: bool,
    ) -> SparseMoE:
        """`layout` has the other fields of `ExpertsLoader`."""
        if not 0 < top_k <= count:
            raise StartupError(f"the model's config.json gives a token {top_k} of {count} experts")
        make, hidden_size = self.make, self.config.hidden_size
        saved = ExpertsLoader(
            name=f"{self.name}.{experts}",
            count=count,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            **layout,
        )
        return SparseMoE(
            router=make.replicated(
                f"{self.name}.{router}", hidden_size, count, saved.has_bias, router_role
            ),
            experts=make.experts(saved, self.activation, top_k, renormalize),
            group=make.group,
        )

    def _fused(self, module: str, whole: str, sections: dict[str, int]) -> dict[str, list[int]]:
        if self.traits.is_saved_fused:
            return {f"{self.name}.{module}.{whole}_proj": list(sections.values())}
        return {f"{self.name}.{module}.{name}_proj": [size] for name, size in sections.items()}


def describe_decoder(config: HFConfig, traits: DecoderSpec) -> BuildModel:
    require(config, "per_layer_config", {})
    count = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [traits.layer_type] * count
    if len(kinds) != count or set(kinds) - {FULL, SLIDING}:
        raise unsupported("layer_types", kinds)
    by_kind = {kind: _cache_spec(config, traits, kind) for kind in sorted(set(kinds))}
    first = next(iter(by_kind.values())).rotary  # that of full attention, if there is any
    assert first
    if not traits.has_rotary_by_layer_type:  # then all share one table
        by_kind = {kind: replace(spec, rotary=first) for kind, spec in by_kind.items()}
    specs = [by_kind[kind] for kind in kinds]
    for index in set(traits.layers_without_rotary).intersection(range(count)):
        specs[index] = replace(specs[index], rotary=None)
    activation = traits.activation or read_activation(config, traits.activation_key)
    return partial(_build, config, traits, specs, activation, first.context_length)


def _cache_spec(config: HFConfig, traits: DecoderSpec, kind: str) -> AttentionSpec:
    config = HFConfig(**vars(config) | traits.heads_by_layer_type.get(kind, {}))
    num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
    if num_heads % num_kv_heads:
        raise StartupError(
            f"num_key_value_heads = {num_kv_heads} does not divide the {num_heads} heads"
        )
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    rotary = read_rotary(config, head_dim, kind if traits.has_rotary_by_layer_type else None)
    if 2 * len(rotary.frequencies) != head_dim and not traits.rotates_part:
        raise StartupError("partial_rotary_factor in the model's config.json is not supported")
    if traits.image_axes:
        rotary = replace(rotary, axes=traits.image_axes(config, len(rotary.frequencies)))
    scale = head_dim**-0.5 if traits.score_scale is None else traits.score_scale
    window = getattr(config, "sliding_window", None) if kind == SLIDING else None
    return AttentionSpec(
        AttentionConfig(num_heads, num_kv_heads, head_dim, scale, window, traits.score_cap), rotary
    )


def _build(
    config: HFConfig,
    traits: DecoderSpec,
    specs: list[AttentionSpec],
    activation: Activation,
    context_length: int,
    make: ModelBuilder,
) -> Decoder:
    make.heads(specs[0].heads)  # of all that shards may fail to divide, these are named first
    prefix, embedding = traits.prefix, f"{traits.prefix}.embed_tokens"
    is_tied = config.tie_word_embeddings and make.tie(embedding, "lm_head")
    shape, scale = (config.vocab_size, config.hidden_size), traits.embedding_scale
    tokens = make.embedding(embedding, *shape, scale=scale, aliases=traits.token_aliases)
    return Decoder(
        embed_tokens=tokens,
        layers=[
            traits.block(LayerBuilder(make, config, traits, index, spec, activation))
            for index, spec in enumerate(specs)
        ],
        norm=_norm(make, config, traits, f"{prefix}.norm"),
        lm_head=(head := make.head("lm_head", tokens, is_tied)),
        target_modules=make.target_modules(tokens, head, traits.unused_modules),
        context_length=context_length,
        logit_scale=traits.logit_scale,
        logit_cap=traits.logit_cap,
    )


def _norm(
    make: ModelBuilder,
    config: HFConfig,
    traits: DecoderSpec,
    name: str,
    size: int | None = None,
    is_split: bool = False,
) -> Norm:
    size = size or config.hidden_size
    return make.norm(
        name, "rms", size, config.rms_norm_eps, offset=traits.norm_offset, is_split=is_split
    )


def describe(config: HFConfig) -> BuildModel:
    return describe_decoder(config, _traits(config))


def describe_smolvlm(config: HFConfig) -> BuildModel:
    """The head belongs to the outer model, which decides on tying."""
    require(text := config.text_config, "model_type", "llama")
    text.tie_word_embeddings = config.tie_word_embeddings
    idle = "vision_model.", "connector."
    return describe_decoder(
        text, replace(_traits(text), prefix="model.text_model", unused_modules=idle)
    )


def _traits(config: HFConfig) -> DecoderSpec:
    require(config, "layer_types", [FULL] * config.num_hidden_layers)
    bias = config.attention_bias
    return DecoderSpec(qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)
