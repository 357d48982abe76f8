import atexit
import gc
import os
import random
from collections import Counter
from importlib.util import find_spec

import pytest
from hypothesis.internal.conjecture import providers

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Test processes already fill the cores, and OpenMP's idle threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Before anything imports Triton. `make verify-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")
# What the tests import is there to stay. `pytest_runtestloop` enables the collector again.
gc.disable()

pytest.register_assert_rewrite("harness")
pytest_plugins = ["harness.fixtures"]
# These have few tests, but take long.
_LONG_FILES = (
    "test_verify_gpu.py",
    "test_docs.py",
    "test_compilation.py",
    "test_soak.py",
    "test_ray.py",
    "test_training.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Starts the longest files first, so that no worker ends long after the other."""
    if config.getoption("loadscopereorder", True):  # xdist orders them by their number of tests
        return
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in _LONG_FILES, -counts[item.path], item.path))


def _seed(name):
    """Makes the inputs of a test or fixture the same in every run, whatever ran before it.

    Each has its own seed, since equal adapters would share a server's prefix cache."""
    import torch

    random.seed(name)
    torch.manual_seed(random.getrandbits(32))


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    _seed(f"{request.node.nodeid} {fixturedef.argname}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    _seed(item.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or Triton's bindings would report their types as leaked
    return (yield)


def pytest_configure():
    # Hypothesis also draws the literals of every local module that has been imported, so its
    # examples would change with the tests that ran before, and with any edit of the code.
    if "FUZZ" not in os.environ:
        providers.is_local_module_file = lambda _: False
    if os.environ["TRITON_INTERPRET"] == "1" and find_spec("triton"):
        from harness.interpreter import patch_interpreter

        patch_interpreter()
