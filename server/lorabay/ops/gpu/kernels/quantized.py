"""Dequantises weights. `lorabay/ops/quantized_matrix.py` describes their layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from lorabay.ops import quantized_matrix

PANEL = tl.constexpr(quantized_matrix.PANEL)


class KernelLayout(NamedTuple):
    """A `QuantizedLayout` and its sizes in 32-bit words, which a kernel takes as a constant."""

    bits: int
    is_float: bool
    rounded_bits: int
    group_size: int
    scale_bytes: int
    has_zeros: bool
    has_divisors: bool
    header_words: int  # a group's scales and zero points
    group_words: int
    panel_words: int
    stored_inputs: int


def kernel_layout(weight: quantized_matrix.QuantizedMatrix) -> KernelLayout:
    layout = weight.layout
    return KernelLayout(
        bits=layout.encoding.bits,
        is_float=layout.encoding.is_float,
        rounded_bits=layout.encoding.rounded_bits,
        group_size=layout.group_size,
        scale_bytes=layout.scale_bytes,
        has_zeros=layout.has_zeros,
        has_divisors=layout.has_divisors,
        header_words=sum(layout.section_bytes[:2]) // 4,
        group_words=layout.group_bytes // 4,
        panel_words=weight.data.shape[-1] // 4,
        stored_inputs=weight.stored_inputs,
    )


@triton.jit
def find_group(words, outputs, groups, mask, LAYOUT: tl.constexpr):
    """Returns a pointer to a group's codes, its scale and its zero point. Arguments broadcast."""
    lane = (outputs % PANEL).to(tl.int32)
    panel = words + (outputs // PANEL).to(tl.int64) * LAYOUT.panel_words
    group = panel + groups * LAYOUT.group_words
    if LAYOUT.has_divisors:
        group += PANEL
    if LAYOUT.scale_bytes == 4:
        scale = tl.load(group + lane, mask, 0).to(tl.float32, bitcast=True)
    else:
        scale = _load_bfloat16(group, lane, mask)
    if LAYOUT.has_divisors:
        divisor = tl.load(panel + lane + 0 * groups, mask, 0x3F800000)
        scale /= divisor.to(tl.float32, bitcast=True)
    zero = 2.0 ** (LAYOUT.bits - 1)
    if LAYOUT.has_zeros:
        zero = _load_bfloat16(group + LAYOUT.scale_bytes * PANEL // 4, lane, mask)
    return group + LAYOUT.header_words + lane, scale, zero


@triton.jit
def _decode_words(words, code_values, outputs, groups, offsets, mask, LAYOUT: tl.constexpr):
    """Decodes the words at `offsets` within their groups. `code_values` is the table, if any.

    Returns each word's values along a new last axis, and its scale, both in float32.
    """
    codes, scale, zero = find_group(words, outputs, groups, mask, LAYOUT)
    word = tl.load(codes + offsets * PANEL, mask, 0)
    decoded = ()
    for index in tl.static_range(32 // LAYOUT.bits):
        decoded += (code_value(word, index, zero, code_values, LAYOUT),)
    if LAYOUT.bits == 4:
        even = tl.join(tl.join(decoded[0], decoded[4]), tl.join(decoded[2], decoded[6]))
        odd = tl.join(tl.join(decoded[1], decoded[5]), tl.join(decoded[3], decoded[7]))
    else:
        even = tl.join(decoded[0], decoded[2])
        odd = tl.join(decoded[1], decoded[3])
    shape: tl.constexpr = (word.shape[0], word.shape[1], word.shape[2], 32 // LAYOUT.bits)
    return tl.reshape(tl.join(even, odd), shape), scale


@triton.jit
def dequantize_tile(
    words,
    code_values,
    outputs,
    output_mask,
    first,
    LAYOUT: tl.constexpr,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """Returns the weights [outputs, STEP], for the stored inputs from `first` on."""
    inputs_per_scale: tl.constexpr = min(LAYOUT.group_size & -LAYOUT.group_size, STEP)
    codes_per_word: tl.constexpr = 32 // LAYOUT.bits
    starts = (first + tl.arange(0, STEP // inputs_per_scale) * inputs_per_scale)[None, :, None]
    offsets = (
        starts % LAYOUT.group_size // codes_per_word
        + tl.arange(0, inputs_per_scale // codes_per_word)[None, None, :]
    )
    mask = output_mask[:, None, None] & (starts < LAYOUT.stored_inputs)
    decoded, scales = _decode_words(
        words,
        code_values,
        outputs[:, None, None],
        starts // LAYOUT.group_size,
        offsets,
        mask,
        LAYOUT,
    )
    weights = decoded * scales[:, :, :, None]
    if tl.float32 == DTYPE:  # any other dtype rounds at least as much as the format's library
        weights = _round_mantissa(weights, LAYOUT)
    return tl.reshape(weights.to(DTYPE), (outputs.shape[0], STEP))


@triton.jit
def dequantize_row(words, code_values, output, positions, mask, LAYOUT: tl.constexpr):
    """Returns the weights of one output at the stored `positions`, in float32."""
    codes_per_word: tl.constexpr = 32 // LAYOUT.bits
    stored = positions[:, None, None]
    mask = mask[:, None, None]
    groups = stored // LAYOUT.group_size
    offsets = stored % LAYOUT.group_size // codes_per_word
    decoded, scales = _decode_words(words, code_values, output, groups, offsets, mask, LAYOUT)
    code_indices = tl.arange(0, codes_per_word)[None, None, None, :]
    is_wanted = (stored % codes_per_word)[:, :, :, None] == code_indices
    weights = tl.sum(tl.where(is_wanted, decoded, 0), axis=3) * scales
    return _round_mantissa(tl.reshape(weights, positions.shape), LAYOUT)


@triton.jit
def code_value(word, INDEX: tl.constexpr, zero, code_values, LAYOUT: tl.constexpr):
    """Returns the unscaled value of one of a word's codes."""
    BIT: tl.constexpr = INDEX % 4 * 8 + INDEX // 4 * 4
    code_mask: tl.constexpr = (1 << LAYOUT.bits) - 1
    if code_values is not None:
        decoded = tl.load(code_values + ((word >> BIT) & code_mask))
    elif LAYOUT.is_float:  # decoded from its bits, because not every GPU has FP8
        bits = ((word << (24 - BIT)) >> 4) & -0x78100000  # the sign, exponent and mantissa
        decoded = bits.to(tl.float32, bitcast=True) * 2.0**120
    else:
        # Put the code into the mantissa of a float whose exponent makes bit `low` worth 1, and
        # subtract that float's leading 1. This needs no conversion from integer to float.
        low: tl.constexpr = BIT % 16
        bits = ((word >> (BIT - low)) & (code_mask << low)) | ((150 - low) << 23)
        decoded = bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - low) + zero)
    return decoded


@triton.jit
def _round_mantissa(weights, LAYOUT: tl.constexpr):
    if LAYOUT.rounded_bits:  # to the nearest, ties to even
        bits = weights.to(tl.int32, bitcast=True)
        low = (1 << LAYOUT.rounded_bits) - 1
        bits = (bits + low // 2 + ((bits >> LAYOUT.rounded_bits) & 1)) & (-low - 1)
        weights = bits.to(tl.float32, bitcast=True)
    return weights


@triton.jit
def _load_bfloat16(words, lane, mask):
    halves = tl.load(words.to(tl.pointer_type(tl.uint16)) + lane, mask, 0)
    return (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
