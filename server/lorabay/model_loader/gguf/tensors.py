"""Offers a GGUF file's tensors under transformers' names, and undoes llama.cpp's conversions.

A quantised `weight` appears as its raw bytes, under a name such as `weight.Q4_K`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.gguf.modules import (
    has_norm_offset,
    layer_prefix,
    module_name,
    regroup_value_heads,
)
from lorabay.model_loader.gguf.parts import FLOAT_DTYPES, StoredTensors
from lorabay.model_loader.quantization.gguf import COLUMNS_SUFFIX
from lorabay.model_loader.tensors import LazyTensor, TensorSlice
from lorabay.utils.errors import StartupError
from lorabay.utils.gguf_file import PERMUTED_QK_ARCHITECTURES, unpermute_rows
from lorabay.utils.memory import dtype_name

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(.*)", re.DOTALL)  # the layer, module and suffix
# transformers has these as bare parameters, without `.weight` or `.bias`.
_PARAMETERS = ("layer_output_scale", "ssm_dt")


@dataclass(frozen=True)
class _Source:
    """Says how to get one of transformers' tensors from the stored ones."""

    stored_names: tuple[str, ...]  # whose rows are concatenated
    module: str  # GGUF's name of it
    rows: Tensor  # the stored row of each row
    columns: Tensor | None = None  # likewise, if they are reordered
    convert: Callable[[Tensor], Tensor] | None = None  # for a floating-point tensor only


def map_tensors(
    architecture: str, config: ConfigDict, stored: StoredTensors
) -> dict[str, LazyTensor]:
    """Returns the tensors by name. An unknown module keeps its own, and is refused as unused."""
    config = config.get("text_config", {}) | config
    tensors: dict[str, LazyTensor] = {}
    for stored_name in stored:
        try:
            for name, source in _find_sources(config, stored_name, stored):
                mapped = _lazy_tensors(name, _undo_conversion(architecture, config, source), stored)
                if tensors.keys() & mapped.keys():
                    raise ValueError(f"another one also stands for {name}")
                tensors |= mapped
        except (LookupError, RuntimeError, ValueError) as error:
            raise StartupError(
                f"the file's tensor {stored_name} does not fit the model: {error}"
            ) from error
    return tensors


def _find_sources(
    config: ConfigDict, stored_name: str, stored: StoredTensors
) -> Iterator[tuple[str, _Source]]:
    """Yields each of transformers' tensors that begins in a stored tensor, with its name."""
    if not (match := _NAME.fullmatch(stored_name)):
        raise ValueError("its name is malformed")
    layer, module, suffix = match.groups()
    model_type = config["model_type"]
    prefix = layer_prefix(model_type, layer)
    sources = [_Source((stored_name,), module, torch.arange(stored[stored_name].shape[0]))]
    if model_type == "qwen3_5_text":
        if layer and int(layer) >= config["num_hidden_layers"]:
            prefix = f"mtp.{prefix}"
        sources = _split_delta_net(sources[0], config)
    elif model_type == "granitemoehybrid":
        sources = _join_gate_and_up(sources[0], stored)

    for source in sources:
        name = module_name(model_type, source.module) or source.module
        yield prefix + name + ("" if module in _PARAMETERS else suffix), source


def _undo_conversion(architecture: str, config: ConfigDict, source: _Source) -> _Source:
    module = source.module
    model_type = config["model_type"]
    if architecture in PERMUTED_QK_ARCHITECTURES and module in ("attn_q", "attn_k"):
        num_heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        return replace(source, rows=unpermute_rows(source.rows, num_heads))
    if model_type == "gpt2" and module.startswith(("attn_", "ffn_")):
        return replace(source, convert=torch.t)  # transformers' `Conv1D` is [inputs, outputs]
    if model_type == "qwen3_5_text":
        source = _regroup_value_heads(source, config)

    if module == "ssm_conv1d":  # its weight lost an axis of size 1
        return replace(
            source, convert=lambda kernel: kernel[:, None] if kernel.dim() > 1 else kernel
        )
    if module == "ssm_a":
        return replace(source, convert=lambda decays: decays.flatten().float().neg().log())
    if module in ("ssm_d", "ssm_norm"):
        return replace(source, convert=torch.flatten)
    if has_norm_offset(model_type, module):
        return replace(source, convert=lambda weight: weight.float() - 1)
    return source


def _join_gate_and_up(source: _Source, stored: StoredTensors) -> list[_Source]:
    """Granite 4's MLP has one matrix for both, which the converter cuts in two."""
    [name] = source.stored_names
    if source.module != "ffn_gate":
        return [] if source.module == "ffn_up" else [source]
    gate = stored[name]
    up = stored[name.replace("ffn_gate", "ffn_up")]
    if (gate.type, gate.shape) != (up.type, up.shape):
        raise ValueError(f"it must have the type and the shape of {up.name}")
    return [replace(source, stored_names=(name, up.name), rows=torch.arange(2 * gate.shape[0]))]


def _split_delta_net(source: _Source, config: ConfigDict) -> list[_Source]:
    """Separates the DeltaNet projections that newer converters concatenate."""
    num_heads = config["linear_num_value_heads"]

    def split(first: str, last: str, num_last_rows: int) -> list[_Source]:
        return [
            replace(source, module=first, rows=source.rows[:-num_last_rows]),
            replace(source, module=last, rows=source.rows[-num_last_rows:]),
        ]

    if source.module == "attn_qkv_gate":
        return split("attn_qkv", "attn_gate", num_heads * config["linear_value_head_dim"])
    if source.module == "ssm_beta_alpha":
        return split("ssm_beta", "ssm_alpha", num_heads)
    return [source]


def _regroup_value_heads(source: _Source, config: ConfigDict) -> _Source:
    """Restores the order of the value heads in each tensor of Qwen3.5 that has them."""
    num_key_heads = config["linear_num_key_heads"]
    num_value_heads = config["linear_num_value_heads"]
    value_size = num_value_heads * config["linear_value_head_dim"]
    regroup = partial(
        regroup_value_heads, num_key_heads=num_key_heads, num_value_heads=num_value_heads
    )

    if source.module == "ssm_out":
        is_reordered = num_value_heads != num_key_heads
        return replace(source, columns=regroup(torch.arange(value_size)) if is_reordered else None)
    if source.module in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys, values = source.rows.tensor_split([-value_size])
        return replace(source, rows=torch.cat([queries_and_keys, regroup(values)]))
    if source.module in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        return replace(source, rows=regroup(source.rows))
    return source


def _lazy_tensors(name: str, source: _Source, stored: StoredTensors) -> dict[str, LazyTensor]:
    tensor = stored[source.stored_names[0]]
    columns = source.columns
    if columns is not None and tensor.shape[1:] != columns.shape:
        raise ValueError(f"it should have {len(columns)} columns")
    is_in_order = source.rows.equal(torch.arange(tensor.shape[0]))

    def read_rows(part: TensorSlice = ()) -> Tensor:
        pieces = [stored.read(stored_name) for stored_name in source.stored_names]
        whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return (whole if is_in_order else whole[source.rows])[part]

    if tensor.type not in FLOAT_DTYPES:
        byte_shape = [len(source.rows), tensor.num_bytes // tensor.shape[0]]
        tensors = {f"{name}.{tensor.type.name}": LazyTensor(byte_shape, "uint8", read_rows)}
        if columns is not None:
            read_columns = partial(Tensor.__getitem__, columns)
            tensors[name + COLUMNS_SUFFIX] = LazyTensor([len(columns)], "int64", read_columns)
        return tensors

    convert = source.convert or (lambda floats: floats)

    def read_floats(part: TensorSlice) -> Tensor:
        return convert(read_rows() if columns is None else read_rows()[:, columns])[part]

    shape = convert(torch.zeros(()).expand(len(source.rows), *tensor.shape[1:])).shape
    return {name: LazyTensor(list(shape), dtype_name(FLOAT_DTYPES[tensor.type]), read_floats)}
