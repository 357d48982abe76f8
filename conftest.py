import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Test processes already fill the cores, and OpenMP's idle threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Before anything imports Triton. `make test-gpu` leaves this file out.
os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("harness")
pytest_plugins = ["harness.fixtures"]
