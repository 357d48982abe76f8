"""A directory's tokenizer, templates and generation config, in the one form that the router reads.

The router parses the tokenizer: doing so here would hold the GIL for long."""

from pathlib import Path

from lorabay.proto.shard_pb2 import TokenizerFiles
from lorabay.tokenizer import auto_tokenizer, token_lists
from lorabay.tokenizer.generation_config import (
    GenerationConfig,
    read_generation_config,
    read_model_generation_config,
)
from lorabay.utils import files
from lorabay.utils.errors import AdapterError, SourceUnavailable, StartupError, UserError
from lorabay.utils.sandbox import run_sandboxed

_CHAT_TEMPLATE = files.ROUTER_FILES["chat_template"]


def read_model_tokenizer(folder: Path, size: int, model_id: str = "") -> TokenizerFiles:
    """Reads a base model's files. A conversion of its tokenizer takes seconds."""
    generation = read_model_generation_config(folder)
    try:
        found = _read_router_files(folder, StartupError)
        found |= auto_tokenizer.convert_for_model(folder, found, model_id)
        vocabulary = _assemble(folder, found, size, generation, StartupError)
    except SourceUnavailable as error:
        raise StartupError(f"cannot read the model: {error}") from error
    if not vocabulary.tokenizer:
        raise StartupError(
            "the model has no tokenizer.json, tokenizer.model, vocab.json or vocab.txt"
        )
    return vocabulary


def read_adapter_tokenizer(folder: Path, size: int, base: TokenizerFiles) -> TokenizerFiles:
    """A conversion takes seconds, in another process, so the caller should hold no lock."""
    generation = read_generation_config(folder, AdapterError)
    found = _read_router_files(folder, AdapterError)
    found |= auto_tokenizer.convert_for_adapter(folder, found, base)
    return _assemble(folder, found, size, generation, AdapterError)


def _read_router_files(folder: Path, error: type[UserError]) -> dict[str, bytes]:
    found = auto_tokenizer.read_present(folder, files.ROUTER_FILES.values(), error)
    # A processor's template, which knows images, replaces that in the tokenizer's config.
    if not found.get(_CHAT_TEMPLATE) and (folder / files.PROCESSOR_TEMPLATE).is_file():
        template = files.read_json(folder / files.PROCESSOR_TEMPLATE, error).get("chat_template")
        found[_CHAT_TEMPLATE] = str(template or "").encode(errors="replace")
    return found


def _assemble(
    folder: Path,
    found: dict[str, bytes],
    size: int,
    generation: GenerationConfig,
    error: type[UserError],
) -> TokenizerFiles:
    has_lists = any((folder / name).is_file() for name in files.TOKEN_LISTS)
    if has_lists and b'"added_tokens_decoder"' not in found.get(files.TOKENIZER_CONFIG, b""):
        try:
            config = run_sandboxed(token_lists.into_config, str(folder))
        except ValueError as cause:
            raise error(f"cannot read its lists of tokens: {cause}") from cause
        found = found | {files.TOKENIZER_CONFIG: config.encode()}

    vocabulary = TokenizerFiles(vocab_size=size)
    for field, name in files.ROUTER_FILES.items():
        setattr(vocabulary, field, found.get(name, b""))
    generation.add_to(vocabulary)
    return vocabulary
