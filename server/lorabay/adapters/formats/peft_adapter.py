"""An adapter as PEFT saved it, sorted by module. No base model is needed to read it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.expert_layouts import ExpertLayout, locate, unfuse
from lorabay.adapters.formats.keys import Key, is_parameter_of_experts, is_training_state, parse_key
from lorabay.adapters.formats.weights import SizeCheck, read_weights
from lorabay.utils.errors import AdapterError, abridge

_ZERO_3 = "DeepSpeed's ZeRO-3 saves such files unless the weights are gathered first"


@dataclass(frozen=True)
class LoraWeights:
    """Adds scale · (b a x + bias). For an embedding, x is one-hot.

    For experts each factor has one more axis in front, whose size is 1 if they share it."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    bias: Tensor | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


@dataclass
class PeftModule:
    keys: list[str]
    lora: LoraWeights | None = None
    is_embedding: bool = False  # by the names of its LoRA tensors
    is_parameter: bool = False  # b a is added to the weight as it is stored
    layout: ExpertLayout | None = None  # if it is one projection of all of a layer's experts
    magnitude: Tensor | None = None  # DoRA
    private_weight: Tensor | None = None  # a copy, which unties a tied pair
    shared_weight: Tensor | None = None  # overwrites the base, on both sides of a tied pair
    bias: Tensor | None = None
    tokens: tuple[list[int], Tensor] | None = None  # ids, and the rows that replace theirs

    @property
    def own_weight(self) -> Tensor | None:
        return self.shared_weight if self.private_weight is None else self.private_weight


@dataclass(frozen=True)
class PeftAdapter:
    directory: Path
    config: AdapterConfig
    tensors: dict[str, Tensor]  # under the keys that `save_pretrained` would write
    modules: dict[str, PeftModule]


def read_peft_adapter(
    folder: Path,
    config: AdapterConfig,
    check_size: SizeCheck = lambda _: None,
    find_module: Callable[[str], str] = lambda name: name,
) -> PeftAdapter:
    """`find_module` gives the one name for all of a module's spellings."""
    stored = read_weights(folder, check_size)
    tensors: dict[str, Tensor] = {}
    roles: dict[str, dict[str, Tensor]] = defaultdict(dict)
    modules: dict[str, PeftModule] = {}
    spellings: dict[str, set[str]] = defaultdict(set)
    keys = _parse_keys(stored)
    # With `ensure_weight_tying`, PEFT also copies a module that `modules_to_save` does not list.
    copied = {key.module for key in keys.values() if "original_module" in key.wrappers}
    for text, key in keys.items():
        usual, layout = locate(key, config)
        name, role, tensor = find_module(usual), key.role, stored[text]
        if not tensor.numel() and role != "trainable_tokens_delta":
            raise AdapterError(f"tensor {text} is empty; {_ZERO_3}")
        spellings[name] |= {name, usual if layout == "fused" else key.module}
        if role == "weight":
            is_copy = "modules_to_save" in key.wrappers or key.module in copied
            is_copy = is_copy or config.is_private_copy(spellings[name])
            role = "private" if is_copy and "original_module" not in key.wrappers else "shared"
        elif role == "bias" and "original_module" in key.wrappers:
            role = "original_bias"
        earlier = roles[name].setdefault(role.removesuffix(".weight"), tensor)
        module = modules.setdefault(name, PeftModule([], layout=layout))
        if module.layout != layout or (earlier is not tensor and not earlier.equal(tensor)):
            raise AdapterError(f"tensor {text} contradicts another for the same module")
        module.keys.append(text)
        tensors[key.as_saved(name)] = tensor
    targets: dict[str, set[str]] = {}  # what PEFT matches its patterns with
    for name, module in modules.items():
        own = spellings[name]
        module.is_parameter = not module.layout and any(config.targeted(s, "weight") for s in own)
        targets[name] = {f"{each}.weight" for each in own} if module.is_parameter else own
    for name, (rank, scale) in config.ranks_and_scales(targets).items():
        _fill(modules[name], name, spellings[name], roles[name], config, rank, scale)
    return PeftAdapter(folder, config, tensors, modules)


def _parse_keys(tensors: dict[str, Tensor]) -> dict[str, Key]:
    parsed = {text: parse_key(text) for text in tensors if not is_training_state(text)}
    keys = {text: key for text, key in parsed.items() if key}
    stray = list(parsed.keys() - keys.keys())
    if whole := list(filter(is_parameter_of_experts, stray)):
        raise AdapterError(f"it saves {abridge(whole)} whole, and experts take only plain LoRA")
    if stray:
        raise AdapterError(f"it has tensors that are not LoRA's: {abridge(stray)}")
    if not keys:
        raise AdapterError(f"its weights file has no tensors; {_ZERO_3}")
    if len(adapters := {key.adapter for key in keys.values() if key.adapter}) > 1:
        raise AdapterError(f"its weights file holds several adapters: {abridge(list(adapters))}")
    return keys


def _fill(
    module: PeftModule,
    name: str,
    spellings: set[str],
    roles: dict[str, Tensor],
    config: AdapterConfig,
    rank: float,
    scale: float,
) -> None:
    module.is_embedding = any(role.startswith("lora_embedding") for role in roles)
    module.private_weight, module.shared_weight = roles.get("private"), roles.get("shared")
    module.bias = roles.get("bias", roles.get("original_bias"))
    if (rows := roles.get("trainable_tokens_delta")) is not None:
        ids = config.token_ids(spellings)
        if rows.dim() != 2 or len(rows) != len(ids) or len(set(ids)) != len(ids):
            raise AdapterError(f"trainable_token_indices does not match the rows saved for {name}")
        module.tokens = ids, rows
    if not (found := {role for role in roles if role.startswith("lora_")}):
        return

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
    shapes = f"{list(a.shape)} and {list(b.shape)}"
    if module.layout == "fused":
        a, b = unfuse(name, a, b, rank, config)
    axes = 3 if module.layout else 2
    if not a.dim() == b.dim() == axes:
        raise AdapterError(f"{name} needs LoRA tensors with {axes} axes, not of shape {shapes}")
    if not a.shape[-2] == b.shape[-1] == rank:
        raise AdapterError(f"{name} has r = {rank} in the config, but tensors of shape {shapes}")
    module.lora = LoraWeights(a, b, scale, roles.get("lora_B.bias"))
    module.magnitude = roles.get("lora_magnitude_vector")
