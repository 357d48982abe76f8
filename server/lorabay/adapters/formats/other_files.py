"""Checks the files beside an adapter that lorabay does not read.

It goes by names alone, so that every source gives the same verdict before anything is downloaded.
A name is relative to the adapter's directory, and that of a subdirectory ends in a slash."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path

from lorabay.adapters.formats.contents import ADAPTER_FILES
from lorabay.utils import files
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import AdapterError, abridge

_MAX_NAME = 255  # an upload's parts may have longer names, which would make a regex slow
# What trainers save tensors in. GGUF and ONNX files are exports, and hold nothing of their own.
_TENSORS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|npz|h5|msgpack|pdparams)", re.IGNORECASE | re.DOTALL
)
_HARMLESS_TENSORS = re.compile(
    r"""
    # What transformers, accelerate and torchtune need to resume training
    ( (.*[-_])?(optim|optimi[sz]er|scheduler|scaler|sampler|rng|random_states|args)([-_.].*)?
    | (training|trainer|train|recipe|dl|dataloader)_state.* | user_content
    # DeepSpeed's and FSDP's state, and verl's
    | .*mp_rank_\d+_model_states | pytorch_model_fsdp.* | .*_world_size_\d+_rank_\d+
    # The adapter again: in PEFT's other format, or in torchtune's, MLX-LM's or llama.cpp's
    | adapter_model(\ \(\d+\))? | adapter_\d+ | (\d+_)?adapters | ggml-adapter-model.*
    # It has no effect on what the model generates
    | (v|value)_head
    )\.\w+
    """,
    re.VERBOSE,
)
_HARMLESS_DIRECTORY = re.compile(
    r"""
    # Earlier states of training, and the frozen copy that DPO and GRPO compare with
    ( (.*[-_])?checkpoints?([-_].*)? | (global_)?(step|epoch|iter)[-_]?\d+ | ref | reference
    | (optimizer|scheduler|pytorch_model_fsdp|recipe_state)(_\d+)?
    # The adapter again, merged into its base model
    | (.*[-_])?merged([-_].*)?
    # Logs, and the state of tools such as git
    | runs | logs | wandb | mlruns | \..*
    )/
    """,
    re.VERBOSE,
)
# modules.json says whether these count, and has its own verdicts.
_SENTENCE_TRANSFORMERS_MODULE = re.compile(r"\d+_\w+/")
_OTHER_TOKENIZERS = (
    "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "tiktoken.model",
)  # fmt: skip
# Input settings in a form that is not read, each with the file that replaces it.
_UNREAD_SETTINGS = {
    **dict.fromkeys(_OTHER_TOKENIZERS, files.TOKENIZER),
    **dict.fromkeys(files.OLD_SENTENCE_BERT_CONFIGS, files.SENTENCE_BERT_CONFIG),
}


def check(names: Iterable[str]) -> None:
    """Refuses an adapter if one of its files holds tensors or settings that would be ignored."""
    if unused := unused_files(names):
        message = (
            f"lorabay does not apply {abridge(unused)}, which may hold trained weights or input "
            "settings; remove what is no part of the adapter"
        )
        refuse(Check.UNUSED_WEIGHTS, AdapterError, message)


def listing(list_directory: Callable[[str], Iterable[str]]) -> list[str]:
    """Lists all names that `check` needs, from a source that lists one directory at a time.

    `list_directory` takes "" or a name such as "tower/", and returns the full names in it."""
    top_level = list(list_directory(""))
    names = list(top_level)
    for name in top_level:
        if name.endswith("/") and not _HARMLESS_DIRECTORY.fullmatch(name):
            names += list_directory(name)
    return names


def local_listing(adapter_dir: Path) -> list[str]:
    """Lists all names that `check` needs, from a directory on a local disk."""
    return listing(partial(_list_local, adapter_dir))


def unused_files(names: Iterable[str]) -> list[str]:
    """Returns the files that `check` refuses. An upload names these, to get the same verdict."""
    all_names = set(names)
    return sorted(name for name in all_names if _would_be_ignored(name, all_names))


def _list_local(adapter_dir: Path, directory: str) -> list[str]:
    """Lists one directory. It follows no link, as the names beyond one may be another user's."""
    try:
        with os.scandir(adapter_dir / directory) as entries:
            return [
                directory + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else "")
                for entry in entries
            ]
    except (FileNotFoundError, PermissionError):
        return []  # a trainer has just removed it, or it is another user's, such as lost+found


def _would_be_ignored(name: str, all_names: Collection[str]) -> bool:
    parent, slash, file = name[-_MAX_NAME:].rpartition("/")
    if name in ADAPTER_FILES or (slash and not _belongs_to_adapter(parent + slash, all_names)):
        return False
    if _TENSORS.fullmatch(file):
        return not (file.startswith(".") or _HARMLESS_TENSORS.fullmatch(file))
    return name in _UNREAD_SETTINGS and _UNREAD_SETTINGS[name] not in all_names


def _belongs_to_adapter(directory: str, all_names: Collection[str]) -> bool:
    """Returns whether a subdirectory may hold parts of the adapter.

    Trainers put the parts of a model at most one level down."""
    is_another_adapter = directory + files.ADAPTER_CONFIG in all_names
    is_module = files.MODULES in all_names and _SENTENCE_TRANSFORMERS_MODULE.fullmatch(directory)
    is_deeper = directory.count("/") > 1
    return not (
        is_deeper or is_another_adapter or is_module or _HARMLESS_DIRECTORY.fullmatch(directory)
    )
