"""A base model's files, from a folder, the Hub or S3."""

import math
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorabay.errors import AdapterError, StartError
from lorabay.files import (
    GENERATION_CONFIG,
    VOCABULARY_FILES,
    read_eos_ids,
    read_json,
    read_vocabulary,
)
from lorabay.models.config import Config
from lorabay.proto.shard_pb2 import Vocabulary

_INDEX = "model.safetensors.index.json"
_FILES = ["config.json", *VOCABULARY_FILES, _INDEX, "model.safetensors", "model-*.safetensors"]
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_FLOATS = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    def __init__(self, model_id: str, revision: str | None = None) -> None:
        is_local = Path(model_id).is_dir()
        self.folder = Path(model_id) if is_local else _download(model_id, revision)
        self.commit = None if is_local else self.folder.name
        self.config = Config.of_text_model(read_json(self.folder / "config.json", StartError))

        names = {"model.safetensors"}
        if (self.folder / _INDEX).is_file():
            names = set(read_json(self.folder / _INDEX, StartError)["weight_map"].values())
        try:
            files = [safe_open(self.folder / name, "pt", backend="pread") for name in names]
        except (OSError, SafetensorError) as error:
            raise StartError(f"cannot read the safetensors of {model_id}: {error}") from error
        self._files = {key: file for file in files for key in file.keys()}  # noqa: SIM118

    @staticmethod
    def from_s3(address: str, into: Path) -> "Checkpoint":
        from lorabay.adapters.sources import s3

        def choose(names: set[str]) -> list[str]:
            if "config.json" not in names:
                raise AdapterError("there is no config.json at that address")
            return [name for name in names if any(fnmatchcase(name, file) for file in _FILES)]

        try:
            return Checkpoint(str(s3.download_files(address, into, choose)))
        except AdapterError as error:
            raise StartError(f"S3 did not provide model {address!r}: {error}") from error

    def choose_dtype(self, name: str, is_for_gpu: bool = False) -> torch.dtype:
        """`auto` is never float16 for a model that was not saved in it, and might overflow."""
        if name == "auto":
            saved = self.config.get("dtype", self.config.get("torch_dtype"))
            own, usual = ("float16", "bfloat16") if is_for_gpu else ("bfloat16", "float32")
            name = own if saved == own else usual
        dtype: torch.dtype = getattr(torch, name)
        return dtype

    def parameter_count(self) -> int:
        weights = (key for key in self._files if key.endswith(".weight"))
        return sum(math.prod(self._files[key].get_slice(key).get_shape()) for key in weights)

    def vocabulary(self, size: int) -> Vocabulary:
        vocabulary = read_vocabulary(self.folder, size, StartError)
        if not vocabulary.tokenizer:
            raise StartError("the model has no tokenizer.json")
        vocabulary.eos_ids.extend(read_eos_ids(self.folder / "config.json", StartError))
        return vocabulary

    def sampling_defaults(self) -> dict[str, float]:
        path = self.folder / GENERATION_CONFIG
        fields = read_json(path, StartError) if path.is_file() else {}
        return {key: fields[key] for key in _SAMPLING if isinstance(fields.get(key), int | float)}

    def tensor(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = ()) -> Tensor:
        """Checks the whole shape, and reads only `part`."""
        if not (key := next((key for key in _spellings(name) if key in self._files), None)):
            raise StartError(f"the model's weights have no tensor {name}")
        stored = self._files[key].get_slice(key)
        if (dtype := stored.get_dtype()) not in _FLOATS:
            raise StartError(f"{name} is stored as {dtype}: quantised models are not supported")
        if (found := stored.get_shape()) != list(shape):
            raise StartError(f"{name} has shape {found}, but config.json implies {list(shape)}")
        tensor: Tensor = stored[part] if part else self._files[key].get_tensor(key)
        return tensor


def _spellings(name: str) -> list[str]:
    return [
        name,
        name.partition(".")[2],  # in a model saved without its head
        "language_model." + name.replace("language_model.", ""),  # in one that also has vision
    ]


def _download(model_id: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model_id, revision=revision, allow_patterns=_FILES))
    except Exception as error:
        reason = " ".join(str(error).split())
        raise StartError(
            f"model {model_id!r} is not a folder, and the Hub did not provide it: {reason}"
        ) from error
