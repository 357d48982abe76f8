"""The design that most families share: RMSNorm, rotary positions, grouped heads, a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lorabay.errors import StartError
from lorabay.models.builder import Builder
from lorabay.models.config import Config
from lorabay.models.decoder import Attention, Decoder, Mlp
from lorabay.models.rotary import read_rotary
from lorabay.ops import Activation, Heads, Norm

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Traits:
    """How a family departs from the plainest Llama."""

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    activation: Activation = "silu"
    is_saved_fused: bool = False  # as qkv_proj and gate_up_proj
    has_head_norms: bool = False
    has_out_norms: bool = False
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    score_scale: float | None = None
    score_cap: float | None = None
    logit_cap: float | None = None
    rotates_part: bool = False
    is_sliding: Callable[[int], bool] = lambda layer: False  # where `layer_types` does not say
    sliding_rotary: Config | None = None  # if those layers have their own
    prefix: str = "model"


def build(config: Config, make: Builder, traits: Traits) -> Decoder:
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"]
    keys = config.get("num_key_value_heads", queries)
    size = config.get("head_dim", width // queries)
    epsilon = config.get("rms_norm_eps", 1e-6)
    if queries % keys:
        raise StartError(f"num_key_value_heads = {keys} does not divide the {queries} heads")

    rotary = read_rotary(config, size)
    if 2 * len(rotary.frequencies) != size and not traits.rotates_part:
        raise StartError("partial_rotary_factor in the model's config.json is not supported")
    positions = min(rotary.context_length, make.longest)
    scale = traits.score_scale or size**-0.5
    whole = Heads(queries, keys, size, scale, rotary.table(positions), cap=traits.score_cap)
    full = sliding = make.heads(whole)
    if traits.sliding_rotary:
        table = read_rotary(traits.sliding_rotary, size).table(positions)
        sliding = make.heads(replace(whole, rotary=table))
    heads = {FULL: full, SLIDING: replace(sliding, window=config.get("sliding_window"))}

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
            traits.activation,
            make.fan_in(f"{layer}.mlp.down_proj", inner, width, traits.mlp_bias),
            norm(f"{layer}.post_feedforward_layernorm") if traits.has_out_norms else None,
        )

    prefix, count = traits.prefix, config["vocab_size"]
    tokens = make.embedding(f"{prefix}.embed_tokens", count, width, scale=traits.embedding_scale)
    layers = {f"{prefix}.layers.{i}": kind for i, kind in enumerate(_kinds(config, traits))}
    return Decoder(
        tokens=tokens,
        positions=None,
        blocks=[(attention(layer, kind), mlp(layer)) for layer, kind in layers.items()],
        norm=norm(f"{prefix}.norm"),
        head=make.head("lm_head", tokens, config.get("tie_word_embeddings", False)),
        context_length=rotary.context_length,
        sites=make.sites,
        rank=make.rank,
        logit_cap=traits.logit_cap,
    )


def _kinds(config: Config, traits: Traits) -> list[str]:
    count = config["num_hidden_layers"]
    usual = [SLIDING if traits.is_sliding(layer) else FULL for layer in range(count)]
    kinds: list[str] = config.get("layer_types", usual)
    if len(kinds) != count or set(kinds) - {FULL, SLIDING}:
        raise StartError(f"layer_types = {kinds} in the model's config.json is not supported")
    return kinds
