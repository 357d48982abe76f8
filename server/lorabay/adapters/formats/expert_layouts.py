"""Reads the layouts in which trainers save LoRA on a layer's experts. No base model is needed.

fused     `experts.lora_A`, two matrices for all experts: PEFT's `target_parameters`, and Unsloth
stacked   `experts.w1.lora_A` or `experts.gate_up_proj.lora_A`, with an axis of experts, or of 1
          for a shared factor: Tinker and Megatron-Bridge
separate  `experts.7.gate_proj.lora_A`, a linear layer for each: transformers 4
"""

import re
import reprlib
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.keys import Key
from lorabay.utils.errors import AdapterError
from lorabay.utils.files import ADAPTER_CONFIG

ExpertLayout = Literal["fused", "stacked"]

_PROJECTION_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKED = re.compile(r"(.*\.experts)\.(w[123]|(?:gate_up|gate|up|down)_proj)")
_PER_EXPERT = (
    re.compile(r"\.experts\.(?P<expert>\d{1,9})\.(?P<projection>\w+)$"),
    re.compile(r"\.experts\.(?P<projection>\w+_proj)s\.(?P<expert>\d{1,9})$"),  # Unsloth's gpt-oss
)
# Until 2026.9.6 Unsloth trained these with each expert's columns of B together, and left no mark.
_GROUPED_BY_OLD_UNSLOTH = re.compile(
    r"(DeepseekV3|Ernie4_5_(VL_?)?Moe|Gemma4|Glm4Moe(Lite)?|GptOss|Lfm2Moe|Mixtral"
    r"|Qwen3(_5Moe|Moe|Next|VLMoe))(Text)?(For\w+|Model)"
)
_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(.*)")


class Expert(NamedTuple):
    module: str  # the projection of all of the layer's experts
    number: int


def locate(key: Key, config: AdapterConfig) -> tuple[str, ExpertLayout | None]:
    """Returns the module that a tensor is for, and its layout if it covers a layer's experts."""
    if stacked := _STACKED.fullmatch(key.module):
        return f"{stacked[1]}.{_PROJECTION_NAMES.get(stacked[2], stacked[2])}", "stacked"
    if not key.module.endswith(".experts"):
        return key.standard_module, None
    # PEFT wraps the module once for each parameter, in the module's order. Some have no gate.
    first = config.targeted(key.module, "gate_up_proj", "up_proj")[:1]
    wrapped = first + config.targeted(key.module, "down_proj")
    if (depth := key.wrappers.count(".base_layer")) >= len(wrapped):
        raise AdapterError(
            f"target_parameters in {ADAPTER_CONFIG} does not say which projection "
            f"{key.module}{key.wrappers}.{key.role} is for"
        )
    return wrapped[-1 - depth], "fused"


def one_expert(module: str) -> Expert | None:
    """Parses the name of one expert's linear layer. Any other name gives None."""
    match = _PER_EXPERT[0].search(module) or _PER_EXPERT[1].search(module)
    if not match:
        return None
    projection = _PROJECTION_NAMES.get(match["projection"], match["projection"])
    return Expert(f"{module[: match.start()]}.experts.{projection}", int(match["expert"]))


def unfuse(name: str, a: Tensor, b: Tensor, r: float, config: AdapterConfig) -> list[Tensor]:
    """Gives fused factors a leading axis of experts. An expert's rows of A are always adjacent."""
    rank = int(r)
    are_factors = a.dim() == b.dim() == 2 and len(a) == b.shape[1]
    if not are_factors or rank < 1 or len(a) % rank:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise AdapterError(f"{name} has r = {r} for each expert, but tensors of shape {shapes}")
    if _is_grouped(name.rpartition(".")[2], config):
        return [a.unflatten(0, (-1, rank)), b.unflatten(1, (-1, rank)).movedim(1, 0)]
    return [a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).movedim(2, 0)]


def fuse(a: Tensor, b: Tensor) -> list[Tensor]:
    """Folds the axis of experts into the rank axis, as PEFT saves the factors."""
    return [a.flatten(0, 1), b.movedim(0, 2).flatten(1)]


def is_reversed(config: AdapterConfig, transposed: bool) -> bool | None:
    """Returns whether PEFT gave fused A the outputs and B the inputs, or None if that is unknown.

    It depends on PEFT's version. `transposed` says that the model stores its experts as [experts,
    inputs, outputs]."""
    if not (match := _VERSION.fullmatch(str(config.fields.get("peft_version")))):
        return False if transposed else None  # before 0.18 no other experts were fused
    version = tuple(map(int, match.groups()[:3]))
    if match[4] and (0, 18, 0) < version <= (0, 19, 1):
        return None  # between releases, while it changed twice
    return version == (0, 19, 0) or (version < (0, 19, 0) and not transposed)


def _is_grouped(parameter: str, config: AdapterConfig) -> bool:
    """Returns whether an expert's columns of B are adjacent. The shapes are the same either way."""
    auto_mapping = _section(config.fields, "auto_mapping")
    for source in (config.fields, auto_mapping):
        record = _section(source, "unsloth_fused_expert_lora")
        of_parameter = _section(_section(record, "parameters"), parameter)
        _layout_field(record, "lora_A_layout", "grouped_by_expert")
        for section in (of_parameter, record, source):
            if layout := _layout_field(section, "lora_B_layout", "grouped_by_expert", "rank_major"):
                return layout == "grouped_by_expert"
        if record:
            return False
    if not auto_mapping.get("unsloth_fixed"):
        return False
    if not isinstance(model_class := auto_mapping.get("base_model_class"), str):
        raise AdapterError(
            f"an older Unsloth saved it, and {ADAPTER_CONFIG} does not say for which class of "
            "model; set lora_B_layout there to grouped_by_expert or rank_major"
        )
    return bool(_GROUPED_BY_OLD_UNSLOTH.fullmatch(model_class))


def _section(fields: dict[str, Any], key: str) -> dict[str, Any]:
    section = fields.get(key)
    return section if isinstance(section, dict) else {}


def _layout_field(fields: dict[str, Any], key: str, *allowed: str) -> str | None:
    if (layout := fields.get(key)) not in (None, *allowed):
        raise AdapterError(
            f"{key} in {ADAPTER_CONFIG} is {reprlib.repr(layout)}, not {' or '.join(allowed)}"
        )
    return layout
