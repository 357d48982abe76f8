"""Derives a model's config and tokenizer files from a GGUF file, and opens its tensors."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.file_stamps import stamp_files
from lorabay.model_loader.gguf.config import read_config
from lorabay.model_loader.gguf.metadata import Metadata
from lorabay.model_loader.gguf.parts import FLOAT_DTYPES, StoredTensors, open_parts
from lorabay.model_loader.gguf.tensors import map_tensors
from lorabay.model_loader.gguf.tokenizer import Vocabulary, build_tokenizer
from lorabay.model_loader.quantization.gguf import GGUFQuantization
from lorabay.model_loader.repositories import Repository
from lorabay.utils import files
from lorabay.utils.memory import dtype_name

# Besides the architecture's, these sections hold settings that change llama.cpp's output. The
# others describe the file, such as `general.name`, or are a publisher's own notes.
_SETTINGS_SECTIONS = ("tokenizer", "general.sampling", "prism")
_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "mask": "mask"}
# These serve other tasks, or repeat what the keys that are read say.
_HARMLESS_TOKENIZER_KEYS = (
    "scores", "clean_spaces", "token_type_count", "seperator_token_id", "cls_token_id",
    "add_sep_token", "prefix_token_id", "suffix_token_id", "middle_token_id",
    *(f"fim_{part}_token_id" for part in ("pre", "suf", "mid", "pad", "rep", "sep")),
)  # fmt: skip
# The file keeps only one of a model's EOS tokens, so llama.cpp knows the others by their text.
_END_OF_TURN_TOKENS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>",
    "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>",
)  # fmt: skip
# Maps the keys under `general.sampling` that are floats to those of generation_config.json.
_SAMPLING_DEFAULTS = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GGUFRepository:
    """A model in a GGUF file. Its `directory` is temporary, and has no weights."""

    def __init__(self, source: Repository, names: Sequence[str], scratch: Path | None) -> None:
        """`names` are the model's parts in `source`. The directory is made within `scratch`."""
        source.fetch(names)
        if scratch:
            scratch.mkdir(parents=True, exist_ok=True)
        self.commit = source.commit
        self.weight_files = [source.directory / name for name in names]
        self.weight_stamps = stamp_files(self.weight_files)
        parts = open_parts(self.weight_files)
        architecture = parts[0].architecture
        metadata = Metadata(parts[0].path.name, parts[0].metadata)
        if metadata.get("general.type", str, "model") != "model":
            advice = "give an adapter to --lora-modules, and a model's own file to --model-id"
            raise metadata.unsupported("general.type", advice)

        stored = StoredTensors(parts)
        stored.check_types()
        config = read_config(architecture, metadata, stored) | _describe_weights(stored)
        self.tensors = map_tensors(architecture, config, stored)
        contents = {files.CONFIG: json.dumps(config), **_tokenizer_files(architecture, metadata)}
        for section in _SETTINGS_SECTIONS:
            metadata.section(section).check_unread()
        parts[0].metadata.clear()  # the tensors keep the file, but need not keep its vocabulary

        self._temporary = TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)
        self.directory = Path(self._temporary.name)
        for name, content in contents.items():
            (self.directory / name).parent.mkdir(exist_ok=True)
            (self.directory / name).write_text(content, encoding="utf-8")

    def fetch(self, names: Sequence[str], strict: bool = True) -> None:
        pass


def _describe_weights(stored: StoredTensors) -> ConfigDict:
    """Returns the config's `quantization_config`, or else the `dtype` of most weights."""
    num_weights = Counter[Any]()
    for tensor in stored.values():
        num_weights[tensor.type] += math.prod(tensor.shape)
    if num_weights.keys() <= FLOAT_DTYPES.keys():
        [(commonest, _)] = num_weights.most_common(1)
        return {"dtype": dtype_name(FLOAT_DTYPES[commonest])}
    bits = 8 * sum(tensor.num_bytes for tensor in stored.values()) / num_weights.total()
    return {"quantization_config": {"quant_method": GGUFQuantization.name, "bits": bits}}


def _tokenizer_files(architecture: str, metadata: Metadata) -> dict[str, str]:
    """Returns the contents of the tokenizer's files and of the generation config, by name."""
    keys = metadata.section("tokenizer")
    vocabulary = Vocabulary.read(keys.section("ggml"))
    vocabulary.keys.ignore(*_HARMLESS_TOKENIZER_KEYS)
    # This class loads tokenizer.json as it is.
    tokenizer_config: ConfigDict = {"tokenizer_class": "TokenizersBackend"}
    for role, name in _SPECIAL_TOKENS.items():
        tokenizer_config[f"{name}_token"] = vocabulary.special_token(role)
    contents = {
        files.TOKENIZER: build_tokenizer(architecture, vocabulary).to_str(),
        files.TOKENIZER_CONFIG: json.dumps(tokenizer_config),
        files.GENERATION_CONFIG: json.dumps(_generation_config(metadata, vocabulary)),
    }

    # As in transformers, a template with any other name is used only if a caller names it.
    names = keys.array("chat_templates", str) if "chat_templates" in keys else []
    keys.ignore("huggingface.json", *(f"chat_template.{name}" for name in names))
    templates = {"chat_template": "chat_template", "chat_template.tool_use": "tool_use_template"}
    for key, field in templates.items():
        if key in keys:
            contents[files.ROUTER_FILES[field]] = keys.get(key, str)
    return contents


def _generation_config(metadata: Metadata, vocabulary: Vocabulary) -> ConfigDict:
    eos_ids = {vocabulary.special_id(role) for role in ("eos", "eot", "eom")}
    added_ids = vocabulary.added_ids()
    eos_ids |= {index for index in added_ids if vocabulary.tokens[index] in _END_OF_TURN_TOKENS}
    config: ConfigDict = {"eos_token_id": sorted(index for index in eos_ids if index is not None)}
    if "suppress_tokens" in vocabulary.keys:
        config["suppress_tokens"] = vocabulary.keys.array("suppress_tokens", int)

    sampling = metadata.section("general.sampling")
    # These tune llama.cpp's own samplers. The keys that would switch one on are refused.
    sampling.ignore("sequence", "penalty_last_n", "xtc_threshold", "mirostat_tau", "mirostat_eta")
    config |= {name: sampling.optional(key, float) for key, name in _SAMPLING_DEFAULTS.items()}
    return config | {"top_k": sampling.optional("top_k", int)}
