"""Saves a PEFT adapter again as llama.cpp's converter or MLX-LM's trainer would have it."""

import json
import re

import gguf
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

_KEY = re.compile(r"base_model\.model\.(?P<module>.+?)\.(?P<role>lora_.+|(base_layer\.)?weight)")
_PERMUTING = ("llama", "granite", "granitehybrid", "smollm3")


def read_peft(adapter):
    """Returns an adapter's config, and its tensors by module and role."""
    modules = {}
    for key, tensor in load_file(adapter / "adapter_model.safetensors").items():
        parts = _KEY.fullmatch(key)
        if parts["role"] != "base_layer.weight":
            modules.setdefault(parts["module"], {})[parts["role"]] = tensor
    return json.loads((adapter / "adapter_config.json").read_text()), modules


def write_gguf(path, tensors, architecture="llama", type="F32", **metadata):
    """Writes a GGUF adapter. In the keys of `metadata`, `__` stands for a dot, and None omits."""
    writer = gguf.GGUFWriter(path, architecture)
    defaults = {"general__type": "adapter", "adapter__type": "lora", "adapter__lora__alpha": 8.0}
    for key, value in (defaults | metadata).items():
        if value is not None:
            writer.add_key_value(key.replace("__", "."), value, GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        stored_type = GGMLQuantizationType[type]
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[stored_type][0]:
            stored_type = GGMLQuantizationType.F16
        content = gguf.quantize(tensor.contiguous().numpy(), stored_type)
        writer.add_tensor(name, content, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_gguf(adapter, model, path, architecture="llama", type="F32", **metadata):
    """Converts an adapter as convert_lora_to_gguf.py does, with the `gguf` package's names."""
    fields, modules = read_peft(adapter)
    config = AutoConfig.from_pretrained(model).get_text_config()
    [member] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(member, config.num_hidden_layers)
    tensors = {}
    for module, roles in _with_llama_mlps(modules).items():
        module = module.replace("model.language_model.", "model.")
        name = f"{names.get_name(module)}.weight"
        if "weight" in roles:
            tensors[name] = roles["weight"] + (1 if architecture in ("gemma3", "qwen35") else 0)
        elif "lora_embedding_A" in roles:
            tensors[f"{name}.lora_a"] = roles["lora_embedding_A"].T
            tensors[f"{name}.lora_b"] = roles["lora_embedding_B"]
        else:
            a, b = _reordered(module, *_factors(roles), architecture, config)
            tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
    metadata.setdefault("adapter__lora__alpha", float(fields["lora_alpha"]))
    metadata.setdefault("adapter__alora__invocation_tokens", fields.get("alora_invocation_tokens"))
    return write_gguf(path, tensors, architecture, type, **metadata)


def save_mlx(adapter, directory, rename=str):
    """Saves an adapter as `mlx_lm.lora` does. `rename` gives MLX-LM's name of a module."""
    fields, modules = read_peft(adapter)
    tensors = {}
    for module, roles in _with_llama_mlps(modules).items():
        for role, tensor in roles.items():
            parameter = "m" if "magnitude" in role else "lora_a" if "_A" in role else "lora_b"
            tensor = tensor.T if tensor.dim() == 2 else tensor
            tensors[f"{rename(module)}.{parameter}"] = tensor.contiguous().clone()
    parameters = {"rank": fields["r"], "dropout": 0.0, "scale": fields["lora_alpha"] / fields["r"]}
    arguments = {
        "model": fields.get("base_model_name_or_path"),
        "fine_tune_type": "dora" if fields.get("use_dora") else "lora",
        "lora_parameters": parameters,
        "num_layers": 16,
        "iters": 100,
        "optimizer": "adam",
    }
    directory.mkdir()
    (directory / "adapter_config.json").write_text(json.dumps(arguments))
    for name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        save_file(tensors, directory / name)
    return directory


def _factors(roles):
    return roles["lora_A.weight"], roles["lora_B.weight"]


def _with_llama_mlps(modules):
    """Splits Granite 4's `shared_mlp` into gate, up and down, as both programs do."""
    split = {}
    for module, roles in modules.items():
        layer, _, projection = module.partition(".shared_mlp.")
        if projection == "input_linear":
            for half, name in enumerate(["gate_proj", "up_proj"]):
                split[f"{layer}.mlp.{name}"] = {
                    role: tensor if "_A" in role else tensor.chunk(2)[half]
                    for role, tensor in roles.items()
                }
        else:
            split[f"{layer}.mlp.down_proj" if projection else module] = roles
    return split


def _reordered(module, a, b, architecture, config):
    """Returns a linear layer's factors, with inputs and outputs in llama.cpp's order."""
    projection = module.rpartition(".")[2]
    if architecture == "gpt2" and module != "lm_head":
        return b.T, a.T
    if architecture in _PERMUTING and projection in ("q_proj", "k_proj"):
        num_heads = config.num_key_value_heads if "k_" in projection else config.num_attention_heads
        head_dim = len(b) // num_heads
        pairs = [row + half for row in range(head_dim // 2) for half in (0, head_dim // 2)]
        return a, b[[head * head_dim + row for head in range(num_heads) for row in pairs]]
    if projection == "out_proj":
        return _with_tiled_heads(a.T, config).T, b
    if projection == "in_proj_qkv":
        num_keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return a, torch.cat([b[:num_keys], _with_tiled_heads(b[num_keys:], config)])
    return a, _with_tiled_heads(b, config) if ".linear_attn." in module else b


def _with_tiled_heads(rows, config):
    """Puts the first value head of every key head first, then the second, and so on."""
    heads = rows.chunk(config.linear_num_value_heads)
    group_size = len(heads) // config.linear_num_key_heads
    return torch.cat([head for start in range(group_size) for head in heads[start::group_size]])
