"""Finds signs in a model's config.json that the model relies on remote code.

lorabay never runs such code. Many models ship a copy of transformers' own class, from before
transformers had it, so an `auto_map` alone does not stop a model from generating."""

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import StartupError
from lorabay.utils.files import CONFIG

_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")


def check_model(config_dict: ConfigDict) -> None:
    """Refuses a model that was saved by a custom class that transformers does not have."""
    custom_classes = {str(path).rpartition(".")[2] for path in _auto_map(config_dict).values()}
    for architecture in custom_classes.intersection(config_dict.get("architectures") or []):
        if not _is_in_transformers(architecture):
            refuse(
                Check.CUSTOM_CODE,
                StartupError,
                f"auto_map in the model's {CONFIG} names its own class {architecture!r}, which "
                "transformers does not have, and lorabay never runs a model's remote code",
            )


def check_pooling(config_dict: ConfigDict) -> None:
    """Refuses to embed or classify if the model's remote code would do so.

    Embedders often keep the name of transformers' class, and change its attention or pooling."""
    auto_map = _auto_map(config_dict)
    signs = [f"auto_map for {name}" for name in _pooling_classes(config_dict) if name in auto_map]
    for level in (config_dict, config_dict.get("text_config") or {}):
        signs += [key for key, value in level.items() if "bidirectional" in key and value is True]
    if config_dict.get("model_type") == "gemma3_text":  # for which transformers applies this key
        signs = [sign for sign in signs if sign != "use_bidirectional_attention"]
    if signs:
        refuse(
            Check.CUSTOM_CODE,
            StartupError,
            f"the model's {CONFIG} has {' and '.join(signs)}, so code of its own computes its "
            "embeddings and scores, and no such code is run",
        )


def _auto_map(config_dict: ConfigDict) -> ConfigDict:
    auto_map = config_dict.get("auto_map")
    return auto_map if isinstance(auto_map, dict) else {}


def _pooling_classes(config_dict: ConfigDict) -> list[str]:
    """Returns the auto classes through which the model's embeddings or scores come."""
    architectures = config_dict.get("architectures") or []
    tasks = [task for task in _CLASSIFIERS if any(name.endswith(task) for name in architectures)]
    return [f"AutoModel{task}" for task in ("", *tasks)]


def _is_in_transformers(architecture: str) -> bool:
    """Ignores case and underscores, as transformers may rename a class like `MPTForCausalLM`."""
    import transformers  # takes a second, which commands that read no model should not pay

    def normalized(name: str) -> str:
        return name.replace("_", "").casefold()

    return normalized(architecture) in map(normalized, dir(transformers))
