"""Writes tiny base models as GGUF files, with the conversions that llama.cpp's converter makes.

The metadata in data/gguf-metadata.json is what that converter wrote for each of `MODELS`.
"""

import itertools
import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from harness import vision
from harness.adapters import edit_tensors
from harness.families import family_model, rope

RECORDED = Path(__file__).parents[1] / "data" / "gguf-metadata.json"
# fmt: off
TYPES = [
    Type.Q4_K, Type.Q6_K, Type.Q5_K, Type.Q8_0, Type.Q4_0, Type.F16, Type.IQ4_XS, Type.Q5_0,
    Type.Q4_1, Type.BF16, Type.IQ4_NL, Type.Q5_1, Type.F32,
]
# fmt: on
# One super-block spans a row.
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64}
_GEMMA_4 = {"head_dim": 32, "global_head_dim": 64}
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 256}
_YARN = {"factor": 2048.0, "original_max_position_embeddings": 4, "mscale": 1.0}
_LONGROPE = {"short_factor": [1 + index / 8 for index in range(24)], "long_factor": [9.0] * 24}
# The changes to the models of `harness.families`, which switch off what GGUF cannot record.
MODELS = {
    "llama-3": {},
    "llama-linear": {"head_dim": 32, "attention_bias": True},
    "mistral": {"sliding_window": None, "file_size": "1GB"},
    "ministral3": {"head_dim": 64, "sliding_window": None}
    | rope("yarn", llama_4_scaling_beta=0.3, mscale_all_dim=0.5, **_YARN),
    "smollm3": _NO_WINDOW,
    "granite": {},
    "granite4": _NO_EXPERTS,
    "granite4-hybrid-moe": _NO_EXPERTS | {"mamba_proj_bias": False},
    "qwen2-yarn": {},
    "qwen3": {},
    "qwen3.5": {"head_dim": 128, "linear_key_head_dim": 32, "linear_value_head_dim": 64},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA
    | {"num_hidden_layers": 6, "layer_types": None}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4-e2b": _GEMMA_4 | {"hidden_size_per_layer_input": 64},
    "gemma4-moe": _GEMMA_4 | {"num_key_value_heads": 4, "enable_moe_block": False},
    "phi3": {},
    "phi3-longrope": rope("longrope", partial_rotary_factor=0.75, **_LONGROPE),
    "olmo3": {},
    "gpt2": {"n_embd": 256, "n_ctx": 512, "scale_attn_by_inverse_layer_idx": False},
    "qwen2_5_vl": None,  # as in `harness.vision`
    "qwen3_vl": None,
}
_PERMUTED = ("llama", "mistral3", "smollm3", "granite", "granitehybrid")


def original_model(directory, name):
    """Saves one of `MODELS` in transformers' form."""
    if MODELS[name] is None:
        vision.tiny_vision_model(directory, name)
        return directory
    family_model(directory, name, **({} if name == "gpt2" else _SIZES) | MODELS[name])
    with edit_tensors(directory, "model.safetensors") as tensors:
        for tensor in tensors.values():
            if tensor.dim() == 2:  # or a model this wide would amplify float32's rounding
                tensor.mul_(0.4)
    return directory


class GGUFModel:
    """A file's metadata and tensors, which a test may change before it saves them."""

    def __init__(self, original, name, types=(Type.F32,)):
        """Matrices take `types` in turn. `save_dequantized` then has their exact values."""
        recorded = json.loads(RECORDED.read_text())[name]
        self.metadata = recorded["metadata"] | byte_level_metadata(original)
        self.architecture = self.metadata.pop("general.architecture")
        self.tensors = {
            key: (np.array(values, np.float32), Type.F32)
            for key, values in recorded["tensors"].items()
        }
        self._original = original
        with edit_tensors(original, "model.safetensors") as weights:
            self._weights = weights
        config = json.loads((original / "config.json").read_text())
        self._config = config | config.get("text_config", {})
        self._names = gguf.get_tensor_name_map(_architecture_id(self.architecture), 8)
        types = itertools.cycle(types)
        for key, weight in self._weights.items():
            if "visual." not in key:
                self._add(key, weight, next(types) if weight.dim() == 2 else Type.F32)

    def save(self, path, **writer_options):
        writer = gguf.GGUFWriter(path, self.architecture, **writer_options)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for key, (data, block_type) in self.tensors.items():
            writer.add_tensor(key, data, raw_dtype=block_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def save_dequantized(self, directory):
        shutil.copytree(self._original, directory)
        with edit_tensors(directory, "model.safetensors") as tensors:
            tensors.update(self._weights)
        return directory

    def _add(self, key, weight, block_type):
        key = re.sub(r"^(transformer\.(?=lm)|language_model\.)|(?<=\.)language_model\.", "", key)
        # Moving the elements' indices shows where each stored value belongs in the original.
        indices = torch.arange(weight.numel()).view(weight.shape)
        for name, moved in self._move(key, indices):
            values = self._change_values(key, weight.flatten()[moved]).numpy()
            if values.shape[-1] % gguf.GGML_QUANT_SIZES[block_type][0]:
                block_type = Type.F32
            if "wpe" in key or block_type == Type.F32:
                self.tensors[name] = values, Type.F32
                continue
            data = quantize(values, block_type)
            self.tensors[name] = data, block_type
            weight.view(-1)[moved] = torch.from_numpy(gguf.dequantize(data, block_type))

    def _change_values(self, key, values):
        has_offset = self.architecture in ("gemma2", "gemma3", "qwen35")
        if has_offset and key.endswith("norm.weight") and "linear_attn" not in key:
            return values + 1
        return -values.exp() if key.endswith("A_log") else values

    def _move(self, key, tensor):
        """Returns GGUF's names for a tensor, each with the elements that it stores."""
        config = self._config
        if self.architecture in _PERMUTED and re.search("[qk]_proj", key):
            heads = config["num_attention_heads" if "q_proj" in key else "num_key_value_heads"]
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if re.search(r"\.c_\w+\.weight", key):
            tensor = tensor.T
        if "conv1d" in key:
            tensor = tensor.squeeze()
        if "linear_attn" in key:
            tensor = self._tile_value_heads(key, tensor)
        if re.search(r"mamba\.(A_log|D)$", key):
            tensor = tensor[:, None]
        if "mamba.norm" in key:
            tensor = tensor[None]
        if layer := re.search(r"(\d+)\.shared_mlp\.(input|output)", key):
            parts = ["gate", "up"] if layer[2] == "input" else ["down"]
            names = [f"blk.{layer[1]}.ffn_{part}.weight" for part in parts]
            return zip(names, tensor.chunk(len(parts)), strict=True)
        key = key.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
        return [(self._names.get_name(key, (".weight", ".bias")), tensor)]

    def _tile_value_heads(self, key, tensor):
        key_heads = self._config["linear_num_key_heads"]
        per_key_head = self._config["linear_num_value_heads"] // key_heads

        def tile(rows):
            return rows.unflatten(0, (key_heads, per_key_head, -1)).transpose(0, 1).flatten(0, 2)

        if "out_proj" in key:
            return tile(tensor.T).T
        if "in_proj_qkv" in key or "conv1d" in key:
            first_value = 2 * key_heads * self._config["linear_key_head_dim"]
            return torch.cat([tensor[:first_value], tile(tensor[first_value:])])
        return tensor if "norm" in key else tile(tensor)


def quantize(values, block_type):
    """Returns a matrix's blocks. For a type that `gguf` cannot write, they are random ones of the
    same magnitude."""
    # The offset of each float16 in a block, and its size beside the others.
    factors = {
        Type.Q4_K: {0: 1.0, 2: 7.5},
        Type.Q5_K: {0: 1.0, 2: 15.5},
        Type.Q6_K: {208: 1.0},
        Type.IQ4_NL: {0: 1.0},
        Type.IQ4_XS: {0: 1.0},
    }.get(block_type)
    if not factors:
        return gguf.quantize(np.ascontiguousarray(values), block_type)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[block_type]
    random = np.random.default_rng(np.abs(values).argmax())
    blocks = random.integers(256, size=(values.size // block_size, block_bytes), dtype=np.uint8)
    scales = random.uniform(0.5, 1, (len(blocks), 1))

    def scale_blocks(magnitude):
        for offset, factor in factors.items():
            halves = (scales * factor * magnitude).astype(np.float16)
            blocks[:, offset : offset + 2] = halves.view(np.uint8)

    scale_blocks(1)
    scale_blocks(values.std() / gguf.dequantize(blocks, block_type).std())
    return blocks.reshape(len(values), -1)


def byte_level_metadata(model, pre_tokenizer="gpt-2"):
    """Returns the `tokenizer.` keys for a model whose tokenizer.json is a byte-level BPE."""
    saved = json.loads((model / "tokenizer.json").read_text())
    config = json.loads((model / "tokenizer_config.json").read_text())
    ids = saved["model"]["vocab"] | {
        token["content"]: token["id"] for token in saved["added_tokens"]
    }
    types = [gguf.TokenType.NORMAL] * len(ids)
    for token in saved["added_tokens"]:
        types[token["id"]] = gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"]
    merges = saved["model"]["merges"]
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": [
            pair if isinstance(pair, str) else " ".join(pair) for pair in merges
        ],
    }
    if "eos_token" in config:
        metadata["tokenizer.ggml.eos_token_id"] = ids[config["eos_token"]]
    if (template := model / "chat_template.jinja").exists():
        metadata["tokenizer.chat_template"] = template.read_text()
    return metadata


def _architecture_id(name):
    return next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
