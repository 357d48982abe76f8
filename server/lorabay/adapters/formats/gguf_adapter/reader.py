"""Turns the tensors of a GGUF adapter back into those that PEFT saved."""

import re
import reprlib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from lorabay.adapters.formats.base import TensorReader
from lorabay.adapters.formats.base_config import BaseModelConfig
from lorabay.adapters.formats.keys import EMBEDDING_A, EMBEDDING_B, LORA_A, LORA_B
from lorabay.model_loader.gguf.modules import (
    has_norm_offset,
    layer_prefix,
    module_name,
    regroup_value_heads,
)
from lorabay.model_loader.gguf.parts import FLOAT_DTYPES
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.gguf_file import PERMUTED_QK_ARCHITECTURES, GGUFFile, unpermute_rows

_TENSOR_NAME = re.compile(
    r"(blk\.(?P<layer>\d{1,4})\.)?(?P<name>[\w.]{1,32})\.weight(\.lora_(?P<factor>[ab]))?"
)
_TYPES = (*FLOAT_DTYPES, GGMLQuantizationType.Q8_0)
# The text models behind each `general.architecture`. Its modules are named as in the first one.
# The converter may reorder a tensor's values, which no shape shows, so any other is refused.
_MODEL_TYPES = {
    "cohere2": ("cohere2",),
    "command-r": ("cohere",),
    "gemma": ("gemma",),
    "gemma2": ("gemma2",),
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text", "gemma4_unified_text"),
    "gpt-oss": ("gpt_oss",),
    "gpt2": ("gpt2",),
    "granite": ("granite", "granitemoehybrid"),
    "granitehybrid": ("granitemoehybrid",),
    "granitemoe": ("granitemoe", "granitemoehybrid"),
    "lfm2": ("lfm2",),
    "llama": ("llama", "mistral", "ministral", "mixtral"),
    "mistral3": ("mistral", "ministral3"),
    "olmo": ("olmo",),
    "olmo2": ("olmo2", "olmo3"),
    "olmoe": ("olmoe",),
    "phi3": ("phi3",),
    "qwen2": ("qwen2",),
    "qwen2moe": ("qwen2_moe",),
    "qwen2vl": ("qwen2_vl_text", "qwen2_5_vl_text"),
    "qwen3": ("qwen3",),
    "qwen35": ("qwen3_5_text",),
    "qwen35moe": ("qwen3_5_moe_text",),
    "qwen3moe": ("qwen3_moe",),
    "qwen3vl": ("qwen3_vl_text",),
    "smollm3": ("smollm3",),
}
# Granite's MLP, or its shared expert. `BaseModelConfig.with_fused_mlps` joins these for Granite 4.
_GRANITE_MLP = re.compile(r"ffn_(gate|up|down)(_shexp)?")


class _Source(NamedTuple):
    """Where the file has one of PEFT's tensors."""

    name: str
    is_transposed: bool = False
    offset: float = 0.0  # what the converter added to it


class GGUFAdapterReader(TensorReader):
    def __init__(self, file: GGUFFile) -> None:
        if file.architecture not in _MODEL_TYPES:
            raise AdapterError(
                f"its general.architecture is {reprlib.repr(file.architecture)}, and GGUF adapters "
                f"are supported for {', '.join(_MODEL_TYPES)}; use the directory that PEFT saved"
            )
        self._file = file
        self._sources = _find_sources(file)
        self.shapes = {}
        for key, source in self._sources.items():
            shape = list(file.tensors[source.name].shape)
            self.shapes[key] = shape[::-1] if source.is_transposed else shape

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        return {key: self._read(self._sources[key]) for key in keys}

    def for_base_model(
        self, tensors: dict[str, Tensor], base: BaseModelConfig
    ) -> dict[str, Tensor]:
        self._check_base_model(base.text)
        restored = {}
        for key, tensor in tensors.items():
            if self._file.architecture in PERMUTED_QK_ARCHITECTURES:
                tensor = _unpermute_qk(key, tensor, base.text)
            if ".linear_attn." in key:
                tensor = _regroup_value_heads(key, tensor, base.text)
            restored[key] = tensor
        # The scale follows from a module's rank, which must therefore stay as it is.
        return base.with_peft_keys(base.with_fused_mlps(restored, may_add_ranks=False))

    def _check_base_model(self, config: Any) -> None:
        architecture = self._file.architecture
        if config.model_type not in _MODEL_TYPES[architecture]:
            raise AdapterError(
                f"its general.architecture is {architecture}, but the base model's model_type is "
                f"{config.model_type}; was it trained on another?"
            )
        # The converter permutes only in layers of the type "attention", which transformers 5 has
        # renamed. So the order depends on the release that it ran with, which no file records.
        has_qk = any(".q_proj." in key or ".k_proj." in key for key in self._sources)
        if architecture == "granitehybrid" and has_qk:
            raise AdapterError(
                "it has LoRA on attn_q or attn_k, and a file for granitehybrid does not show "
                "whether their rows are permuted; use the directory that PEFT saved"
            )

    def _read(self, source: _Source) -> Tensor:
        entry = self._file.tensors[source.name]
        content = self._file.read_bytes(source.name).reshape(-1)
        if entry.type in FLOAT_DTYPES:
            values = torch.from_numpy(content).view(FLOAT_DTYPES[entry.type])
        else:  # as one long row, since the package takes its time for every 16 rows
            values = torch.from_numpy(dequantize(content, entry.type))
        tensor = values.view(entry.shape)
        if source.is_transposed:
            tensor = tensor.t().contiguous()
        return tensor.float() - source.offset if source.offset else tensor


def _find_sources(file: GGUFFile) -> dict[str, _Source]:
    """Gives each of the file's tensors its key, and refuses those that cannot be applied."""
    sources: dict[str, _Source] = {}
    unknown = []
    for name, entry in file.tensors.items():
        if entry.type not in _TYPES:
            raise AdapterError(
                f"tensor {name} has the type {entry.type.name}, and an adapter may have only "
                + ", ".join(supported.name for supported in _TYPES)
            )
        if not (found := _parse_name(name, _MODEL_TYPES[file.architecture][0])):
            unknown.append(name)
            continue
        key, source = found
        if key in sources:
            raise AdapterError(f"tensors {sources[key].name} and {name} are for the same module")
        sources[key] = source
    if unknown:
        raise AdapterError(
            f"it has tensors that are not LoRA on a known module of {file.architecture}: "
            + abridge(unknown)
        )
    return sources


def _parse_name(name: str, model_type: str) -> tuple[str, _Source] | None:
    """Returns the key of a tensor and how to read it, or None if it is not known."""
    parts = _TENSOR_NAME.fullmatch(name)
    if not parts or not (module := _module_name(model_type, parts["name"])):
        return None
    module = layer_prefix(model_type, parts["layer"]) + module
    if not parts["factor"]:
        # The converter keeps the whole norms of an adapter that was extracted from a fine-tune.
        is_norm = parts["name"].endswith("_norm")
        source = _Source(name, offset=1.0 if has_norm_offset(model_type, parts["name"]) else 0.0)
        return (f"{module}.weight", source) if is_norm else None
    is_a = parts["factor"] == "a"
    if parts["name"].endswith("token_embd"):
        return f"{module}.{EMBEDDING_A if is_a else EMBEDDING_B}", _Source(name, is_transposed=is_a)
    if parts["layer"] and model_type == "gpt2":
        # The converter transposes the weights of `Conv1D` layers, and so swaps their factors too.
        return f"{module}.{LORA_B if is_a else LORA_A}", _Source(name, is_transposed=True)
    return f"{module}.{LORA_A if is_a else LORA_B}", _Source(name)


def _module_name(model_type: str, module: str) -> str | None:
    if model_type.startswith("granite") and (mlp := _GRANITE_MLP.fullmatch(module)):
        return f"mlp.{mlp[1]}_proj"
    return module_name(model_type, module)


def _unpermute_qk(key: str, tensor: Tensor, config: Any) -> Tensor:
    """Restores the order of the outputs of q_proj and k_proj, which are the rows of B."""
    if key.endswith(f".q_proj.{LORA_B}"):
        num_heads = config.num_attention_heads
    elif key.endswith(f".k_proj.{LORA_B}"):
        num_heads = config.num_key_value_heads or config.num_attention_heads
    else:
        return tensor
    if len(tensor) % (2 * num_heads):
        raise _misfit(key, tensor)
    return unpermute_rows(tensor, num_heads)


def _regroup_value_heads(key: str, tensor: Tensor, config: Any) -> Tensor:
    """Restores the order of the value heads in Qwen3.5's linear attention."""
    is_out_proj = ".out_proj." in key
    if not key.endswith(LORA_A if is_out_proj else LORA_B):
        return tensor
    axis = -1 if is_out_proj else 0
    num_key_heads = config.linear_num_key_heads
    first_value = 2 * num_key_heads * config.linear_key_head_dim if ".in_proj_qkv." in key else 0
    num_values = tensor.shape[axis] - first_value
    if num_values <= 0 or num_values % config.linear_num_value_heads:
        raise _misfit(key, tensor)
    order = torch.arange(tensor.shape[axis])
    order[first_value:] = regroup_value_heads(
        order[first_value:].clone(), num_key_heads, config.linear_num_value_heads
    )
    return tensor.index_select(axis, order)


def _misfit(key: str, tensor: Tensor) -> AdapterError:
    return AdapterError(
        f"tensor {key} has shape {list(tensor.shape)}, which does not fit the base model's heads; "
        "was it trained on another?"
    )
