"""Launches the sampling kernel, and checks it at startup."""

import torch
from loguru import logger
from torch import Tensor
from torch.nn.functional import pad
from triton import next_power_of_2

from lorabay.ops import filters as reference
from lorabay.ops.filters import FilterAndSample, SamplingFilters
from lorabay.ops.gpu.kernels import sampling
from lorabay.ops.gpu.kernels.dependent_launch import launch
from lorabay.ops.panels import LANES

_MAX_BLOCK = 4096
_MAX_WARPS = 32
_CHECKED_VOCAB_SIZE = 40_000  # several blocks


def filter_and_sample(logits: Tensor, max_logits: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """Does on a GPU what `lorabay.ops.filters.filter_and_sample` does, without a sort."""
    num_rows, vocab_size = logits.shape
    # Whole vectors load faster, and an adapter's added tokens then need no other kernel variant.
    if vocab_size % LANES:
        logits = pad(logits, (0, -vocab_size % LANES), value=-torch.inf)
    out = logits.new_empty(logits.shape)
    token_ids = logits.new_empty(num_rows, 1, dtype=torch.int64)
    block = min(next_power_of_2(vocab_size), _MAX_BLOCK)
    launch(
        sampling.filter_and_sample,
        (num_rows,),
        logits=logits.contiguous(),
        max_logits=max_logits,
        sampling_params=filters,
        out=out,
        token_ids=token_ids,
        width=out.shape[1],
        BLOCK=block,
        num_warps=max(block * _MAX_WARPS // _MAX_BLOCK, 1),
    )
    return out[:, :vocab_size], token_ids


def checked_filter_and_sample(device: torch.device) -> FilterAndSample:
    """Returns the kernel, or PyTorch's slower filters if a compiler or a driver has broken it."""
    try:
        _compare_with_reference(device)
    except Exception as error:  # a failed compilation shows as nearly any kind of exception
        logger.warning("Sampling runs in PyTorch, which is slower. Its kernel failed: {}", error)
        return reference.filter_and_sample
    return filter_and_sample


def _compare_with_reference(device: torch.device) -> None:
    rows = [
        SamplingFilters(),  # greedy, for which the kernel picks no token
        SamplingFilters(0.8, log_min_p=-9, top_k=40, draw=0.5),
        SamplingFilters(1, top_p=0.9, draw=0.8),
        SamplingFilters(1.2, typical_p=0.6, draw=0.3),
    ]
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(len(rows), _CHECKED_VOCAB_SIZE, generator=generator)
    inputs = (logits, logits.amax(1, keepdim=True), torch.tensor(rows, dtype=torch.float64))
    kept_logits, token_ids = filter_and_sample(*(x.to(device) for x in inputs))
    expected_logits, expected_ids = reference.filter_and_sample(*inputs)
    torch.testing.assert_close(kept_logits.cpu().exp(), expected_logits.exp(), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(token_ids[1:].cpu(), expected_ids[1:])
