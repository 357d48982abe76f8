"""Defines the interface that each file format of adapters implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from lorabay.adapters.formats.config import AdapterConfig
from lorabay.utils.errors import AdapterError
from lorabay.utils.files import ADAPTER_CONFIG, read_json

if TYPE_CHECKING:
    from torch import Tensor

    from lorabay.adapters.formats.base_config import BaseModelConfig

Shapes = dict[str, list[int]]  # by tensor name

MAX_WEIGHTS_DIR_FILES = 4096


class TensorReader(Protocol):
    """Reads the tensors of one adapter, under names that `keys.parse_key` understands."""

    shapes: Shapes  # from the header alone, so that the size can be checked first

    def read(self, keys: Collection[str]) -> dict[str, "Tensor"]:
        """Reads the data of these tensors."""

    def for_base_model(
        self, tensors: dict[str, "Tensor"], base: "BaseModelConfig"
    ) -> dict[str, "Tensor"]:
        """Rearranges the tensors as PEFT has them, where that takes the base model's config."""
        return tensors


class AdapterFormat(ABC):
    """A file format for an adapter's weights. It imports torch only once it is opened."""

    marker: str  # the file by which the format is recognised
    # If set, any file below this directory may hold weights. It ends in a slash.
    weights_dir: str | None = None
    holds_config = False  # whether the marker has the config too, and so is a whole adapter

    @property
    def display_name(self) -> str:
        """Names the weights in an error message."""
        return self.marker

    def matches(self, listing: Collection[str]) -> bool:
        """Returns whether a directory with these files holds weights in this format."""
        return self.marker in listing

    def weight_files(self, listing: Collection[str]) -> list[str]:
        """Selects the listed files that `open` needs."""
        return [self.marker]

    def read_config(self, directory: Path) -> AdapterConfig:
        """Reads and validates the adapter's config."""
        return AdapterConfig(read_json(directory / ADAPTER_CONFIG, AdapterError))

    @abstractmethod
    def is_complete(self, directory: Path) -> bool:
        """Returns False if the weights look as if a trainer were still writing them."""

    @abstractmethod
    def open(self, directory: Path) -> AbstractContextManager[TensorReader]:
        """Reads the header of the weights. Damaged files may raise any exception."""
