"""Limits the size of an adapter's files."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lorabay.adapters.formats import contents, registry
from lorabay.utils.errors import AdapterError
from lorabay.utils.files import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    IMAGE_CONFIGS,
    MAX_PARSED_BYTES,
    PROCESSOR_TEMPLATE,
    TASK_CONFIGS,
)

_PARSED_BY_SHARD = (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    *TASK_CONFIGS,
    *IMAGE_CONFIGS,
    PROCESSOR_TEMPLATE,
)


@dataclass(frozen=True)
class SizeLimits:
    """The most bytes that an adapter's weights may have, and that each of its other files may."""

    weights: int = sys.maxsize
    others: int = sys.maxsize

    def check(self, sizes: Mapping[str, int]) -> None:
        """Refuses files that are too large. A directory of weights counts as one file."""
        totals: Counter[str] = Counter()
        for name, size in sizes.items():
            totals[registry.weights_dir_of(name) or name] += size
        for name, size in totals.items():
            self._check(name, size)

    def _check(self, name: str, size: int) -> None:
        if name in (*registry.MARKERS, *registry.WEIGHTS_DIRS):
            limit = self.weights
            flag = "--max-adapter-size"
        elif name in _PARSED_BY_SHARD and self.others > MAX_PARSED_BYTES:
            limit = MAX_PARSED_BYTES
            flag = "whatever --max-adapter-config-size is"
        else:
            limit = self.others
            flag = "--max-adapter-config-size"
        if size > limit:
            raise AdapterError(f"{name} has {size} bytes, but the limit is {limit} ({flag})")

    def check_directory(self, directory: Path) -> None:
        """Checks those of a local directory's files that a load reads."""
        self.check(
            {name: (directory / name).stat().st_size for name in contents.present(directory)}
        )


UNLIMITED = SizeLimits()
