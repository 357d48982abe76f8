"""Finds out whether a tokenizer's files need transformers, and makes them safe to give to it.

It runs in a sandbox, without any third-party package."""

import codecs
import json
from pathlib import Path
from typing import Any

Fields = dict[str, Any]

# The base model's files as the router has them, which an adapter's files come with.
BASE_TOKENIZER = "base_tokenizer.json"
BASE_CONFIG = "base_tokenizer_config.json"
# For these, `AutoTokenizer` builds a class of its own choice, whichever the files name.
MODEL_TYPES_WITH_OWN_CLASS = (
    "hyperclovax_vision_v2", "qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp",
    "siglip2",
)  # fmt: skip
# These load tokenizer.json whole.
_GENERIC_CLASSES = ("TokenizersBackend", "PreTrainedTokenizer")
# What a class builds its stages from.
_OPTIONS = (
    "add_prefix_space", "clean_text", "do_lower_case", "extra_ids", "fix_mistral_regex",
    "keep_accents", "legacy", "legacy_behaviour", "remove_space", "split_by_punct", "src_lang",
    "strip_accents", "tgt_lang", "tokenize_chinese_chars", "trim_offsets", "unk_id",
    "wordpieces_prefix",
)  # fmt: skip
_TOKEN_LISTS = (
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)
# Fields that end in `_token` are safe too. Others may name code, or any file on this machine.
_SAFE_FIELDS = (
    *_OPTIONS, *_TOKEN_LISTS, "added_tokens_decoder", "split_special_tokens", "tokenizer_class",
)  # fmt: skip
_PIPELINE_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def prepare(path: str) -> bool:
    """Returns whether `conversion.convert` must run. If so, it rewrites the files for that."""
    directory = Path(path)
    if (directory / "tokenizer.json").exists() and _is_loaded_as_saved(directory):
        return False

    config = _read(directory / "tokenizer_config.json")
    special_tokens = _special_tokens_map(directory, config)
    model = _model_fields(directory, config)
    for file in directory.glob("*.json"):
        file.write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
    (directory / "chat_template.json").write_text(json.dumps(config.get("chat_template")))
    (directory / "tokenizer_config.json").write_text(json.dumps(_safe_fields(config)))
    (directory / "special_tokens_map.json").write_text(json.dumps(_safe_fields(special_tokens)))
    (directory / "config.json").write_text(json.dumps(model))
    for name in (config.get("tokenizer_class"), model.get("tokenizer_class")):
        # transformers takes any of its classes by name, a model's too.
        if name and not str(name).endswith(("Tokenizer", "TokenizerFast", "Backend")):
            raise ValueError(f"tokenizer_class {name!r} is not a tokenizer")
    return True


def _model_fields(directory: Path, config: Fields) -> Fields:
    """Returns the config.json by which transformers corrects the class of some model types.

    An adapter seldom has one. If it names the class that the base model's files name, it holds
    a copy of those, and needs the same correction."""
    model_config = _read(directory / "config.json")
    # Beside an adapter, a config.json without a model's type is a training script's.
    if "model_type" in model_config or (model_config and not (directory / BASE_CONFIG).exists()):
        return model_config
    origin = _read(directory / BASE_CONFIG).get("converted_from") or {}
    name = _class_name(config)
    is_copy = name not in _GENERIC_CLASSES and name == _class_name(origin)
    return origin.get("model", {}) if is_copy else {}


def _is_loaded_as_saved(directory: Path) -> bool:
    """Returns whether `AutoTokenizer` would change nothing in tokenizer.json. In doubt, False."""
    try:
        config = _read(directory / "tokenizer_config.json")
        tokenizer = _read(directory / "tokenizer.json")
        added_tokens = {token["content"]: token for token in tokenizer.get("added_tokens", [])}
    except (ValueError, TypeError, KeyError):
        return True  # the router says what is wrong with them
    model = _model_fields(directory, config)
    if not (_is_generic(config, model) or _is_built_as_base(directory, tokenizer, config, model)):
        return False
    return _has_listed_tokens(directory, config, added_tokens)


def _is_generic(config: Fields, model: Fields) -> bool:
    """Returns whether `AutoTokenizer` chooses a class that loads tokenizer.json whole."""
    if config.get("fix_mistral_regex") or "model_name" in model:
        return False
    name = _class_name(config) or _class_name(model)
    if not name:
        return "model_type" not in model
    return name in _GENERIC_CLASSES and model.get("model_type") not in MODEL_TYPES_WITH_OWN_CLASS


def _is_built_as_base(directory: Path, tokenizer: Fields, config: Fields, model: Fields) -> bool:
    """Returns whether an adapter's tokenizer has the base model's class, options and stages."""
    base_config = _read(directory / BASE_CONFIG)
    origin = base_config.get("converted_from")
    if base_config and not origin and not model:
        # The base model's tokenizer is loaded as saved, and so is a copy of it.
        base_parts = _class_dependent_parts(_read(directory / BASE_TOKENIZER), {})
        return _class_dependent_parts(tokenizer, {}) == base_parts
    if not origin or model not in ({}, origin["model"]):
        return False
    # A class has defaults for the special tokens that a config leaves out.
    if any(key.endswith("_token") and key not in config for key in base_config):
        return False
    base_parts = _class_dependent_parts(_read(directory / BASE_TOKENIZER), base_config)
    return _class_dependent_parts(tokenizer, config) == base_parts


def _class_dependent_parts(tokenizer: Fields, config: Fields) -> Fields:
    """Returns everything about a tokenizer that its class decides."""
    model = tokenizer.get("model") or {}
    return {
        "class": _class_name(config),
        "options": [config.get(key) for key in _OPTIONS],
        "stages": [tokenizer.get(stage) for stage in _PIPELINE_STAGES],
        "model": {key: value for key, value in model.items() if key not in ("vocab", "merges")},
    }


def _has_listed_tokens(directory: Path, config: Fields, added_tokens: dict[str, Fields]) -> bool:
    """Returns whether tokenizer.json has each token that the other files add, as they list it."""
    if "added_tokens_decoder" in config:
        named = _named_tokens(config)
        for listed in config["added_tokens_decoder"].values():
            saved = added_tokens.get(listed["content"])
            if not saved or any(listed.get(flag) != saved.get(flag) for flag in _TOKEN_FLAGS):
                return False
    else:
        named = _named_tokens(config) + _named_tokens(_special_tokens_map(directory, config))
        named += _read(directory / "added_tokens.json")
    return all(token in added_tokens for token in named)


def _special_tokens_map(directory: Path, config: Fields) -> Fields:
    return {} if "added_tokens_decoder" in config else _read(directory / "special_tokens_map.json")


def _named_tokens(config: Fields) -> list[str]:
    tokens = [value for key, value in config.items() if key.endswith("_token")]
    for key in _TOKEN_LISTS:
        listed = config.get(key) or []
        tokens += listed.values() if isinstance(listed, dict) else listed
    texts = (token.get("content") if isinstance(token, dict) else token for token in tokens)
    return [text for text in texts if isinstance(text, str)]


def _class_name(fields: Fields) -> str:
    return str(fields.get("tokenizer_class") or "").removesuffix("Fast")


def _safe_fields(fields: Fields) -> Fields:
    safe_keys = (key for key in fields if key in _SAFE_FIELDS or key.endswith("_token"))
    return {key: fields[key] for key in safe_keys}


def _read(path: Path) -> Fields:
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path.name} is malformed: {error}") from error
