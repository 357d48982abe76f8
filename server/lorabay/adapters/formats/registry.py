"""Lists the file formats of adapters, and detects which one a directory holds."""

from collections.abc import Collection
from pathlib import Path

from lorabay.adapters.formats.base import AdapterFormat
from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.gguf_adapter import GGUFFormat
from lorabay.adapters.formats.mlx_adapter import MLXFormat
from lorabay.adapters.formats.orbax import OrbaxFormat
from lorabay.adapters.formats.safetensors_file import SafetensorsFormat
from lorabay.adapters.formats.torch_pickle import PickleFormat

SAFETENSORS = SafetensorsFormat()
PICKLE = PickleFormat()
GGUF = GGUFFormat()
# In order of preference. Only the first that matches is read.
FORMATS: tuple[AdapterFormat, ...] = (SAFETENSORS, PICKLE, OrbaxFormat(), MLXFormat(), GGUF)
MARKERS = tuple(format.marker for format in FORMATS)
WEIGHTS_DIRS = tuple(format.weights_dir for format in FORMATS if format.weights_dir)


def detect_format(listing: Collection[str]) -> AdapterFormat | None:
    """Returns the format of the weights among these files, if there are any."""
    return next((format for format in FORMATS if format.matches(listing)), None)


def detect_local_format(directory: Path) -> AdapterFormat | None:
    """Returns the format of the weights in a local directory, if it has any."""
    return detect_format([name for name in MARKERS if (directory / name).is_file()])


def read_config(directory: Path) -> AdapterConfig:
    """Reads an adapter's config. A directory without weights is taken to be PEFT's."""
    format = detect_local_format(directory) or SAFETENSORS
    return format.read_config(directory)


def weights_dir_of(name: str) -> str | None:
    """Returns the directory of weights that a file lies in, if it lies in one."""
    return next((directory for directory in WEIGHTS_DIRS if name.startswith(directory)), None)
