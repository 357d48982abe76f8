"""The fields of the installed PEFT's `LoraConfig`.

They are read from its source, since importing it takes seconds, and would stay in memory."""

import ast
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

_CLASSES = {
    "peft/config.py": ("PeftConfigMixin", "PeftConfig"),
    "peft/tuners/lora/config.py": ("LoraConfig",),
}


@cache
def peft_defaults() -> dict[str, Any]:
    """None stands for a default that is not a constant, such as an empty dictionary."""
    peft = distribution("peft")
    return {
        ast.unparse(statement.target): _default(statement.value)
        for file, names in _CLASSES.items()
        for node in ast.parse(Path(str(peft.locate_file(file))).read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.name in names
        for statement in node.body
        if isinstance(statement, ast.AnnAssign)
    }


def _default(value: ast.expr | None) -> Any:
    if isinstance(value, ast.Call):  # of dataclasses.field
        value = next(
            (keyword.value for keyword in value.keywords if keyword.arg == "default"), None
        )
    return value.value if isinstance(value, ast.Constant) else None
