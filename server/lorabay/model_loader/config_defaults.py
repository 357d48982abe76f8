"""Has transformers complete a model's config: it adds the defaults, and updates legacy fields."""

import dataclasses
from typing import Any

ConfigDict = dict[str, Any]

_DTYPES = (None, "float16", "bfloat16", "float32", "float64")


def with_defaults(config_dict: ConfigDict) -> ConfigDict:
    """Returns the completed config, or raises `ValueError` if transformers refuses it.

    Only transformers' own config classes run. `AutoConfig.for_model` never reads `auto_map`, and
    imports no architecture's modeling code.
    """
    # Importing transformers takes over a second, which commands that read no model should not pay.
    from transformers import CONFIG_MAPPING, AutoConfig, logging

    config_dict = _decoded_copy(config_dict)
    if config_dict.get("rope_theta") is None:
        config_dict.pop("rope_theta", None)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its warnings are advice for those who run the model with it
    try:
        _repair(config_dict, CONFIG_MAPPING[config_dict["model_type"]])
        completed: ConfigDict = AutoConfig.for_model(**config_dict).to_dict()
    except Exception as error:  # transformers' checks raise nearly any type
        raise ValueError(" ".join(str(error).split())) from error
    finally:
        logging.set_verbosity(verbosity)
    return completed


def _decoded_copy(value: Any) -> Any:
    """Copies JSON, and decodes the objects in which transformers saves infinities and NaN."""
    match value:
        case {"__float__": "Infinity" | "-Infinity" | "NaN" as name}:
            return float(name)
        case dict():
            return {key: _decoded_copy(item) for key, item in value.items()}
        case list():
            return [_decoded_copy(item) for item in value]
    return value


def _repair(config_dict: ConfigDict, config_class: Any) -> None:
    """Fixes in place the values that transformers would refuse, though their meaning is clear."""
    _repair_types(config_dict, config_class)
    if "text_config" in config_class.sub_configs:
        # A legacy config has the text model's fields at its top level.
        text_config = config_dict.get("text_config") or config_dict
        _repair_types(text_config, _text_config_class(config_class, text_config))

    # transformers looks a dtype up in torch, which has none called "auto", for example.
    for level in (config_dict, *map(config_dict.get, config_class.sub_configs)):
        for key in ("dtype", "torch_dtype"):
            if isinstance(level, dict) and level.get(key) not in _DTYPES:
                del level[key]


def _text_config_class(config_class: Any, text_config: ConfigDict) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    declared_class = config_class.sub_configs["text_config"]
    if declared_class is not AutoConfig:
        return declared_class
    if "model_type" in text_config:
        return CONFIG_MAPPING[text_config["model_type"]]
    return type(config_class().text_config)


def _repair_types(config_dict: ConfigDict, config_class: Any) -> None:
    """Undoes what tools that rewrite JSON do: they swap 30 and 30.0, and write null defaults."""
    for field in dataclasses.fields(config_class):
        if field.name not in config_dict or _has_type(config_dict[field.name], field):
            continue
        value = config_dict[field.name]
        if value is None:
            del config_dict[field.name]
        elif type(value) is int:
            config_dict[field.name] = float(value)
        elif type(value) is float and value.is_integer():
            config_dict[field.name] = int(value)


def _has_type(value: Any, field: dataclasses.Field[Any]) -> bool:
    """Returns whether a value passes the strict type check that transformers' configs apply."""
    from huggingface_hub.dataclasses import type_validator

    try:
        type_validator(field.name, value, field.type)
    except TypeError:
        return False
    return True
