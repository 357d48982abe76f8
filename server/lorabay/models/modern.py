"""The design that most families share: RMSNorm, rotary positions, grouped heads, a gated MLP."""

from dataclasses import dataclass, replace
from functools import partial

from lorabay.errors import StartError
from lorabay.models.builder import Build, Builder
from lorabay.models.config import Config, read_activation, unsupported
from lorabay.models.decoder import Attention, Decoder, Mlp
from lorabay.models.rotary import Rotary, read_rotary
from lorabay.ops import Activation, Heads, Norm

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Traits:
    """How a family departs from the plainest Llama."""

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    activation_key: str = "hidden_act"
    is_saved_fused: bool = False  # as qkv_proj and gate_up_proj
    has_head_norms: bool = False
    has_out_norms: bool = False
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    score_scale: float | None = None
    score_cap: float | None = None
    logit_cap: float | None = None
    rotates_part: bool = False
    layer_type: str = FULL  # of every layer, where the config has no `layer_types`
    has_rotary_by_layer_type: bool = False
    prefix: str = "model"
    idle_modules: tuple[str, ...] = ()


def describe(config: Config, traits: Traits) -> Build:
    queries, keys = config.num_attention_heads, config.num_key_value_heads
    if queries % keys:
        raise StartError(f"num_key_value_heads = {keys} does not divide the {queries} heads")
    count = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [traits.layer_type] * count
    if len(kinds) != count or set(kinds) - {FULL, SLIDING}:
        raise unsupported("layer_types", kinds)

    size = getattr(config, "head_dim", None) or config.hidden_size // queries
    if traits.has_rotary_by_layer_type:
        rotaries = {kind: read_rotary(config, size, kind) for kind in set(kinds)}
    else:
        rotaries = dict.fromkeys(kinds, read_rotary(config, size))
    if not traits.rotates_part and any(2 * len(r.frequencies) != size for r in rotaries.values()):
        raise StartError("partial_rotary_factor in the model's config.json is not supported")
    heads = Heads(queries, keys, size, traits.score_scale or size**-0.5, None, cap=traits.score_cap)
    activation = read_activation(config, traits.activation_key)
    return partial(_build, config, traits, kinds, heads, rotaries, activation)


def _build(
    config: Config,
    traits: Traits,
    kinds: list[str],
    whole: Heads,
    rotaries: dict[str, Rotary],
    activation: Activation,
    make: Builder,
) -> Decoder:
    width, inner, epsilon = config.hidden_size, config.intermediate_size, config.rms_norm_eps
    queries, keys, size, full = whole.queries, whole.keys, whole.size, make.heads(whole)
    heads = {FULL: full, SLIDING: replace(full, window=getattr(config, "sliding_window", None))}

    def norm(name: str, length: int = width) -> Norm:
        return make.norm(name, length, epsilon, offset=traits.norm_offset)

    def fused(stem: str, whole: str, sections: dict[str, int]) -> dict[str, list[int]]:
        if traits.is_saved_fused:
            return {f"{stem}.{whole}_proj": list(sections.values())}
        return {f"{stem}.{name}_proj": [count] for name, count in sections.items()}

    def attention(layer: str, kind: str) -> Attention:
        stem = f"{layer}.self_attn"
        qkv = fused(stem, "qkv", {"q": queries * size, "k": keys * size, "v": keys * size})
        return Attention(
            norm(f"{layer}.input_layernorm"),
            make.fan_out(width, qkv, traits.qkv_bias),
            heads[kind],
            make.fan_in(f"{stem}.o_proj", queries * size, width, traits.out_bias),
            rotaries[kind],
            (norm(f"{stem}.q_norm", size), norm(f"{stem}.k_norm", size))
            if traits.has_head_norms
            else None,
            norm(f"{layer}.post_attention_layernorm") if traits.has_out_norms else None,
        )

    def mlp(layer: str) -> Mlp:
        first_norm = "pre_feedforward" if traits.has_out_norms else "post_attention"
        up = fused(f"{layer}.mlp", "gate_up", {"gate": inner, "up": inner})
        return Mlp(
            norm(f"{layer}.{first_norm}_layernorm"),
            make.fan_out(width, up, traits.mlp_bias),
            activation,
            make.fan_in(f"{layer}.mlp.down_proj", inner, width, traits.mlp_bias),
            norm(f"{layer}.post_feedforward_layernorm") if traits.has_out_norms else None,
        )

    prefix, embedding = traits.prefix, f"{traits.prefix}.embed_tokens"
    is_tied = config.tie_word_embeddings and make.tie(embedding, "lm_head")
    tokens = make.embedding(embedding, config.vocab_size, width, scale=traits.embedding_scale)
    layers = {f"{prefix}.layers.{i}": kind for i, kind in enumerate(kinds)}
    return Decoder(
        tokens=tokens,
        positions=None,
        blocks=[(attention(layer, kind), mlp(layer)) for layer, kind in layers.items()],
        norm=norm(f"{prefix}.norm"),
        head=make.head("lm_head", tokens, is_tied),
        context_length=(rotaries.get(FULL) or rotaries[SLIDING]).context_length,
        sites=make.sites,
        rank=make.rank,
        logit_cap=traits.logit_cap,
        idle_modules=traits.idle_modules,
    )
