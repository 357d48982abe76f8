"""Tells apart base models that have been served under the same path or address."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from lorabay.utils.files import CONFIG, TOKENIZER_FILES

_SAMPLE_COUNT = 1024
_SAMPLE_BYTES = 1024


def model_digest(directory: Path, weight_files: Iterable[Path]) -> str:
    """Hashes the config and tokenizer files whole, and samples of the weights.

    Hashing all weights would add minutes to the start of a large model. Training changes
    nearly every element of the tensors that it reaches, so evenly spaced samples notice it.
    """
    digest = hashlib.sha256()
    for name in sorted((CONFIG, *TOKENIZER_FILES)):
        if (directory / name).is_file():
            digest.update(hashlib.sha256((directory / name).read_bytes()).digest())
    for path in weight_files:
        digest.update(_sample_digest(path))
    return digest.hexdigest()


def _sample_digest(path: Path) -> bytes:
    size = path.stat().st_size
    stride = max(_SAMPLE_BYTES, size // _SAMPLE_COUNT)
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, stride):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.digest()
