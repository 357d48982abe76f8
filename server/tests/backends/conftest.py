"""`make test` and `make test-all` run the Triton kernels in Triton's interpreter.

`make verify-gpu` runs the tests that are marked `gpu` on a GPU, with only the bundle's packages.
"""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from harness.driver import Driver
from harness.families import ThreadedGroup
from harness.kernels import MAX_NUM_TOKENS, KernelTester, backend_params
from lorabay.models.loader import open_checkpoint
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.memory import CPU


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks each test that uses `triton_device`, or has Triton among its parameters."""
    for item in items:
        parameters = item.callspec.id.split("-") if hasattr(item, "callspec") else []
        if "triton" in parameters or "triton_device" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session")
def triton_device():
    pytest.importorskip("triton", reason="Triton is not installed")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return CPU
    assert torch.cuda.is_available(), "PyTorch sees no GPU"
    return torch.device("cuda", 0)


@pytest.fixture
def make_driver(request, monkeypatch, tmp_path_factory):
    """Returns a function that starts a `Driver`. Kernels are "rust", "triton" or "reference"."""
    if torch.cuda.is_initialized():
        # What earlier tests have left would count as this shard's memory.
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()

    def make_driver(model, kernels, steps_in_flight=1, **settings):
        device = CPU
        if kernels == "triton":
            assert request.node.get_closest_marker("gpu"), "mark this test `gpu`"
            device = request.getfixturevalue("triton_device")
        if kernels == "rust":
            monkeypatch.delenv("LORABAY_KERNELS", raising=False)
        else:
            monkeypatch.setenv("LORABAY_KERNELS", kernels)
        monkeypatch.setenv("LORABAY_STEPS_IN_FLIGHT", str(steps_in_flight))
        defaults = {"max_batch_prefill_tokens": 48, "max_batch_total_tokens": 8192, "threads": 1}
        defaults |= {"device": device.type, "device_memory": 2 << 30, "model_id": str(model)}
        load_options = {key: settings[key] for key in ("model_impl", "quantize") if key in settings}
        checkpoint = open_checkpoint(str(model), **load_options)
        return Driver(checkpoint, tmp_path_factory.mktemp("shard"), **defaults | settings)

    return make_driver


@pytest.fixture
def run_on_two_shards(make_driver, monkeypatch):
    """Returns a function that calls `serve(driver)` on both tensor-parallel ranks at once.

    It gives the result of rank 0, and both drivers."""

    def run(model, serve, **settings):
        tensors = [None, None]
        barrier = Barrier(2, timeout=120)
        monkeypatch.setattr(
            TensorParallelGroup, "join", lambda rank, *_: ThreadedGroup(rank, tensors, barrier)
        )
        drivers = [
            make_driver(model, "rust", rank=rank, num_shard=2, **settings) for rank in (0, 1)
        ]
        with ThreadPoolExecutor(2) as threads:
            result, _ = threads.map(serve, drivers)
        return result, drivers

    return run


@pytest.fixture(scope="module", params=backend_params())
def tester(request):
    """A `KernelTester` for each backend and dtype."""
    name, dtype = request.param
    if name != "triton":
        from lorabay.ops.cpu import CpuBackend

        return KernelTester(CpuBackend(dtype, name))
    device = request.getfixturevalue("triton_device")
    if device == CPU and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    from lorabay.ops.gpu import GpuBackend

    return KernelTester(GpuBackend(dtype, device, MAX_NUM_TOKENS))
