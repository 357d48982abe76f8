"""Prints the commands' tables."""

import sys

from rich.console import Console
from rich.table import Table

_MAX_SHOWN_CHARACTERS = 100


def print_table(table: Table) -> None:
    """Prints a table whose text is not read as markup. In a pipe, no row is wrapped."""
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 2000).print(table)


def quote(text: str) -> str:
    """Shortens a text to one line, in which no character can control the terminal."""
    is_long = len(text) > _MAX_SHOWN_CHARACTERS
    return repr(text[:_MAX_SHOWN_CHARACTERS]) + ("…" if is_long else "")
