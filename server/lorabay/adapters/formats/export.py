"""Presents an adapter in a form that can be uploaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from lorabay.adapters.formats import contents, registry


@contextmanager
def as_uploadable(path: Path) -> Iterator[Path]:
    """Yields a directory that holds the adapter in files with fixed names, as an upload needs.

    A directory of weights is converted to safetensors, and only that imports torch."""
    if path.is_file():
        with TemporaryDirectory() as view:
            yield contents.link_single_file(path, Path(view))
        return

    format = registry.detect_local_format(path)
    if format is None or format.weights_dir is None:
        yield path
        return

    from safetensors.torch import save_file

    from lorabay.adapters.formats.weights import read_weights

    names = [name for name in contents.present(path) if not registry.weights_dir_of(name)]
    with contents.only(path, names) as converted:
        save_file(read_weights(path), converted / registry.SAFETENSORS.marker)
        yield converted
