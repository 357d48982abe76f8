"""Saves random adapters with PEFT, and edits their files."""

import zlib
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save_file

from harness.models import edit_json
from harness.reference import load_base


def make_adapter(
    model, directory, *, vocabulary=None, strength=0.1, seed=None, is_raw=False, **config
):
    """Saves an adapter with random weights, as PEFT's initial ones equal the base model.

    `config` goes to `LoraConfig`. `vocabulary` resizes the embedding first. With `is_raw`, the
    weights are the whole state dict, as a trainer without `save_pretrained` writes it.
    """
    torch.manual_seed(zlib.crc32(Path(directory).name.encode()) if seed is None else seed)
    peft_model = adapt(load_base(model, vocabulary), directory, strength, **config)
    if is_raw:
        tensors = {key: tensor.clone() for key, tensor in peft_model.state_dict().items()}
        save_file(tensors, Path(directory) / "adapter_model.safetensors")
    return Path(directory)


def adapt(base, directory, strength=0.1, **config):
    """Works like `make_adapter` on a loaded model of any class, and returns the `PeftModel`."""
    if config.get("task_type") == "TOKEN_CLS":  # `all-linear` would target the head too.
        config["exclude_modules"] = ["score", "classifier"]
    config = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    peft_model = get_peft_model(base, LoraConfig(**config))
    with torch.no_grad():
        for name, parameter in peft_model.named_parameters():
            if "magnitude" in name:
                parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))
            elif parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * strength)
    peft_model.save_pretrained(directory)
    return peft_model.eval()


def edit_config(directory, **fields):
    edit_json(directory / "adapter_config.json", **fields)
    return directory


@contextmanager
def edit_tensors(directory, file="adapter_model.safetensors"):
    """Yields the tensors of a safetensors file as a dict, and saves them afterwards."""
    path = directory / file
    loaded = load(path.read_bytes())  # in an order that differs from run to run
    tensors = {key: loaded[key].clone() for key in sorted(loaded)}
    yield tensors
    save_file(tensors, path, {"format": "pt"})


def rename_tensors(directory, rename, **options):
    with edit_tensors(directory, **options) as tensors:
        renamed = {rename(key): tensors.pop(key) for key in list(tensors)}
        tensors.update(renamed)
    return directory
