"""Reads an Orbax checkpoint with tensorstore, in a sandbox because its chunks are compressed."""

import json
from pathlib import Path
from typing import Any


def list_arrays(checkpoint_dir: str) -> dict[str, tuple[list[int], str]]:
    """Returns the shape and dtype of each parameter."""
    return {
        name: (list(array.shape), array.dtype.name) for name, array in _open(checkpoint_dir).items()
    }


def write_arrays(checkpoint_dir: str, files: dict[str, str]) -> None:
    """Writes each parameter's raw data to the file that `files` gives for its name."""
    arrays = _open(checkpoint_dir)
    for name, file in files.items():
        arrays[name].read(order="C").result().tofile(file)


def _open(checkpoint_dir: str) -> dict[str, Any]:
    import tensorstore

    metadata = json.loads(Path(checkpoint_dir, "_METADATA").read_bytes())
    store: dict[str, Any] = {"driver": "file", "path": f"{checkpoint_dir}/"}
    if metadata.get("use_ocdbt", Path(checkpoint_dir, "manifest.ocdbt").exists()):
        store = {"driver": "ocdbt", "base": store}
    spec = {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": store,
        # Only older releases leave out chunks of zeros. Elsewhere a missing one is damage.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
    }
    # Each thread's stack counts against the memory limit.
    threads = {"data_copy_concurrency": {"limit": 1}, "file_io_concurrency": {"limit": 2}}
    context = tensorstore.Context(threads)
    arrays = {}
    for leaf in metadata["tree_metadata"].values():
        name = ".".join(part["key"] for part in leaf["key_metadata"])
        if name.startswith("params.") and not leaf["value_metadata"]["skip_deserialize"]:
            opening = tensorstore.open(spec | {"path": name}, read=True, context=context)
            arrays[name] = opening.result()
    return arrays
