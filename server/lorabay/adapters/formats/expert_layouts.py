"""The ways in which trainers save LoRA on a layer's experts. No base model is needed to read them.

fused     `experts.lora_A`, two matrices for all experts: PEFT's `target_parameters`, and Unsloth
stacked   `experts.w1.lora_A` or `experts.gate_up_proj.lora_A`, with an axis of experts, or of 1
          for a shared factor: Tinker and Megatron-Bridge
apart     `experts.7.gate_proj.lora_A`, a linear layer for each: transformers 4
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

_NUMBERED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKED = re.compile(r"(.*\.experts)\.(w[123]|(?:gate_up|gate|up|down)_proj)")
_APART = (
    re.compile(r"\.experts\.(?P<expert>\d{1,9})\.(?P<projection>\w+)$"),
    re.compile(r"\.experts\.(?P<projection>\w+_proj)s\.(?P<expert>\d{1,9})$"),  # Unsloth's gpt-oss
)
# Until 2026.9.6 Unsloth trained these with each expert's columns of B together, and left no mark.
_ONCE_GROUPED = re.compile(
    r"(DeepseekV3|Ernie4_5_(VL_?)?Moe|Gemma4|Glm4Moe(Lite)?|GptOss|Lfm2Moe|Mixtral"
    r"|Qwen3(_5Moe|Moe|Next|VLMoe))(Text)?(For\w+|Model)"
)
_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(.*)")


class Expert(NamedTuple):
    site: str
    number: int


def locate(key: Key, config: AdapterConfig) -> tuple[str, ExpertLayout | None]:
    """The module that a tensor is for, or the projection if it is for all of a layer's experts."""
    if stacked := _STACKED.fullmatch(key.module):
        return f"{stacked[1]}.{_NUMBERED.get(stacked[2], stacked[2])}", "stacked"
    if not key.module.endswith(".experts"):
        return key.usual_module, None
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
    """If the name is that of a linear layer of one expert."""
    if not (match := next(filter(None, (form.search(module) for form in _APART)), None)):
        return None
    projection = _NUMBERED.get(match["projection"], match["projection"])
    return Expert(f"{module[: match.start()]}.experts.{projection}", int(match["expert"]))


def unfuse(name: str, a: Tensor, b: Tensor, r: float, config: AdapterConfig) -> list[Tensor]:
    """Gives them an axis of experts. An expert's rows of A are always together."""
    if not (a.dim() == b.dim() == 2 and len(a) == b.shape[1]) or r < 1 or len(a) % (rank := int(r)):
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise AdapterError(f"{name} has r = {r} for each expert, but tensors of shape {shapes}")
    if _is_grouped(name.rpartition(".")[2], config):
        return [a.unflatten(0, (-1, rank)), b.unflatten(1, (-1, rank)).movedim(1, 0)]
    return [a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).movedim(2, 0)]


def fuse(a: Tensor, b: Tensor) -> list[Tensor]:
    """As PEFT saves them."""
    return [a.flatten(0, 1), b.movedim(0, 2).flatten(1)]


def is_reversed(config: AdapterConfig, transposed: bool) -> bool | None:
    """Whether the PEFT that saved fused factors gave A the outputs, and B the inputs, if known.

    `transposed` says that the model stores its experts as [experts, inputs, outputs]."""
    if not (match := _VERSION.fullmatch(str(config.fields.get("peft_version")))):
        return False if transposed else None  # before 0.18 no other experts were fused
    version = tuple(map(int, match.groups()[:3]))
    if match[4] and (0, 18, 0) < version <= (0, 19, 1):
        return None  # between releases, while it changed twice
    return version == (0, 19, 0) or (version < (0, 19, 0) and not transposed)


def _is_grouped(parameter: str, config: AdapterConfig) -> bool:
    """Whether an expert's columns of B are together. The shapes are the same either way."""
    auto_mapping = _section(config.fields, "auto_mapping")
    for source in (config.fields, auto_mapping):
        record = _section(source, "unsloth_fused_expert_lora")
        own = _section(_section(record, "parameters"), parameter)
        _mark(record, "lora_A_layout", "grouped_by_expert")
        for place in (own, record, source):
            if mark := _mark(place, "lora_B_layout", "grouped_by_expert", "rank_major"):
                return mark == "grouped_by_expert"
        if record:
            return False
    if not auto_mapping.get("unsloth_fixed"):
        return False
    if not isinstance(model_class := auto_mapping.get("base_model_class"), str):
        raise AdapterError(
            f"an older Unsloth saved it, and {ADAPTER_CONFIG} does not say for which class of "
            "model; set lora_B_layout there to grouped_by_expert or rank_major"
        )
    return bool(_ONCE_GROUPED.fullmatch(model_class))


def _section(fields: dict[str, Any], key: str) -> dict[str, Any]:
    section = fields.get(key)
    return section if isinstance(section, dict) else {}


def _mark(fields: dict[str, Any], key: str, *known: str) -> str | None:
    if (mark := fields.get(key)) not in (None, *known):
        raise AdapterError(
            f"{key} in {ADAPTER_CONFIG} is {reprlib.repr(mark)}, not {' or '.join(known)}"
        )
    return mark
