"""Reads the files that sentence-transformers saves beside a model or an adapter."""

from pathlib import Path
from typing import Any, NamedTuple, get_args

from safetensors.torch import load
from torch import Tensor

from lorabay.pooling import verdicts
from lorabay.pooling.classifiers import read_activation
from lorabay.pooling.task import PoolingMode, Task
from lorabay.pooling.text_settings import (
    CLASS_LOGITS,
    HIDDEN_STATES,
    TOKEN_LOGITS,
    read_text_settings,
)
from lorabay.proto.shard_pb2 import Classifier, Embedder, Tasks, TextSettings
from lorabay.utils import files
from lorabay.utils.checks import Check, Verdicts, refuse
from lorabay.utils.errors import TaskError
from lorabay.utils.json_config import JsonConfig

_SIMILARITIES = {
    "cosine": Embedder.COSINE,
    "dot": Embedder.DOT,
    "euclidean": Embedder.EUCLIDEAN,
    "manhattan": Embedder.MANHATTAN,
}
_MODULE_DIRS = {"Pooling": "1_Pooling", "Dense": "2_Dense", "LogitScore": "1_LogitScore"}


class DenseModule(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def read_modules(
    directory: Path, hidden_size: int, generates: bool
) -> tuple[Task, DenseModule | None] | None:
    """Returns the task and the Dense module that `modules.json` describes.

    Returns None if no module follows the transformer.
    """
    match _read_module_types(directory):
        case [] | ["Transformer"]:
            return None
        case ["Transformer", "LogitScore"] if generates:
            return _read_logit_score(directory), None
        case ["Transformer", "Pooling", *after_pooling] if after_pooling in (
            [],
            ["Normalize"],
            ["Dense"],
            ["Dense", "Normalize"],
        ):
            return _read_embedder(directory, hidden_size, generates, after_pooling)
        case modules:
            raise TaskError(f"the chain in {files.MODULES} is not supported: {_join(modules)}")


def read_classifier_text_settings(directory: Path) -> TextSettings | None:
    """Reads a classifier's text settings, and refuses any module that follows its head."""
    modules = _read_module_types(directory)
    if modules not in ([], ["Transformer"]):
        message = f"a classifier runs no more modules, but {files.MODULES} has {_join(modules)}"
        refuse(Check.UNKNOWN_SETTINGS, TaskError, message)
    return read_text_settings(directory, CLASS_LOGITS)


def _join(modules: list[str]) -> str:
    return ", ".join(modules[:8]).encode(errors="replace").decode()


def _read_module_types(directory: Path) -> list[str]:
    """Returns the class of each module in the chain."""
    if not (path := directory / files.MODULES).is_file():
        return []
    entries = files.read_any_json(path, TaskError)
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise TaskError(f"{files.MODULES} does not hold a list of objects")
    kinds: list[str] = []
    for module in (JsonConfig(files.MODULES, entry) for entry in entries):
        module.check(verdicts.MODULE)
        name = module.get("type", str, "")
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        if kind == "Transformer":
            module.check_value("path", ["", "."])
        elif kind == "Normalize":
            _check_normalize(directory, module)
        elif (
            kind in _MODULE_DIRS
            and kind not in kinds
            and module.get("path", str) != _MODULE_DIRS[kind]
        ):
            raise module.refusal("path")
        kinds.append(kind)
    return kinds


def _check_normalize(directory: Path, module: JsonConfig) -> None:
    """Checks the config of a Normalize module, which only recent releases save."""
    name = f"{module.get('path', str, '')}/{files.CONFIG}"
    if name in files.NORMALIZE_CONFIGS:
        JsonConfig.read(directory, name).check(verdicts.NORMALIZE)


def _read_required(directory: Path, name: str, key_verdicts: Verdicts) -> JsonConfig:
    if not (directory / name).is_file():
        raise TaskError(f"{files.MODULES} needs {name}, which is missing")
    config = JsonConfig.read(directory, name)
    config.check(key_verdicts)
    return config


def _read_embedder(
    directory: Path, hidden_size: int, generates: bool, after_pooling: list[str]
) -> tuple[Task, DenseModule | None]:
    text = read_text_settings(directory, HIDDEN_STATES)
    pooling = _read_required(directory, files.POOLING_CONFIG, verdicts.POOLING)
    modes = _read_modes(pooling)
    dense = None
    has_tanh = False
    if "Dense" in after_pooling:
        dense, has_tanh = _read_dense(directory, hidden_size, modes)
    model = JsonConfig.read(directory, files.PROMPTS_CONFIG)
    model.check_value("similarity_fn_name", list(_SIMILARITIES))
    embedder = Embedder(
        dimensions=len(dense.weight) if dense else len(modes) * hidden_size,
        normalizes="Normalize" in after_pooling,
        truncate_dim=model.number("truncate_dim", 1),
        is_last_token=modes == ("lasttoken",),
        include_prompt=pooling.get("include_prompt", bool, True),
        similarity=_SIMILARITIES.get(model.get("similarity_fn_name", str), Embedder.COSINE),
    )
    info = Tasks(generates=generates, embedder=embedder, text=text)
    return Task(info, modes, uses_score=dense is not None, ends_with_tanh=has_tanh), dense


def _read_modes(pooling: JsonConfig) -> tuple[PoolingMode, ...]:
    flags = zip(verdicts.POOLING_FLAGS, get_args(PoolingMode), strict=True)
    flagged = [mode for flag, mode in flags if pooling.get(flag, bool)]
    named = pooling.get("pooling_mode", str | list, flagged or "mean")
    modes: tuple[Any, ...] = tuple([named] if isinstance(named, str) else named)
    supported = get_args(PoolingMode)
    if not 0 < len(modes) <= len(supported) or any(mode not in supported for mode in modes):
        raise pooling.refusal("pooling_mode")
    return modes


def _read_dense(
    directory: Path, hidden_size: int, modes: tuple[PoolingMode, ...]
) -> tuple[DenseModule, bool]:
    """Returns the Dense module, and whether tanh follows it."""
    config = _read_required(directory, files.DENSE_CONFIG, verdicts.DENSE)
    activation = config.class_name("activation_function") or "Tanh"
    if activation not in ("Tanh", "Identity"):
        raise config.refusal("activation_function")
    if len(modes) > 1:
        raise TaskError("a Dense module after several modes of pooling is not supported")
    try:
        tensors = load((directory / files.DENSE_WEIGHTS).read_bytes())
        weight = tensors["linear.weight"].float()
        bias = tensors.get("linear.bias")
    except Exception as error:  # a damaged file raises nearly any type
        raise TaskError(f"cannot read {files.DENSE_WEIGHTS}: {type(error).__name__}") from error
    if config.get("bias", bool, bias is not None) != (bias is not None):
        raise TaskError(f"bias in {files.DENSE_CONFIG} does not agree with {files.DENSE_WEIGHTS}")
    fits = weight.shape[1:] == (hidden_size,) and (bias is None or bias.shape == weight.shape[:1])
    if not (fits and weight.numel()):
        raise TaskError(f"{files.DENSE_WEIGHTS} does not fit the model's {hidden_size} features")
    return DenseModule(weight, None if bias is None else bias.float()), activation == "Tanh"


def _read_logit_score(directory: Path) -> Task:
    """Returns the task of a reranker that takes the yes/no logits of the LM head."""
    config = _read_required(directory, files.SCORE_CONFIG, verdicts.LOGIT_SCORE)
    yes = config.number("true_token_id")
    no = config.number("false_token_id")
    if yes is None:
        raise config.refusal("true_token_id")
    text = read_text_settings(directory, TOKEN_LOGITS)
    classifier = Classifier(labels=["LABEL_0"], activation=read_activation(directory, 1))
    info = Tasks(generates=True, classifier=classifier, text=text)
    return Task(info, yes_no_token_ids=(yes,) if no is None else (yes, no))
