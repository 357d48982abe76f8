"""Gemma 4. Its sizes differ in which of the parts in `layers.py` they have."""

from dataclasses import replace
from functools import partial

import torch

from lorabay.layers.attention import Attention
from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.hf_config import HFConfig, require, unsupported
from lorabay.models import llama
from lorabay.models.builder import BuildModel, ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.models.gemma4 import layers

_TOWERS = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder.")
# The "unified" models have no such fields.
_ABSENT = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}


def describe(
    config: HFConfig, prefix: str = "model", aliases: dict[int, int] | None = None
) -> BuildModel:
    require(config, "use_bidirectional_attention", "vision")
    if config.model_type == "gemma4_unified_text":
        config = HFConfig(**vars(config) | _ABSENT)
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input < config.vocab_size:
        raise unsupported("vocab_size_per_layer_input", config.vocab_size_per_layer_input)
    kv_layers = _kv_layers(config)
    # Earlier releases of transformers had these modules in every layer, and never called them.
    unused = tuple(
        f"layers.{index}.self_attn.{name}"
        for index, source in enumerate(kv_layers)
        for name in ("k_proj", "v_proj", "k_norm")
        if source != index
    )
    traits = llama.DecoderSpec(
        block=partial(_block, kv_layers),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        activation_key="hidden_activation",
        embedding_scale=config.hidden_size**0.5,
        token_aliases=aliases,
        score_scale=1.0,
        logit_cap=config.final_logit_softcapping,
        has_rotary_by_layer_type=True,
        heads_by_layer_type=_heads_by_layer_type(config),
        prefix=prefix,
        unused_modules=_TOWERS + unused,
    )
    build = llama.describe_decoder(HFConfig(**vars(config) | {"per_layer_config": None}), traits)
    return partial(_build, config, traits, build, kv_layers)


def describe_without_vision(config: HFConfig) -> BuildModel:
    """The outer model has the head, and embeds its placeholders for media as padding."""
    text = config.text_config
    text.tie_word_embeddings = config.tie_word_embeddings
    placeholders = {config.image_token_id, config.video_token_id, config.audio_token_id} - {None}
    if text.pad_token_id not in range(text.vocab_size):
        raise unsupported("pad_token_id", text.pad_token_id)
    return describe(text, "model.language_model", dict.fromkeys(placeholders, text.pad_token_id))


def _kv_layers(config: HFConfig) -> list[int]:
    """The last layers read the keys and values of the last one of their kind that has its own."""
    kinds, own = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    last = {kind: index for index, kind in enumerate(kinds) if index < own}
    if last.keys() != set(kinds):
        raise unsupported("num_kv_shared_layers", config.num_kv_shared_layers)
    return [index if index < own else last[kind] for index, kind in enumerate(kinds)]


def _heads_by_layer_type(config: HFConfig) -> dict[str, ConfigDict]:
    given = getattr(config, "per_layer_config", None) or {}
    by_layer, by_kind = (
        {int(layer): fields for layer, fields in given.items()},
        dict[str, ConfigDict](),
    )
    for index, kind in enumerate(config.layer_types):
        own = by_layer.get(index, {})
        if by_kind.setdefault(kind, own) != own or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise unsupported("per_layer_config", given)
    return by_kind


def _build(
    config: HFConfig,
    traits: llama.DecoderSpec,
    build: BuildModel,
    kv_layers: list[int],
    make: ModelBuilder,
) -> Decoder:
    embedding, prefix = None, traits.prefix
    if size := config.hidden_size_per_layer_input:
        width, hidden_size = config.num_hidden_layers * size, config.hidden_size
        embedding = layers.PerLayerEmbedding(
            embed_tokens=make.embedding(
                f"{prefix}.embed_tokens_per_layer",
                config.vocab_size_per_layer_input,
                width,
                scale=size**0.5,
                aliases=traits.token_aliases,
            ),
            projection=make.replicated(f"{prefix}.per_layer_model_projection", hidden_size, width),
            norm=make.norm(f"{prefix}.per_layer_projection_norm", "rms", size, config.rms_norm_eps),
        )
    decoder = build(make)
    decoder = replace(
        decoder, target_modules=replace(decoder.target_modules, can_add_tokens=not embedding)
    )
    return layers.Gemma4Decoder(**vars(decoder), per_layer_embedding=embedding, kv_layers=kv_layers)


def _block(kv_layers: list[int], parts: llama.LayerBuilder) -> layers.Gemma4DecoderLayer:
    config, is_shared = parts.config, kv_layers[parts.index] != parts.index
    factor = 2 if is_shared and config.use_double_wide_mlp else 1
    return layers.Gemma4DecoderLayer(
        attention_norm=parts.norm("input_layernorm"),
        attention=_attention(parts, is_shared),
        post_attention_norm=parts.norm("post_attention_layernorm"),
        mlp_norm=parts.norm("pre_feedforward_layernorm"),
        mlp=parts.mlp(intermediate_size=factor * config.intermediate_size),
        moe=_moe(parts) if config.enable_moe_block else None,
        post_mlp_norm=parts.norm("post_feedforward_layernorm"),
        per_layer_input=_per_layer_input(parts) if config.hidden_size_per_layer_input else None,
        layer_scalar=parts.make.parameter(f"{parts.name}.layer_scalar", (1,)).item(),
    )


def _attention(parts: llama.LayerBuilder, is_shared: bool) -> Attention:
    make, config, head_dim = parts.make, parts.config, parts.whole.heads.head_dim
    norms = [parts.norm("self_attn.q_norm", head_dim)]
    if is_shared:
        return replace(parts.attention(k=0, v=0), qk_transform=layers.HeadNorms(norms))
    v_norm = f"{parts.name}.self_attn.v_norm", torch.ones(head_dim), config.rms_norm_eps
    norms += parts.norm("self_attn.k_norm", head_dim), make.fixed_norm(*v_norm)
    if not (config.attention_k_eq_v and config.layer_types[parts.index] == llama.FULL):
        return replace(parts.attention(), qk_transform=layers.HeadNorms(norms))
    queries, keys = (attention := parts.attention(v=0)).qkv_proj.parts
    columns = torch.cat([torch.arange(keys.end), torch.arange(queries.end, keys.end)])
    return replace(
        attention, qk_transform=layers.HeadNorms(norms), qkv_columns=make.constant(columns)
    )


def _moe(parts: llama.LayerBuilder) -> layers.ParallelMoe:
    make, config, router = parts.make, parts.config, f"{parts.name}.router"
    scale = make.parameter(f"{router}.scale", (config.hidden_size,)) * config.hidden_size**-0.5
    scales = make.constant(make.parameter(f"{router}.per_expert_scale", (config.num_experts,)))
    moe = parts.moe(
        count=config.num_experts,
        top_k=config.top_k_experts,
        intermediate_size=config.moe_intermediate_size,
        router="router.proj",
        router_role="auxiliary",
        experts="experts",
    )
    return layers.ParallelMoe(
        post_mlp_norm=parts.norm("post_feedforward_layernorm_1"),
        router_norm=make.fixed_norm(f"{router}.norm", scale, config.rms_norm_eps),
        moe_norm=parts.norm("pre_feedforward_layernorm_2"),
        moe=replace(moe, experts=replace(moe.experts, scales=scales)),
        post_moe_norm=parts.norm("post_feedforward_layernorm_2"),
    )


def _per_layer_input(parts: llama.LayerBuilder) -> layers.PerLayerInput:
    make, hidden_size, size = (
        parts.make,
        parts.config.hidden_size,
        parts.config.hidden_size_per_layer_input,
    )
    return layers.PerLayerInput(
        columns=make.constant(parts.index * size + torch.arange(size)),
        gate=make.replicated(f"{parts.name}.per_layer_input_gate", hidden_size, size),
        activation=parts.activation,
        projection=make.replicated(f"{parts.name}.per_layer_projection", size, hidden_size),
        norm=parts.norm("post_per_layer_input_norm"),
    )
