import torch
from torch import Tensor

from lorabay.models.builder import Builder
from lorabay.models.checkpoint import Config
from lorabay.models.decoder import Block, Decoder
from lorabay.ops import Heads


def build(config: Config, make: Builder) -> Decoder:
    config.require("hidden_act", "silu")
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"]
    keys = config.get("num_key_value_heads", queries)
    size = config.get("head_dim", width // queries)
    context_length = config.get("max_position_embeddings", 2048)
    epsilon = config.get("rms_norm_eps", 1e-6)
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    heads = Heads(queries, keys, size, size**-0.5, _rotary(config, size, context_length))

    def block(layer: str) -> Block:
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        counts = {"q": queries, "k": keys, "v": keys}
        qkv = {f"{attention}.{name}_proj": count * size for name, count in counts.items()}
        return Block(
            make.norm(f"{layer}.input_layernorm", width, epsilon),
            make.linear(width, qkv, attention_bias),
            make.linear(queries * size, {f"{attention}.o_proj": width}, attention_bias),
            make.norm(f"{layer}.post_attention_layernorm", width, epsilon),
            make.linear(width, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, mlp_bias),
            make.linear(inner, {f"{mlp}.down_proj": width}, mlp_bias),
        )

    tokens = make.embedding("model.embed_tokens", config["vocab_size"], width)
    return Decoder(
        tokens=tokens,
        positions=None,
        blocks=[block(f"model.layers.{index}") for index in range(config["num_hidden_layers"])],
        norm=make.norm("model.norm", width, epsilon),
        head=make.head("lm_head", tokens, config.get("tie_word_embeddings", False)),
        heads=heads,
        activation="silu",
        gated=True,
        context_length=context_length,
        sites=make.sites,
    )


def _rotary(config: Config, size: int, positions: int) -> Tensor:
    # transformers 5 gathers in rope_parameters what earlier releases spread over the config.
    rope = Config(config | config.get("rope_parameters", {}) | config.get("rope_scaling", {}))
    rope.require("rope_type", "default")
    rope.require("type", "default")
    rope.require("partial_rotary_factor", 1.0)
    frequencies = 1.0 / rope.get("rope_theta", 10000.0) ** (torch.arange(0, size, 2) / size)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
