"""adapter_config.json. Each field is implemented, known to have no effect, or refused."""

import json
import math
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from loguru import logger

from lorabay.errors import AdapterError
from lorabay.files import read_json

FILE = "adapter_config.json"

_IMPLEMENTED = {
    "alpha_pattern", "init_lora_weights", "lora_alpha", "lora_bias", "modules_to_save",
    "peft_type", "r", "rank_pattern", "task_type", "trainable_token_indices", "use_dora",
    "use_rslora",
}  # fmt: skip
# The saved tensors already show what these did.
_DECIDED_BY_TENSORS = {
    "bias", "ensure_weight_tying", "exclude_modules", "fan_in_fan_out", "layers_pattern",
    "layers_to_transform", "target_modules",
}  # fmt: skip
_WITHOUT_EFFECT = {
    "astra_config", "auto_mapping", "base_model_name_or_path", "corda_config", "eva_config",
    "inference_mode", "loftq_config", "lora_dropout", "lora_ga_config", "megatron_config",
    "megatron_core", "merge_weights", "monteclora_config", "peft_version", "qalora_group_size",
    "revision", "runtime_config", "unsloth_training_method", "velora_config",
}  # fmt: skip
_REFUSED = {
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "enable_lora": "LoRA on part of a fused projection",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "lora_parameters": "MLX-LM's format",
    "target_parameters": "LoRA on raw parameters",
    "use_bdlora": "BD-LoRA",
    "use_qalora": "QA-LoRA",
}
_KNOWN = _IMPLEMENTED | _DECIDED_BY_TENSORS | _WITHOUT_EFFECT | _REFUSED.keys()
# The other initialisations train against an altered base model.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_GENERATING_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")


class AdapterConfig:
    def __init__(self, folder: Path) -> None:
        fields = read_json(folder / FILE, AdapterError)
        _refuse_other_forms(fields)
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self.base_model: str = self._get("base_model_name_or_path", str, "")
        self.use_dora: bool = self._get("use_dora", bool, False)
        self.lora_bias: bool = self._get("lora_bias", bool, False)
        self._use_rslora: bool = self._get("use_rslora", bool, False)
        self._ranks = self._patterns("rank_pattern", "r")
        self._alphas = self._patterns("alpha_pattern", "lora_alpha")
        self._saved_modules = tuple(map(str, self._get("modules_to_save", list, [])))
        self._tokens = self._get("trainable_token_indices", list | dict, [])

    def rank(self, module: str) -> float:
        return next(value for pattern, value in self._ranks if pattern.match(module))

    def scale(self, module: str) -> float:
        alpha = next(value for pattern, value in self._alphas if pattern.match(module))
        return alpha / (math.sqrt(self.rank(module)) if self._use_rslora else self.rank(module))

    def is_private_copy(self, module: str) -> bool:
        return module.endswith(self._saved_modules)

    def token_ids(self, module: str) -> list[int]:
        """The trainable tokens of a module that has some."""
        ids = self._tokens
        if isinstance(ids, dict):
            # A tied head that is not named shares the embedding's.
            named = [value for key, value in ids.items() if module.endswith(key)]
            ids = next(iter(named or ids.values()), [])
        if not isinstance(ids, list) or not all(type(id) is int and 0 <= id < 2**31 for id in ids):
            raise AdapterError(f"trainable_token_indices in {FILE} must list token ids")
        return ids

    def _get(self, key: str, kind: Any, default: Any) -> Any:
        value = self.fields.get(key, default)
        if not isinstance(value, kind):
            raise AdapterError(f"{key} in {FILE} cannot be {json.dumps(value)[:80]}")
        return value

    def _patterns(self, key: str, default_key: str) -> list[tuple[re.Pattern[str], float]]:
        """In file order, as the first match wins. The last matches every module."""
        entries = [(key, pattern, value) for pattern, value in self._get(key, dict, {}).items()]
        entries.append((default_key, ".*", self.fields.get(default_key, 8)))
        patterns = []
        for field, pattern, value in entries:
            if type(value) not in (int, float) or not 0 < abs(value) < 2**31:
                raise AdapterError(f"{field} in {FILE} cannot be {json.dumps(value)[:80]}")
            try:
                patterns.append((re.compile(rf"(.*\.)?({pattern})$"), value))
            except (re.error, RecursionError, OverflowError) as error:
                raise AdapterError(f"{pattern!r} in {field} is not a regex: {error}") from error
        return patterns


def _refuse_other_forms(fields: dict[str, Any]) -> None:
    for key, form in _REFUSED.items():
        # An empty sub-config switches its feature on with defaults.
        if fields.get(key) not in (None, False, []):
            raise AdapterError(f"{FILE} sets {key}, and {form} is not supported")
    if (kind := fields.get("peft_type")) != "LORA":
        raise AdapterError(f"peft_type is {json.dumps(kind)}, and only LORA is supported")
    if (task := fields.get("task_type")) not in _GENERATING_TASKS:
        raise AdapterError(f"task_type is {task}, and classification heads are not supported")
    start = fields.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_INITIALISATIONS:
        raise AdapterError(
            f"init_lora_weights is {start!r}, so it was trained against an altered base model; "
            "save it with PEFT's path_initial_model_for_weight_conversion"
        )
    for key in sorted(fields.keys() - _KNOWN):
        if not fields[key]:
            continue
        if key not in _peft_defaults():
            logger.warning("Ignoring {!r} in an {}: PEFT does not know it either", key, FILE)
        elif fields[key] != _peft_defaults()[key]:
            raise AdapterError(f"{FILE} sets {key}, which is not supported")


@cache
def _peft_defaults() -> dict[str, Any]:
    # In another process, since importing PEFT would stall the engine and stay in memory.
    script = "import json, peft; print(json.dumps(peft.LoraConfig().to_dict(), default=str))"
    output = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, check=True)
    defaults: dict[str, Any] = json.loads(output.stdout.splitlines()[-1])
    return defaults
