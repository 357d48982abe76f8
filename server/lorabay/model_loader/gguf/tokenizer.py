"""Builds a tokenizer from the vocabulary in a GGUF file.

The file names its pre-tokenizer and does not describe it. Each name stands for the stages that
`AutoTokenizer` has for the models that it comes from.

Where llama.cpp tokenises differently, as with a leading space in Llama 2, this follows
transformers, because adapters are trained with it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.models import BPE

from lorabay.model_loader.gguf.metadata import Metadata

_SPACE = "▁"  # as SentencePiece spells it
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_PUNCTUATION_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


class _ByteLevelStyle(NamedTuple):
    """How a byte-level BPE splits text into words."""

    patterns: tuple[str, ...] = ()  # of a word, besides whitespace. By default, GPT-2's
    is_nfc: bool = False
    ignores_merges: bool = False  # whether a word that is in the vocabulary stays whole
    adds_bos: bool = False  # unless the file says otherwise


_GPT4 = _ByteLevelStyle((_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _PUNCTUATION))
_LLAMA3 = _GPT4._replace(ignores_merges=True, adds_bos=True)
_QWEN2 = _ByteLevelStyle((_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _PUNCTUATION), is_nfc=True)
_QWEN3_5 = _QWEN2._replace(
    patterns=(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
)
_TEKKEN = _LLAMA3._replace(patterns=(*_CASED_WORDS, r"\p{N}", _PUNCTUATION_AND_SLASHES))
_GPT4O = _ByteLevelStyle(
    (*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _PUNCTUATION_AND_SLASHES)
)
# By `tokenizer.ggml.pre`.
_BYTE_LEVEL_STYLES = {
    **dict.fromkeys(("gpt-2", "phi-2", "granite-docling"), _ByteLevelStyle()),
    # llama.cpp also splits off digits for these, and transformers does not.
    **dict.fromkeys(("smollm", "starcoder", "refact"), _ByteLevelStyle()),
    "olmo": _ByteLevelStyle(is_nfc=True),
    "dbrx": _GPT4,
    "smaug-bpe": _GPT4._replace(ignores_merges=True),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": _QWEN3_5,
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    "gpt-4o": _GPT4O,
}
# Phi-3's other added tokens take up the whitespace after them, which the file does not record.
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class Vocabulary:
    """The entries under `tokenizer.ggml`."""

    keys: Metadata
    tokens: list[str]
    types: list[int]

    @staticmethod
    def read(keys: Metadata) -> "Vocabulary":
        tokens = keys.array("tokens", str)
        return Vocabulary(keys, tokens, keys.array("token_type", int, len(tokens)))

    def special_id(self, role: str) -> int | None:
        """Returns the id of a token such as `bos`, if the file names one."""
        token_id = self.keys.optional(f"{role}_token_id", int)
        if token_id is not None and token_id not in range(len(self.tokens)):
            raise self.keys.error(f"{role}_token_id", "is not in the vocabulary")
        return token_id

    def special_token(self, role: str) -> str | None:
        token_id = self.special_id(role)
        return None if token_id is None else self.tokens[token_id]

    def is_padding(self, token_id: int) -> bool:
        """Returns whether the converter made an entry up, for an unused row of the embedding."""
        return self.tokens[token_id] == f"[PAD{token_id}]"

    def added_ids(self) -> list[int]:
        """Returns the tokens that are matched whole, before the text is split into words."""
        added_types = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        token_ids = (index for index, kind in enumerate(self.types) if kind in added_types)
        return [token_id for token_id in token_ids if not self.is_padding(token_id)]


def build_tokenizer(architecture: str, vocabulary: Vocabulary) -> Tokenizer:
    keys = vocabulary.keys
    kind = keys.get("model", str)
    if kind == "gpt2":
        style = _BYTE_LEVEL_STYLES.get(keys.get("pre", str))
        if not style:
            raise keys.unsupported("pre", f"only {', '.join(_BYTE_LEVEL_STYLES)} are")
        tokens = vocabulary.tokens
        tokenizer = _byte_level_tokenizer(vocabulary, style)
        adds_bos = style.adds_bos
    elif kind in ("llama", "gemma4"):
        tokens = _spell_spaces(vocabulary)
        tokenizer = _sentencepiece_tokenizer(architecture, vocabulary, tokens)
        adds_bos = True
    else:
        raise keys.unsupported("model", "only gpt2, llama and gemma4 are")

    strips = architecture == "phi3" and kind == "llama"
    added_tokens = [
        AddedToken(
            tokens[token_id],
            special=vocabulary.types[token_id] != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=strips and tokens[token_id] not in _PHI3_UNSTRIPPED,
        )
        for token_id in vocabulary.added_ids()
    ]
    tokenizer.add_tokens(added_tokens)
    _add_post_processor(tokenizer, vocabulary, adds_bos)
    return tokenizer


def _byte_level_tokenizer(vocabulary: Vocabulary, style: _ByteLevelStyle) -> Tokenizer:
    keys = vocabulary.keys
    ids = _ids_by_token(vocabulary, vocabulary.tokens)
    tokenizer = Tokenizer(_bpe(keys, ids, _read_merges(keys), ignore_merges=style.ignores_merges))
    if keys.get("normalizer.nfc", bool, style.is_nfc):
        tokenizer.normalizer = normalizers.NFC()
    adds_space = keys.get("add_space_prefix", bool, False)
    if style.patterns:
        words = pre_tokenizers.Split(Regex("|".join([*style.patterns, _WHITESPACE])), "isolated")
        # Here a prefix space would go before every word, so no tokenizer of this kind has one.
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece_tokenizer(
    architecture: str, vocabulary: Vocabulary, tokens: list[str]
) -> Tokenizer:
    keys = vocabulary.keys
    keys.ignore("pre")  # llama.cpp reads it only for a byte-level vocabulary
    ids = _ids_by_token(vocabulary, tokens)
    merges = _read_merges(keys) if "merges" in keys else _derive_merges(vocabulary, tokens, ids)
    unknown = vocabulary.special_token("unknown")
    model = _bpe(keys, ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    adds_space = keys.get("add_space_prefix", bool, True)
    scheme = keys.get("metaspace.prepend_scheme", str, "first" if adds_space else "never")
    escape = normalizers.Replace(" ", _SPACE)
    if scheme == "never":
        tokenizer.normalizer = escape
    elif architecture == "phi3":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), escape])
    elif scheme in ("first", "always"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    else:
        raise keys.unsupported("metaspace.prepend_scheme")
    stages = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if scheme != "never":
        stages.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(stages)
    return tokenizer


def _spell_spaces(vocabulary: Vocabulary) -> list[str]:
    """Restores Gemma's runs of spaces, which the converter writes out as added tokens."""
    return [token if token.strip(" ") else _SPACE * len(token) for token in vocabulary.tokens]


def _ids_by_token(vocabulary: Vocabulary, tokens: list[str]) -> dict[str, int]:
    """Leaves out the padding after the last token."""
    end = len(tokens)
    while end and vocabulary.is_padding(end - 1):
        end -= 1
    return {token: token_id for token_id, token in enumerate(tokens[:end])}


def _read_merges(keys: Metadata) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in keys.array("merges", str)]


def _derive_merges(
    vocabulary: Vocabulary, tokens: list[str], ids: dict[str, int]
) -> list[tuple[str, str]]:
    """Has transformers derive the merges from the scores, as it does for a tokenizer.model."""
    from transformers.tokenization_utils_base import generate_merges

    scores = vocabulary.keys.array("scores", float, len(tokens))
    if len(set(scores)) == 1:  # converted from a tokenizer.json, whose ids follow its merges
        scores = [-float(token_id) for token_id in range(len(tokens))]
    # The converter overwrites SentencePiece's score of these, which is the highest.
    added_ids = set(vocabulary.added_ids())
    by_token = {token: 0.0 if index in added_ids else scores[index] for token, index in ids.items()}
    merges: list[tuple[str, str]] = generate_merges(ids, by_token)
    return merges


def _bpe(
    keys: Metadata, ids: dict[str, int], merges: list[tuple[str, str]], **options: bool | str | None
) -> BPE:
    try:
        return BPE(ids, merges, **{key: value for key, value in options.items() if value})
    except Exception as error:  # tokenizers raises no narrower type
        raise keys.error("merges", f"do not fit the vocabulary: {error}") from error


def _add_post_processor(tokenizer: Tokenizer, vocabulary: Vocabulary, adds_bos: bool) -> None:
    """Puts the BOS and EOS tokens around each text, if the file asks for them."""
    added = {}
    for role, is_default in (("bos", adds_bos), ("eos", False)):
        token_id = vocabulary.special_id(role)
        if vocabulary.keys.get(f"add_{role}_token", bool, is_default) and token_id is not None:
            added[role] = {"id": role, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]}

    def template(text: str) -> list[str]:
        return [piece for piece in ("bos", text, "eos") if piece == text or piece in added]

    if added:
        tokenizer.post_processor = processors.TemplateProcessing(
            template("$A"), template("$A") + template("$B"), list(added.values())
        )
