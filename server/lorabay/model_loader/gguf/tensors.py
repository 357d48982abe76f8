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
from lorabay.model_loader.gguf.parts import FLOAT_DTYPES, StoredTensors
from lorabay.model_loader.quantization.gguf import COLUMNS_SUFFIX
from lorabay.model_loader.tensors import LazyTensor, TensorSlice
from lorabay.utils.errors import StartupError
from lorabay.utils.gguf_file import PERMUTED_QK_ARCHITECTURES, unpermute_rows
from lorabay.utils.memory import dtype_name

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(.*)", re.DOTALL)  # the layer, module and suffix
# These map GGUF's modules to transformers' canonical names, within a layer if they are in one.
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA_MODULES = {"ffn_norm": "pre_feedforward_layernorm"}
_RECURRENT_MODULES = {
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt": "dt_bias",
    "ssm_norm": "norm",
    "ssm_in": "in_proj",
    "ssm_out": "out_proj",
}
_MODULES_BY_MODEL_TYPE = {
    "gemma2": _GEMMA_MODULES,
    "gemma3_text": _GEMMA_MODULES,
    "gemma4_text": _GEMMA_MODULES
    | {
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale": "layer_scalar",
    },
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen3_5_text": {
        **{module: f"linear_attn.{name}" for module, name in _RECURRENT_MODULES.items()},
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
    },
    "granitemoehybrid": {
        **{module: f"mamba.{name}" for module, name in _RECURRENT_MODULES.items()},
        "ffn_gate": "shared_mlp.input_linear",
        "ffn_down": "shared_mlp.output_linear",
    },
    "gpt2": {
        "token_embd": "wte",
        "position_embd": "wpe",
        "output_norm": "ln_f",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
}
# transformers has these as bare parameters, without `.weight` or `.bias`.
_PARAMETERS = ("layer_output_scale", "ssm_dt")
# transformers' norms multiply by 1 + their weight, and GGUF stores that sum.
_TYPES_WITH_NORM_OFFSET = ("gemma2", "gemma3_text", "qwen3_5_text")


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
    prefix = "" if layer is None else f"{'h' if model_type == 'gpt2' else 'layers'}.{layer}."
    sources = [_Source((stored_name,), module, torch.arange(stored[stored_name].shape[0]))]
    if model_type == "qwen3_5_text":
        if layer and int(layer) >= config["num_hidden_layers"]:
            prefix = f"mtp.{prefix}"
        sources = _split_delta_net(sources[0], config)
    elif model_type == "granitemoehybrid":
        sources = _join_gate_and_up(sources[0], stored)

    modules = _MODULES | _MODULES_BY_MODEL_TYPE.get(model_type, {})
    for source in sources:
        name = modules.get(source.module, source.module)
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
    if model_type in _TYPES_WITH_NORM_OFFSET and module.endswith("_norm"):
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
    modules, num_last_rows = {
        "attn_qkv_gate": (("attn_qkv", "attn_gate"), num_heads * config["linear_value_head_dim"]),
        "ssm_beta_alpha": (("ssm_beta", "ssm_alpha"), num_heads),
    }.get(source.module, ((), 0))
    if not modules:
        return [source]
    first, last = modules
    return [
        replace(source, module=first, rows=source.rows[:-num_last_rows]),
        replace(source, module=last, rows=source.rows[-num_last_rows:]),
    ]


def _regroup_value_heads(source: _Source, config: ConfigDict) -> _Source:
    """In transformers, the value heads that share a key head are adjacent. GGUF deals them out."""
    num_key_heads = config["linear_num_key_heads"]
    num_value_heads = config["linear_num_value_heads"]
    value_size = num_value_heads * config["linear_value_head_dim"]

    def regroup(indices: Tensor) -> Tensor:
        tiled = indices.view(num_value_heads // num_key_heads, num_key_heads, -1)
        return tiled.transpose(0, 1).flatten()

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
