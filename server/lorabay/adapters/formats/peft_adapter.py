"""Groups an adapter's tensors by the module that they are for. No base model is needed.

`locate_tensors` finds the module that each tensor names. The caller then maps those names to its
own, since one module can have several, and `build_peft_adapter` groups the tensors by them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.expert_layouts import ExpertLayout, locate, unfuse
from lorabay.adapters.formats.keys import Key, is_parameter_of_experts, is_training_state, parse_key
from lorabay.utils.errors import AdapterError, abridge

_ZERO_3_HINT = "DeepSpeed's ZeRO-3 saves such files unless the weights are gathered first"
# The adapters of one model share their keys. Reading the weights has limited the keys' length.
_parse_known_key = lru_cache(maxsize=4096)(parse_key)


@dataclass(frozen=True)
class LoraWeights:
    """The LoRA of one module, which adds scale · (b a x + bias). For an embedding, x is one-hot.

    For experts, each factor has a leading axis of experts, whose size is 1 if they share it."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    bias: Tensor | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


class TrainableTokens(NamedTuple):
    token_ids: list[int]
    rows: Tensor  # which replace the rows of those tokens


@dataclass
class PeftModule:
    """Everything that an adapter saves for one module."""

    keys: list[str]  # of its tensors, as the file has them
    lora: LoraWeights | None = None
    is_embedding: bool = False  # judged by the names of its LoRA tensors
    is_parameter: bool = False  # in `target_parameters`: b a is added to the weight as it is stored
    layout: ExpertLayout | None = None  # set if it is one projection of all of a layer's experts
    magnitude: Tensor | None = None  # DoRA's magnitude vector
    private_weight: Tensor | None = None  # a copy from `modules_to_save`, which unties a tied pair
    shared_weight: Tensor | None = None  # overwrites the base weight, on both sides of a tied pair
    bias: Tensor | None = None
    trainable_tokens: TrainableTokens | None = None

    @property
    def saved_weight(self) -> Tensor | None:
        """The weight that replaces the base model's, if there is one."""
        return self.shared_weight if self.private_weight is None else self.private_weight


@dataclass(frozen=True)
class PeftAdapter:
    directory: Path
    config: AdapterConfig
    tensors: dict[str, Tensor]  # under the keys that `save_pretrained` would write
    modules: dict[str, PeftModule]


class LocatedTensor(NamedTuple):
    """A saved tensor, with the module that its key names."""

    raw_key: str
    key: Key
    module: str
    layout: ExpertLayout | None
    tensor: Tensor


@dataclass
class _ModuleTensors:
    """The tensors of one module, before they are validated."""

    layout: ExpertLayout | None
    keys: list[str] = field(default_factory=list)
    aliases: set[str] = field(default_factory=set)  # the names that the config may use for it
    by_role: dict[str, Tensor] = field(default_factory=dict)


def locate_tensors(tensors: dict[str, Tensor], config: AdapterConfig) -> list[LocatedTensor]:
    """Finds the module of each tensor, drops training state, and refuses unknown tensors."""
    located = []
    for raw_key, key in _parse_keys(tensors).items():
        module, layout = locate(key, config)
        tensor = tensors[raw_key]
        if not tensor.numel() and key.role != "trainable_tokens_delta":
            raise AdapterError(f"tensor {raw_key} is empty; {_ZERO_3_HINT}")
        located.append(LocatedTensor(raw_key, key, module, layout, tensor))
    return located


def build_peft_adapter(
    directory: Path,
    config: AdapterConfig,
    located: Sequence[LocatedTensor],
    module_names: Mapping[str, str],
) -> PeftAdapter:
    """Groups tensors into modules, and checks them against the config.

    `module_names` maps each `LocatedTensor.module` to the name that it gets in the result."""
    groups = _group_by_module(located, module_names, config)
    parameters = set()
    pattern_targets = {}  # the names that PEFT matches `rank_pattern` and `alpha_pattern` with
    for name, group in groups.items():
        pattern_targets[name] = group.aliases
        if not group.layout and any(config.targeted(alias, "weight") for alias in group.aliases):
            parameters.add(name)
            pattern_targets[name] = {f"{alias}.weight" for alias in group.aliases}

    modules = {}
    for name, (rank, scale) in config.ranks_and_scales(pattern_targets).items():
        group = groups[name]
        is_embedding = any(role.startswith("lora_embedding") for role in group.by_role)
        modules[name] = PeftModule(
            keys=group.keys,
            trainable_tokens=_trainable_tokens(name, group, config),
            lora=_lora(name, group, config, rank, scale, is_embedding),
            is_embedding=is_embedding,
            is_parameter=name in parameters,
            layout=group.layout,
            magnitude=group.by_role.get("lora_magnitude_vector"),
            private_weight=group.by_role.get("private"),
            shared_weight=group.by_role.get("shared"),
            bias=group.by_role.get("bias", group.by_role.get("original_bias")),
        )
    tensors = {saved.key.as_saved(module_names[saved.module]): saved.tensor for saved in located}
    return PeftAdapter(directory, config, tensors, modules)


def _parse_keys(tensors: dict[str, Tensor]) -> dict[str, Key]:
    keys = {}
    unknown = []
    for raw_key in tensors:
        if is_training_state(raw_key):
            continue
        if key := _parse_known_key(raw_key):
            keys[raw_key] = key
        else:
            unknown.append(raw_key)
    if experts := list(filter(is_parameter_of_experts, unknown)):
        raise AdapterError(f"it saves {abridge(experts)} whole, and experts take only plain LoRA")
    if unknown:
        raise AdapterError(f"it has tensors that are not LoRA's: {abridge(unknown)}")
    if not keys:
        raise AdapterError(f"its weights file has no tensors; {_ZERO_3_HINT}")
    adapters = {key.adapter for key in keys.values() if key.adapter}
    if len(adapters) > 1:
        raise AdapterError(f"its weights file holds several adapters: {abridge(list(adapters))}")
    return keys


def _group_by_module(
    located: Sequence[LocatedTensor], module_names: Mapping[str, str], config: AdapterConfig
) -> dict[str, _ModuleTensors]:
    # With `ensure_weight_tying`, PEFT also copies a module that `modules_to_save` does not list.
    copied = {saved.key.module for saved in located if "original_module" in saved.key.wrappers}
    groups: dict[str, _ModuleTensors] = {}
    for saved in located:
        name = module_names[saved.module]
        group = groups.setdefault(name, _ModuleTensors(saved.layout))
        group.aliases |= {name, saved.module if saved.layout == "fused" else saved.key.module}
        role = _role(saved.key, group.aliases, copied, config)
        earlier = group.by_role.setdefault(role, saved.tensor)
        is_consistent = earlier is saved.tensor or earlier.equal(saved.tensor)
        if group.layout != saved.layout or not is_consistent:
            raise AdapterError(f"tensor {saved.raw_key} contradicts another for the same module")
        group.keys.append(saved.raw_key)
    return groups


def _role(key: Key, aliases: set[str], copied: set[str], config: AdapterConfig) -> str:
    """Returns a tensor's role, and tells a module's private copy from its original."""
    is_original = "original_module" in key.wrappers
    if key.role == "weight":
        has_copy = (
            "modules_to_save" in key.wrappers
            or key.module in copied
            or config.is_module_to_save(aliases)
        )
        return "private" if has_copy and not is_original else "shared"
    if key.role == "bias" and is_original:
        return "original_bias"
    return key.role.removesuffix(".weight")


def _trainable_tokens(
    name: str, group: _ModuleTensors, config: AdapterConfig
) -> TrainableTokens | None:
    rows = group.by_role.get("trainable_tokens_delta")
    if rows is None:
        return None
    token_ids = config.trainable_token_ids(group.aliases)
    if rows.dim() != 2 or len(rows) != len(token_ids) or len(set(token_ids)) != len(token_ids):
        raise AdapterError(f"trainable_token_indices does not match the rows saved for {name}")
    return TrainableTokens(token_ids, rows)


def _lora(
    name: str,
    group: _ModuleTensors,
    config: AdapterConfig,
    rank: float,
    scale: float,
    is_embedding: bool,
) -> LoraWeights | None:
    roles = {role for role in group.by_role if role.startswith("lora_")}
    if not roles:
        return None

    prefix = "lora_embedding_" if is_embedding else "lora_"
    expected = {f"{prefix}A", f"{prefix}B"}
    if config.use_dora:
        expected.add("lora_magnitude_vector")
    if config.lora_bias:
        expected.add("lora_B.bias")
    if missing := expected - roles:
        raise AdapterError(f"{name} lacks its {min(missing)} tensor")
    if unexpected := roles - expected:
        raise AdapterError(
            f"{name} has a {min(unexpected)} tensor that its config does not ask for"
        )

    a = group.by_role[f"{prefix}A"]
    b = group.by_role[f"{prefix}B"]
    shapes = f"{list(a.shape)} and {list(b.shape)}"
    if group.layout == "fused":
        a, b = unfuse(name, a, b, rank, config)
    num_axes = 3 if group.layout else 2
    if not a.dim() == b.dim() == num_axes:
        raise AdapterError(f"{name} needs LoRA tensors with {num_axes} axes, not of shape {shapes}")
    if config.scale_of_rank:
        if a.shape[-2] != b.shape[-1]:
            raise AdapterError(f"{name} has LoRA tensors of different ranks: {shapes}")
        scale = config.scale_of_rank(b.shape[-1])
    elif not a.shape[-2] == b.shape[-1] == rank:
        raise AdapterError(f"{name} has r = {rank} in the config, but tensors of shape {shapes}")
    return LoraWeights(a, b, scale, group.by_role.get("lora_B.bias"))
