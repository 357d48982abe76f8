"""A base model's files, from a folder, the Hub or S3."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from lorabay import files
from lorabay.adapters.config import FILE as ADAPTER_CONFIG
from lorabay.config_defaults import Fields, with_defaults
from lorabay.errors import StartError
from lorabay.models.builder import Build
from lorabay.models.config import FILE as CONFIG
from lorabay.models.config import check_config, read_config
from lorabay.models.families import FAMILIES
from lorabay.models.repositories import Folder, Hub, Repository
from lorabay.models.tensors import Tensors
from lorabay.proto.shard_pb2 import Vocabulary
from lorabay.vocabulary import read_model_vocabulary

_INDEX = ".index.json"
# In transformers' order of preference.
_WEIGHTS = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)
]
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Checkpoint:
    """Its config is checked, and an implementation chosen, before any weights are downloaded."""

    config: Any  # transformers' own class, unless the model is native
    build: Build | None = None  # of a native model

    def __init__(
        self,
        model_id: str,
        revision: str | None = None,
        repository: Repository | None = None,
        with_defaults: Callable[[Fields], Fields] = with_defaults,
        model_impl: str = "auto",
    ) -> None:
        if not repository:
            is_local = Path(model_id).is_dir()
            repository = Folder(Path(model_id)) if is_local else Hub(model_id, revision)
        self._model_id, self._repository = model_id, repository
        repository.fetch([CONFIG])
        self.folder, self.commit = repository.folder, repository.commit
        if not self._has(CONFIG):
            raise self._lacks(CONFIG)
        fields = files.read_json(self.folder / CONFIG, StartError)
        check_config(fields)
        if model_impl == "native" or (model_impl == "auto" and fields["model_type"] in FAMILIES):
            try:
                self.config = read_config(fields, FAMILIES, with_defaults)
                self.build = FAMILIES[self.config.model_type](self.config)
            except StartError as error:
                if model_impl == "native":
                    raise
                logger.warning("Leaving the model to transformers, as natively {}", error)
        if not self.build:
            from lorabay.models.generic import loading

            self.config = loading.read_config(fields)

        repository.fetch([*files.ROUTER_FILES.values(), files.GENERATION_CONFIG])
        if not self._has(files.TOKENIZER):
            repository.fetch(files.SLOW_TOKENIZER_FILES)
        repository.fetch([*files.TOKEN_LISTS, ADAPTER_CONFIG], are_extras=True)
        self.weight_files = self._fetch_weights(fields.get("transformers_weights"))
        self.tensors = Tensors(self.weight_files)
        if self._has(ADAPTER_CONFIG):
            logger.warning("The adapter among the model's files applies only to requests for it")

    @property
    def model_impl(self) -> str:
        return "native" if self.build else "transformers"

    def choose_dtype(self, name: str, is_for_gpu: bool = False) -> torch.dtype:
        """`auto` is never float16 for a model that was not saved in it, and might overflow."""
        if name == "auto":
            saved = self.config.dtype or getattr(self.config, "text_config", self.config).dtype
            saved = str(saved).removeprefix("torch.")
            own, usual = ("float16", "bfloat16") if is_for_gpu else ("bfloat16", "float32")
            name = own if saved == own else usual
        dtype: torch.dtype = getattr(torch, name)
        return dtype

    def parameter_count(self) -> int:
        return self.tensors.parameter_count()

    def vocabulary(self, size: int) -> Vocabulary:
        vocabulary = read_model_vocabulary(self.folder, size)
        vocabulary.eos_ids.extend(files.read_eos_ids(self.folder / CONFIG, StartError))
        return vocabulary

    def sampling_defaults(self) -> dict[str, float]:
        path = self.folder / files.GENERATION_CONFIG
        fields = files.read_json(path, StartError) if path.is_file() else {}
        return {key: fields[key] for key in _SAMPLING if isinstance(fields.get(key), int | float)}

    def _fetch_weights(self, named: str | None) -> list[Path]:
        for name in [named] if named else _WEIGHTS:
            self._repository.fetch([name])
            if self._has(name):
                names = self._shards(name) if name.endswith(_INDEX) else [name]
                return [self.folder / name for name in names]
        raise self._lacks(named or "model.safetensors, pytorch_model.bin or index of shards")

    def _shards(self, index: str) -> list[str]:
        places = files.read_json(self.folder / index, StartError).get("weight_map")
        if not isinstance(places, dict):
            raise StartError(f"{index} has no weight_map")
        self._repository.fetch(names := sorted(set(map(str, places.values()))))
        return names

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def _lacks(self, what: str) -> StartError:
        self._repository.fetch([ADAPTER_CONFIG], are_extras=True)
        if not self._has(ADAPTER_CONFIG):
            return StartError(f"model {self._model_id!r} has no {what}")
        fields = files.read_json(self.folder / ADAPTER_CONFIG, StartError)
        base = fields.get("base_model_name_or_path") or "BASE_MODEL"
        return StartError(
            f"{self._model_id!r} is an adapter, not a base model; "
            f"serve it with --model-id {base} --lora-modules NAME={self._model_id}"
        )
