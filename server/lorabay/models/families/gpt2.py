from functools import partial

from lorabay.models.builder import Build, Builder
from lorabay.models.config import Config, read_activation, require
from lorabay.models.decoder import Attention, Decoder, Mlp
from lorabay.ops import Activation, Heads, Norm

_CONV1D = {"bias": True, "transposed": True}


def describe(config: Config) -> Build:
    require(config, "add_cross_attention", False)
    return partial(_build, config, read_activation(config, "activation_function"))


def _build(config: Config, activation: Activation, make: Builder) -> Decoder:
    width, count, context_length = config.n_embd, config.n_head, config.n_positions
    inner, size = config.n_inner or 4 * width, width // count
    scale = size**-0.5 if config.scale_attn_weights else 1.0

    def norm(name: str) -> Norm:
        return make.norm(name, width, config.layer_norm_epsilon, bias=True)

    def block(index: int) -> tuple[Attention, Mlp]:
        layer = f"transformer.h.{index}"
        divisor = index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        heads = make.heads(Heads(count, count, size, scale / divisor, rotary=None))
        attention = Attention(
            norm(f"{layer}.ln_1"),
            make.fan_out(width, {f"{layer}.attn.c_attn": [width] * 3}, **_CONV1D),
            heads,
            make.fan_in(f"{layer}.attn.c_proj", width, width, **_CONV1D),
        )
        mlp = Mlp(
            norm(f"{layer}.ln_2"),
            make.fan_out(width, {f"{layer}.mlp.c_fc": [inner]}, **_CONV1D),
            activation,
            make.fan_in(f"{layer}.mlp.c_proj", inner, width, **_CONV1D),
        )
        return attention, mlp

    is_tied = config.tie_word_embeddings and make.tie("transformer.wte", "lm_head")
    tokens = make.embedding("transformer.wte", config.vocab_size, width)
    return Decoder(
        tokens=tokens,
        positions=make.embedding("transformer.wpe", context_length, width, by_position=True),
        blocks=[block(index) for index in range(config.n_layer)],
        norm=norm("transformer.ln_f"),
        head=make.head("lm_head", tokens, is_tied),
        context_length=context_length,
        sites=make.sites,
        rank=make.rank,
    )
