"""What a base model's config alone says: whether it can be served, and by which implementation."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from lorabay import files
from lorabay.config_defaults import Fields, with_defaults
from lorabay.errors import StartError
from lorabay.files import ADAPTER_CONFIG, CONFIG
from lorabay.models import custom_code
from lorabay.models.builder import Build
from lorabay.models.config import check_config, pooling_architecture, read_config
from lorabay.models.families import FAMILIES
from lorabay.models.quantization import read_quantization
from lorabay.models.repositories import Folder, Hub, NotCached, Repository

# By `model_type`. Their activations exceed float16's range, whatever type the weights are saved in.
_OVERFLOWS_FLOAT16 = re.compile("gemma|glm4")


class Description:
    config: Any  # transformers' own class, unless the model is native
    build: Build | None = None  # of a native model

    def __init__(
        self,
        model_id: str,
        revision: str | None = None,
        repository: Repository | None = None,
        with_defaults: Callable[[Fields], Fields] = with_defaults,
        model_impl: str = "auto",
        quantize: str | None = None,
    ) -> None:
        if not repository:
            is_local = Path(model_id).is_dir()
            repository = Folder(Path(model_id)) if is_local else Hub(model_id, revision)
        self._model_id, self._repository = model_id, repository
        repository.fetch([CONFIG])
        self.folder, self.commit = repository.folder, repository.commit
        if not self._has(CONFIG):
            raise self._lacks(CONFIG)
        self.fields = fields = files.read_json(self.folder / CONFIG, StartError)
        check_config(fields)
        custom_code.check_model(fields)
        self.quantization = read_quantization(fields, quantize)
        if model_impl == "native" or (model_impl == "auto" and fields["model_type"] in FAMILIES):
            try:
                self.config = read_config(fields, FAMILIES, with_defaults)
                self.build = FAMILIES[self.config.model_type](self.config)
            except StartError as error:
                if model_impl == "native":
                    raise
                logger.warning("Trying transformers, since the native family cannot: {}", error)
        if not self.build:
            if name := self.quantization.name:
                raise StartError(
                    f"{name} weights need a native family, and transformers runs this model"
                )
            if kind := pooling_architecture(fields):
                raise StartError(
                    f"architecture {kind!r} needs a native family, as it does not generate text"
                )
            from lorabay.models.generic import loading

            self.config = loading.read_config(fields)

    @property
    def generates(self) -> bool:
        return not pooling_architecture(self.fields)

    @property
    def model_impl(self) -> str:
        return "native" if self.build else "transformers"

    def choose_dtype(self, name: str, is_for_gpu: bool = False) -> torch.dtype:
        """`auto` is never float16 for a model that was not saved in it, and might overflow.

        On a CPU it is bfloat16 for quantised weights, which are then multiplied in integers."""
        if name == "auto":
            saved = self.config.dtype or getattr(self.config, "text_config", self.config).dtype
            saved = str(saved).removeprefix("torch.")
            if is_for_gpu:
                overflows = _OVERFLOWS_FLOAT16.search(self.fields["model_type"])
                name = "float16" if saved == "float16" and not overflows else "bfloat16"
            else:
                name = "bfloat16" if saved == "bfloat16" or self.quantization.name else "float32"
        dtype: torch.dtype = getattr(torch, name)
        return dtype

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def _lacks(self, what: str) -> StartError:
        with suppress(NotCached):
            self._repository.fetch([ADAPTER_CONFIG])
        if not self._has(ADAPTER_CONFIG):
            return StartError(f"model {self._model_id!r} has no {what}")
        fields = files.read_json(self.folder / ADAPTER_CONFIG, StartError)
        base = fields.get("base_model_name_or_path") or "BASE_MODEL"
        return StartError(
            f"{self._model_id!r} is an adapter, not a base model; "
            f"serve it with --model-id {base} --lora-modules NAME={self._model_id}"
        )
