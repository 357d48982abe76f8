"""Names the files of a model or an adapter, and reads the small ones."""

import json
from pathlib import Path
from typing import Any

from lorabay.utils.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# The files that the router parses, by their fields in `TokenizerFiles`.
ROUTER_FILES = {
    "tokenizer": TOKENIZER,
    "tokenizer_config": TOKENIZER_CONFIG,
    "chat_template": "chat_template.jinja",
    "tool_use_template": "additional_chat_templates/tool_use.jinja",
}
# Read only where there is no tokenizer.json.
SLOW_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt")
# Read only where tokenizer_config.json does not list the added tokens.
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*ROUTER_FILES.values(), GENERATION_CONFIG, *SLOW_TOKENIZER_FILES, *TOKEN_LISTS)
# A classifier's labels are in its config.json. The others are those of sentence-transformers.
CONFIG = "config.json"
MODULES = "modules.json"
POOLING_CONFIG = "1_Pooling/config.json"
SENTENCE_BERT_CONFIG = "sentence_bert_config.json"
PROMPTS_CONFIG = "config_sentence_transformers.json"
DENSE_CONFIG = "2_Dense/config.json"
DENSE_WEIGHTS = "2_Dense/model.safetensors"
SCORE_CONFIG = "1_LogitScore/config.json"
NORMALIZE_CONFIGS = ("2_Normalize/config.json", "3_Normalize/config.json")
# Early releases of sentence-transformers named SENTENCE_BERT_CONFIG after the model's family.
OLD_SENTENCE_BERT_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
TASK_CONFIGS = (
    CONFIG, MODULES, POOLING_CONFIG, SENTENCE_BERT_CONFIG, PROMPTS_CONFIG, DENSE_CONFIG,
    SCORE_CONFIG, *NORMALIZE_CONFIGS,
)  # fmt: skip
TASK_FILES = (*TASK_CONFIGS, DENSE_WEIGHTS)
# The limit for a file that a shard parses, which holds the GIL and takes many times its size.
MAX_PARSED_BYTES = 4 << 20
# A vision model's processor.
IMAGE_CONFIGS = ("preprocessor_config.json", "processor_config.json")
PROCESSOR_TEMPLATE = "chat_template.json"


def read_json(path: Path, error_type: type[UserError]) -> dict[str, Any]:
    """Reads a JSON object. Any failure is raised as `error_type`."""
    content = read_any_json(path, error_type)
    if not isinstance(content, dict):
        raise error_type(f"{path.name} does not hold a JSON object")
    return content


def read_any_json(path: Path, error_type: type[UserError]) -> Any:
    try:
        return json.loads(read_bytes(path, error_type))
    except (ValueError, RecursionError) as cause:
        raise error_type(f"{path.name} is not valid JSON: {cause}") from cause


def read_bytes(path: Path, error_type: type[UserError]) -> bytes:
    try:
        return path.read_bytes()
    except OSError as cause:
        raise error_type(f"cannot read {path.name}: {cause.strerror}") from cause
