"""Adapters saved by PEFT itself, and ways to alter their files."""

import zlib
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save_file

from harness.models import edit_json
from harness.reference import load_base


def make_adapter(
    model, folder, *, vocabulary=None, strength=0.1, seed=None, is_raw=False, **config
):
    """Every trained tensor is random: PEFT's own start equals the base model, and shows nothing.

    `config` goes to `LoraConfig`. `vocabulary` resizes the embedding first. With `is_raw`, the
    weights are the whole state dict, as a trainer without `save_pretrained` writes it.
    """
    torch.manual_seed(zlib.crc32(Path(folder).name.encode()) if seed is None else seed)
    adapted = adapt(load_base(model, vocabulary), folder, strength, **config)
    if is_raw:
        tensors = {key: tensor.clone() for key, tensor in adapted.state_dict().items()}
        save_file(tensors, Path(folder) / "adapter_model.safetensors")
    return Path(folder)


def adapt(base, folder, strength=0.1, **config):
    """As `make_adapter`, for a loaded model of any class. Returns PEFT's model."""
    if config.get("task_type") == "TOKEN_CLS":  # or `all-linear` would have the head too
        config["exclude_modules"] = ["score", "classifier"]
    config = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    adapted = get_peft_model(base, LoraConfig(**config))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "magnitude" in name:
                parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))
            elif parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * strength)
    adapted.save_pretrained(folder)
    return adapted.eval()


def edit_config(folder, **fields):
    edit_json(folder / "adapter_config.json", **fields)
    return folder


@contextmanager
def edit_tensors(folder, file="adapter_model.safetensors"):
    path = folder / file
    tensors = {key: tensor.clone() for key, tensor in load(path.read_bytes()).items()}
    yield tensors
    save_file(tensors, path, {"format": "pt"})


def rename_tensors(folder, rename, **options):
    with edit_tensors(folder, **options) as tensors:
        renamed = {rename(key): tensors.pop(key) for key in list(tensors)}
        tensors.update(renamed)
    return folder
