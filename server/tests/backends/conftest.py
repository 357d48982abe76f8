"""These tests need neither the network nor Rust, so that `make test-gpu` can run them anywhere.

`make test` runs the Triton kernels in Triton's interpreter, and `make test-gpu` on a GPU.
"""

import os

import pytest
import torch

from harness.driver import Driver
from harness.kernels import BACKENDS, MAX_ROWS, Bench
from lorabay.models.loader import open_checkpoint
from lorabay.utils.memory import CPU


@pytest.fixture(scope="session")
def triton_device():
    pytest.importorskip("triton", reason="Triton is not installed")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return CPU
    assert torch.cuda.is_available(), "PyTorch sees no GPU"
    return torch.device("cuda", 0)


@pytest.fixture
def drive(request, monkeypatch, tmp_path_factory):
    """`drive(model, kernels, **settings)` gives a `Driver`. Kernels are "rust" or "triton"."""

    def drive(model, kernels, steps_in_flight=1, **settings):
        device = request.getfixturevalue("triton_device") if kernels == "triton" else CPU
        if kernels == "rust":
            pytest.importorskip("lorabay._native", reason="the extension module is not built")
            monkeypatch.delenv("LORABAY_KERNELS", raising=False)
        else:
            monkeypatch.setenv("LORABAY_KERNELS", kernels)
        monkeypatch.setenv("LORABAY_STEPS_IN_FLIGHT", str(steps_in_flight))
        usual = {"max_batch_prefill_tokens": 48, "max_batch_total_tokens": 8192, "threads": 1}
        usual |= {"device": device.type, "device_memory": 2 << 30, "model_id": str(model)}
        choices = {key: settings[key] for key in ("model_impl", "quantize") if key in settings}
        checkpoint = open_checkpoint(str(model), **choices)
        return Driver(checkpoint, tmp_path_factory.mktemp("shard"), **usual | settings)

    return drive


@pytest.fixture(scope="module", params=BACKENDS, ids=lambda kind: f"{kind[0]}-{kind[1]}")
def bench(request):
    name, dtype = request.param
    if name != "triton":
        from lorabay.ops.cpu import CpuBackend

        return Bench(CpuBackend(dtype, name))
    device = request.getfixturevalue("triton_device")
    if device == CPU and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    from lorabay.ops.gpu import GpuBackend

    return Bench(GpuBackend(dtype, device, MAX_ROWS))
