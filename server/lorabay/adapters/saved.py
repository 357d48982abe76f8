"""An adapter as PEFT saved it, sorted by module. No base model is needed to read it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lorabay.adapters.config import AdapterConfig
from lorabay.adapters.keys import Key, is_training_state, parse_key
from lorabay.adapters.weights import SizeCheck, read_weights
from lorabay.errors import AdapterError, abridge

_ZERO_3 = "DeepSpeed's ZeRO-3 saves such files unless the weights are gathered first"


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
    is_parameter: bool = False  # b a is added to the weight as it is stored
    magnitude: Tensor | None = None  # DoRA
    private_weight: Tensor | None = None  # a copy, which unties a tied pair
    shared_weight: Tensor | None = None  # overwrites the base, on both sides of a tied pair
    bias: Tensor | None = None
    tokens: tuple[list[int], Tensor] | None = None  # ids, and the rows that replace theirs


@dataclass(frozen=True)
class Saved:
    config: AdapterConfig
    tensors: dict[str, Tensor]  # under the keys that `save_pretrained` would write
    modules: dict[str, Module]


def read_saved(
    folder: Path,
    check_size: SizeCheck = lambda _: None,
    find_module: Callable[[str], str] = lambda name: name,
) -> Saved:
    """`find_module` gives the one name for all of a module's spellings."""
    config = AdapterConfig(folder)
    stored = read_weights(folder, check_size)
    tensors: dict[str, Tensor] = {}
    roles: dict[str, dict[str, Tensor]] = defaultdict(dict)
    keys: dict[str, list[str]] = defaultdict(list)
    spellings: dict[str, set[str]] = defaultdict(set)
    for text, key in _parse_keys(stored).items():
        name, role, tensor = find_module(key.usual_module), key.role, stored[text]
        if not tensor.numel() and role != "trainable_tokens_delta":
            raise AdapterError(f"tensor {text} is empty; {_ZERO_3}")
        spellings[name] |= {name, key.module}
        if role == "weight":
            is_copy = "modules_to_save" in key.wrappers or config.is_private_copy(spellings[name])
            role = "private" if is_copy and "original_module" not in key.wrappers else "shared"
        elif role == "bias" and "original_module" in key.wrappers:
            role = "original_bias"
        earlier = roles[name].setdefault(role.removesuffix(".weight"), tensor)
        if earlier is not tensor and not earlier.equal(tensor):
            raise AdapterError(f"tensor {text} contradicts another for the same module")
        keys[name].append(text)
        tensors[key.as_saved(name)] = tensor
    sizes = config.ranks_and_scales(spellings)
    modules = {
        name: _module(name, spellings[name], keys[name], roles[name], config, *sizes[name])
        for name in roles
    }
    return Saved(config, tensors, modules)


def _parse_keys(tensors: dict[str, Tensor]) -> dict[str, Key]:
    parsed = {text: parse_key(text) for text in tensors if not is_training_state(text)}
    keys = {text: key for text, key in parsed.items() if key}
    if stray := list(parsed.keys() - keys.keys()):
        raise AdapterError(f"it has tensors that are not LoRA's: {abridge(stray)}")
    if not keys:
        raise AdapterError(f"its weights file has no tensors; {_ZERO_3}")
    if len(adapters := {key.adapter for key in keys.values() if key.adapter}) > 1:
        raise AdapterError(f"its weights file holds several adapters: {abridge(list(adapters))}")
    return keys


def _module(
    name: str,
    spellings: set[str],
    keys: list[str],
    roles: dict[str, Tensor],
    config: AdapterConfig,
    rank: float,
    scale: float,
) -> Module:
    module = Module(
        keys,
        is_embedding=any(role.startswith("lora_embedding") for role in roles),
        is_parameter=config.targets_weight(spellings),
        private_weight=roles.get("private"),
        shared_weight=roles.get("shared"),
        bias=roles.get("bias", roles.get("original_bias")),
    )
    if (rows := roles.get("trainable_tokens_delta")) is not None:
        ids = config.token_ids(spellings)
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
