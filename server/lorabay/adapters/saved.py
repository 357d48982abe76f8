"""An adapter as PEFT saved it, sorted by module. No base model is needed to read it."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lorabay.adapters.config import AdapterConfig
from lorabay.adapters.weights import SizeCheck, read_weights
from lorabay.errors import AdapterError

PREFIX = "base_model.model."
_KEY = re.compile(
    re.escape(PREFIX) + r"(?P<module>(?:(?!lora_).)+?)"
    r"(?P<wrappers>(?:\.(?:base_layer|token_adapter|modules_to_save|original_module))*)"
    r"\.(?P<role>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector(?:\.weight)?|trainable_tokens_delta|weight|bias)"
)
_TRAINING_STATE = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler)(\.|$)")


@dataclass(frozen=True)
class Lora:
    """Adds scale · (b a x + bias). For an embedding, x is one-hot."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    bias: Tensor | None = None

    @property
    def rank(self) -> int:
        return len(self.a)


@dataclass
class Module:
    keys: list[str]
    lora: Lora | None = None
    is_embedding: bool = False  # by the names of its LoRA tensors
    magnitude: Tensor | None = None  # DoRA
    private_weight: Tensor | None = None  # a copy, which unties a tied pair
    shared_weight: Tensor | None = None  # overwrites the base, on both sides of a tied pair
    bias: Tensor | None = None
    tokens: tuple[list[int], Tensor] | None = None  # ids, and the rows that replace theirs


@dataclass(frozen=True)
class Saved:
    config: AdapterConfig
    tensors: dict[str, Tensor]
    modules: dict[str, Module]


def read_saved(folder: Path, check_size: SizeCheck = lambda _: None) -> Saved:
    config = AdapterConfig(folder)
    tensors = read_weights(folder, check_size)
    roles: dict[str, dict[str, Tensor]] = defaultdict(dict)
    keys, stray = defaultdict(list), []
    for key, tensor in tensors.items():
        if _TRAINING_STATE.search(key):
            continue
        if not (match := _KEY.fullmatch(key)):
            stray.append(key)
            continue
        name, role = match["module"], match["role"]
        if role == "weight":
            is_copy = config.is_private_copy(name) and "original_module" not in match["wrappers"]
            role = "private" if is_copy else "shared"
        earlier = roles[name].setdefault(role.removesuffix(".weight"), tensor)
        if earlier is not tensor and not earlier.equal(tensor):
            raise AdapterError(f"tensor {key} contradicts another for the same module")
        keys[name].append(key)
    if stray:
        raise AdapterError(f"it has tensors that are not LoRA's: {abridge(stray)}")
    if not roles:
        raise AdapterError("its weights file has no tensors")
    sizes = config.ranks_and_scales(list(roles))
    modules = {name: _module(name, keys[name], roles[name], config, *sizes[name]) for name in roles}
    return Saved(config, tensors, modules)


def abridge(names: list[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + rest


def _module(
    name: str,
    keys: list[str],
    roles: dict[str, Tensor],
    config: AdapterConfig,
    rank: float,
    scale: float,
) -> Module:
    module = Module(
        keys,
        is_embedding=any(role.startswith("lora_embedding") for role in roles),
        private_weight=roles.get("private"),
        shared_weight=roles.get("shared"),
        bias=roles.get("bias"),
    )
    if (rows := roles.get("trainable_tokens_delta")) is not None:
        ids = config.token_ids(name)
        if rows.dim() != 2 or len(rows) != len(ids) or len(set(ids)) != len(ids):
            raise AdapterError(f"trainable_token_indices does not match the rows saved for {name}")
        module.tokens = ids, rows
    if not (found := {role for role in roles if role.startswith("lora_")}):
        return module

    stem = "lora_embedding_" if module.is_embedding else "lora_"
    expected = {f"{stem}A", f"{stem}B"}
    expected |= {"lora_magnitude_vector"} if config.use_dora else set()
    expected |= {"lora_B.bias"} if config.lora_bias else set()
    if missing := expected - found:
        raise AdapterError(f"{name} lacks its {min(missing)} tensor")
    if unexpected := found - expected:
        raise AdapterError(
            f"{name} has a {min(unexpected)} tensor that its config does not ask for"
        )
    a, b = roles[f"{stem}A"], roles[f"{stem}B"]
    if a.dim() != 2 or b.dim() != 2 or not len(a) == b.shape[1] == rank:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise AdapterError(f"{name} has r = {rank} in the config, but tensors of shape {shapes}")
    module.lora = Lora(a, b, scale, roles.get("lora_B.bias"))
    module.magnitude = roles.get("lora_magnitude_vector")
    return module
