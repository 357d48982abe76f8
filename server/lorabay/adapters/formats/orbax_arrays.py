"""Reads an Orbax checkpoint with tensorstore. It runs confined, as its chunks are compressed."""

import json
from pathlib import Path
from typing import Any


def list_arrays(items: str) -> dict[str, tuple[list[int], str]]:
    """The shape and type of each parameter."""
    return {name: (list(array.shape), array.dtype.name) for name, array in _open(items).items()}


def write_arrays(items: str, files: dict[str, str]) -> None:
    """Each one's bare numbers, into the file that is given for its name."""
    arrays = _open(items)
    for name, file in files.items():
        arrays[name].read(order="C").result().tofile(file)


def _open(items: str) -> dict[str, Any]:
    import tensorstore

    metadata = json.loads(Path(items, "_METADATA").read_bytes())
    store: dict[str, Any] = {"driver": "file", "path": f"{items}/"}
    if metadata.get("use_ocdbt", Path(items, "manifest.ocdbt").exists()):
        store = {"driver": "ocdbt", "base": store}
    spec = {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": store,
        # Only older releases leave out chunks of zeros. Elsewhere a missing one is damage.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
    }
    # Each thread's stack counts against the limit of memory.
    threads = {"data_copy_concurrency": {"limit": 1}, "file_io_concurrency": {"limit": 2}}
    context, arrays = tensorstore.Context(threads), {}
    for leaf in metadata["tree_metadata"].values():
        name = ".".join(part["key"] for part in leaf["key_metadata"])
        if name.startswith("params.") and not leaf["value_metadata"]["skip_deserialize"]:
            opening = tensorstore.open(spec | {"path": name}, read=True, context=context)
            arrays[name] = opening.result()
    return arrays
