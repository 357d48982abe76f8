"""Fetches a base model's files from a directory, the Hub or S3."""

from collections.abc import Sequence
from pathlib import Path

import torch
from loguru import logger

from lorabay.model_loader.file_stamps import FileStamp, stamp_files
from lorabay.model_loader.gguf.repository import GGUFRepository
from lorabay.model_loader.hf_config import has_language_head
from lorabay.model_loader.model_config import ModelConfig, SelectImpl
from lorabay.model_loader.repositories import HubRepository, NotCached, Repository
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.model_loader.weights import MATRIX_NAMES
from lorabay.proto.shard_pb2 import TokenizerFiles
from lorabay.tokenizer.generation_config import read_model_generation_config
from lorabay.tokenizer.loader import read_model_tokenizer
from lorabay.utils import files
from lorabay.utils.errors import StartupError
from lorabay.utils.files import ADAPTER_CONFIG

_INDEX = ".index.json"
# In transformers' order of preference.
_WEIGHT_FILES = [
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
]


class Checkpoint(ModelConfig):
    """Holds a base model's files. It checks the config before it downloads any weights.

    With `headers_only` it downloads none, and `tensors` is empty if the weights' headers cannot be
    read either. A GGUF file holds the config too, and so is always downloaded.
    """

    # These say why a task cannot be served, if its files could not be fetched.
    pooling_refusal: str | None = None
    image_refusal: str | None = None
    _has_generation_settings = True

    def __init__(
        self,
        model_id: str,
        select_impl: SelectImpl,
        revision: str | None = None,
        repository: Repository | None = None,
        quantize: str | None = None,
        headers_only: bool = False,
    ) -> None:
        super().__init__(model_id, select_impl, revision, repository, quantize)
        self._fetch_tokenizer_files()
        # transformers does not cache the files of tasks that it is not asked for. An offline cache
        # may therefore lack them, and then only those tasks are refused.
        self.pooling_refusal = self._fetch_pooling_files()
        self._has_generation_settings = self._fetch_generation_config()
        read_model_generation_config(self.directory)  # refuses settings that lorabay would ignore
        self.image_refusal = self._try_to_fetch([*files.IMAGE_CONFIGS, files.PROCESSOR_TEMPLATE])
        self._try_to_fetch([ADAPTER_CONFIG])
        self.weight_files: list[Path] = []
        self.weight_stamps: list[FileStamp] | None = None  # from before the files were opened
        if isinstance(self._repository, GGUFRepository):
            self.weight_files = self._repository.weight_files
            self.weight_stamps = self._repository.weight_stamps
            self.tensors = CheckpointTensors([], opened=self._repository.tensors)
        elif headers_only:
            self.tensors = self._read_headers()
        else:
            self.weight_files = self._fetch_weights()
            self.weight_stamps = stamp_files(self.weight_files)
            self.tensors = CheckpointTensors(self.weight_files)
        if self._has(ADAPTER_CONFIG):
            logger.warning(
                "The adapter among the model's files is not applied; to serve it, move it to a "
                "directory of its own, or pass --skip-check unused-weights"
            )

    @property
    def generates(self) -> bool:
        """Returns whether the model can generate. sentence-transformers saves no LM head."""
        is_tied = getattr(self.hf_config, "tie_word_embeddings", False)
        has_head = is_tied or any(f"lm_head.{name}" in self.tensors for name in MATRIX_NAMES)
        can_generate = super().generates and self._has_generation_settings
        return can_generate and (has_head or not self._has(files.MODULES))

    def min_weight_bytes(self, dtype: torch.dtype) -> int:
        """Returns a lower bound on the memory of the weights, without reading them."""
        quantization = self.quantization
        is_quantized_online = quantization.quantizer("projection") is not None
        bits = quantization.bits("", "projection") if is_quantized_online else None
        return self.tensors.size(bits / 8 if bits else dtype.itemsize)

    def read_tokenizer_files(self, vocab_size: int = 0) -> TokenizerFiles:
        """A caller that does not know the `vocab_size` yet sets it in the result."""
        return read_model_tokenizer(self.directory, vocab_size, self._model_id)

    def _fetch_tokenizer_files(self) -> None:
        tool_use = files.ROUTER_FILES["tool_use_template"]
        names = *files.ROUTER_FILES.values(), *files.TOKEN_LISTS
        self._repository.fetch([name for name in names if name != tool_use])
        # transformers lists that template's directory, and so never notes that it is absent.
        self._repository.fetch([tool_use], strict=False)
        if not self._has(files.TOKENIZER):
            # A tokenizer needs only some of these, and is refused if it lacks them.
            self._repository.fetch(files.SLOW_TOKENIZER_FILES, strict=False)

    def _fetch_pooling_files(self) -> str | None:
        """Fetches sentence-transformers' files. Returns the reason if some are unavailable."""
        reason = self._try_to_fetch([files.MODULES])
        if reason or not self._has(files.MODULES):
            return reason
        if reason := self._try_to_fetch([files.SENTENCE_BERT_CONFIG, files.PROMPTS_CONFIG]):
            return reason
        # modules.json tells which of the others are needed.
        other_files = *files.TASK_FILES, *files.OLD_SENTENCE_BERT_CONFIGS
        return self._try_to_fetch(other_files, strict=False)

    def _fetch_generation_config(self) -> bool:
        """Fetches generation_config.json. Returns False if a pooling model must do without it."""
        try:
            self._repository.fetch([files.GENERATION_CONFIG])
        except NotCached as error:
            if has_language_head(self.config_dict) and not self._has(files.MODULES):
                raise
            logger.info("The model only pools: {}", error)
            return False
        return True

    def _try_to_fetch(self, names: Sequence[str], strict: bool = True) -> str | None:
        """Fetches optional files. Returns the reason if some that may exist are unavailable."""
        try:
            self._repository.fetch(names, strict)
        except NotCached as error:
            return str(error)
        return None

    def _read_headers(self) -> CheckpointTensors:
        if isinstance(self._repository, HubRepository):
            has_usual_names = self._weight_file_names() == _WEIGHT_FILES
            return CheckpointTensors([], self._repository.headers() if has_usual_names else None)
        has_weights = any(map(self._has, self._weight_file_names()))
        return CheckpointTensors(self._fetch_weights() if has_weights else [])

    def _weight_file_names(self) -> list[str]:
        custom_name = self.config_dict.get("transformers_weights")
        return [custom_name] if custom_name else _WEIGHT_FILES

    def _fetch_weights(self) -> list[Path]:
        custom_name = self.config_dict.get("transformers_weights")
        for name in self._weight_file_names():
            self._repository.fetch([name])
            if self._has(name):
                names = self._fetch_indexed_files(name) if name.endswith(_INDEX) else [name]
                return [self.directory / file_name for file_name in names]
        raise self._missing_file_error(
            custom_name or "model.safetensors, pytorch_model.bin or index of shards"
        )

    def _fetch_indexed_files(self, index: str) -> list[str]:
        """Fetches the files that an index lists, and returns their names."""
        weight_map = files.read_json(self.directory / index, StartupError).get("weight_map")
        if not isinstance(weight_map, dict):
            raise StartupError(f"{index} has no weight_map")
        names = sorted({str(name) for name in weight_map.values()})
        self._repository.fetch(names)
        return names
