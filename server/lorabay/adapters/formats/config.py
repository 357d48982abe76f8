"""Validates adapter_config.json. Each field is implemented, known to have no effect, or refused."""

import dataclasses
import json
import math
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib import metadata
from typing import Any, TypeGuard

from loguru import logger

from lorabay.adapters.formats.patterns import first_matches
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.files import ADAPTER_CONFIG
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
    "lora_parameters": "MLX-LM's config without its adapters.safetensors",
    "use_bdlora": "BD-LoRA",
    "use_qalora": "QA-LoRA",
}
_KNOWN = _IMPLEMENTED | _DECIDED_BY_TENSORS | _WITHOUT_EFFECT | _REFUSED.keys()
_COVERED_PEFT_VERSION = "0.22.0"  # `_KNOWN` has every field of this release
# Fields of PEFT's forks, which compute another function of the same tensors: those of IBM's library
# for activated LoRA, and switches such as `use_mora`. QLoRA and ReLoRA only train differently.
_FORK_FIELDS = re.compile(r"invocation_string|use_(?!(q|re|)lora$)\w{1,32}ora")
# Unsloth compiles copies of transformers' classes into modules of its own.
_STANDARD_LIBRARIES = ("transformers.", "peft.", "unsloth")
_SUPPORTED_PARAMETERS = (".weight", ".gate_up_proj", ".gate_proj", ".up_proj", ".down_proj")
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# All other initialisations train against an altered base model. These two leave a residual that
# can be computed from the base model's weights alone.
_RESIDUAL_INITS = ("pissa", "olora")
_GENERATING_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
_CLASSIFYING_TASKS = ("SEQ_CLS", "TOKEN_CLS")


@cache
def peft_defaults() -> dict[str, Any]:
    """Returns the defaults of the fields that the installed `LoraConfig` has and `_KNOWN` lacks.

    One that a factory makes is None. Unless this release of PEFT is known to have no such fields,
    the first call imports it and torch, which takes seconds."""
    if metadata.version("peft") == _COVERED_PEFT_VERSION:
        return {}
    from peft import LoraConfig

    return {
        field.name: None if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(LoraConfig)
        if field.name not in _KNOWN
    }


class AdapterConfig:
    """The validated fields of PEFT's `LoraConfig`.

    `scale_of_rank` is for a format in which each module's tensors say what its rank is. It takes
    the place of `r` and `lora_alpha`."""

    def __init__(
        self, fields: dict[str, Any], scale_of_rank: Callable[[int], float] | None = None
    ) -> None:
        _refuse_unsupported(fields)
        _check_unknown_fields(fields)
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self.scale_of_rank = scale_of_rank
        self.base_model: str = self._get("base_model_name_or_path", str, "")
        self.custom_class = _custom_class(fields.get("auto_mapping"))
        self.use_dora: bool = self._get("use_dora", bool, False)
        self.lora_bias: bool = self._get("lora_bias", bool, False)
        task_type = str(fields.get("task_type")).upper()
        self.classifying_task = task_type if task_type in _CLASSIFYING_TASKS else None
        init = str(fields.get("init_lora_weights")).lower()
        self.residual_init = init if init in _RESIDUAL_INITS else None
        self.invocation_tokens: list[int] = self._get("alora_invocation_tokens", list, [])
        if len(self.invocation_tokens) > _MAX_NAMES or not are_token_ids(self.invocation_tokens):
            raise AdapterError(f"alora_invocation_tokens in {ADAPTER_CONFIG} must list token ids")
        self._use_rslora: bool = self._get("use_rslora", bool, False)
        self._modules_to_save = self._names("modules_to_save")
        self._parameters = tuple(f".{name}" for name in self._names("target_parameters"))
        unsupported = [
            name[1:] for name in self._parameters if not name.endswith(_SUPPORTED_PARAMETERS)
        ]
        if unsupported:
            raise AdapterError(
                f"target_parameters in {ADAPTER_CONFIG} names {abridge(unsupported)}, and only a "
                "module's `weight` and the projections of experts are supported"
            )
        self._canonical_parameters = {canonical_name(name[1:]) for name in self._parameters}
        self._trainable_tokens = self._get("trainable_token_indices", list | dict, [])
        if isinstance(self._trainable_tokens, dict):
            self._names("trainable_token_indices", dict)

    def ranks_and_scales(
        self, modules: Mapping[str, Collection[str]]
    ) -> dict[str, tuple[float, float]]:
        """Returns each module's rank and scale.

        `modules` has all the names of each, as a pattern may have been written for any of them."""
        aliases = list(map(list, modules.values()))
        ranks = self._per_module("rank_pattern", "r", aliases)
        alphas = self._per_module("alpha_pattern", "lora_alpha", aliases)
        result = {}
        for module, rank, alpha in zip(modules, ranks, alphas, strict=True):
            divisor = math.sqrt(abs(rank)) if self._use_rslora else rank
            result[module] = (rank, alpha / divisor)
        return result

    def targeted(self, module: str, *parameters: str) -> list[str]:
        """Returns the full names of the module's parameters that are in `target_parameters`."""
        if not self._parameters:
            return []
        names = (f"{module}.{parameter}" for parameter in parameters)
        return [
            name
            for name in names
            if f".{name}".endswith(self._parameters)
            or canonical_name(name) in self._canonical_parameters
        ]

    def is_module_to_save(self, aliases: Collection[str]) -> bool:
        """Returns whether `modules_to_save` lists a module under any of its names."""
        return any(name.endswith(self._modules_to_save) for name in aliases)

    def trainable_token_ids(self, aliases: Collection[str]) -> list[int]:
        """Returns the ids of the trainable tokens of a module that has some."""
        ids = self._trainable_tokens
        if isinstance(ids, dict):
            # A tied head that is not named shares the embedding's.
            named = [
                ids[key]
                for key in ids
                if any(name.endswith(strip_wrappers(key)) for name in aliases)
            ]
            ids = next(iter(named or ids.values()), [])
        if not are_token_ids(ids):
            raise AdapterError(f"trainable_token_indices in {ADAPTER_CONFIG} must list token ids")
        return ids

    def _get(self, key: str, expected_type: Any, default: Any) -> Any:
        value = self.fields.get(key, default)
        if not isinstance(value, expected_type):
            raise AdapterError(f"{key} in {ADAPTER_CONFIG} cannot be {json.dumps(value)[:80]}")
        return value

    def _names(self, key: str, expected_type: type = list) -> tuple[str, ...]:
        if len(names := self._get(key, expected_type, expected_type())) > _MAX_NAMES:
            raise AdapterError(f"{key} in {ADAPTER_CONFIG} has more than {_MAX_NAMES} names")
        return tuple(strip_wrappers(str(name)) for name in names)

    def _per_module(self, key: str, default_key: str, modules: list[list[str]]) -> list[float]:
        """Returns each module's value from the patterns in `key`, or else from `default_key`."""
        patterns = self._get(key, dict, {})
        values = [_checked_number(key, value) for value in patterns.values()]
        default = _checked_number(default_key, self.fields.get(default_key, 8))
        if not patterns:
            return [default] * len(modules)
        try:
            matches = run_sandboxed(first_matches, list(map(strip_wrappers, patterns)), modules)
        except ValueError as error:
            raise AdapterError(f"{key} in {ADAPTER_CONFIG}: {error}") from error
        return [default if index is None else values[index] for index in matches]


def _custom_class(auto_mapping: Any) -> str | None:
    """Returns the class of the model that was trained, unless it is one of transformers'."""
    library = auto_mapping.get("parent_library") if isinstance(auto_mapping, dict) else None
    if not library or f"{library}.".startswith(_STANDARD_LIBRARIES):
        return None
    return f"{library}.{auto_mapping.get('base_model_class')}"


def are_token_ids(ids: Any) -> TypeGuard[list[int]]:
    return isinstance(ids, list) and all(type(id) is int and 0 <= id < 2**31 for id in ids)


def _checked_number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < abs(value) < 2**31:
        raise AdapterError(f"{key} in {ADAPTER_CONFIG} cannot be {json.dumps(value)[:80]}")
    number: float = value
    return number


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for key, feature in _REFUSED.items():
        # An empty sub-config switches its feature on with defaults.
        if fields.get(key) not in (None, False, []):
            raise AdapterError(f"{ADAPTER_CONFIG} sets {key}, and {feature} is not supported")
    if (peft_type := fields.get("peft_type")) != "LORA":
        raise AdapterError(f"peft_type is {json.dumps(peft_type)}, and only LORA is supported")
    task = fields.get("task_type")
    if str(task).upper() == "QUESTION_ANS":
        raise AdapterError(f"task_type is {task}, and question answering heads are not supported")
    if task not in _GENERATING_TASKS and str(task).upper() not in _CLASSIFYING_TASKS:
        logger.warning(
            "Treating task_type {} in an {} as CAUSAL_LM", reprlib.repr(task), ADAPTER_CONFIG
        )
    init = fields.get("init_lora_weights")
    normalized_init = init.lower() if isinstance(init, str) else init
    if normalized_init not in _PLAIN_INITS + _RESIDUAL_INITS:
        raise AdapterError(
            f"init_lora_weights is {init!r}, so it was trained against an altered base model; "
            "save it with PEFT's path_initial_model_for_weight_conversion"
        )


def _check_unknown_fields(fields: dict[str, Any]) -> None:
    """Refuses unknown fields that PEFT applies, or that show that a fork of PEFT ran.

    Any other field that PEFT ignores is harmless."""
    unknown = sorted(key for key in fields.keys() - _KNOWN if fields[key] is not None)
    defaults = peft_defaults() if unknown else {}
    for key in filter(defaults.__contains__, unknown):
        if (fields[key] or None) != (defaults[key] or None):
            raise AdapterError(f"{ADAPTER_CONFIG} sets {key}, which is not supported")
    ignored = [key for key in unknown if key not in defaults and fields[key]]
    if fork_fields := list(filter(_FORK_FIELDS.fullmatch, ignored)):
        message = f"{ADAPTER_CONFIG} sets {abridge(fork_fields)}, which only a fork of PEFT applies"
        refuse(Check.CUSTOM_CODE, AdapterError, message)
    if ignored:
        logger.warning(
            "Ignoring {} in an {}: unknown to PEFT too", reprlib.repr(ignored), ADAPTER_CONFIG
        )
