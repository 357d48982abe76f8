"""Reads JSON Lines files as editors and exporters save them."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from lorabay.utils.errors import UserError


def non_empty_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields each line that is not blank with its number, and without a BOM or a line ending."""
    with path.open("rb") as file:
        if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UserError(f"{path} is in UTF-16; save it as UTF-8")
        for number, line in enumerate(file, 1):
            if text := line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, text
