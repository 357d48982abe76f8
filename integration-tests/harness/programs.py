"""Programs that only some tests need."""

import os
import shutil

import pytest


def installed(*names):
    """The path of the first one found. Without any the test is skipped, but in CI it fails."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("LORABAY_REQUIRE_PROGRAMS") else pytest.skip
        give_up(f"{names[0]} is not installed")
    return path
