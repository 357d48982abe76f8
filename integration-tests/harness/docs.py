"""Reads the code blocks of the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks_of_section(page, heading):
    """Returns the code of each block under a second-level heading."""
    section = (DOCS / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [code for _, code in BLOCK.findall(section)]


def assert_output_matches(expected, output):
    """Compares a command's output with a `text` block, in which … matches anything."""
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in expected.split("…"))
    assert re.fullmatch(pattern, " ".join(output.split())), output
