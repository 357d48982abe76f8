"""Loads a config and a module with transformers. Only its own classes run, never remote code."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig

from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.model_config import ModelConfig
from lorabay.model_loader.quantization.base import CheckpointQuantization
from lorabay.model_loader.unused_weights import check_unused
from lorabay.model_loader.weights import MetaWeightLoader, WeightLoader
from lorabay.models.transformers.model_classes import (
    POOLER,
    choose_class,
    classifier_heads,
    is_saved_without_decoder,
    is_text_model,
    pretraining_heads,
)
from lorabay.models.transformers.module_call import has_lm_head
from lorabay.models.transformers.saved_weights import dequantized_state_dict
from lorabay.utils.errors import StartupError, abridge
from lorabay.utils.files import CONFIG, GENERATION_CONFIG

# With these a config could have kernels fetched from the Hub, other files read, or a library for
# quantisation called.
_UNSAFE_KEYS = (
    *("attn_implementation", "experts_implementation", "transformers_weights", "auto_map"),
    *("quantization_config", "compression_config"),
)
# Only eager attention is complete in every model. Others may skip soft caps or attention sinks.
_OPTIONS = {"attn_implementation": "eager", "trust_remote_code": False}
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
_DEFAULT_CONTEXT = 8192


def read_config(config_dict: ConfigDict) -> Any:
    """Returns transformers' config, and refuses any model but a decoder or an encoder of text."""
    if not is_text_model(model_type := config_dict["model_type"]):
        raise StartupError(
            f"model_type {model_type!r} is not a causal language model or a text encoder of "
            f"transformers {transformers.__version__}, and lorabay never runs a model's remote code"
        )
    config = parse_config(config_dict)
    if config.is_encoder_decoder and not is_saved_without_decoder(config):
        raise StartupError(
            f"this {model_type} model has an encoder and a decoder, which is not supported"
        )
    return config


def parse_config(config_dict: ConfigDict) -> Any:
    """Has `AutoConfig` read a config, without the keys that could run code or read other files."""
    with (
        TemporaryDirectory() as directory,
        as_startup_error(f"transformers cannot read the model's {CONFIG}"),
    ):
        Path(directory, CONFIG).write_text(json.dumps(_without_unsafe_keys(config_dict)))
        return AutoConfig.from_pretrained(directory, trust_remote_code=False)


def context_length(config: Any, longrope_threshold: int | None) -> int:
    """Returns the longest request that the model gets right, given `Model.longrope_threshold`."""
    text_config = config.get_text_config(decoder=True)
    stated = (getattr(text_config, key, None) for key in _CONTEXT_KEYS)
    context = next((length for length in stated if length and length > 0), _DEFAULT_CONTEXT)
    rope = getattr(text_config, "rope_parameters", None) or {}
    # Beyond LongRoPE's trained length a cache is wrong, unless the router recomputes it there.
    if not longrope_threshold:
        for parameters in (rope, *rope.values()):
            if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
                context = min(context, parameters["original_max_position_embeddings"])
    # Beyond this length Doge selects among tied keys, so its output would depend on the chunking.
    return int(min(context, getattr(text_config, "keep_window_size", context)))


def empty_module(model_config: ModelConfig) -> Any:
    """Builds the module on the meta device, where weights have shapes and no memory."""
    with torch.device("meta"), as_startup_error("transformers cannot build the model"):
        module_class, config = choose_class(model_config.hf_config, model_config.generates)
        return module_class._from_config(config, attn_implementation="eager")


def load_module(checkpoint: Checkpoint, loader: WeightLoader) -> Any:
    """Loads the module. Its tensors may be memory-mapped, and quantised ones are dequantised."""
    if isinstance(checkpoint.quantization, CheckpointQuantization):
        state_dict = _state_dict(checkpoint, loader, checkpoint.tensors.read_raw)
        return _from_pretrained(checkpoint, None, state_dict=state_dict, dtype=loader.dtype)
    checkpoint.tensors.refuse_quantized()
    # transformers applies any adapter that it finds beside the weights, so it is given a temporary
    # directory that links to nothing else.
    files = checkpoint.weight_files
    with TemporaryDirectory() as directory:
        file_name = "pytorch_model.bin" if files[0].suffix == ".bin" else "model.safetensors"
        names = [file_name] if len(files) == 1 else [f"{i}-{file_name}" for i in range(len(files))]
        for name, file in zip(names, files, strict=True):
            Path(directory, name).symlink_to(file.absolute())
        index = {"metadata": {}, "weight_map": {name: name for name in names}}
        Path(directory, f"{file_name}.index.json").write_text(json.dumps(index))
        Path(directory, GENERATION_CONFIG).write_text("{}")
        return _from_pretrained(checkpoint, directory, dtype=loader.dtype)


def check_headers(checkpoint: Checkpoint, loader: MetaWeightLoader) -> None:
    """Refuses what `load_module` would, by having transformers load meta tensors."""

    def read(name: str) -> Tensor:
        return torch.empty(checkpoint.tensors.shape(name), device="meta")

    state_dict = _state_dict(checkpoint, loader, read)
    _from_pretrained(checkpoint, None, state_dict=state_dict, device_map="meta")


def _state_dict(
    checkpoint: Checkpoint, loader: WeightLoader, read: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    """Dequantises the matrices that are quantised, and reads each other tensor with `read`."""
    tensors = checkpoint.tensors
    with tensors.recording_reads() as quantized_names:
        state_dict = dequantized_state_dict(empty_module(checkpoint), loader)
    for name, header in tensors.headers().items():
        if name not in quantized_names:
            if name.endswith(("weight", "_proj")):
                tensors.expect(name, tuple(header.shape))  # which refuses integers
            state_dict[name] = read(name)
    return state_dict


def _from_pretrained(checkpoint: Checkpoint, directory: str | None, **options: Any) -> Any:
    """Has transformers load the weights, and refuses any that are missing or left over."""
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or it lists the heads that an encoder leaves out
    try:
        with as_startup_error("transformers cannot load the model"):
            module_class, config = choose_class(checkpoint.hf_config, checkpoint.generates)
            module, report = module_class.from_pretrained(
                directory, config=config, output_loading_info=True, **_OPTIONS, **options
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing = list(report["missing_keys"])  # transformers initialises these at random
    unexpected = list(report["unexpected_keys"])
    if not has_lm_head(module):
        heads = (*pretraining_heads(config), *classifier_heads(config))
        missing = [name for name in missing if not name.startswith(POOLER)]
        unexpected = [name for name in unexpected if not name.startswith(heads)]
    if missing:
        raise StartupError(f"the model's weights have no tensor {abridge(missing)}")
    check_unused(unexpected, checkpoint.tensors, checkpoint.hf_config)
    return module.eval().requires_grad_(False)


@contextmanager
def as_startup_error(what: str) -> Iterator[None]:
    """Turns any exception into a `StartupError`. transformers raises nearly every kind."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{what}: {describe_error(error)}") from error


def describe_error(error: Exception) -> str:
    """Returns the error's type and message on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def _without_unsafe_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if not key.lstrip("_").startswith(_UNSAFE_KEYS))
    return {key: _without_unsafe_keys(value[key]) for key in kept}
