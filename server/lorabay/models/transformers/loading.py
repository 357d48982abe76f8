"""Loads a config and a module with transformers. Only its own classes run, never remote code."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.model_loader.unused_weights import check_unused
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
    """Returns transformers' config, and refuses any model but a causal language model."""
    if (model_type := config_dict["model_type"]) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise StartupError(
            f"model_type {model_type!r} is not a causal language model of transformers "
            f"{transformers.__version__}, and lorabay never runs a model's remote code"
        )
    config = parse_config(config_dict)
    if config.is_encoder_decoder:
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


def empty_module(config: Any) -> Any:
    """Builds the module on the meta device, where weights have shapes and no memory."""
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.text_config
    with torch.device("meta"), as_startup_error("transformers cannot build the model"):
        return model_class._from_config(config, attn_implementation="eager")


def load_module(
    config: Any, files: Sequence[Path], tensors: CheckpointTensors, dtype: torch.dtype
) -> Any:
    """Loads the module with its weights.

    transformers applies any adapter that it finds beside the weights, so it is given a temporary
    directory that links to nothing else."""
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as directory, as_startup_error("transformers cannot load the model"):
        file_name = "pytorch_model.bin" if files[0].suffix == ".bin" else "model.safetensors"
        names = [file_name] if len(files) == 1 else [f"{i}-{file_name}" for i in range(len(files))]
        for name, file in zip(names, files, strict=True):
            Path(directory, name).symlink_to(file.absolute())
        index = {"metadata": {}, "weight_map": {name: name for name in names}}
        Path(directory, f"{file_name}.index.json").write_text(json.dumps(index))
        Path(directory, GENERATION_CONFIG).write_text("{}")
        module, report = AutoModelForCausalLM.from_pretrained(
            directory, config=config, dtype=dtype, output_loading_info=True, **_OPTIONS
        )
    _check_report(report, tensors, config)
    # The tensors are memory-mapped, and their files could be overwritten while the server runs.
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()
    return module.eval().requires_grad_(False)


def check_headers(config: Any, tensors: CheckpointTensors) -> None:
    """Refuses what `load_module` would, by having transformers load meta tensors."""
    transformers.logging.disable_progress_bar()
    headers = tensors.headers()
    meta_tensors = {
        name: torch.empty(header.shape, device="meta") for name, header in headers.items()
    }
    module = empty_module(config)
    with as_startup_error("transformers cannot load the model"):
        _, report = type(module).from_pretrained(
            None,
            config=module.config,
            state_dict=meta_tensors,
            device_map="meta",
            output_loading_info=True,
            attn_implementation="eager",
        )
    _check_report(report, tensors, config)


def _check_report(report: dict[str, Any], tensors: CheckpointTensors, config: Any) -> None:
    if missing := list(report["missing_keys"]):  # transformers initialises these at random
        raise StartupError(f"the model's weights have no tensor {abridge(missing)}")
    check_unused(report["unexpected_keys"], tensors, config)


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
