"""What a base model's config alone says: whether it can be served, and by which implementation."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lorabay.model_loader import custom_code
from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.hf_config import (
    HFConfig,
    check_config,
    pooling_architecture,
)
from lorabay.model_loader.quantization import read_quantization
from lorabay.model_loader.quantization.base import Quantization
from lorabay.model_loader.repositories import HubRepository, LocalRepository, NotCached, Repository
from lorabay.utils import files
from lorabay.utils.errors import StartupError
from lorabay.utils.files import ADAPTER_CONFIG, CONFIG

# By `model_type`. Their activations exceed float16's range, whatever type the weights are saved in.
_OVERFLOWS_FLOAT16 = re.compile("gemma|glm4")


# Takes config.json and the quantisation, and chooses what runs the model. It returns an `HFConfig`
# for a native family, or else transformers' own config, and raises if neither can serve it.
SelectImpl = Callable[[ConfigDict, Quantization], Any]


class ModelConfig:
    hf_config: Any  # transformers' own class, unless the model is native

    def __init__(
        self,
        model_id: str,
        select_impl: SelectImpl,
        revision: str | None = None,
        repository: Repository | None = None,
        quantize: str | None = None,
    ) -> None:
        if not repository:
            is_local = Path(model_id).is_dir()
            repository = (
                LocalRepository(Path(model_id)) if is_local else HubRepository(model_id, revision)
            )
        self._model_id, self._repository = model_id, repository
        repository.fetch([CONFIG])
        self.directory, self.commit = repository.directory, repository.commit
        if not self._has(CONFIG):
            raise self._lacks(CONFIG)
        self.config_dict = fields = files.read_json(self.directory / CONFIG, StartupError)
        check_config(fields)
        custom_code.check_model(fields)
        self.quantization = read_quantization(fields, quantize)
        self.hf_config = select_impl(fields, self.quantization)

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
        """`auto` is never float16 for a model that was not saved in it, and might overflow.

        On a CPU it is bfloat16 for quantised weights, which are then multiplied in integers."""
        if name == "auto":
            saved = (
                self.hf_config.dtype or getattr(self.hf_config, "text_config", self.hf_config).dtype
            )
            saved = str(saved).removeprefix("torch.")
            if is_for_gpu:
                overflows = _OVERFLOWS_FLOAT16.search(self.config_dict["model_type"])
                name = "float16" if saved == "float16" and not overflows else "bfloat16"
            else:
                name = "bfloat16" if saved == "bfloat16" or self.quantization.name else "float32"
        dtype: torch.dtype = getattr(torch, name)
        return dtype

    def _has(self, name: str) -> bool:
        return (self.directory / name).is_file()

    def _lacks(self, what: str) -> StartupError:
        with suppress(NotCached):
            self._repository.fetch([ADAPTER_CONFIG])
        if not self._has(ADAPTER_CONFIG):
            return StartupError(f"model {self._model_id!r} has no {what}")
        fields = files.read_json(self.directory / ADAPTER_CONFIG, StartupError)
        base = fields.get("base_model_name_or_path") or "BASE_MODEL"
        return StartupError(
            f"{self._model_id!r} is an adapter, not a base model; "
            f"serve it with --model-id {base} --lora-modules NAME={self._model_id}"
        )
