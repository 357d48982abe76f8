"""Serves many LoRA adapters on one base model.

The names in `__all__` are public, as are the commands and HTTP routes. Every module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "LLM",
    "Classification",
    "Client",
    "Delta",
    "Embedding",
    "Error",
    "MergedAdapters",
    "Output",
    "Stream",
    "Usage",
]

if TYPE_CHECKING:
    from lorabay.client.api import (
        LLM,
        Classification,
        Client,
        Delta,
        Embedding,
        Error,
        MergedAdapters,
        Output,
        Stream,
        Usage,
    )
else:
    # The API is imported on demand, since every process of a server imports this package.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("lorabay.client.api"), name)

    def __dir__():
        return [*globals(), *__all__]
