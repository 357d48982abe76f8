"""Lists the tensors in a `torch.save` archive. It runs in a sandbox, without torch."""

import pickle
import zipfile
from collections import OrderedDict
from typing import Any, NamedTuple


class TensorView(NamedTuple):
    """A tensor, as a strided view of a storage in the archive."""

    entry: str  # the archive entry that holds the storage
    storage_type: str
    offset: int
    shape: list[int]
    strides: list[int]


def list_views(path: str) -> dict[str, TensorView]:
    """Parses the archive's pickle, and returns each tensor's view by its name."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        byteorder = f"{root}/byteorder"
        if byteorder in archive.namelist() and archive.read(byteorder) != b"little":
            raise ValueError("its numbers are not little-endian")
        with archive.open(f"{root}/data.pkl") as file:
            views = _Unpickler(file).load()
    if not isinstance(views, dict) or not all(
        isinstance(key, str) and isinstance(view, TensorView) for key, view in views.items()
    ):
        raise ValueError("it does not hold a dictionary of tensors")
    return {key: view._replace(entry=f"{root}/data/{view.entry}") for key, view in views.items()}


class _Unpickler(pickle.Unpickler):
    """Unpickles tensors into views. A pickle can call only what `find_class` returns."""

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


def _view(storage: Any, offset: Any, shape: Any, strides: Any, *training_state: Any) -> TensorView:
    if any(training_state[2:]):
        raise ValueError("a tensor is saved negated or conjugated")
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is malformed")
    entry, storage_type = storage
    return TensorView(entry, storage_type, offset, list(shape), list(strides))
