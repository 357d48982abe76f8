from lorabay.models.builder import Builder
from lorabay.models.config import Config
from lorabay.models.decoder import Attention, Decoder, Mlp
from lorabay.ops import Heads, Norm

_CONV1D = {"bias": True, "transposed": True}


def build(config: Config, make: Builder) -> Decoder:
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    width, count, context_length = config["n_embd"], config["n_head"], config["n_positions"]
    inner, size = config.get("n_inner", 4 * width), width // count
    scale = size**-0.5 if config.get("scale_attn_weights", True) else 1.0
    heads = make.heads(Heads(count, count, size, scale, rotary=None))

    def norm(name: str) -> Norm:
        return make.norm(name, width, config.get("layer_norm_epsilon", 1e-5), bias=True)

    def block(layer: str) -> tuple[Attention, Mlp]:
        attention = Attention(
            norm(f"{layer}.ln_1"),
            make.fan_out(width, {f"{layer}.attn.c_attn": [width] * 3}, **_CONV1D),
            heads,
            make.fan_in(f"{layer}.attn.c_proj", width, width, **_CONV1D),
        )
        mlp = Mlp(
            norm(f"{layer}.ln_2"),
            make.fan_out(width, {f"{layer}.mlp.c_fc": [inner]}, **_CONV1D),
            "gelu_tanh",
            make.fan_in(f"{layer}.mlp.c_proj", inner, width, **_CONV1D),
        )
        return attention, mlp

    tokens = make.embedding("transformer.wte", config["vocab_size"], width)
    return Decoder(
        tokens=tokens,
        positions=make.embedding("transformer.wpe", context_length, width, by_position=True),
        blocks=[block(f"transformer.h.{index}") for index in range(config["n_layer"])],
        norm=norm("transformer.ln_f"),
        head=make.head("lm_head", tokens, config.get("tie_word_embeddings", True)),
        context_length=context_length,
        sites=make.sites,
        rank=make.rank,
    )
