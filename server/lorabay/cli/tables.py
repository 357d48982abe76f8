"""Prints the commands' tables."""

import sys

from rich.console import Console
from rich.table import Table


def print_table(table: Table) -> None:
    """Prints a table whose text is not read as markup. In a pipe, no row is wrapped."""
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 2000).print(table)
