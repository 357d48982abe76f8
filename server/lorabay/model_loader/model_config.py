"""Fetches a base model's config, and decides whether and by which implementation it is served."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from lorabay.model_loader import custom_code
from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.gguf.repository import GGUFRepository
from lorabay.model_loader.hf_config import HFConfig, check_config, pooling_architecture
from lorabay.model_loader.quantization import read_quantization
from lorabay.model_loader.quantization.base import Quantization
from lorabay.model_loader.repositories import NotCached, Repository
from lorabay.model_loader.sources import open_repository
from lorabay.utils import files
from lorabay.utils.errors import StartupError
from lorabay.utils.files import ADAPTER_CONFIG, CONFIG

# These model types' activations overflow float16, whatever dtype their weights are saved in.
_OVERFLOWS_FLOAT16 = re.compile("gemma|glm4")


# Takes config.json and the quantisation, and chooses what runs the model. It returns an `HFConfig`
# for a native family, or else transformers' own config, and raises if neither can serve it.
SelectImpl = Callable[[ConfigDict, Quantization], Any]


class ModelConfig:
    """Holds a model's checked config.json. It downloads no other file of a valid model."""

    hf_config: Any  # transformers' own class, unless the model is native

    def __init__(
        self,
        model_id: str,
        select_impl: SelectImpl,
        revision: str | None = None,
        repository: Repository | None = None,
        quantize: str | None = None,
    ) -> None:
        repository = repository or open_repository(model_id, revision)
        self._model_id = model_id
        self._repository = repository
        repository.fetch([CONFIG])
        self.directory = repository.directory
        self.commit = repository.commit
        if not self._has(CONFIG):
            raise self._missing_file_error(CONFIG)
        self.config_dict = files.read_json(self.directory / CONFIG, StartupError)
        check_config(self.config_dict)
        custom_code.check_model(self.config_dict)
        self.quantization = read_quantization(self.config_dict, quantize)
        self.hf_config = select_impl(self.config_dict, self.quantization)
        if isinstance(repository, GGUFRepository) and not self.is_native:
            raise StartupError(
                "a GGUF file needs a native family, and transformers runs this model"
            )

    @property
    def is_native(self) -> bool:
        return isinstance(self.hf_config, HFConfig)

    @property
    def generates(self) -> bool:
        return not pooling_architecture(self.config_dict)

    @property
    def model_impl(self) -> str:
        return "native" if self.is_native else "transformers"

    def choose_dtype(self, name: str, is_for_gpu: bool = False) -> torch.dtype:
        """Resolves `--dtype`.

        `auto` keeps a 16-bit dtype, unless the model would overflow float16 on a GPU. It is
        bfloat16 for a CPU's quantised weights, whose matmuls then run in integers. On a CPU, only a
        native family keeps float16: in fixed point, Pythia's errors are 45 times as large.
        """
        if name != "auto":
            dtype: torch.dtype = getattr(torch, name)
            return dtype
        text_config = getattr(self.hf_config, "text_config", self.hf_config)
        saved = str(self.hf_config.dtype or text_config.dtype).removeprefix("torch.")
        if is_for_gpu:
            overflows = _OVERFLOWS_FLOAT16.search(self.config_dict["model_type"])
            return torch.float16 if saved == "float16" and not overflows else torch.bfloat16
        if saved == "bfloat16" or self.quantization.name:
            return torch.bfloat16
        return torch.float16 if saved == "float16" and self.is_native else torch.float32

    def _has(self, name: str) -> bool:
        return (self.directory / name).is_file()

    def _missing_file_error(self, what: str) -> StartupError:
        """Returns the error for a missing file, with advice if the model is in fact an adapter."""
        with suppress(NotCached):
            self._repository.fetch([ADAPTER_CONFIG])
        if not self._has(ADAPTER_CONFIG):
            message = f"model {self._model_id!r} has no {what}"
            if "gguf" in self._model_id.lower() or any(self.directory.glob("*.gguf")):
                message += f"; name a GGUF file itself, as in {self._model_id}/FILE.gguf"
            return StartupError(message)
        adapter_config = files.read_json(self.directory / ADAPTER_CONFIG, StartupError)
        base = adapter_config.get("base_model_name_or_path") or "BASE_MODEL"
        return StartupError(
            f"{self._model_id!r} is an adapter, not a base model; "
            f"serve it with --model-id {base} --lora-modules NAME={self._model_id}"
        )
