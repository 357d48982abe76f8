"""Lists the tensors in a file of `torch.save`, without torch. This runs confined."""

import pickle
import zipfile
from collections import OrderedDict
from typing import Any, NamedTuple


class View(NamedTuple):
    entry: str  # of the archive
    storage_type: str
    offset: int
    shape: list[int]
    strides: list[int]


def list_views(path: str) -> dict[str, View]:
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        order = f"{folder}/byteorder"
        if order in archive.namelist() and archive.read(order) != b"little":
            raise ValueError("its numbers are not little-endian")
        with archive.open(f"{folder}/data.pkl") as file:
            views = _Unpickler(file).load()
    if not isinstance(views, dict) or not all(
        isinstance(key, str) and isinstance(view, View) for key, view in views.items()
    ):
        raise ValueError("it does not hold a dictionary of tensors")
    return {key: view._replace(entry=f"{folder}/data/{view.entry}") for key, view in views.items()}


class _Unpickler(pickle.Unpickler):
    """A pickle can call only what `find_class` gives it."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return _view
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name.endswith("Storage"):
                return name
        raise ValueError(f"it holds more than tensors: {module}.{name}")

    def persistent_load(self, storage: Any) -> Any:
        _, storage_type, entry, *_ = storage
        return str(entry), str(storage_type)


def _view(storage: Any, offset: Any, shape: Any, strides: Any, *training_state: Any) -> View:
    if any(training_state[2:]):
        raise ValueError("a tensor is saved negated or conjugated")
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is malformed")
    entry, storage_type = storage
    return View(entry, storage_type, offset, list(shape), list(strides))
