"""Computes the hash that binds a name to its files. Registries store it, so it must not change."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from lorabay.adapters.formats import contents, registry
from lorabay.utils.errors import AdapterError, SourceUnavailable

# A stored hash covers only the files that its release read. These lists are therefore fixed.
_BEFORE_POOLING = frozenset({
    "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "tokenizer.json",
    "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja",
    "generation_config.json", "tokenizer.model", "vocab.json", "merges.txt",
    "special_tokens_map.json", "added_tokens.json",
})  # fmt: skip
_BEFORE_PROCESSORS = _BEFORE_POOLING | {
    "vocab.txt", "config.json", "modules.json", "1_Pooling/config.json",
    "sentence_bert_config.json", "config_sentence_transformers.json", "2_Dense/config.json",
    "1_LogitScore/config.json", "2_Dense/model.safetensors",
}  # fmt: skip


class BoundFiles(NamedTuple):
    sha256: str
    names: list[str]  # of the files that the hash covers
    left_out: list[str]  # files that a new load would read as well


def bind(directory: Path, known_sha256: str = "") -> BoundFiles:
    """Finds the files that a stored hash stands for, or without one hashes all that are read."""
    digests = {name: _file_digest(directory, name) for name in contents.present(directory)}
    for release_files in (digests.keys(), _BEFORE_PROCESSORS, _BEFORE_POOLING):
        names = [name for name in digests if name in release_files or registry.weights_dir_of(name)]
        sha256 = _listing_digest(names, digests)
        if known_sha256 in ("", sha256):
            return BoundFiles(sha256, names, sorted(digests.keys() - names))
    raise SourceUnavailable(
        "its files have changed since it was loaded; put them back, or load the name again with "
        "`load_inplace`"
    )


def _file_digest(directory: Path, name: str) -> str:
    try:
        with (directory / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise AdapterError(f"cannot read {name}: {error.strerror}") from error


def _listing_digest(names: Iterable[str], digests: Mapping[str, str]) -> str:
    """Hashes what `sha256sum` prints for these files."""
    listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(names))
    return hashlib.sha256(listing.encode()).hexdigest()
