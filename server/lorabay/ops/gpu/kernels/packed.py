"""Reads quantised weights as `ops/packed.py` lays them out."""

from typing import NamedTuple

import triton
import triton.language as tl

from lorabay.ops import packed

PANEL = tl.constexpr(packed.PANEL)


class Layout(NamedTuple):
    """A constant of the kernels."""

    bits: int
    is_float: bool
    rounded_bits: int
    group_size: int
    scale_bytes: int
    has_zeros: bool
    has_divisors: bool
    header_words: int  # of a group
    group_words: int
    panel_words: int
    stored_inputs: int


def layout_of(weight: packed.QuantizedMatrix) -> Layout:
    encoding, *sizes = layout = weight.layout
    values = encoding.bits, encoding.is_float, encoding.rounded_bits
    lengths = sum(layout.sections[:2]), sum(layout.sections), weight.data.shape[-1]
    return Layout(*values, *sizes, *(length // 4 for length in lengths), weight.stored_inputs)


@triton.jit
def find_group(words, outputs, groups, mask, LAYOUT: tl.constexpr):
    """The address of its first word, its scale and its zero. The arguments broadcast."""
    download_queue = (outputs % PANEL).to(tl.int32)
    panel = words + (outputs // PANEL).to(tl.int64) * LAYOUT.panel_words
    group = panel + groups * LAYOUT.group_words
    if LAYOUT.has_divisors:
        group += PANEL
    if LAYOUT.scale_bytes == 4:
        scale = tl.load(group + download_queue, mask, 0).to(tl.float32, bitcast=True)
    else:
        scale = _bfloat16(group, download_queue, mask)
    if LAYOUT.has_divisors:
        divisor = tl.load(panel + download_queue + 0 * groups, mask, 0x3F800000)
        scale /= divisor.to(tl.float32, bitcast=True)
    zero = 2.0 ** (LAYOUT.bits - 1)
    if LAYOUT.has_zeros:
        zero = _bfloat16(group + LAYOUT.scale_bytes * PANEL // 4, download_queue, mask)
    return group + LAYOUT.header_words + download_queue, scale, zero


@triton.jit
def decode(words, values, outputs, groups, offsets, mask, LAYOUT: tl.constexpr):
    """Whole words, at `offsets` within their groups. `values` is the table, if there is one.

    Gives each word's values along one more axis, and its scale, both in float32.
    """
    codes, scale, zero = find_group(words, outputs, groups, mask, LAYOUT)
    word, each = tl.load(codes + offsets * PANEL, mask, 0), ()
    for index in tl.static_range(32 // LAYOUT.bits):
        each += (value(word, index, zero, values, LAYOUT),)
    if LAYOUT.bits == 4:
        even = tl.join(tl.join(each[0], each[4]), tl.join(each[2], each[6]))
        odd = tl.join(tl.join(each[1], each[5]), tl.join(each[3], each[7]))
    else:
        even, odd = tl.join(each[0], each[2]), tl.join(each[1], each[3])
    shape: tl.constexpr = (word.shape[0], word.shape[1], word.shape[2], 32 // LAYOUT.bits)
    return tl.reshape(tl.join(even, odd), shape), scale


@triton.jit
def decode_tile(
    words,
    values,
    outputs,
    is_output,
    first,
    LAYOUT: tl.constexpr,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """[outputs, the STEP stored inputs from `first` on]"""
    run: tl.constexpr = min(LAYOUT.group_size & -LAYOUT.group_size, STEP)  # with one scale
    per_word: tl.constexpr = 32 // LAYOUT.bits
    starts = (first + tl.arange(0, STEP // run) * run)[None, :, None]
    offsets = starts % LAYOUT.group_size // per_word + tl.arange(0, run // per_word)[None, None, :]
    mask = is_output[:, None, None] & (starts < LAYOUT.stored_inputs)
    each, scales = decode(
        words, values, outputs[:, None, None], starts // LAYOUT.group_size, offsets, mask, LAYOUT
    )
    weights = each * scales[:, :, :, None]
    if tl.float32 == DTYPE:  # any other rounds more than the format's library does
        weights = _rounded(weights, LAYOUT)
    return tl.reshape(weights.to(DTYPE), (outputs.shape[0], STEP))


@triton.jit
def decode_each(words, values, output, positions, mask, LAYOUT: tl.constexpr):
    """Some weights of one output, in float32."""
    per_word: tl.constexpr = 32 // LAYOUT.bits
    places, mask = positions[:, None, None], mask[:, None, None]
    groups, offsets = places // LAYOUT.group_size, places % LAYOUT.group_size // per_word
    each, scales = decode(words, values, output, groups, offsets, mask, LAYOUT)
    is_own = (places % per_word)[:, :, :, None] == tl.arange(0, per_word)[None, None, None, :]
    weights = tl.sum(tl.where(is_own, each, 0), axis=3) * scales
    return _rounded(tl.reshape(weights, positions.shape), LAYOUT)


@triton.jit
def value(word, INDEX: tl.constexpr, zero, values, LAYOUT: tl.constexpr):
    """Of one of a word's codes."""
    BIT: tl.constexpr = INDEX % 4 * 8 + INDEX // 4 * 4
    ones: tl.constexpr = (1 << LAYOUT.bits) - 1
    if values is not None:
        decoded = tl.load(values + (word >> BIT & ones))
    elif LAYOUT.is_float:  # by its bits, since not every GPU has the type
        bits = word << 24 - BIT >> 4 & -0x78100000  # the sign, the exponent and the mantissa
        decoded = bits.to(tl.float32, bitcast=True) * 2.0**120
    else:
        # Left where it is in a float's mantissa, the code needs no shift and no conversion.
        low: tl.constexpr = BIT % 16
        bits = word >> BIT - low & ones << low | 150 - low << 23
        decoded = bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - low) + zero)
    return decoded


@triton.jit
def _rounded(weights, LAYOUT: tl.constexpr):
    if LAYOUT.rounded_bits:  # to the nearest, ties to even
        bits, low = weights.to(tl.int32, bitcast=True), (1 << LAYOUT.rounded_bits) - 1
        bits = bits + low // 2 + (bits >> LAYOUT.rounded_bits & 1) & -low - 1
        weights = bits.to(tl.float32, bitcast=True)
    return weights


@triton.jit
def _bfloat16(words, download_queue, mask):
    halves = tl.load(words.to(tl.pointer_type(tl.uint16)) + download_queue, mask, 0)
    return (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
