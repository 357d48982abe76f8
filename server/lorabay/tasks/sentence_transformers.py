"""The files that sentence-transformers saves beside a model or an adapter."""

from pathlib import Path
from typing import Any, NamedTuple, get_args

from safetensors.torch import load
from torch import Tensor

from lorabay import files
from lorabay.errors import TaskError
from lorabay.files import MAX_PARSED
from lorabay.proto.shard_pb2 import Classifier, Embedder, Tasks, TextSettings
from lorabay.tasks import Mode, Task
from lorabay.tasks.classifiers import read_activation
from lorabay.tasks.fields import Fields

# Older files have a flag for each mode.
_FLAGS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_FOLDERS = {"Pooling": "1_Pooling", "Dense": "2_Dense", "LogitScore": "1_LogitScore"}


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def read_chain(folder: Path, hidden_size: int, generates: bool) -> tuple[Task, Dense | None] | None:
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
            chain = ", ".join(modules[:8]).encode(errors="replace").decode()
            raise TaskError(f"the chain in {files.MODULES} is not supported: {chain}")


def read_text_settings(folder: Path) -> TextSettings | None:
    if not (folder / files.MODULES).is_file():
        return None
    encoding = Fields.read(folder, files.ENCODING_CONFIG)
    usage = Fields.read(folder, files.PROMPTS_CONFIG)
    prompts, processing = usage.within("prompts"), encoding.within("processing_kwargs")
    template = processing.within("chat_template")
    # They would change the tokens, and are not implemented.
    for fields, keys in (
        (encoding, {"query_length", "document_length"}),
        (processing, processing.values.keys() - {"chat_template"}),
        (template, template.values.keys() - {"add_generation_prompt"}),
    ):
        if key := next(
            (key for key in sorted(keys) if fields.values.get(key) not in (None, {})), None
        ):
            raise fields.refusal(key)
    return TextSettings(
        max_seq_length=encoding.number("max_seq_length", 1) or _model_max_length(folder),
        prompts={name: prompts.text(name) or "" for name in prompts.values if name.isprintable()},
        default_prompt_name=usage.text("default_prompt_name"),
        do_lower_case=encoding.get("do_lower_case", bool),
        is_message="message" in encoding.within("modality_config").values,
        add_generation_prompt=template.get("add_generation_prompt", bool),
    )


def _modules(folder: Path) -> list[str]:
    if not (path := folder / files.MODULES).is_file():
        return []
    listed = files.read_any_json(path, TaskError)
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise TaskError(f"{files.MODULES} does not hold a list of objects")
    kinds = []
    for module in (Fields(files.MODULES, each) for each in listed):
        name = module.get("type", str, "")
        kinds.append(
            kind := name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        )
        if (
            kind in _FOLDERS
            and module.get("path", str) != _FOLDERS[kind]
            and kind not in kinds[:-1]
        ):
            raise module.refusal("path")
    return kinds


def _required(folder: Path, name: str) -> Fields:
    if not (folder / name).is_file():
        raise TaskError(f"{files.MODULES} needs {name}, which is missing")
    return Fields.read(folder, name)


def _model_max_length(folder: Path) -> int | None:
    """Newer releases keep the limit there. A tokenizer that has none states a huge one."""
    path = folder / files.TOKENIZER_CONFIG
    if not path.is_file() or path.stat().st_size > MAX_PARSED:
        return None
    length = Fields.read(folder, path.name).get("model_max_length", int | float, 0)
    return int(length) if 0 < length < 2**31 else None


def _embedder(
    folder: Path, hidden_size: int, generates: bool, rest: list[str]
) -> tuple[Task, Dense | None]:
    pooling = _required(folder, files.POOLING_CONFIG)
    modes = _modes(pooling)
    dense, has_tanh = _dense(folder, hidden_size, modes) if "Dense" in rest else (None, False)
    embedder = Embedder(
        dimensions=len(dense.weight) if dense else len(modes) * hidden_size,
        normalizes="Normalize" in rest,
        truncate_dim=Fields.read(folder, files.PROMPTS_CONFIG).number("truncate_dim", 1),
        is_last_token=modes == ("lasttoken",),
        include_prompt=pooling.get("include_prompt", bool, True),
    )
    info = Tasks(generates=generates, embedder=embedder, text=read_text_settings(folder))
    return Task(info, modes, uses_score=dense is not None, ends_with_tanh=has_tanh), dense


def _modes(pooling: Fields) -> tuple[Mode, ...]:
    flags = zip(_FLAGS, get_args(Mode), strict=True)
    flagged = [mode for flag, mode in flags if pooling.get(f"pooling_mode_{flag}", bool)]
    named = pooling.get("pooling_mode", str | list, flagged or "mean")
    modes: tuple[Any, ...] = tuple([named] if isinstance(named, str) else named)
    if not 0 < len(modes) <= len(_FLAGS) or not all(mode in get_args(Mode) for mode in modes):
        raise pooling.refusal("pooling_mode")
    return modes


def _dense(folder: Path, hidden_size: int, modes: tuple[Mode, ...]) -> tuple[Dense, bool]:
    """Also returns whether tanh follows it."""
    config = _required(folder, files.DENSE_CONFIG)
    activation = config.get("activation_function", str, "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise config.refusal("activation_function")
    for key in ("use_residual", "module_input_name", "module_output_name"):
        if config.values.get(key) not in (None, False, "sentence_embedding"):
            raise config.refusal(key)
    if len(modes) > 1:
        raise TaskError("a Dense module after several modes of pooling is not supported")
    try:
        tensors = load((folder / files.DENSE_WEIGHTS).read_bytes())
        weight, bias = tensors["linear.weight"].float(), tensors.get("linear.bias")
    except Exception as error:  # damage shows as nearly any kind of exception
        raise TaskError(f"cannot read {files.DENSE_WEIGHTS}: {type(error).__name__}") from error
    fits = weight.shape[1:] == (hidden_size,) and (bias is None or bias.shape == weight.shape[:1])
    if not (fits and weight.numel()):
        raise TaskError(f"{files.DENSE_WEIGHTS} does not fit the model's {hidden_size} features")
    return Dense(weight, None if bias is None else bias.float()), activation == "Tanh"


def _verdict(folder: Path) -> Task:
    config = _required(folder, files.SCORE_CONFIG)
    yes, no = config.number("true_token_id"), config.number("false_token_id")
    if yes is None:
        raise config.refusal("true_token_id")
    classifier = Classifier(labels=["LABEL_0"], activation=read_activation(folder, 1))
    info = Tasks(generates=True, classifier=classifier, text=read_text_settings(folder))
    return Task(info, verdict_tokens=(yes,) if no is None else (yes, no))
