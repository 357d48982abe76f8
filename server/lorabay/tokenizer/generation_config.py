"""Reads generation_config.json, whose settings are each applied, harmless or refused."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from lorabay.proto.shard_pb2 import TokenizerFiles
from lorabay.utils import files
from lorabay.utils.checks import Check, Verdicts, refuse
from lorabay.utils.errors import StartupError, UserError

_Fields = dict[str, Any]

# The samplers read the list again for each token.
MAX_SUPPRESSED_TOKENS = 4096
_LARGEST = 1e38  # within float32


class _Range(NamedTuple):
    lowest: float
    highest: float
    includes_lowest: bool = True

    def has(self, value: float) -> bool:
        is_high_enough = value >= self.lowest if self.includes_lowest else value > self.lowest
        return is_high_enough and value <= self.highest


# Defaults for the fields of a /v1 request, with the values that a request could give them.
_SAMPLING_DEFAULTS = {
    "temperature": _Range(0, _LARGEST),
    "top_k": _Range(-1, _LARGEST),
    "top_p": _Range(0, 1, includes_lowest=False),
    "min_p": _Range(0, 1),
    "typical_p": _Range(0, 1, includes_lowest=False),
    "repetition_penalty": _Range(0, _LARGEST, includes_lowest=False),
    "frequency_penalty": _Range(-2, 2),
    "presence_penalty": _Range(-2, 2),
}
_TOKEN_IDS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")

# fmt: off
_HARMLESS = (
    # The request decides whether it samples, how long and how many its outputs are, and what the
    # response holds.
    "do_sample", "max_length", "max_new_tokens", "max_time", "num_return_sequences",
    "output_attentions", "output_hidden_states", "output_logits", "output_scores",
    "return_dict_in_generate",
    # These count only in a beam search, which `num_beams` switches on.
    "early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory",
    # The prompt is never empty or padded, and there is no encoder.
    "bos_token_id", "pad_token_id", "decoder_start_token_id",
    # These change no finite distribution.
    "renormalize_logits", "remove_invalid_values",
    # How transformers caches, compiles and speculates.
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size",
    "compile_config", "disable_compile", "continuous_batching_config", "attn_implementation",
    "use_mtp", "speculation_type", "is_assistant", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit",
    "assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens",
    "max_matching_ngram_size", "return_legacy_cache",
    # Where the file came from.
    "transformers_version", "_from_model_config", "_commit_hash", "trust_remote_code",
    # Only the `chat` methods in the repositories of Qwen and Baichuan read these. Here a chat
    # template does their job.
    "chat_format", "max_window_size", "user_token_id", "assistant_token_id",
)
# fmt: on
# Settings that lorabay lacks, each with the values that switch it off.
_UNSUPPORTED: dict[str, list[Any]] = {
    "num_beams": [1],
    "constraints": [[]],
    "force_words_ids": [[]],
    "penalty_alpha": [0],
    "dola_layers": [],
    "guidance_scale": [1],
    "assistant_ensemble_weight": [1],
    "min_length": [0, 1],  # it counts the prompt
    "min_new_tokens": [0],
    "stop_strings": [[]],
    "top_h": [1],
    "epsilon_cutoff": [0],
    "eta_cutoff": [0],
    "no_repeat_ngram_size": [0],
    # In a decoder, transformers applies these two to the prompt's tokens.
    "encoder_no_repeat_ngram_size": [0],
    "encoder_repetition_penalty": [1],
    "exponential_decay_length_penalty": [],
    "sequence_bias": [[], {}],
    "forced_bos_token_id": [],
    "forced_eos_token_id": [],
    "token_healing": [False],
    "watermarking_config": [],
}
VERDICTS = Verdicts(
    applied=(*_SAMPLING_DEFAULTS, *_TOKEN_IDS), harmless=_HARMLESS, unsupported=_UNSUPPORTED
)


@dataclass(frozen=True)
class GenerationConfig:
    """The settings that lorabay applies, named as in the `TokenizerFiles` message."""

    eos_token_ids: frozenset[int] = frozenset()
    suppress_token_ids: frozenset[int] = frozenset()
    begin_suppress_token_ids: frozenset[int] = frozenset()
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    has_fixed_sampling_defaults: bool = False

    def add_to(self, tokenizer_files: TokenizerFiles) -> None:
        """Adds the token ids to those of the message, and replaces its defaults for sampling."""
        tokenizer_files.eos_token_ids.extend(sorted(self.eos_token_ids))
        tokenizer_files.suppress_token_ids.extend(sorted(self.suppress_token_ids))
        tokenizer_files.begin_suppress_token_ids.extend(sorted(self.begin_suppress_token_ids))
        tokenizer_files.sampling_defaults.clear()
        tokenizer_files.sampling_defaults.update(self.sampling_defaults)
        tokenizer_files.has_fixed_sampling_defaults = self.has_fixed_sampling_defaults


def read_generation_config(directory: Path, error_type: type[UserError]) -> GenerationConfig:
    """Reads the directory's generation_config.json, if it has one."""
    path = directory / files.GENERATION_CONFIG
    if not path.is_file():
        return GenerationConfig()
    return _parse(files.read_json(path, error_type), files.GENERATION_CONFIG, error_type)


def read_model_generation_config(directory: Path) -> GenerationConfig:
    """Reads a base model's settings. As in transformers, config.json stands in for the file."""
    config = files.read_json(directory / files.CONFIG, StartupError)
    text_config = config.get("text_config")
    inherited = _token_settings(text_config if isinstance(text_config, dict) else {})
    in_config = inherited | _token_settings(config)
    if not (directory / files.GENERATION_CONFIG).is_file():
        return _parse(in_config, files.CONFIG, StartupError)

    generation = read_generation_config(directory, StartupError)
    # The end-of-sequence ids at the top of config.json always apply.
    eos_token_id = (config if generation.eos_token_ids else in_config).get("eos_token_id")
    from_config = _parse({"eos_token_id": eos_token_id}, files.CONFIG, StartupError)
    return replace(generation, eos_token_ids=generation.eos_token_ids | from_config.eos_token_ids)


def read_flag_generation_config(flag: str | None) -> GenerationConfig | None:
    """Reads what `--generation-config` names. Returns None if models keep their own."""
    if flag is None or flag == "auto":
        return None
    fields = {}
    if flag != "vllm":
        fields = files.read_json(Path(flag, files.GENERATION_CONFIG), StartupError)
    source = f"the {files.GENERATION_CONFIG} of --generation-config"
    return replace(_parse(fields, source, StartupError), has_fixed_sampling_defaults=True)


def _token_settings(config: _Fields) -> _Fields:
    """Picks the generation settings from a model's config.

    Defaults for sampling are left out: old configs spell out those of transformers, and in a
    mixture of experts `top_k` may count experts."""
    keys = (*_TOKEN_IDS, *_UNSUPPORTED)
    return {key: config[key] for key in keys if config.get(key) is not None}


def _parse(fields: _Fields, source: str, error_type: type[UserError]) -> GenerationConfig:
    VERDICTS.check(fields, source, error_type)
    try:
        eos_token_ids = _token_ids(fields.get("eos_token_id"), "eos_token_id")
        suppress_token_ids = _token_ids(fields.get("suppress_tokens"), "suppress_tokens")
        begin_ids = _token_ids(fields.get("begin_suppress_tokens"), "begin_suppress_tokens")
        bad_words = _bad_words(fields.get("bad_words_ids"))
        sampling_defaults = _sampling_defaults(fields)
    except ValueError as cause:
        raise error_type(f"in {source}, {cause}") from cause

    if any(len(word) > 1 for word in bad_words):
        message = f"{source} has a word of several tokens in bad_words_ids, which is not supported"
        refuse(Check.UNKNOWN_SETTINGS, error_type, message)
    # transformers never takes an end-of-sequence token for a bad word.
    suppress_token_ids |= {word[0] for word in bad_words if len(word) == 1} - eos_token_ids
    if len(suppress_token_ids | begin_ids) > MAX_SUPPRESSED_TOKENS:
        raise error_type(
            f"{source} suppresses more than {MAX_SUPPRESSED_TOKENS} tokens with suppress_tokens, "
            "begin_suppress_tokens and bad_words_ids"
        )
    return GenerationConfig(
        eos_token_ids=eos_token_ids,
        suppress_token_ids=suppress_token_ids,
        begin_suppress_token_ids=begin_ids,
        sampling_defaults=sampling_defaults,
    )


def _token_ids(value: Any, key: str) -> frozenset[int]:
    """Parses one token id or a list of them. A negative id stands for no token."""
    if value is None:
        return frozenset()
    ids = value if isinstance(value, list) else [value]
    if not all(type(token) is int and token < 2**32 for token in ids):
        raise ValueError(f"{key} is neither a token id nor a list of them")
    return frozenset(token for token in ids if token >= 0)


def _bad_words(value: Any) -> list[list[int]]:
    words = [] if value is None else value
    if not isinstance(words, list) or not all(isinstance(word, list) for word in words):
        raise ValueError("bad_words_ids is not a list of lists of token ids")
    if not all(type(token) is int and 0 <= token < 2**32 for word in words for token in word):
        raise ValueError("bad_words_ids holds something other than token ids")
    return words


def _sampling_defaults(fields: _Fields) -> dict[str, float]:
    defaults = {key: fields[key] for key in _SAMPLING_DEFAULTS if fields.get(key) is not None}
    for key, value in defaults.items():
        if type(value) not in (int, float) or not _SAMPLING_DEFAULTS[key].has(value):
            raise ValueError(f"{key} cannot be {value!r}")
    return defaults
