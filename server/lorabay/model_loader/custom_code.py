"""Finds signs in a model's config.json that code of the model's own computes its answers.

lorabay never runs such code. Many models ship a copy of transformers' own class, from before
transformers had it, so an `auto_map` alone does not stop a model from generating."""

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import StartupError
from lorabay.utils.files import CONFIG

_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")


def check_model(fields: ConfigDict) -> None:
    """Refuses a model that was saved by a class of its own, which transformers does not have."""
    own_classes = {str(path).rpartition(".")[2] for path in _auto_map(fields).values()}
    for architecture in own_classes.intersection(fields.get("architectures") or []):
        if not _is_in_transformers(architecture):
            refuse(
                Check.CUSTOM_CODE,
                StartupError,
                f"auto_map in the model's {CONFIG} names its own class {architecture!r}, which "
                "transformers does not have, and no code of a model's own is run",
            )


def check_pooling(fields: ConfigDict) -> None:
    """Refuses to embed or classify where the model's own code would.

    Embedders often keep the name of transformers' class, and change its attention or pooling."""
    signs = [
        f"auto_map for {name}" for name in _pooling_classes(fields) if name in _auto_map(fields)
    ]
    signs += [
        key
        for level in (fields, fields.get("text_config") or {})
        for key, value in level.items()
        if "bidirectional" in key and value is True
    ]
    if signs:
        refuse(
            Check.CUSTOM_CODE,
            StartupError,
            f"the model's {CONFIG} has {' and '.join(signs)}, so code of its own computes its "
            "embeddings and scores, and no such code is run",
        )


def _auto_map(fields: ConfigDict) -> ConfigDict:
    auto_map = fields.get("auto_map")
    return auto_map if isinstance(auto_map, dict) else {}


def _pooling_classes(fields: ConfigDict) -> list[str]:
    """The auto classes through which the model's embeddings or scores would be computed."""
    architectures = fields.get("architectures") or []
    tasks = [task for task in _CLASSIFIERS if any(name.endswith(task) for name in architectures)]
    return [f"AutoModel{task}" for task in ("", *tasks)]


def _is_in_transformers(architecture: str) -> bool:
    """transformers may respell a class as it takes it in, as with `MPTForCausalLM`."""
    import transformers  # it takes a second, which only a model with an `auto_map` pays

    def normalized(name: str) -> str:
        return name.replace("_", "").casefold()

    return normalized(architecture) in map(normalized, dir(transformers))
