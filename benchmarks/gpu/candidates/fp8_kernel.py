"""Rounds activations to FP8."""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait

_MAX_E4M3 = tl.constexpr(448.0)


@triton.jit
def quantize_rows(x, codes, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Scales one row so that its largest magnitude is E4M3's, and rounds it."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    pdl_wait()
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), axis=0) / _MAX_E4M3, 1e-30)
    tl.store(scales + row, scale)
    tl.store(codes + row * WIDTH + columns, (values / scale).to(tl.float8e4nv), columns < WIDTH)
