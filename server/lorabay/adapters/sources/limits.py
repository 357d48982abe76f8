"""How large an adapter's files may be."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lorabay.adapters.formats import contents
from lorabay.utils.errors import AdapterError
from lorabay.utils.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    GENERATION_CONFIG,
    IMAGE_CONFIGS,
    MAX_PARSED_BYTES,
    ORBAX_DIR,
    PROCESSOR_TEMPLATE,
    TASK_CONFIGS,
)

_PARSED_HERE = (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    *TASK_CONFIGS,
    *IMAGE_CONFIGS,
    PROCESSOR_TEMPLATE,
)


@dataclass(frozen=True)
class SizeLimits:
    weights: int = sys.maxsize
    others: int = sys.maxsize

    def check(self, sizes: Mapping[str, int]) -> None:
        """By the files' names. An Orbax checkpoint counts as one."""
        inner = {name for name in sizes if name.startswith(ORBAX_DIR)}
        self._check(ORBAX_DIR, sum(sizes[name] for name in inner))
        for name, size in sizes.items():
            if name not in inner:
                self._check(name, size)

    def _check(self, name: str, size: int) -> None:
        if name in (*ADAPTER_WEIGHTS, ORBAX_DIR):
            limit, flag = self.weights, "--max-adapter-size"
        elif name in _PARSED_HERE and self.others > MAX_PARSED_BYTES:
            limit, flag = MAX_PARSED_BYTES, "whatever --max-adapter-config-size is"
        else:
            limit, flag = self.others, "--max-adapter-config-size"
        if size > limit:
            raise AdapterError(f"{name} has {size} bytes, but the limit is {limit} ({flag})")

    def check_folder(self, folder: Path) -> None:
        """Only the files that will be read."""
        self.check({name: (folder / name).stat().st_size for name in contents.present(folder)})


UNLIMITED = SizeLimits()
