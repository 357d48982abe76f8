"""adapter_config.json. Each field is implemented, known to have no effect, or refused."""

import json
import math
import re
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from lorabay.adapters.formats.patterns import first_matches
from lorabay.adapters.formats.peft_fields import peft_defaults
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.files import ADAPTER_CONFIG, read_json
from lorabay.utils.module_names import canonical_name, strip_wrappers
from lorabay.utils.sandbox import run_sandboxed

_MAX_NAMES = 4096  # in a list that each module is looked up in

_IMPLEMENTED = {
    "alora_invocation_tokens", "alpha_pattern", "auto_mapping", "base_model_name_or_path",
    "init_lora_weights", "lora_B_layout", "lora_alpha", "lora_bias", "modules_to_save", "peft_type",
    "peft_version", "r", "rank_pattern", "target_parameters", "task_type",
    "trainable_token_indices", "unsloth_fused_expert_lora", "use_dora", "use_rslora",
}  # fmt: skip
# The saved tensors already show what these did.
_DECIDED_BY_TENSORS = {
    "bias", "ensure_weight_tying", "exclude_modules", "fan_in_fan_out", "layers_pattern",
    "layers_to_transform", "target_modules",
}  # fmt: skip
_WITHOUT_EFFECT = {
    "astra_config", "corda_config", "eva_config", "inference_mode",
    "loftq_config", "lora_dropout", "lora_ga_config", "megatron_config", "megatron_core",
    "merge_weights", "monteclora_config", "qalora_group_size", "revision", "runtime_config",
    "unsloth_training_method", "velora_config",
}  # fmt: skip
_REFUSED = {
    "arrow_config": "Arrow",
    "enable_lora": "LoRA on part of a fused projection",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "lora_parameters": "MLX-LM's format",
    "use_bdlora": "BD-LoRA",
    "use_qalora": "QA-LoRA",
}
_KNOWN = _IMPLEMENTED | _DECIDED_BY_TENSORS | _WITHOUT_EFFECT | _REFUSED.keys()
# Fields of PEFT's forks, which compute another function of the same tensors: those of IBM's library
# for activated LoRA, and switches such as `use_mora`. QLoRA and ReLoRA only train differently.
_OF_OTHER_CODE = re.compile(r"invocation_string|use_(?!(q|re|)lora$)\w{1,32}ora")
# Unsloth compiles copies of transformers' classes into modules of its own.
_USUAL_LIBRARIES = ("transformers.", "peft.", "unsloth")
_PARAMETERS = (".weight", ".gate_up_proj", ".gate_proj", ".up_proj", ".down_proj")
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# These and all others train against an altered base model, but here its weights alone say how.
_SUBTRACTING_INITIALISATIONS = ("pissa", "olora")
_GENERATING_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
_CLASSIFYING_TASKS = ("SEQ_CLS", "TOKEN_CLS")


class AdapterConfig:
    def __init__(self, folder: Path) -> None:
        fields = read_json(folder / ADAPTER_CONFIG, AdapterError)
        _refuse_other_forms(fields)
        _judge_unknown_fields(fields)
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self.base_model: str = self._get("base_model_name_or_path", str, "")
        self.custom_class = _custom_class(fields.get("auto_mapping"))
        self.use_dora: bool = self._get("use_dora", bool, False)
        self.lora_bias: bool = self._get("lora_bias", bool, False)
        task, start = (
            str(fields.get("task_type")).upper(),
            str(fields.get("init_lora_weights")).lower(),
        )
        self.classifying_task = task if task in _CLASSIFYING_TASKS else None
        self.subtraction = start if start in _SUBTRACTING_INITIALISATIONS else None
        self.invocation_tokens: list[int] = self._get("alora_invocation_tokens", list, [])
        if len(self.invocation_tokens) > _MAX_NAMES or not _are_token_ids(self.invocation_tokens):
            raise AdapterError(f"alora_invocation_tokens in {ADAPTER_CONFIG} must list token ids")
        self._use_rslora: bool = self._get("use_rslora", bool, False)
        self._saved_modules = self._names("modules_to_save")
        self._parameters = tuple(f".{name}" for name in self._names("target_parameters"))
        if others := [name[1:] for name in self._parameters if not name.endswith(_PARAMETERS)]:
            raise AdapterError(
                f"target_parameters in {ADAPTER_CONFIG} names {abridge(others)}, and only a "
                "module's `weight` and the projections of experts are supported"
            )
        self._stems = {canonical_name(name[1:]) for name in self._parameters}
        self._tokens = self._get("trainable_token_indices", list | dict, [])
        if isinstance(self._tokens, dict):
            self._names("trainable_token_indices", dict)

    def ranks_and_scales(
        self, modules: Mapping[str, Collection[str]]
    ) -> dict[str, tuple[float, float]]:
        """Takes each module's spellings, as a pattern may have been written for any of them."""
        spellings = list(map(list, modules.values()))
        ranks = self._per_module("rank_pattern", "r", spellings)
        alphas = self._per_module("alpha_pattern", "lora_alpha", spellings)
        return {
            module: (rank, alpha / (math.sqrt(abs(rank)) if self._use_rslora else rank))
            for module, rank, alpha in zip(modules, ranks, alphas, strict=True)
        }

    def targeted(self, module: str, *parameters: str) -> list[str]:
        """The full names of those of a module's parameters that `target_parameters` has."""
        names = (f"{module}.{parameter}" for parameter in parameters)
        return [
            n
            for n in names
            if f".{n}".endswith(self._parameters) or canonical_name(n) in self._stems
        ]

    def is_private_copy(self, spellings: Collection[str]) -> bool:
        return any(name.endswith(self._saved_modules) for name in spellings)

    def token_ids(self, spellings: Collection[str]) -> list[int]:
        """The trainable tokens of a module that has some."""
        ids = self._tokens
        if isinstance(ids, dict):
            # A tied head that is not named shares the embedding's.
            named = [
                ids[key]
                for key in ids
                if any(name.endswith(strip_wrappers(key)) for name in spellings)
            ]
            ids = next(iter(named or ids.values()), [])
        if not isinstance(ids, list) or not _are_token_ids(ids):
            raise AdapterError(f"trainable_token_indices in {ADAPTER_CONFIG} must list token ids")
        return ids

    def _get(self, key: str, kind: Any, default: Any) -> Any:
        value = self.fields.get(key, default)
        if not isinstance(value, kind):
            raise AdapterError(f"{key} in {ADAPTER_CONFIG} cannot be {json.dumps(value)[:80]}")
        return value

    def _names(self, key: str, kind: type = list) -> tuple[str, ...]:
        if len(names := self._get(key, kind, kind())) > _MAX_NAMES:
            raise AdapterError(f"{key} in {ADAPTER_CONFIG} has more than {_MAX_NAMES} names")
        return tuple(strip_wrappers(str(name)) for name in names)

    def _per_module(self, key: str, default_key: str, modules: list[list[str]]) -> list[float]:
        patterns, default = self._get(key, dict, {}), self.fields.get(default_key, 8)
        values = [_checked_number(key, value) for value in patterns.values()]
        default = _checked_number(default_key, default)
        if not patterns:
            return [default] * len(modules)
        try:
            found = run_sandboxed(first_matches, list(map(strip_wrappers, patterns)), modules)
        except ValueError as error:
            raise AdapterError(f"{key} in {ADAPTER_CONFIG}: {error}") from error
        return [default if index is None else values[index] for index in found]


def _custom_class(auto_mapping: Any) -> str | None:
    """The class of the model that was trained, unless it is one of transformers'."""
    library = auto_mapping.get("parent_library") if isinstance(auto_mapping, dict) else None
    if not library or f"{library}.".startswith(_USUAL_LIBRARIES):
        return None
    return f"{library}.{auto_mapping.get('base_model_class')}"


def _are_token_ids(ids: list[Any]) -> bool:
    return all(type(id) is int and 0 <= id < 2**31 for id in ids)


def _checked_number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < abs(value) < 2**31:
        raise AdapterError(f"{key} in {ADAPTER_CONFIG} cannot be {json.dumps(value)[:80]}")
    number: float = value
    return number


def _refuse_other_forms(fields: dict[str, Any]) -> None:
    for key, form in _REFUSED.items():
        # An empty sub-config switches its feature on with defaults.
        if fields.get(key) not in (None, False, []):
            raise AdapterError(f"{ADAPTER_CONFIG} sets {key}, and {form} is not supported")
    if (kind := fields.get("peft_type")) != "LORA":
        raise AdapterError(f"peft_type is {json.dumps(kind)}, and only LORA is supported")
    if str(task := fields.get("task_type")).upper() == "QUESTION_ANS":
        raise AdapterError(f"task_type is {task}, and heads that find answers are not supported")
    if task not in _GENERATING_TASKS and str(task).upper() not in _CLASSIFYING_TASKS:
        logger.warning(
            "Taking task_type {} in an {} for CAUSAL_LM", reprlib.repr(task), ADAPTER_CONFIG
        )
    start = fields.get("init_lora_weights")
    if (
        start.lower() if isinstance(start, str) else start
    ) not in _PLAIN_INITIALISATIONS + _SUBTRACTING_INITIALISATIONS:
        raise AdapterError(
            f"init_lora_weights is {start!r}, so it was trained against an altered base model; "
            "save it with PEFT's path_initial_model_for_weight_conversion"
        )


def _judge_unknown_fields(fields: dict[str, Any]) -> None:
    """A field that PEFT ignores is harmless, unless it shows that other code than PEFT's ran."""
    unknown = sorted(key for key in fields.keys() - _KNOWN if fields[key] is not None)
    defaults = peft_defaults() if unknown else {}
    for key in filter(defaults.__contains__, unknown):
        if (fields[key] or None) != (defaults[key] or None):
            raise AdapterError(f"{ADAPTER_CONFIG} sets {key}, which is not supported")
    ignored = [key for key in unknown if key not in defaults and fields[key]]
    if foreign := list(filter(_OF_OTHER_CODE.fullmatch, ignored)):
        message = f"{ADAPTER_CONFIG} sets {abridge(foreign)}, which only a fork of PEFT applies"
        refuse(Check.CUSTOM_CODE, AdapterError, message)
    if ignored:
        logger.warning(
            "Ignoring {} in an {}: unknown to PEFT too", reprlib.repr(ignored), ADAPTER_CONFIG
        )
