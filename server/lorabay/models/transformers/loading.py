"""Has transformers read a model. Only its own classes run, never code of the model's."""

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
_CHOICES = (
    *("attn_implementation", "experts_implementation", "transformers_weights", "auto_map"),
    *("quantization_config", "compression_config"),
)
# The only attention that every model has in full: others skip caps on scores, or sinks.
_OPTIONS = {"attn_implementation": "eager", "trust_remote_code": False}
_CONTEXTS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
_UNSTATED_CONTEXT = 8192


def read_config(fields: ConfigDict) -> Any:
    if (kind := fields["model_type"]) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise StartupError(
            f"model_type {kind!r} is not a causal language model of transformers "
            f"{transformers.__version__}, and no code of a model's own is run"
        )
    if (config := parse_config(fields)).is_encoder_decoder:
        raise StartupError(
            f"this {kind} model has an encoder and a decoder, which is not supported"
        )
    return config


def parse_config(fields: ConfigDict) -> Any:
    with TemporaryDirectory() as folder, refusing(f"transformers cannot read the model's {CONFIG}"):
        Path(folder, CONFIG).write_text(json.dumps(_without_choices(fields)))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def context_length(config: Any, longrope_threshold: int | None) -> int:
    """`longrope_threshold` is that of `Model`."""
    text = config.get_text_config(decoder=True)
    stated = (getattr(text, key, None) for key in _CONTEXTS)
    context = next((length for length in stated if length and length > 0), _UNSTATED_CONTEXT)
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        # Unless requests start again there, a cache would be wrong beyond the trained length.
        if (
            not longrope_threshold
            and isinstance(each, dict)
            and each.get("rope_type") == "longrope"
        ):
            context = min(context, each["original_max_position_embeddings"])
    # Beyond this Doge picks among keys that tie, and which it picks depends on a prompt's chunks.
    return int(min(context, getattr(text, "keep_window_size", context)))


def empty_module(config: Any) -> Any:
    """Its weights have shapes, and no memory."""
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if kind.config_class is config.sub_configs.get("text_config"):
        config = config.text_config
    with torch.device("meta"), refusing("transformers cannot build the model"):
        return kind._from_config(config, attn_implementation="eager")


def load_module(
    config: Any, files: Sequence[Path], tensors: CheckpointTensors, dtype: torch.dtype
) -> Any:
    """From a directory of only the weights, as transformers would apply an adapter among them."""
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as folder, refusing("transformers cannot load the model"):
        whole = "pytorch_model.bin" if files[0].suffix == ".bin" else "model.safetensors"
        names = [whole] if len(files) == 1 else [f"{i}-{whole}" for i in range(len(files))]
        for name, file in zip(names, files, strict=True):
            Path(folder, name).symlink_to(file.absolute())
        index = {"metadata": {}, "weight_map": {name: name for name in names}}
        Path(folder, f"{whole}.index.json").write_text(json.dumps(index))
        Path(folder, GENERATION_CONFIG).write_text("{}")
        module, report = AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=dtype, output_loading_info=True, **_OPTIONS
        )
    _check_report(report, tensors, config)
    # They are views of the files, which someone may write over.
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()
    return module.eval().requires_grad_(False)


def check_headers(config: Any, tensors: CheckpointTensors) -> None:
    """Has transformers load tensors that have only shapes, to refuse what `load_module` would."""
    transformers.logging.disable_progress_bar()
    headers = tensors.headers()
    blanks = {name: torch.empty(header.shape, device="meta") for name, header in headers.items()}
    module = empty_module(config)
    with refusing("transformers cannot load the model"):
        _, report = type(module).from_pretrained(
            None,
            config=module.config,
            state_dict=blanks,
            device_map="meta",
            output_loading_info=True,
            attn_implementation="eager",
        )
    _check_report(report, tensors, config)


def _check_report(report: dict[str, Any], tensors: CheckpointTensors, config: Any) -> None:
    if missing := list(report["missing_keys"]):  # which transformers has made up
        raise StartupError(f"the model's weights have no tensor {abridge(missing)}")
    check_unused(report["unexpected_keys"], tensors, config)


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """transformers fails with nearly any kind of exception."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{what}: {describe(error)}") from error


def describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _without_choices(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if not key.lstrip("_").startswith(_CHOICES))
    return {key: _without_choices(value[key]) for key in kept}
