"""Launches the sampling kernel."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import next_power_of_2

from lorabay.ops.gpu.kernels import sampling
from lorabay.ops.gpu.kernels.dependent_launch import launch
from lorabay.ops.panels import LANES

_MAX_BLOCK = 4096
_MAX_WARPS = 32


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
