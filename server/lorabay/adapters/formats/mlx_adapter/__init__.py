"""Reads the directory that MLX-LM's trainer saves."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lorabay.adapters.formats.base import TensorReader
from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.safetensors_file import SafetensorsFormat
from lorabay.utils.errors import AdapterError
from lorabay.utils.files import ADAPTER_CONFIG, read_json


class _Settings(NamedTuple):
    base_model: Any
    use_dora: bool
    rank: int
    scale: float


class MLXFormat(SafetensorsFormat):
    marker = "adapters.safetensors"

    def read_config(self, directory: Path) -> AdapterConfig:
        settings = _read_settings(directory)
        fields = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": settings.base_model,
            "use_dora": settings.use_dora,
        }
        return AdapterConfig(fields, scale_of_rank=lambda _: settings.scale)

    @contextmanager
    def open(self, directory: Path) -> Iterator[TensorReader]:
        from lorabay.adapters.formats.mlx_adapter.reader import MLXAdapterReader  # imports torch

        with super().open(directory) as file:
            yield MLXAdapterReader(file, _read_settings(directory).rank)


def _read_settings(directory: Path) -> _Settings:
    """Reads the config, in which the trainer saves all of its arguments.

    MLX-LM's loader reads only these settings, and those that say which modules have tensors."""
    fields = read_json(directory / ADAPTER_CONFIG, AdapterError)
    fine_tune_type = fields.get("fine_tune_type", "lora")
    if fine_tune_type not in ("lora", "dora"):
        raise AdapterError(
            f"fine_tune_type in {ADAPTER_CONFIG} is {json.dumps(fine_tune_type)[:80]}, and only "
            "lora and dora are adapters; `mlx_lm.fuse` makes a base model of a full fine-tune"
        )
    parameters = fields.get("lora_parameters")
    if not isinstance(parameters, dict):
        raise AdapterError(
            f"{MLXFormat.marker} is MLX-LM's, but {ADAPTER_CONFIG} has no lora_parameters"
        )
    if "lora_layers" in fields and "num_layers" not in fields and "alpha" in parameters:
        raise AdapterError(
            f"{ADAPTER_CONFIG} has lora_layers and alpha, so a release of MLX-LM saved it that may "
            "have scaled it differently; remove alpha, and set scale to the whole multiplier"
        )
    return _Settings(
        base_model=fields.get("model"),
        use_dora=fine_tune_type == "dora",
        rank=_number(parameters, "rank", int),
        scale=_number(parameters, "scale", int, float),
    )


def _number(parameters: dict[str, Any], key: str, *types: type) -> Any:
    value: Any = parameters.get(key)
    if type(value) not in types or not 0 < abs(value) < 2**31:
        raise AdapterError(
            f"lora_parameters.{key} in {ADAPTER_CONFIG} cannot be {json.dumps(value)[:80]}"
        )
    return value
