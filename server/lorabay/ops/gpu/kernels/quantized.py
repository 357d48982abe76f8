"""Dequantises weights. `lorabay/ops/quantized_matrix.py` describes their layout."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from lorabay.ops import quantized_matrix

PANEL = tl.constexpr(quantized_matrix.PANEL)


class KernelLayout(NamedTuple):
    """A `QuantizedLayout` and its sizes in 32-bit words, which a kernel takes as a constant."""

    bits: int
    high_bits: int
    codes_per_word: int  # in the words with the low bits
    is_float: bool
    rounded_bits: int
    group_size: int
    scale_bytes: int
    has_float16_scales: bool
    superblock_groups: int
    has_zeros: bool
    has_mins: bool
    has_divisors: bool
    superblock_words: int  # a super-block's super-scales and super-mins
    panel_header_words: int  # the divisors, and those of all super-blocks
    group_header_words: int  # a group's scales, mins and zero points
    group_words: int
    panel_words: int
    stored_inputs: int


def kernel_layout(weight: quantized_matrix.QuantizedMatrix) -> KernelLayout:
    layout = weight.layout
    return KernelLayout(
        bits=layout.encoding.bits,
        high_bits=layout.encoding.high_bits,
        codes_per_word=32 // layout.encoding.low_bits,
        is_float=layout.encoding.is_float,
        rounded_bits=layout.encoding.rounded_bits,
        group_size=layout.group_size,
        scale_bytes=layout.scale_dtype.itemsize,
        has_float16_scales=layout.scale_dtype == torch.float16,
        superblock_groups=layout.superblock_groups,
        has_zeros=layout.has_zeros,
        has_mins=layout.has_mins,
        has_divisors=layout.has_divisors,
        superblock_words=sum(layout.superblock_section_bytes) // 4,
        panel_header_words=layout.header_bytes(weight.stored_inputs // layout.group_size) // 4,
        group_header_words=sum(layout.group_section_bytes[:3]) // 4,
        group_words=layout.group_bytes // 4,
        panel_words=weight.data.shape[-1] // 4,
        stored_inputs=weight.stored_inputs,
    )


@triton.jit
def find_group(words, outputs, groups, mask, LAYOUT: tl.constexpr):
    """Returns a pointer to a group's codes, and its scale, zero point and min.

    Arguments broadcast."""
    lane = (outputs % PANEL).to(tl.int32)
    panel = words + (outputs // PANEL).to(tl.int64) * LAYOUT.panel_words
    group = panel + LAYOUT.panel_header_words + groups * LAYOUT.group_words
    superblock = panel + groups // LAYOUT.superblock_groups * LAYOUT.superblock_words
    scale_words: tl.constexpr = LAYOUT.scale_bytes * PANEL // 4
    if LAYOUT.has_divisors:
        superblock += PANEL
    scale = _load_scale(group, superblock, lane, mask, LAYOUT)
    if LAYOUT.has_divisors:
        divisor = tl.load(panel + lane + 0 * groups, mask, 0x3F800000)
        scale /= divisor.to(tl.float32, bitcast=True)
    zero = 2.0 ** (LAYOUT.bits - 1)
    minimum = 0.0
    if LAYOUT.has_zeros:
        zero = _load_bfloat16(group + scale_words, lane, mask)
    if LAYOUT.has_mins:
        zero = 0.0
        minimum = _load_scale(group + scale_words, superblock + PANEL, lane, mask, LAYOUT)
    return group + LAYOUT.group_header_words + lane, scale, zero, minimum


@triton.jit
def load_word(codes, offsets, mask, LAYOUT: tl.constexpr):
    """Returns the word at `offsets` within a group's low bits, and one with the same codes' high
    bits at the bottom of its bytes. Only `code_value` knows whether there are any."""
    word = tl.load(codes + offsets * PANEL, mask, 0)
    high = word
    if LAYOUT.high_bits:
        bit = 2 * offsets * LAYOUT.high_bits  # a word has the nibbles of two quads
        high = tl.load(codes + (LAYOUT.group_size // 8 + bit // 8) * PANEL, mask, 0) >> (bit % 8)
    return word, high


@triton.jit
def _decode_words(words, code_values, outputs, groups, offsets, mask, LAYOUT: tl.constexpr):
    """Decodes the words at `offsets` within their groups. `code_values` is the table, if any.

    Returns each word's weights along a new last axis, in float32.
    """
    codes, scale, zero, minimum = find_group(words, outputs, groups, mask, LAYOUT)
    word, high = load_word(codes, offsets, mask, LAYOUT)
    codes_per_word: tl.constexpr = LAYOUT.codes_per_word  # Triton 3.6 takes no field as a bound
    decoded = ()
    for index in tl.static_range(codes_per_word):
        decoded += (code_value(word, high, index, zero, code_values, LAYOUT),)
    if codes_per_word == 8:
        even = tl.join(tl.join(decoded[0], decoded[4]), tl.join(decoded[2], decoded[6]))
        odd = tl.join(tl.join(decoded[1], decoded[5]), tl.join(decoded[3], decoded[7]))
    else:
        even = tl.join(decoded[0], decoded[2])
        odd = tl.join(decoded[1], decoded[3])
    shape: tl.constexpr = (word.shape[0], word.shape[1], word.shape[2], codes_per_word)
    weights = tl.reshape(tl.join(even, odd), shape) * scale[:, :, :, None]
    if LAYOUT.has_mins:
        weights -= minimum[:, :, :, None]
    return weights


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
    codes_per_word: tl.constexpr = LAYOUT.codes_per_word
    starts = (first + tl.arange(0, STEP // inputs_per_scale) * inputs_per_scale)[None, :, None]
    offsets = (
        starts % LAYOUT.group_size // codes_per_word
        + tl.arange(0, inputs_per_scale // codes_per_word)[None, None, :]
    )
    mask = output_mask[:, None, None] & (starts < LAYOUT.stored_inputs)
    weights = _decode_words(
        words,
        code_values,
        outputs[:, None, None],
        starts // LAYOUT.group_size,
        offsets,
        mask,
        LAYOUT,
    )
    if tl.float32 == DTYPE:  # any other dtype rounds at least as much as the format's library
        weights = _round_mantissa(weights, LAYOUT)
    return tl.reshape(weights.to(DTYPE), (outputs.shape[0], STEP))


@triton.jit
def dequantize_row(words, code_values, output, positions, mask, LAYOUT: tl.constexpr):
    """Returns the weights of one output at the stored `positions`, in float32."""
    codes_per_word: tl.constexpr = LAYOUT.codes_per_word
    stored = positions[:, None, None]
    mask = mask[:, None, None]
    groups = stored // LAYOUT.group_size
    offsets = stored % LAYOUT.group_size // codes_per_word
    weights = _decode_words(words, code_values, output, groups, offsets, mask, LAYOUT)
    code_indices = tl.arange(0, codes_per_word)[None, None, None, :]
    is_wanted = (stored % codes_per_word)[:, :, :, None] == code_indices
    weights = tl.sum(tl.where(is_wanted, weights, 0), axis=3)
    return _round_mantissa(tl.reshape(weights, positions.shape), LAYOUT)


@triton.jit
def code_value(word, high, INDEX: tl.constexpr, zero, code_values, LAYOUT: tl.constexpr):
    """Returns the unscaled value of one of the codes that `load_word` has read."""
    BIT: tl.constexpr = INDEX % 4 * 8 + INDEX // 4 * 4
    code_mask: tl.constexpr = (1 << LAYOUT.bits) - 1
    if code_values is not None:
        decoded = tl.load(code_values + ((word >> BIT) & code_mask))
    elif LAYOUT.is_float:  # decoded from its bits, because not every GPU has FP8
        bits = ((word << (24 - BIT)) >> 4) & -0x78100000  # the sign, exponent and mantissa
        decoded = bits.to(tl.float32, bitcast=True) * 2.0**120
    elif LAYOUT.high_bits:
        HIGH_BIT: tl.constexpr = INDEX % 4 * 8 + INDEX // 4 * LAYOUT.high_bits
        code = ((word >> BIT) & 15) | (((high >> HIGH_BIT) << 4) & (code_mask - 15))
        decoded = (code | (150 << 23)).to(tl.float32, bitcast=True) - (2.0**23 + zero)  # as below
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
def _load_scale(row, superblock_row, lane, mask, LAYOUT: tl.constexpr):
    """Reads from a group's row of scales or of mins."""
    if LAYOUT.scale_bytes == 1:
        multiple = tl.load(row.to(tl.pointer_type(tl.int8)) + lane, mask, 0).to(tl.float32)
        scale = multiple * tl.load(superblock_row + lane, mask, 0).to(tl.float32, bitcast=True)
    elif LAYOUT.scale_bytes == 4:
        scale = tl.load(row + lane, mask, 0).to(tl.float32, bitcast=True)
    elif LAYOUT.has_float16_scales:
        scale = tl.load(row.to(tl.pointer_type(tl.float16)) + lane, mask, 0).to(tl.float32)
    else:
        scale = _load_bfloat16(row, lane, mask)
    return scale


@triton.jit
def _load_bfloat16(words, lane, mask):
    halves = tl.load(words.to(tl.pointer_type(tl.uint16)) + lane, mask, 0)
    return (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
