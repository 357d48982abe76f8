"""Reads a server's usage, and writes it as CSV."""

import csv
import json
import re
from collections.abc import Iterable
from datetime import date
from typing import Any, TextIO
from urllib.parse import urlencode

from lorabay.client.endpoint import Endpoint
from lorabay.client.http import call

LABELS = ("day", "tenant", "adapter", "version")
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")

# Matches where a spreadsheet may see a formula begin, also by a full-width sign. In many locales it
# starts a new cell at a semicolon. An apostrophe is escaped too, so that no two names look alike.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*['=+\-@\uff1d\uff0b\uff0d\uff20])""")


def fetch(
    endpoint: Endpoint, start: date | str | None = None, end: date | str | None = None
) -> list[dict[str, Any]]:
    """Returns the rows of `GET /usage`."""
    bounds = {name: day for name, day in (("start", start), ("end", end)) if day is not None}
    return list(json.loads(call(endpoint, f"/usage?{urlencode(bounds)}"))["usage"])


def write_csv(rows: Iterable[dict[str, Any]], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(LABELS + COUNTS)
    for row in rows:
        writer.writerow(_escape_formulas(row[column]) for column in LABELS + COUNTS)


def _escape_formulas(value: Any) -> Any:
    return _FORMULA_START.sub("'", value) if isinstance(value, str) else value
