"""Has `AutoTokenizer` make a tokenizer.json of older files. This runs confined."""

import json
from pathlib import Path
from typing import Any

BASE = "base.json"  # the base model's tokenizer.json, which an adapter's files come with
# The files that hold a vocabulary, and the class that reads each where no config names one.
SOURCES = {
    "tokenizer.model": "LlamaTokenizer",
    "vocab.json": "GPT2Tokenizer",
    "vocab.txt": "BertTokenizer",
}
# With those that end in `_token`. Other fields may name code, or any file on this machine.
_FIELDS = {
    "add_prefix_space", "added_tokens_decoder", "additional_special_tokens",
    "do_lower_case", "extra_special_tokens", "legacy", "strip_accents", "tokenize_chinese_chars",
    "tokenizer_class",
}  # fmt: skip


def convert(path: str) -> tuple[str, str]:
    """Returns a tokenizer.json and its tokenizer_config.json."""
    from transformers import AutoTokenizer

    folder = Path(path)
    source = next(name for name in SOURCES if (folder / name).exists())
    config, special = folder / "tokenizer_config.json", folder / "special_tokens_map.json"
    own = _read(config)
    fields = _harmless(own)
    follows_base = (folder / BASE).exists() and not fields.get("tokenizer_class")
    if follows_base:
        fields = dict.fromkeys(("bos_token", "eos_token", "unk_token")) | fields
        fields["tokenizer_class"] = SOURCES[source]
    config.write_text(json.dumps(fields))
    special.write_text(json.dumps(_harmless(_read(special))))

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Given no file that it knows, a class makes a tokenizer of a few tokens.
    if source not in ("tokenizer.model", *tokenizer.vocab_files_names.values()):
        raise ValueError(f"{type(tokenizer).__name__} does not read it")
    if follows_base:
        _follow(tokenizer.backend_tokenizer, folder / BASE)
    named = tokenizer.special_tokens_map | {"chat_template": own.get("chat_template")}
    return tokenizer.backend_tokenizer.to_str(), json.dumps(named)


def _follow(tokenizer: Any, path: Path) -> None:
    """Only the pieces are known, so the rest is the base model's, if that is of the same kind."""
    base = type(tokenizer).from_file(str(path))
    if len({getattr(each.model, "byte_fallback", None) for each in (tokenizer, base)}) == 1:
        for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
            setattr(tokenizer, stage, getattr(base, stage))
        added = base.get_added_tokens_decoder()
        tokenizer.add_tokens([added[id] for id in sorted(added)])


def _harmless(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in fields.items() if key in _FIELDS or key.endswith("_token")}
    # transformers takes any of its classes by name, a model's too.
    name = kept.get("tokenizer_class") or "Tokenizer"
    if not name.endswith(("Tokenizer", "TokenizerFast", "Backend")):
        raise ValueError(f"tokenizer_class {name!r} is not a tokenizer")
    return kept


def _read(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name} is malformed: {error}") from error
