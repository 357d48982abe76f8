"""Reads the GGUF files into which llama.cpp's convert_lora_to_gguf.py converts adapters."""

import math
import reprlib
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorabay.adapters.formats.base import AdapterFormat, TensorReader
from lorabay.adapters.formats.config import AdapterConfig, are_token_ids
from lorabay.utils.checks import Verdicts
from lorabay.utils.errors import AdapterError
from lorabay.utils.files import ADAPTER_CONFIG

if TYPE_CHECKING:
    from lorabay.utils.gguf_file import GGUFFile

_MAX_HEADER_BYTES = 1 << 20  # an adapter has no tokenizer, and a tensor's entry takes 70 bytes
_ALPHA = "adapter.lora.alpha"
_INVOCATION_TOKENS = "adapter.alora.invocation_tokens"
_VERDICTS = Verdicts(
    applied=("adapter.type", _ALPHA, _INVOCATION_TOKENS), harmless=("adapter.lora.task_name",)
)


class GGUFFormat(AdapterFormat):
    marker = "adapter_model.gguf"
    holds_config = True

    def read_config(self, directory: Path) -> AdapterConfig:
        if (directory / ADAPTER_CONFIG).exists():
            raise AdapterError(
                f"{self.marker} has its own config, so {ADAPTER_CONFIG} would be ignored; "
                "name or upload the GGUF file alone"
            )
        file = self._open_file(directory)
        _check_metadata(file.metadata, file.architecture)
        alpha = file.metadata.get(_ALPHA)
        fields = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": _base_model(file.metadata),
            "alora_invocation_tokens": file.metadata.get(_INVOCATION_TOKENS),
        }
        return AdapterConfig(fields, scale_of_rank=lambda rank: alpha / rank if alpha else 1.0)

    def is_complete(self, directory: Path) -> bool:
        from lorabay.utils.gguf_file import CutShort

        try:
            self._open_file(directory)
        except AdapterError as error:
            return not isinstance(error.__cause__, CutShort)
        return True

    def open(self, directory: Path) -> AbstractContextManager[TensorReader]:
        from lorabay.adapters.formats.gguf_adapter.reader import GGUFAdapterReader  # imports torch

        return nullcontext(GGUFAdapterReader(self._open_file(directory)))

    def _open_file(self, directory: Path) -> "GGUFFile":
        from lorabay.utils.gguf_file import GGUFFile  # the client need not import `gguf`

        return GGUFFile(directory / self.marker, AdapterError, _MAX_HEADER_BYTES, "adapter")


def _check_metadata(metadata: dict[str, Any], architecture: str) -> None:
    if metadata.get("adapter.type") != "lora":
        raise _invalid(metadata, "adapter.type")
    # llama.cpp takes an alpha of 0 for a scale of 1, and PEFT for a scale of 0.
    alpha = metadata.get(_ALPHA, 1)
    if type(alpha) not in (int, float) or not alpha or not math.isfinite(alpha):
        raise _invalid(metadata, _ALPHA)
    if not are_token_ids(metadata.get(_INVOCATION_TOKENS, [])):
        raise _invalid(metadata, _INVOCATION_TOKENS)
    # These come from the adapter's model card, or repeat the config of the base model.
    descriptions = ("general.", f"{architecture}.")
    settings = {key: value for key, value in metadata.items() if not key.startswith(descriptions)}
    _VERDICTS.check(settings, "its GGUF metadata", AdapterError)


def _invalid(metadata: dict[str, Any], key: str) -> AdapterError:
    return AdapterError(f"{key} in its GGUF metadata cannot be {reprlib.repr(metadata.get(key))}")


def _base_model(metadata: dict[str, Any]) -> str:
    """Returns the base model that the adapter's model card named, preferably as a Hub id."""
    url = str(metadata.get("general.base_model.0.repo_url", ""))
    name = str(metadata.get("general.base_model.0.name", ""))
    return url.removeprefix("https://huggingface.co/") or name
