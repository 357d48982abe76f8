"""Tests that startup fails on a GPU that is unusable, or whose kernels give wrong results."""

import pytest
import torch

from harness.driver import DEFAULTS
from harness.families import family_model
from harness.kernels import IS_INTERPRETED
from harness.marks import slow
from lorabay.ops.filters import OFF, SamplingFilters
from lorabay.ops.filters import filter_and_sample as reference
from lorabay.shard import device
from lorabay.shard.settings import ShardSettings
from lorabay.utils.errors import StartupError
from lorabay.utils.memory import CPU


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def choose(name):
    return device.choose_device(ShardSettings(**DEFAULTS | {"device": name}))


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_gpu_that_pytorch_cannot_use_fails_with_the_reason(old_driver, name):
    with pytest.raises(StartupError, match=r"driver on your system is too old.*--device cpu"):
        choose(name)


def test_the_cpu_is_chosen_on_request_or_without_a_gpu(old_driver, monkeypatch, tmp_path):
    assert choose("cpu") == CPU
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        assert choose("auto") == CPU
    (tmp_path / "nvidia0").rename(tmp_path / "nvidiactl")
    assert choose("auto") == CPU


@pytest.fixture
def start(make_driver, triton_device, tmp_path, monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr("lorabay.ops.gpu.comparison.STEPS", [(3, 1, 2), (1, 2, 1)])

    def start(name):
        driver = make_driver(family_model(tmp_path, name), "triton")
        if IS_INTERPRETED:  # only a real GPU's shard checks itself
            driver.shard.backend.check()

    return start


@pytest.mark.slow
def test_correct_kernels_pass_the_startup_check(start):
    start("qwen3.5-moe")


@pytest.mark.parametrize(
    ("target", "op"),
    [slow("paged_attention", "attention"), ("matmul", "linear"), slow("grouped_matmul", "experts")],
)
def test_a_kernel_that_is_wrong_for_one_token_fails_the_startup_check(
    start, monkeypatch, target, op
):
    from lorabay.ops.gpu import ops

    def wrong(*arguments, original=getattr(ops, target)):  # noqa: B008
        out = original(*arguments)
        out[0] *= 0.5
        return out

    monkeypatch.setattr(ops, target, wrong)
    with pytest.raises(StartupError, match=f"the GPU's {op} differs from the reference"):
        start("mixtral")


@pytest.mark.slow
def test_a_wrong_sampling_kernel_is_replaced_by_pytorch(triton_device, monkeypatch, logged):
    from lorabay.ops.gpu import filters

    kernel = filters.filter_and_sample
    assert filters.checked_filter_and_sample(triton_device) is kernel
    assert not logged

    def ignoring_filters(logits, max_logits, rows):
        rows = rows.clone()
        rows[:, SamplingFilters._fields.index("top_p")] = OFF
        return reference(logits, max_logits, rows)

    monkeypatch.setattr(filters, "filter_and_sample", ignoring_filters)
    assert filters.checked_filter_and_sample(triton_device) is reference
    assert "Sampling runs in PyTorch" in logged[0]
