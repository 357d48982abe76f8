import os
from importlib.util import find_spec

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Test processes already fill the cores, and OpenMP's idle threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Before anything imports Triton. `make verify-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")

pytest.register_assert_rewrite("harness")
pytest_plugins = ["harness.fixtures"]


def pytest_configure():
    if os.environ["TRITON_INTERPRET"] == "1" and find_spec("triton"):
        from harness.interpreter import patch_interpreter

        patch_interpreter()
