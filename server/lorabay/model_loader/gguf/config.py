"""Rebuilds a model's config.json from a GGUF file's metadata.

What the file does not record, such as Gemma's attention scale, is assumed as llama.cpp does.
"""

from collections.abc import Callable
from dataclasses import dataclass

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.gguf.metadata import Metadata
from lorabay.model_loader.gguf.parts import StoredTensors

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_RECURRENT = "linear_attention"
_DEFAULT_ROPE_THETA = 10000.0
# Maps the keys under `rope.scaling` to transformers' names.
_YARN_OPTIONS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


@dataclass(frozen=True)
class _Model:
    keys: Metadata  # those under the architecture's name
    tensors: StoredTensors
    num_layers: int

    def has(self, name: str) -> bool:
        return name in self.tensors

    def has_in_layers(self, name: str) -> bool:
        return any(self.has(f"blk.{index}.{name}") for index in range(self.num_layers))


def read_config(architecture: str, metadata: Metadata, tensors: StoredTensors) -> ConfigDict:
    """Returns the config of a native family, or refuses the architecture."""
    if architecture not in _READERS:
        raise metadata.unsupported("general.architecture", f"only {', '.join(_READERS)} are")
    keys = metadata.section(architecture)
    if keys.optional("expert_count", int):
        raise keys.unsupported("expert_count", "serve a mixture of experts from its safetensors")
    keys.require("attention.causal", True)
    num_blocks = keys.size("block_count")
    if num_blocks > len(tensors):
        raise keys.error("block_count", "is larger than the number of tensors")
    # The last blocks may predict further tokens, and do not affect the next one.
    num_layers = num_blocks - keys.get("nextn_predict_layers", int, 0)

    vocab_size, hidden_size = tensors.matrix_shape("token_embd.weight")
    keys.require("vocab_size", vocab_size)
    keys.require("embedding_length", hidden_size)
    config = {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": num_layers,
        "num_attention_heads": keys.size("attention.head_count"),
        "max_position_embeddings": keys.size("context_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
        # Or else they would get the ids of the family's first release.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    config = _READERS[architecture](_Model(keys, tensors, num_layers), config)
    keys.check_unread()
    return config


def _decoder(model: _Model, config: ConfigDict, is_rope_partial: bool = False) -> ConfigDict:
    """Adds the fields that all Llama-like families have."""
    keys = model.keys
    num_heads = config["num_attention_heads"]
    head_dim = keys.size("attention.key_length", config["hidden_size"] // num_heads)
    keys.require("attention.value_length", head_dim)
    rope = _read_rope(model)
    if is_rope_partial:
        # transformers rounds this fraction of the head down, so the half keeps it from losing one.
        rotary_dim = keys.size("rope.dimension_count", head_dim)
        rope["partial_rotary_factor"] = min((rotary_dim + 0.5) / head_dim, 1.0)
    else:
        keys.require("rope.dimension_count", head_dim)
    return config | {
        "intermediate_size": keys.size("feed_forward_length"),
        "num_key_value_heads": keys.size("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "attention_bias": model.has_in_layers("attn_output.bias"),
        "rope_parameters": rope,
    }


def _read_rope(model: _Model) -> ConfigDict:
    """Returns the `rope_parameters` of the layers with full attention."""
    scaling = model.keys.section("rope.scaling")
    scaling.ignore("finetuned", "original_context_length")
    rope_type = scaling.get("type", str, "none")
    rope: ConfigDict = {"rope_theta": model.keys.get("rope.freq_base", float, _DEFAULT_ROPE_THETA)}
    if model.has("rope_factors_long.weight") and rope_type in ("none", "longrope"):
        return rope | {
            "rope_type": "longrope",
            "long_factor": model.tensors.take_vector("rope_factors_long.weight"),
            "short_factor": model.tensors.take_vector("rope_factors_short.weight"),
            "attention_factor": scaling.get("attn_factor", float, 1.0),
            "original_max_position_embeddings": scaling.size("original_context_length"),
        }
    if rope_type == "linear":
        return rope | {"rope_type": "linear", "factor": scaling.get("factor", float)}
    if rope_type == "yarn":
        return rope | _read_yarn(scaling)
    if rope_type != "none":
        raise scaling.unsupported("type")
    if model.has("rope_freqs.weight"):  # all that is left of Llama 3's or Gemma 4's scaling
        rope["frequency_divisors"] = model.tensors.take_vector("rope_freqs.weight")
    return rope | {"rope_type": "default"}


def _read_yarn(scaling: Metadata) -> ConfigDict:
    scaling.require("yarn_ext_factor", 1.0)
    yarn = {
        "rope_type": "yarn",
        "factor": scaling.get("factor", float),
        "original_max_position_embeddings": scaling.size("original_context_length"),
        "truncate": scaling.get("yarn_truncate", bool, True),
    }
    yarn |= {name: scaling.get(key, float) for key, name in _YARN_OPTIONS.items() if key in scaling}
    if mscale_all_dim := scaling.optional("yarn_log_multiplier", float):
        yarn |= {"mscale": 1.0, "mscale_all_dim": mscale_all_dim}
    return yarn


def _read_layer_flags(model: _Model, key: str, period: int) -> list[bool]:
    """Reads a flag for each layer. By default it is false only for the last of each period."""
    keys = model.keys
    if keys.is_array(key):
        flags = keys.array(key, bool, keys.size("block_count"))
        return flags[: model.num_layers]
    period = keys.size(key, period)
    return [(index + 1) % period != 0 for index in range(model.num_layers)]


def _read_windows(model: _Model, period: int, default_window: int = 0) -> ConfigDict:
    window = model.keys.get("attention.sliding_window", int, default_window)
    flags = _read_layer_flags(model, "attention.sliding_window_pattern", period)
    layer_types = [_SLIDING if window and is_sliding else _FULL for is_sliding in flags]
    return {"sliding_window": window or None, "layer_types": layer_types}


def _rope_by_layer_type(model: _Model, full: ConfigDict, sliding_theta: float) -> ConfigDict:
    """Gives sliding layers their own RoPE, which is never scaled."""
    theta = model.keys.get("rope.freq_base_swa", float, sliding_theta)
    sliding = {"rope_type": "default", "rope_theta": theta}
    return {"rope_parameters": {_FULL: full, _SLIDING: sliding}}


def _in_multimodal(model_type: str, text_config: ConfigDict) -> ConfigDict:
    """Names the family that lets an adapter have weights for the vision tower too."""
    tying = {"tie_word_embeddings": text_config["tie_word_embeddings"]}
    return {"model_type": model_type, "text_config": text_config, **tying}


def _llama(model: _Model, config: ConfigDict) -> ConfigDict:
    mlp_bias = model.has_in_layers("ffn_down.bias")
    return _decoder(model, config) | {"model_type": "llama", "mlp_bias": mlp_bias}


def _mistral3(model: _Model, config: ConfigDict) -> ConfigDict:
    config = _decoder(model, config) | {"model_type": "mistral", "sliding_window": None}
    if (beta := model.keys.optional("attention.temperature_scale", float)) is not None:
        config["model_type"] = "ministral3"
        config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return _in_multimodal("mistral3", config)


def _smollm3(model: _Model, config: ConfigDict) -> ConfigDict:
    has_rope = _read_layer_flags(model, "attention.rope_pattern", period=4)
    fields = {"model_type": "smollm3", "no_rope_layers": list(map(int, has_rope))}
    return _llama(model, config) | fields


def _granite(model: _Model, config: ConfigDict) -> ConfigDict:
    keys = model.keys
    _check_granite_attention_layers(model)
    config = _llama(model, config)
    config |= {
        "attention_multiplier": keys.get("attention.scale", float, config["head_dim"] ** -0.5),
        "embedding_multiplier": keys.get("embedding_scale", float, 1.0),
        "residual_multiplier": keys.get("residual_scale", float, 1.0),
        "logits_scaling": keys.get("logit_scale", float),
    }
    if "ssm.conv_kernel" in keys:
        return _with_granite4(model, config)
    keys.require("rope.scaling.finetuned", True)
    return config | {"model_type": "granite"}


def _check_granite_attention_layers(model: _Model) -> None:
    """Refuses a Granite 4 whose attention layers the converter took for Mamba layers.

    Such a file has unpermuted query and key rows, and says that the model has no RoPE."""
    key = "attention.head_count_kv"
    if not model.keys.is_array(key):
        return
    for index, num_kv_heads in enumerate(model.keys.array(key, int)):
        if not num_kv_heads and model.has(f"blk.{index}.attn_q.weight"):
            raise model.keys.error(
                key,
                f"is 0 for layer {index}, which has attention weights. llama.cpp's converter "
                "mislabels Granite 4's layers if it runs with transformers 5; convert the model "
                "with transformers 4, or serve its safetensors",
            )


def _with_granite4(model: _Model, config: ConfigDict) -> ConfigDict:
    """Granite 4's files describe Mamba-2, even if every layer has attention."""
    keys = model.keys
    keys.ignore("expert_shared_count")
    kv_heads = keys.array("attention.head_count_kv", int, model.num_layers)
    has_rope = keys.get("rope.scaling.finetuned", bool, True)  # llama.cpp uses the key for this
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": [_FULL if count else _RECURRENT for count in kv_heads],
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_d_state": keys.size("ssm.state_size"),
        "mamba_n_groups": keys.size("ssm.group_count"),
        "mamba_n_heads": keys.size("ssm.time_step_rank"),
        "mamba_expand": keys.size("ssm.inner_size") // config["hidden_size"],
        "mamba_conv_bias": model.has_in_layers("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has_in_layers("ssm_in.bias"),
    }


def _qwen2(model: _Model, config: ConfigDict) -> ConfigDict:
    return _decoder(model, config) | {"model_type": "qwen2"}


def _qwen3(model: _Model, config: ConfigDict) -> ConfigDict:
    return _decoder(model, config) | {"model_type": "qwen3"}


def _with_mrope(model: _Model, config: ConfigDict) -> ConfigDict:
    sections = model.keys.array("rope.dimension_sections", int, length=4)
    return config | {"rope_parameters": config["rope_parameters"] | {"mrope_section": sections[:3]}}


def _qwen2_vl(model: _Model, config: ConfigDict) -> ConfigDict:
    return _in_multimodal("qwen2_5_vl", _with_mrope(model, _decoder(model, config)))


def _qwen3_vl(model: _Model, config: ConfigDict) -> ConfigDict:
    model.keys.ignore("n_deepstack_layers")  # these take the features of images
    return _in_multimodal("qwen3_vl", _with_mrope(model, _decoder(model, config)))


def _qwen3_5(model: _Model, config: ConfigDict) -> ConfigDict:
    keys = model.keys
    period = keys.size("full_attention_interval", 4)
    is_recurrent = _read_layer_flags(model, "attention.recurrent_layers", period)
    num_value_heads = keys.size("ssm.time_step_rank")
    return _with_mrope(model, _decoder(model, config, is_rope_partial=True)) | {
        "model_type": "qwen3_5_text",
        "layer_types": [_RECURRENT if flag else _FULL for flag in is_recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": num_value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // num_value_heads,
    }


def _gemma(model: _Model, config: ConfigDict, layers_of_27b: int) -> ConfigDict:
    """Adds what Gemma 2 and Gemma 3 share. Their largest models scale attention differently."""
    config = _decoder(model, config)
    scalar = config["head_dim"]
    if model.num_layers == layers_of_27b:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    logit_cap = model.keys.optional("final_logit_softcapping", float) or None
    return config | {"query_pre_attn_scalar": scalar, "final_logit_softcapping": logit_cap}


def _gemma2(model: _Model, config: ConfigDict) -> ConfigDict:
    config = _gemma(model, config, layers_of_27b=46) | _read_windows(model, 2, default_window=4096)
    attention_cap = model.keys.get("attn_logit_softcapping", float, 50.0)
    return config | {"model_type": "gemma2", "attn_logit_softcapping": attention_cap}


def _gemma3(model: _Model, config: ConfigDict) -> ConfigDict:
    config = _gemma(model, config, layers_of_27b=62) | _read_windows(model, period=6)
    config |= _rope_by_layer_type(model, config["rope_parameters"], _DEFAULT_ROPE_THETA)
    return config | {"model_type": "gemma3_text"}


def _gemma4(model: _Model, config: ConfigDict) -> ConfigDict:
    """Gemma 4's layers differ in their heads, and in the width of their MLP."""
    keys = model.keys
    windows = _read_windows(model, period=6)
    head_dims = {}
    for layer_type, suffix in ((_FULL, ""), (_SLIDING, "_swa")):
        head_dims[layer_type] = keys.size(f"attention.key_length{suffix}")
        keys.require(f"attention.value_length{suffix}", head_dims[layer_type])
        keys.require(f"rope.dimension_count{suffix}", head_dims[layer_type])

    def per_layer(key: str) -> list[int]:
        if keys.is_array(key):
            return keys.array(key, int, model.num_layers)
        return [keys.size(key)] * model.num_layers

    layer_types = windows["layer_types"]
    kv_heads = dict(zip(layer_types, per_layer("attention.head_count_kv"), strict=True))
    if len(kv_heads) < 2:
        raise keys.unsupported("attention.sliding_window_pattern")
    intermediate_sizes = per_layer("feed_forward_length")
    config |= windows | _rope_by_layer_type(model, _read_rope(model), _DEFAULT_ROPE_THETA)
    return config | {
        "model_type": "gemma4_text",
        "intermediate_size": intermediate_sizes[0],
        "use_double_wide_mlp": intermediate_sizes[-1] != intermediate_sizes[0],
        "head_dim": head_dims[_SLIDING],
        "global_head_dim": head_dims[_FULL],
        "num_key_value_heads": kv_heads[_SLIDING],
        "num_global_key_value_heads": kv_heads[_FULL],
        "attention_k_eq_v": not model.has(f"blk.{layer_types.index(_FULL)}.attn_v.weight"),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": config["vocab_size"],
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "final_logit_softcapping": keys.optional("final_logit_softcapping", float) or None,
    }


def _phi3(model: _Model, config: ConfigDict) -> ConfigDict:
    keys = model.keys
    return _decoder(model, config, is_rope_partial=True) | {
        "model_type": "phi3",
        "sliding_window": keys.optional("attention.sliding_window", int) or None,
        "original_max_position_embeddings": keys.size(
            "rope.scaling.original_context_length", config["max_position_embeddings"]
        ),
    }


def _olmo2(model: _Model, config: ConfigDict) -> ConfigDict:
    """OLMo 3 is saved under this name too. OLMo 2 is the same model without sliding layers."""
    config = _decoder(model, config) | _read_windows(model, period=4)
    rope = config["rope_parameters"]
    return config | _rope_by_layer_type(model, rope, rope["rope_theta"]) | {"model_type": "olmo3"}


def _gpt2(model: _Model, config: ConfigDict) -> ConfigDict:
    names = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    }
    return {names.get(name, name): value for name, value in config.items()} | {
        "model_type": "gpt2",
        "n_inner": model.keys.size("feed_forward_length"),
        "layer_norm_epsilon": model.keys.get("attention.layer_norm_epsilon", float),
    }


# By `general.architecture`. Each completes the fields that `read_config` has read for all.
_READERS: dict[str, Callable[[_Model, ConfigDict], ConfigDict]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitehybrid": _granite,
    "qwen2": _qwen2,
    "qwen2vl": _qwen2_vl,
    "qwen3": _qwen3,
    "qwen3vl": _qwen3_vl,
    "qwen35": _qwen3_5,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "olmo2": _olmo2,
    "gpt2": _gpt2,
}
