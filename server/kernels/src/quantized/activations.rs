//! Quantises activations for the integer matmul.
//!
//! Each token's activations are quantised to 8 bits in small *blocks*, so that neither an outlier
//! nor another token costs much precision. A *quad* is four consecutive inputs.
//!
//! Without VNNI, adjacent products are summed in 16 bits, so the activations are scaled such that
//! no such sum can overflow.

use super::QuantizedMatrix;
use super::levels::Levels;
use crate::element::ROUND;
use crate::simd::vectorized;
use crate::{Isa, View};
use std::array::from_fn;
use std::ops::Range;

/// `4 · QUADS` activations of one token.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Block<const QUADS: usize> {
    pub(super) codes: [[i8; 4]; QUADS],
    pub(super) scale: f32,
    /// What a zero point adds to a dot product: for the weights' fixed zero point, or for an
    /// offset of 1 if each group has its own.
    pub(super) offset: f32,
}

impl QuantizedMatrix {
    /// Returns the number of quads in a block of activations, if there is an integer matmul.
    pub(crate) fn block_quads(&self) -> Option<usize> {
        let layout = &self.layout;
        let is_large = match layout.high_bits() {
            0 => layout.group_size.is_multiple_of(32) && !layout.small_blocks,
            high_bits => high_bits == 1, // so that one row of words has a block's high bits
        };
        self.levels.map(|_| if is_large { 8 } else { 4 })
    }

    pub(super) fn levels(&self) -> &Levels {
        self.levels.as_ref().expect("the weights have an integer matmul")
    }
}

/// Quantises some `blocks` of `x`. `out` has a row for each block, and a column for each token.
///
/// # Safety
/// The caller must have those rows of `out` to itself.
pub unsafe fn quantize<const QUADS: usize>(
    isa: Isa,
    x: View<f32>,
    weights: &QuantizedMatrix,
    expert: usize,
    blocks: Range<usize>,
    out: View<Block<QUADS>>,
) {
    let levels = weights.levels();
    let zero = if weights.layout.has_offsets() { 1.0 } else { levels.zero };
    let max_chain_sum = levels.max_chain_sum();
    let are_wide = levels.are_wide();
    vectorized!(
        isa,
        for token in 0..x.rows {
            for block in blocks.clone() {
                let mut copy = [[0.0; 4]; QUADS];
                let start = block * 4 * QUADS;
                let values = weights.gather(expert, x.row(token), start, copy.as_flattened_mut());
                let quads: &[[f32; 4]; QUADS] = values.as_chunks().0.try_into().expect("a block");
                let safe = match are_wide {
                    true => safe_scale::<1, QUADS>(quads, max_chain_sum),
                    false => safe_scale::<QUADS, QUADS>(quads, max_chain_sum),
                };
                // SAFETY: the caller's promise.
                unsafe { out.row_mut(block)[token] = Block::of(quads, safe, zero) };
            }
        }
    )
}

/// Returns the bits of a magnitude. They sort like the magnitudes, with NaN above all.
#[inline(always)]
fn magnitude_bits(value: f32) -> u32 {
    value.to_bits() & 0x7fff_ffff
}

/// Returns the least scale at which no chain of `Integers::dot_bytes` can overflow, whatever the
/// weights. Beside an outlier it costs next to no precision.
#[inline(always)]
fn safe_scale<const CHAIN: usize, const QUADS: usize>(
    x: &[[f32; 4]; QUADS],
    max_chain_sum: f32,
) -> f32 {
    let mut max_bits = 0;
    for chain in x.as_chunks::<CHAIN>().0 {
        let mut sums = [0.0; 4];
        let mut magnitudes = [0.0; 4];
        for quad in chain {
            sums = from_fn(|input| sums[input] + quad[input]);
            magnitudes = from_fn(|input| magnitudes[input] + quad[input].abs());
        }
        // Twice the sum of the positive ones or of the negative ones, whichever is larger.
        let twice =
            |at: usize| magnitudes[at] + magnitudes[at + 1] + (sums[at] + sums[at + 1]).abs();
        max_bits = max_bits.max(magnitude_bits(twice(0))).max(magnitude_bits(twice(2)));
    }
    // Rounding may add a half to each.
    f32::from_bits(max_bits) * (0.5 / (max_chain_sum - CHAIN as f32))
}

impl<const QUADS: usize> Block<QUADS> {
    #[cfg(test)]
    pub fn values(self) -> impl Iterator<Item = f32> {
        self.codes.into_iter().flatten().map(move |code| f32::from(code) * self.scale)
    }

    #[inline(always)]
    fn of(values: &[[f32; 4]; QUADS], least_scale: f32, zero: f32) -> Self {
        let values = values.as_flattened();
        let largest = f32::from_bits(
            values.iter().map(|&x| magnitude_bits(x)).fold(magnitude_bits(1e-30), u32::max),
        );
        let scale = f32::from_bits(
            magnitude_bits(largest * (1.0 / 127.0)).max(magnitude_bits(least_scale)),
        );
        let mut codes = [[0; 4]; QUADS];
        let mut total = 0i32;
        let inverse = 1.0 / scale;
        for (code, value) in codes.as_flattened_mut().iter_mut().zip(values) {
            *code = (value * inverse + ROUND).to_bits() as i8;
            total += i32::from(*code);
        }
        Self { codes, scale, offset: -zero * scale * total as f32 }
    }
}
