"""Finds the ids of the tokens in a response, which each server writes in its own way."""

import re
from collections import defaultdict
from functools import cached_property
from typing import Any

BROKEN_UTF8 = "\ufffd"
_BYTE_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space before a text's first token, so tokens are decoded after
        # this one.
        self._anchor_id = tokenizer.encode("a", add_special_tokens=False)[-1]
        self._anchor_length = len(self.decode([self._anchor_id]))

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def text(self, token_id: int) -> str:
        return self.decode([self._anchor_id, token_id])[self._anchor_length :]

    def is_partial_character(self, token_id: int) -> bool:
        return BROKEN_UTF8 in self.text(token_id)

    def find(self, token: str) -> int | None:
        """Returns the id of `token_id:123`, of a text or of a piece. None means it is ambiguous."""
        if match := re.fullmatch(r"token_id:(\d{1,9})", token):
            return int(match[1])
        if not token or BROKEN_UTF8 in token:
            return None
        token_ids = self._ids_by_text.get(token)
        if token_ids is None:
            return self._ids_by_piece.get(token)
        return token_ids[0] if len(token_ids) == 1 else None

    def bos_candidates(self) -> list[list[int]]:
        """Returns what a server may put before a text, starting with what transformers does."""
        bos_token_id = self._tokenizer.bos_token_id
        if bos_token_id is None:
            return [[]]
        adds_bos = self._tokenizer.encode("a")[0] == bos_token_id
        return [[bos_token_id], []] if adds_bos else [[], [bos_token_id]]

    @cached_property
    def _ids_by_piece(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @cached_property
    def _ids_by_text(self) -> dict[str, list[int]]:
        ids_by_text = defaultdict(list)
        for piece, token_id in self._ids_by_piece.items():
            # A model writes a letter as its own token, though a byte token spells it too.
            if not (_BYTE_FALLBACK.fullmatch(piece) and self.text(token_id) in self._ids_by_piece):
                ids_by_text[self.text(token_id)].append(token_id)
        return dict(ids_by_text)
