"""Adapters saved by PEFT itself, and ways to alter their files."""

import json
import zlib
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save_file

from harness.reference import load_base


def make_adapter(model, folder, *, vocabulary=None, strength=0.1, seed=None, **config):
    """Every trained tensor is random: PEFT's own start equals the base model, and shows nothing.

    `config` goes to `LoraConfig`. `vocabulary` resizes the embedding first.
    """
    torch.manual_seed(zlib.crc32(Path(folder).name.encode()) if seed is None else seed)
    base = load_base(model, vocabulary)
    config = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    adapted = get_peft_model(base, LoraConfig(**config))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "magnitude" in name:
                parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))
            elif parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * strength)
    adapted.save_pretrained(folder)
    return Path(folder)


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


@contextmanager
def edit_tensors(folder):
    path = folder / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load(path.read_bytes()).items()}
    yield tensors
    save_file(tensors, path)
