"""Has `AutoTokenizer` load the files that `preparation` has left, and saves what it builds.

It runs in a sandbox."""

import json
from pathlib import Path
from typing import Any

# A file that holds the base model's id. transformers corrects the class of some models by it.
MODEL_ID = "model_id.txt"
# The older files that hold a vocabulary, and the class that reads each where no config names one.
SOURCES = {
    "tokenizer.model": "LlamaTokenizer",
    "vocab.json": "GPT2Tokenizer",
    "vocab.txt": "BertTokenizer",
}
_BASE_TOKENIZER = "base_tokenizer.json"  # as in `preparation`, which this cannot import


def convert(path: str) -> None:
    """Writes a tokenizer.json that needs no class, and its tokenizer_config.json."""
    from transformers import AutoTokenizer, TokenizersBackend

    directory = Path(path)
    source = next(name for name in ("tokenizer.json", *SOURCES) if (directory / name).exists())
    config_path = directory / "tokenizer_config.json"
    config = json.loads(config_path.read_bytes())
    model = json.loads((directory / "config.json").read_bytes())
    has_class = bool(config.get("tokenizer_class"))
    follows_base = source in SOURCES and not has_class and (directory / _BASE_TOKENIZER).exists()
    if follows_base:
        no_tokens = dict.fromkeys(("bos_token", "eos_token", "unk_token"))
        config_path.write_text(
            json.dumps(no_tokens | config | {"tokenizer_class": SOURCES[source]})
        )

    model_config = _model_config(directory, {} if follows_base else model)
    tokenizer = AutoTokenizer.from_pretrained(
        directory, config=model_config, trust_remote_code=False
    )
    if not isinstance(tokenizer, TokenizersBackend):
        raise ValueError(f"{type(tokenizer).__name__} is written in Python")
    # Given no file that it knows, a class makes a tokenizer of a few tokens.
    if source not in ("tokenizer.json", "tokenizer.model", *tokenizer.vocab_files_names.values()):
        raise ValueError(f"{type(tokenizer).__name__} does not read it")
    if follows_base:
        _copy_base_pipeline(tokenizer.backend_tokenizer, directory / _BASE_TOKENIZER)

    tokenizer.save_pretrained(directory / "saved")
    saved = json.loads((directory / "saved/tokenizer_config.json").read_bytes())
    saved = {key: value for key, value in saved.items() if not key.endswith("_file")}
    saved["chat_template"] = json.loads((directory / "chat_template.json").read_bytes())
    # tokenizer.json has them all, so the older lists of tokens are not to be read again.
    saved["added_tokens_decoder"] = {}
    saved["converted_from"] = {"tokenizer_class": config.get("tokenizer_class"), "model": model}
    config_path.write_text(json.dumps(saved, sort_keys=True))
    tokenizer.backend_tokenizer.save(str(directory / "tokenizer.json"), pretty=False)


def _model_config(directory: Path, fields: dict[str, str]) -> Any:
    """Makes the config by which `AutoTokenizer` chooses a class."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    is_known = fields.get("model_type") in CONFIG_MAPPING
    config = AutoConfig.for_model(**fields) if is_known else PreTrainedConfig(**fields)
    if (directory / MODEL_ID).exists():
        config.name_or_path = (directory / MODEL_ID).read_text(encoding="utf-8")
    return config


def _copy_base_pipeline(tokenizer: Any, path: Path) -> None:
    """Gives a bare vocabulary the base model's pipeline and added tokens, if it is of that kind."""
    base = type(tokenizer).from_file(str(path))
    byte_fallback = getattr(tokenizer.model, "byte_fallback", None)
    if byte_fallback == getattr(base.model, "byte_fallback", None):
        for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
            setattr(tokenizer, stage, getattr(base, stage))
        added = base.get_added_tokens_decoder()
        tokenizer.add_tokens([added[token_id] for token_id in sorted(added)])
