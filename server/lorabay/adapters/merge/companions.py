"""Chooses the files beside the weights of a merge: its tokenizer, pooling and image processor.

As on a server, the members must agree on their vocabulary and their task. The merge then has the
first member's files, and the EOS and suppressed tokens of all members."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lorabay.adapters.formats import contents
from lorabay.adapters.formats.peft_adapter import PeftAdapter
from lorabay.model_loader.sources import open_repository
from lorabay.proto.shard_pb2 import TokenizerFiles
from lorabay.tokenizer.generation_config import read_generation_config
from lorabay.tokenizer.loader import read_adapter_tokenizer, read_model_tokenizer
from lorabay.utils import files
from lorabay.utils.errors import AdapterError, StartupError

_COMPARED = (*files.TASK_CONFIGS, *files.IMAGE_CONFIGS)
# The only keys of an adapter's config.json that a classifier reads.
_CLASSIFIER_KEYS = (
    "id2label", "pad_token_id", "problem_type", "sentence_transformers",
    "sbert_ce_default_activation_function",
)  # fmt: skip


@dataclass(frozen=True)
class Companions:
    """The files that a merge copies from its first member."""

    source: Path
    token_settings: dict[str, list[int]]  # where the others add to the first's generation config

    def write(self, out: Path) -> None:
        for name in set(contents.present(self.source)).intersection(contents.COMPANION_FILES):
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(self.source / name, out / name)
        if self.token_settings:
            settings = _read_optional(out / files.GENERATION_CONFIG) | self.token_settings
            (out / files.GENERATION_CONFIG).write_text(json.dumps(settings, indent=2))


def common_companions(adapters: Sequence[tuple[str, PeftAdapter]], model_id: str) -> Companions:
    """Returns the merge's files, and refuses members that disagree.

    The base model's tokenizer is read only if it is needed to decide that."""
    (first_name, first), *others = adapters
    first_task = _task_settings(first)
    for name, adapter in others:
        task = _task_settings(adapter)
        for source in sorted(first_task.keys() | task.keys()):
            if task.get(source) != first_task.get(source):
                raise AdapterError(
                    f"{first_name!r} and {name!r} differ in their task, labels, pooling or "
                    f"processor: see {source}"
                )
    if not others:
        return Companions(first.directory, {})
    configs = [read_generation_config(adapter.directory, AdapterError) for _, adapter in adapters]
    ids_by_setting = {
        "eos_token_id": _check_tokens(adapters, model_id),
        "suppress_tokens": [set(config.suppress_token_ids) for config in configs],
        "begin_suppress_tokens": [set(config.begin_suppress_token_ids) for config in configs],
    }
    token_settings = {}
    for setting, ids_by_member in ids_by_setting.items():
        union = set().union(*ids_by_member)
        if union != ids_by_member[0]:
            token_settings[setting] = sorted(union)
    return Companions(first.directory, token_settings)


def _task_settings(adapter: PeftAdapter) -> dict[str, Any]:
    """Returns the settings that decide an adapter's task, by their file or key."""
    settings: dict[str, Any] = {"task_type": adapter.config.classifying_task}
    for name in set(contents.present(adapter.directory)).intersection(_COMPARED) - {files.CONFIG}:
        content = files.read_any_json(adapter.directory / name, AdapterError)
        if isinstance(content, dict):
            content.pop("__version__", None)
        settings[name] = content
    if (dense := adapter.directory / files.DENSE_WEIGHTS).is_file():
        settings[files.DENSE_WEIGHTS] = files.read_bytes(dense, AdapterError)
    if adapter.config.classifying_task:
        config = _read_optional(adapter.directory / files.CONFIG)
        settings[files.CONFIG] = [config.get(key) for key in _CLASSIFIER_KEYS]
        tokenizer_config = _read_optional(adapter.directory / files.TOKENIZER_CONFIG)
        settings["pad_token"] = _token_text(tokenizer_config.get("pad_token"))
    return settings


def _check_tokens(adapters: Sequence[tuple[str, PeftAdapter]], model_id: str) -> list[set[int]]:
    """Checks that the members have the same vocabulary, and returns each one's EOS token ids."""
    read_base = cache(lambda: _read_base_tokenizer(model_id))
    all_files = [
        read_adapter_tokenizer(adapter.directory, 0, TokenizerFiles()) for _, adapter in adapters
    ]
    if not any(member.tokenizer or member.tokenizer_config for member in all_files):
        return [set(member.eos_token_ids) for member in all_files]
    first_name = adapters[0][0]
    first_vocab = None
    eos_token_ids = []
    for (name, _), tokenizer_files in zip(adapters, all_files, strict=True):
        vocab, eos_id = _vocab_and_eos(name, tokenizer_files, read_base)
        first_vocab = first_vocab or vocab
        if vocab != first_vocab:
            raise AdapterError(f"{first_name!r} and {name!r} have different vocabularies")
        member_eos_ids = set(tokenizer_files.eos_token_ids)
        if eos_id is not None:
            member_eos_ids.add(eos_id)
        eos_token_ids.append(member_eos_ids)
    return eos_token_ids


def _vocab_and_eos(
    name: str, tokenizer_files: TokenizerFiles, read_base: Callable[[], TokenizerFiles]
) -> tuple[dict[str, int], int | None]:
    """Returns an adapter's vocabulary, and the id of its `eos_token`."""
    tokenizer = tokenizer_files.tokenizer or read_base().tokenizer
    inherited_config = b"" if tokenizer_files.tokenizer else read_base().tokenizer_config
    configs = filter(None, (inherited_config, tokenizer_files.tokenizer_config))
    try:
        vocab = Tokenizer.from_str(tokenizer.decode("utf-8-sig")).get_vocab()
        eos_token = None
        for config in map(json.loads, configs):
            for token_id, token in (config.get("added_tokens_decoder") or {}).items():
                vocab.setdefault(token["content"], int(token_id))
            eos_token = _token_text(config.get("eos_token")) or eos_token
        return vocab, vocab.get(eos_token) if eos_token else None
    except Exception as error:  # the tokenizers library raises no class of its own
        raise AdapterError(f"cannot read the tokenizer of {name!r}: {error}") from error


def _read_base_tokenizer(model_id: str) -> TokenizerFiles:
    try:
        repository = open_repository(model_id)
        repository.fetch([files.CONFIG, *files.TOKENIZER_FILES])
        return read_model_tokenizer(repository.directory, 0)
    except StartupError as error:
        raise AdapterError(
            "only some of the adapters have a tokenizer, so it must be compared with the base "
            f"model's; name that model in --model-id ({error})"
        ) from error


def _token_text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _read_optional(path: Path) -> dict[str, Any]:
    return files.read_json(path, AdapterError) if path.is_file() else {}
