"""How large an adapter's files may be."""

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
        """Refuses files that are too large. A directory of weights counts as one file."""
        totals: Counter[str] = Counter()
        for name, size in sizes.items():
            totals[registry.weights_dir_of(name) or name] += size
        for name, size in totals.items():
            self._check(name, size)

    def _check(self, name: str, size: int) -> None:
        if name in (*registry.MARKERS, *registry.WEIGHTS_DIRS):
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
