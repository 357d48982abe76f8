from lorabay.models.builder import Builder
from lorabay.models.checkpoint import Config
from lorabay.models.decoder import Block, Decoder
from lorabay.models.layers import Linear, Norm
from lorabay.ops import Heads


def build(config: Config, make: Builder) -> Decoder:
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    width, count, context_length = config["n_embd"], config["n_head"], config["n_positions"]
    inner, size = config.get("n_inner", 4 * width), width // count
    scale = size**-0.5 if config.get("scale_attn_weights", True) else 1.0

    def norm(name: str) -> Norm:
        return make.norm(name, width, config.get("layer_norm_epsilon", 1e-5), bias=True)

    def linear(name: str, inputs: int, outputs: int) -> Linear:
        return make.linear(inputs, {name: outputs}, bias=True, transposed=True)

    def block(layer: str) -> Block:
        return Block(
            norm(f"{layer}.ln_1"),
            linear(f"{layer}.attn.c_attn", width, 3 * width),
            linear(f"{layer}.attn.c_proj", width, width),
            norm(f"{layer}.ln_2"),
            linear(f"{layer}.mlp.c_fc", width, inner),
            linear(f"{layer}.mlp.c_proj", inner, width),
        )

    tokens = make.embedding("transformer.wte", config["vocab_size"], width)
    return Decoder(
        tokens=tokens,
        positions=make.embedding("transformer.wpe", context_length, width, by_position=True),
        blocks=[block(f"transformer.h.{index}") for index in range(config["n_layer"])],
        norm=norm("transformer.ln_f"),
        head=make.head("lm_head", tokens, config.get("tie_word_embeddings", True)),
        heads=Heads(count, count, size, scale, rotary=None),
        activation="gelu_tanh",
        gated=False,
        context_length=context_length,
        sites=make.sites,
    )
