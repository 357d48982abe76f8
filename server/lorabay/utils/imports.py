"""Shortens the imports of PyTorch and transformers, which take most of a small model's start.

These functions affect the whole process, so the Python API must not call them."""

import atexit
import gc
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

_ACTIVATIONS = "transformers.activations"


@contextmanager
def long_lived_allocations() -> Iterator[None]:
    """Pauses garbage collection, and then exempts every object that exists from it.

    Nearly all that these libraries allocate as they load is there to stay, and the collector
    would walk it many times."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings would report their types as leaked


def import_config_validators() -> None:
    """Imports the validators that `LlamaConfig` uses, without transformers' modeling code.

    Their module imports `ACT2FN`, and with it accelerate, DTensor and SymPy, which takes a second.
    It gets a table that imports those on first use. No other thread may import transformers
    meanwhile."""
    if _ACTIVATIONS in sys.modules:
        return
    placeholder = ModuleType(_ACTIVATIONS)
    vars(placeholder)["ACT2FN"] = _LazyActivations()
    sys.modules[_ACTIVATIONS] = placeholder
    try:
        # A release that needs more of that module imports it in the usual way, later.
        with suppress(ImportError):
            import_module("transformers.utils.type_validators")
    finally:
        del sys.modules[_ACTIVATIONS]


class _LazyActivations(Mapping[str, Any]):
    """Stands for transformers' `ACT2FN`."""

    @property
    def _table(self) -> Mapping[str, Any]:
        table: Mapping[str, Any] = import_module(_ACTIVATIONS).ACT2FN
        return table

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)
