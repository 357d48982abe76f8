"""The files that sentence-transformers saves beside a model or an adapter."""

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
_FOLDERS = {"Pooling": "1_Pooling", "Dense": "2_Dense", "LogitScore": "1_LogitScore"}


class DenseModule(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def read_modules(
    folder: Path, hidden_size: int, generates: bool
) -> tuple[Task, DenseModule | None] | None:
    """What follows the transformer in `modules.json`, if anything does."""
    match _modules(folder):
        case [] | ["Transformer"]:
            return None
        case ["Transformer", "LogitScore"] if generates:
            return _verdict(folder), None
        case ["Transformer", "Pooling", *rest] if rest in (
            [],
            ["Normalize"],
            ["Dense"],
            ["Dense", "Normalize"],
        ):
            return _embedder(folder, hidden_size, generates, rest)
        case modules:
            raise TaskError(f"the chain in {files.MODULES} is not supported: {_show(modules)}")


def read_classifier_text_settings(folder: Path) -> TextSettings | None:
    """A classifier ends with its own head, so this refuses a chain that goes on."""
    if (modules := _modules(folder)) not in ([], ["Transformer"]):
        message = f"a classifier runs no more modules, but {files.MODULES} has {_show(modules)}"
        refuse(Check.UNKNOWN_SETTINGS, TaskError, message)
    return read_text_settings(folder, CLASS_LOGITS)


def _show(modules: list[str]) -> str:
    return ", ".join(modules[:8]).encode(errors="replace").decode()


def _modules(folder: Path) -> list[str]:
    """Returns the class of each module in the chain."""
    if not (path := folder / files.MODULES).is_file():
        return []
    listed = files.read_any_json(path, TaskError)
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise TaskError(f"{files.MODULES} does not hold a list of objects")
    kinds: list[str] = []
    for module in (JsonConfig(files.MODULES, each) for each in listed):
        module.check(verdicts.MODULE)
        name = module.get("type", str, "")
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        if kind == "Transformer":
            module.check_value("path", ["", "."])
        elif kind == "Normalize":
            _check_normalize(folder, module)
        elif kind in _FOLDERS and kind not in kinds and module.get("path", str) != _FOLDERS[kind]:
            raise module.refusal("path")
        kinds.append(kind)
    return kinds


def _check_normalize(folder: Path, module: JsonConfig) -> None:
    """Only recent releases give it a config. Older ones leave its directory empty, or out."""
    name = f"{module.get('path', str, '')}/{files.CONFIG}"
    if name in files.NORMALIZE_CONFIGS:
        JsonConfig.read(folder, name).check(verdicts.NORMALIZE)


def _required(folder: Path, name: str, key_verdicts: Verdicts) -> JsonConfig:
    if not (folder / name).is_file():
        raise TaskError(f"{files.MODULES} needs {name}, which is missing")
    config = JsonConfig.read(folder, name)
    config.check(key_verdicts)
    return config


def _embedder(
    folder: Path, hidden_size: int, generates: bool, rest: list[str]
) -> tuple[Task, DenseModule | None]:
    text = read_text_settings(folder, HIDDEN_STATES)
    pooling = _required(folder, files.POOLING_CONFIG, verdicts.POOLING)
    modes = _modes(pooling)
    dense, has_tanh = _dense(folder, hidden_size, modes) if "Dense" in rest else (None, False)
    model = JsonConfig.read(folder, files.PROMPTS_CONFIG)
    model.check_value("similarity_fn_name", list(_SIMILARITIES))
    embedder = Embedder(
        dimensions=len(dense.weight) if dense else len(modes) * hidden_size,
        normalizes="Normalize" in rest,
        truncate_dim=model.number("truncate_dim", 1),
        is_last_token=modes == ("lasttoken",),
        include_prompt=pooling.get("include_prompt", bool, True),
        similarity=_SIMILARITIES.get(model.get("similarity_fn_name", str), Embedder.COSINE),
    )
    info = Tasks(generates=generates, embedder=embedder, text=text)
    return Task(info, modes, uses_score=dense is not None, ends_with_tanh=has_tanh), dense


def _modes(pooling: JsonConfig) -> tuple[PoolingMode, ...]:
    flags = zip(verdicts.POOLING_FLAGS, get_args(PoolingMode), strict=True)
    flagged = [mode for flag, mode in flags if pooling.get(flag, bool)]
    named = pooling.get("pooling_mode", str | list, flagged or "mean")
    modes: tuple[Any, ...] = tuple([named] if isinstance(named, str) else named)
    if not 0 < len(modes) <= len(get_args(PoolingMode)) or not all(
        mode in get_args(PoolingMode) for mode in modes
    ):
        raise pooling.refusal("pooling_mode")
    return modes


def _dense(
    folder: Path, hidden_size: int, modes: tuple[PoolingMode, ...]
) -> tuple[DenseModule, bool]:
    """Also returns whether tanh follows it."""
    config = _required(folder, files.DENSE_CONFIG, verdicts.DENSE)
    activation = config.class_name("activation_function") or "Tanh"
    if activation not in ("Tanh", "Identity"):
        raise config.refusal("activation_function")
    if len(modes) > 1:
        raise TaskError("a Dense module after several modes of pooling is not supported")
    try:
        tensors = load((folder / files.DENSE_WEIGHTS).read_bytes())
        weight, bias = tensors["linear.weight"].float(), tensors.get("linear.bias")
    except Exception as error:  # damage shows as nearly any kind of exception
        raise TaskError(f"cannot read {files.DENSE_WEIGHTS}: {type(error).__name__}") from error
    if config.get("bias", bool, bias is not None) != (bias is not None):
        raise TaskError(f"bias in {files.DENSE_CONFIG} does not agree with {files.DENSE_WEIGHTS}")
    fits = weight.shape[1:] == (hidden_size,) and (bias is None or bias.shape == weight.shape[:1])
    if not (fits and weight.numel()):
        raise TaskError(f"{files.DENSE_WEIGHTS} does not fit the model's {hidden_size} features")
    return DenseModule(weight, None if bias is None else bias.float()), activation == "Tanh"


def _verdict(folder: Path) -> Task:
    config = _required(folder, files.SCORE_CONFIG, verdicts.LOGIT_SCORE)
    yes, no = config.number("true_token_id"), config.number("false_token_id")
    if yes is None:
        raise config.refusal("true_token_id")
    text = read_text_settings(folder, TOKEN_LOGITS)
    classifier = Classifier(labels=["LABEL_0"], activation=read_activation(folder, 1))
    info = Tasks(generates=True, classifier=classifier, text=text)
    return Task(info, yes_no_token_ids=(yes,) if no is None else (yes, no))
