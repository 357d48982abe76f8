"""The activation functions, with or without a gate."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from lorabay.ops import Activation, SwigluOai
from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait

_LOG2_E = tl.constexpr(math.log2(math.e))
_GELU_TANH_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))


class ActivationSpec(NamedTuple):
    """An `Activation` in the form that a kernel takes as a constant."""

    name: str
    alpha: float = 0.0
    limit: float = 0.0


def activation_spec(activation: Activation) -> ActivationSpec:
    if isinstance(activation, SwigluOai):
        return ActivationSpec("swiglu_oai", activation.alpha, activation.limit)
    return ActivationSpec(activation)


@triton.jit
def activate(
    x,
    factors,  # or None
    out,  # [tokens, WIDTH]; may be `factors`
    STRIDE: tl.constexpr,  # of `x` and `factors`
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Computes activation(x) · factors, for BLOCK columns of one token."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = row * STRIDE + columns
    column_mask = columns < WIDTH
    pdl_wait()
    y = tl.load(x + offsets, column_mask, 0).to(tl.float32)
    factor = tl.full((BLOCK,), 1, tl.float32)
    if factors is not None:
        factor = tl.load(factors + offsets, column_mask, 0).to(tl.float32)
    y = act_and_mul(y, factor, ACTIVATION)
    tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), column_mask)


@triton.jit
def act_and_mul(y, factor, ACTIVATION: tl.constexpr):
    if ACTIVATION.name == "sigmoid":
        y = _sigmoid(y)
    elif ACTIVATION.name == "silu":
        y *= _sigmoid(y)
    elif ACTIVATION.name == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.5**0.5)
    elif ACTIVATION.name == "gelu_tanh":
        # 1 + tanh(u) = 2 sigmoid(2u)
        y *= _sigmoid((y + 0.044715 * y * y * y) * _GELU_TANH_SCALE)
    else:
        tl.static_assert(ACTIVATION.name == "swiglu_oai")
        limit: tl.constexpr = ACTIVATION.limit
        y = _clamp_max(y, limit)
        factor = 1 - _clamp_max(-_clamp_max(factor, limit), limit)
        y *= _sigmoid(ACTIVATION.alpha * y)
    return y * factor


@triton.jit
def _sigmoid(x):
    """Takes a third of the instructions of `tl.sigmoid`, whose `exp` and division scale ranges."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return root * root


@triton.jit
def _clamp_max(x, limit):
    """Clamps from above and keeps NaN, which `tl.minimum` would hide."""
    return tl.where(x > limit, limit, x)
