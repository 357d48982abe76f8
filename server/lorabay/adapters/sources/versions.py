"""Tells whether a source still holds the files that were fetched from it."""

import hashlib
import json
from collections.abc import Mapping


def hash_of_files(tags: Mapping[str, object]) -> str:
    """Hashes the names of the files that are read, each with a value that changes with it."""
    return hashlib.sha256(json.dumps(tags, sort_keys=True).encode()).hexdigest()
