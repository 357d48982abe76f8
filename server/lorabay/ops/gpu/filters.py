"""Launches the kernel of sampling's filters."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import next_power_of_2

from lorabay.ops.gpu.kernels import filters
from lorabay.ops.gpu.kernels.overlap import launch
from lorabay.ops.matrix import LANES

_BLOCK, _WARPS = 4096, 32


def filter_and_sample(logits: Tensor, highest: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    """As in `lorabay/ops/filters.py`."""
    rows, width = logits.shape
    # Whole vectors load faster, and an adapter's added tokens then need no other kernel.
    logits = pad(logits, (0, -width % LANES), value=-torch.inf) if width % LANES else logits
    out, tokens = logits.new_empty(logits.shape), logits.new_empty(rows, 1, dtype=torch.int64)
    block = min(next_power_of_2(width), _BLOCK)
    launch(
        filters.filter_and_sample,
        (rows,),
        *(logits.contiguous(), highest, settings, out, tokens, out.shape[1], block),
        num_warps=max(block * _WARPS // _BLOCK, 1),
    )
    return out[:, :width], tokens
