"""Chooses the device that a shard runs on, and its backend and sampler.

The `cpu` backend records the forward pass once, and replays it in Rust without the GIL. The `gpu`
backend runs Triton kernels around PyTorch's matmuls, in CUDA graphs. The `reference` backend is
plain PyTorch, and is the oracle in tests.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.ops import Backend
from lorabay.shard.sampling import Sampler
from lorabay.shard.sampling.device import DeviceSampler
from lorabay.shard.settings import ShardSettings
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.errors import StartupError
from lorabay.utils.memory import CPU

_MIN_COMPUTE_CAPABILITY = (8, 0)
_DEVICES = Path("/dev")


def choose_device(settings: ShardSettings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not _has_gpu()):
        return CPU
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        raise StartupError(
            f"PyTorch {torch.__version__} cannot use a GPU: {str(error).rstrip('. ')}. "
            "To serve on the CPU, pass --device cpu"
        ) from error
    if (count := torch.cuda.device_count()) < settings.num_shard:
        raise StartupError(
            f"PyTorch {torch.__version__} sees {count} GPUs, but --device {settings.device} with "
            f"--num-shard {settings.num_shard} needs one for each shard"
        )
    device = torch.device("cuda", settings.rank)
    if torch.cuda.get_device_capability(device) < _MIN_COMPUTE_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        raise StartupError(f"{name} is older than compute capability 8.0; use --device cpu")
    try:
        import triton

        triton.runtime.driver.active.get_current_device()  # which builds its C extension
    except Exception as error:
        raise StartupError(
            f"a GPU needs the triton package, a C compiler and Python's headers: {error}"
        ) from error
    # cuDNN would round a float32 convolution's inputs to 10 bits, as in a tower's patch embedding.
    torch.backends.cudnn.allow_tf32 = False
    return device


def _has_gpu() -> bool:
    """Counts a GPU that PyTorch cannot use too, unless the user has hidden all GPUs."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.cuda.is_available() or (not is_hidden and any(_DEVICES.glob("nvidia[0-9]*")))


def enter(device: torch.device) -> None:
    """Makes the device current. Each thread has its own current GPU."""
    torch.get_device_module(device).set_device(device)


def max_num_batched_tokens(settings: ShardSettings, device: torch.device) -> int:
    # On 2 CPU cores, neither steps of 512 tokens nor two steps in flight raised the throughput.
    return settings.max_batch_prefill_tokens or (256 if device == CPU else 4096)


def steps_in_flight(device: torch.device) -> int:
    """Returns how many steps may overlap. A CPU gains nothing from two, except in tests."""
    return 2 if device != CPU or os.environ.get("LORABAY_STEPS_IN_FLIGHT") == "2" else 1


def make_backend(
    settings: ShardSettings, device: torch.device, dtype: torch.dtype, group: TensorParallelGroup
) -> tuple[Backend, Sampler[Any]]:
    """Imports only the chosen backend, since Triton or the extension module may be absent."""
    name = _kernels_name(device)
    if name == "triton":
        from lorabay.ops.gpu import GpuBackend
        from lorabay.ops.gpu.filters import checked_filter_and_sample, filter_and_sample

        backend = GpuBackend(dtype, device, max_num_batched_tokens(settings, device))
        sample = filter_and_sample if device == CPU else checked_filter_and_sample(device)
        return backend, DeviceSampler(backend.samples, group, sample)
    if name == "reference":
        from lorabay.ops.matrix import WeightFormat
        from lorabay.ops.reference import ReferenceBackend

        samples = torch.zeros(max_num_batched_tokens(settings, device), dtype=torch.int64)
        return ReferenceBackend(WeightFormat(dtype), samples), DeviceSampler(samples, group)
    from lorabay.ops.cpu import CpuBackend
    from lorabay.shard.sampling.host import HostSampler

    try:
        kernels = CpuBackend(dtype, name, settings.threads, group.rank, group.size)
    except ValueError as error:
        raise StartupError(f"LORABAY_KERNELS: {error}") from error
    return kernels, HostSampler(kernels.cpu)


def check_kernels(backend: Backend) -> None:
    """Compares a GPU's kernels with the reference ops."""
    if backend.format.device != CPU:
        from lorabay.ops.gpu import GpuBackend

        assert isinstance(backend, GpuBackend)
        backend.check()


@contextmanager
def quantization_threads(
    settings: ShardSettings, checkpoint: Checkpoint, backend: Backend
) -> Iterator[None]:
    """Lends PyTorch the shard's cores, since quantising and repacking weights take long."""
    if not checkpoint.quantization.name:
        yield
        return
    previous_threads = torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) // settings.num_shard
    torch.set_num_threads(backend.threads if backend.format.device == CPU else max(cores, 1))
    try:
        yield
    finally:
        torch.set_num_threads(previous_threads)


def _kernels_name(device: torch.device) -> str | None:
    return os.environ.get("LORABAY_KERNELS") if device == CPU else "triton"
