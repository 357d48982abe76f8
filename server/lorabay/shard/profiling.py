"""Measures the peak memory of a model on a GPU, so that the KV cache can take the rest."""

import gc
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from lorabay.models.base import TowerAdapter, VisionTower
from lorabay.multimodal.inputs import ProcessedImage
from lorabay.multimodal.processor_kwargs import ImageProcessorResolver
from lorabay.ops import Backend
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import Patch, write_pool
from lorabay.shard.settings import ShardSettings

# Steps of other sizes fragment the allocator's memory, and the driver loads code as it goes.
MARGIN_BYTES = 512 << 20
# The profiled image is square, and a processor may round one of another shape to more tokens.
_IMAGE_ROUNDING = 9 / 8
_IMAGE_ROUNDING_TOKENS = 16
_MAX_SHRINKS = 4
_SAMPLER_COPIES = 10  # of the logits, which exist at once if every sampling option is in use


class TowerProfile(NamedTuple):
    """The memory that is set aside for encoding an image, and the largest image that it holds."""

    peak_bytes: int
    max_tokens: int


def estimate_overhead(max_logits_rows: int, vocab_size: int) -> int:
    """Returns what a GPU needs beside a model's activations: the sampler's tensors and a margin."""
    return _SAMPLER_COPIES * max_logits_rows * vocab_size * torch.float32.itemsize + MARGIN_BYTES


def measure_steps(
    build_runner: Callable[[], object], device: torch.device, free_at_start: int | None
) -> int:
    """Measures what the weights and a warmed-up runner take of a GPU.

    What they take outside PyTorch's allocator shows only in the GPU's free memory. On a shared GPU
    that says nothing, so `free_at_start` is None.
    """
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    runner = build_runner()
    peak_bytes = torch.cuda.max_memory_reserved(device)
    non_torch_bytes = 0
    if free_at_start is not None:
        free, _ = torch.cuda.mem_get_info(device)
        non_torch_bytes = max(free_at_start - free - torch.cuda.memory_reserved(device), 0)
    del runner
    gc.collect()
    torch.cuda.empty_cache()
    return peak_bytes + non_torch_bytes + MARGIN_BYTES


def measure_tower(
    tower: VisionTower, backend: Backend, settings: ShardSettings, max_model_len: int
) -> TowerProfile:
    """Encodes the largest image that the server accepts, with an adapter on the whole tower.

    The tower runs beside the steps, on its own stream, so its peak adds to theirs."""
    device = backend.format.device
    image = _largest_image(tower, settings, max_model_len)
    adapter = _zero_adapter(tower, backend.format)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    idle_bytes = torch.cuda.memory_reserved(device)
    tower.encode(image, adapter, backend)
    peak_bytes = torch.cuda.max_memory_reserved(device) - idle_bytes
    torch.cuda.empty_cache()
    return TowerProfile(
        peak_bytes=int(peak_bytes * _IMAGE_ROUNDING),
        max_tokens=int(image.num_tokens * _IMAGE_ROUNDING) + _IMAGE_ROUNDING_TOKENS,
    )


def keep_margin(device: torch.device) -> None:
    """Makes the allocator reuse its cache before it takes what cuBLAS and NCCL may yet need."""
    free, total = torch.cuda.mem_get_info(device)
    limit = torch.cuda.memory_reserved(device) + max(free - MARGIN_BYTES // 2, 0)
    torch.cuda.set_per_process_memory_fraction(limit / total, device)


def _largest_image(
    tower: VisionTower, settings: ShardSettings, max_model_len: int
) -> ProcessedImage:
    """Processes the largest image allowed, and shrinks it while it exceeds the model's context."""
    from PIL import Image  # only a model with a tower needs it

    processor = ImageProcessorResolver(
        tower.image_processor, settings.mm_processor_kwargs, settings.max_image_pixels
    ).server_processor
    edge = math.isqrt(settings.max_image_pixels)
    image = tower.process(Image.new("RGB", (edge, edge)), processor)
    for _ in range(_MAX_SHRINKS):  # some processors give every image the same size
        if image.num_tokens <= max_model_len * _IMAGE_ROUNDING:
            break
        edge = math.ceil(edge * math.sqrt(max_model_len / image.num_tokens))
        image = tower.process(Image.new("RGB", (edge, edge)), processor)
    return image


def _zero_adapter(tower: VisionTower, format: WeightFormat) -> TowerAdapter:
    """Returns a LoRA of rank 1 on each linear layer. Its float32 sums are what takes memory."""
    patches = {}
    for target in tower.target_modules:
        if target.kind == "linear":
            outputs, inputs = target.shape
            a = torch.zeros(1, inputs)
            b = torch.zeros(outputs, 1)
            patches[0, target.index] = Patch(outputs, a=a, b=b)
    memory, table = write_pool(patches, 1, tower.target_modules[-1].index + 1, format)
    return TowerAdapter(memory, table[0])
