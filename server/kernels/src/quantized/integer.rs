//! The integer matmul.
//!
//! Each token's activations are quantised to 8 bits in small *blocks*, so that neither an outlier
//! nor another token costs much precision. A block of weights is unpacked into registers once, and
//! is then multiplied by every row. A *quad* is four consecutive inputs.
//!
//! Without VNNI, adjacent products are summed in 16 bits, so the activations are scaled such that
//! no such sum can overflow.
#![allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use super::levels::Levels;
use super::{PANEL, QuantizedMatrix, WORD_ROW_BYTES};
use crate::element::ROUND;
use crate::matmul::{CACHE_LINE, Prefetcher};
use crate::simd::{Integers, vectorized, with_integers};
use crate::{Isa, View};
use std::array::from_fn;
use std::mem::MaybeUninit;
use std::ops::Range;

/// The sums of this many rows stay in the L1 cache.
pub const MAX_ROWS: usize = 128;

/// `4 · QUADS` activations of one token.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Block<const QUADS: usize> {
    codes: [[i8; 4]; QUADS],
    scale: f32,
    /// What a zero point adds to a dot product: for the weights' fixed zero point, or for a zero
    /// point of 1 if each group has its own.
    offset: f32,
}

impl QuantizedMatrix {
    /// Returns the number of quads in a block of activations, if there is an integer matmul.
    pub(crate) fn block_quads(&self) -> Option<usize> {
        let is_large = self.layout.group_size.is_multiple_of(32) && !self.layout.small_blocks;
        self.levels.map(|_| if is_large { 8 } else { 4 })
    }

    fn levels(&self) -> &Levels {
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
    let zero = if weights.layout.has_zeros { 1.0 } else { levels.zero };
    let max_chain_sum = levels.max_chain_sum();
    let bits = weights.layout.bits;
    vectorized!(
        isa,
        for token in 0..x.rows {
            for block in blocks.clone() {
                let mut copy = [[0.0; 4]; QUADS];
                let start = block * 4 * QUADS;
                let values = weights.gather(expert, x.row(token), start, copy.as_flattened_mut());
                let quads: &[[f32; 4]; QUADS] = values.as_chunks().0.try_into().expect("a block");
                let safe = match bits {
                    8 => safe_scale::<1, QUADS>(quads, max_chain_sum),
                    _ => safe_scale::<QUADS, QUADS>(quads, max_chain_sum),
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

/// Returns the least scale at which no chain of [`Integers::dot_bytes`] can overflow, whatever the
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

/// Computes `out = x · Wᵀ` for the outputs from panel `first` on, with `x` from [`quantize`].
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn multiply<const QUADS: usize>(
    isa: Isa,
    x: View<Block<QUADS>>,
    weights: &QuantizedMatrix,
    first: usize,
    out: View<f32>,
) {
    assert!(weights.block_quads() == Some(QUADS) && x.rows * 4 * QUADS == weights.positions());
    assert!(x.columns == out.rows && (1..=MAX_ROWS).contains(&out.rows));
    for (panel, column) in (first..).zip((0..out.columns).step_by(PANEL)) {
        let out = out.take_columns(column..out.columns.min(column + PANEL));
        macro_rules! with_constants {
            ($($pattern:pat => $chain:literal $zeros:literal),+) => {
                with_integers!(isa, S, match (weights.layout.bits, weights.layout.has_zeros) {
                    // SAFETY: the shapes agree, and `run` checks the instruction set.
                    $($pattern => S::run(isa, #[inline(always)] || unsafe {
                        sum_panel::<S, QUADS, $chain, $zeros>(x, weights, panel, out)
                    }),)+
                })
            };
        }
        with_constants!(
            (4, false) => 8 false,
            (4, true) => 8 true,
            (_, false) => 1 false,
            (_, true) => 1 true
        );
    }
}

#[repr(align(64))]
struct Sums([f32; PANEL]);

#[inline(always)]
unsafe fn sum_panel<S: Integers, const QUADS: usize, const CHAIN: usize, const ZEROS: bool>(
    x: View<Block<QUADS>>,
    weights: &QuantizedMatrix,
    panel: usize,
    out: View<f32>,
) {
    let layout = &weights.layout;
    let levels = weights.levels();
    let rows = out.rows;
    let mut sums = [const { MaybeUninit::<Sums>::uninit() }; MAX_ROWS];
    sums[..rows].iter_mut().for_each(|sums| _ = sums.write(Sums([0.0; PANEL])));
    // SAFETY: these rows have just been written.
    let sums = unsafe { sums[..rows].assume_init_mut() };

    let group_blocks = layout.group_size / (4 * QUADS);
    let code_bytes = QUADS * WORD_ROW_BYTES * layout.bits / 8;
    // Prefetches are spread over the rows, and come in a burst only if those are too few.
    let bytes = layout.group_bytes().div_ceil(group_blocks);
    let turns = rows * PANEL / S::LANES;
    let pace = bytes.div_ceil(turns).min(CACHE_LINE);
    let burst = bytes.saturating_sub(pace * turns).div_ceil(CACHE_LINE);
    for index in 0..x.rows / group_blocks {
        let group = weights.group(panel, index);
        let scales = group.scales();
        let zeros = if ZEROS { group.zeros() } else { [0.0; PANEL] };
        let mut prefetcher = Prefetcher::beyond(group.bytes);
        for block in 0..group_blocks {
            let codes = group.codes()[block * code_bytes..][..code_bytes].as_ptr();
            let x = x.row(index * group_blocks + block);
            (0..burst).for_each(|_| prefetcher.advance(CACHE_LINE));
            for first in (0..PANEL).step_by(S::COLUMNS * S::LANES) {
                let lane = |column: usize| first + column % S::COLUMNS * S::LANES;
                // SAFETY: every register lies within the panel's outputs and the block's codes.
                unsafe {
                    let mut unpacked = [[S::load_bytes(codes); QUADS]; 2];
                    let mut vectors = [[S::splat(0.0); 2]; 2];
                    for column in 0..S::COLUMNS {
                        let lane = lane(column);
                        let into = &mut unpacked[column];
                        unpack::<S, QUADS>(codes.add(4 * lane), layout.bits, &levels.table, into);
                        vectors[column] = [S::load(&scales[lane]), S::load(&zeros[lane])];
                    }
                    for (x, Sums(sums)) in x.iter().zip(&mut *sums) {
                        let scale = S::splat(x.scale);
                        let offset = S::splat(x.offset);
                        for column in 0..S::COLUMNS {
                            prefetcher.advance(pace);
                            let [scales, zeros] = vectors[column];
                            let dots = S::dot_bytes::<CHAIN, QUADS>(&unpacked[column], &x.codes);
                            let offsets = if ZEROS { S::mul(zeros, offset) } else { offset };
                            let terms = S::mul_add(dots, scale, offsets);
                            let sums = sums.as_mut_ptr().add(lane(column));
                            S::store(S::mul_add(terms, scales, S::load(sums)), sums);
                        }
                    }
                }
            }
        }
    }

    let divisors = weights.divisors(panel);
    let factors: [f32; PANEL] = from_fn(|lane| levels.unit / divisors[lane]);
    for (row, Sums(sums)) in sums.iter().enumerate() {
        let products: [f32; PANEL] = from_fn(|lane| sums[lane] * factors[lane]);
        // SAFETY: the caller of `multiply` has `out` to itself.
        let out = unsafe { out.row_mut(row) };
        match out.as_mut_array() {
            Some(out) => *out = products,
            None => out.copy_from_slice(&products[..out.len()]),
        }
    }
}

/// Unpacks the levels of one register of outputs, for each quad of a block.
#[inline(always)]
unsafe fn unpack<S: Integers, const QUADS: usize>(
    codes: *const u8,
    bits: usize,
    table: &Option<[u8; 16]>,
    levels: &mut [S::Bytes; QUADS],
) {
    // SAFETY: the block has `QUADS · bits / 8` rows of words.
    unsafe {
        if bits == 8 {
            for quad in 0..QUADS {
                levels[quad] = S::load_bytes(codes.add(quad * WORD_ROW_BYTES));
            }
            return;
        }
        for word in 0..QUADS / 2 {
            [levels[2 * word], levels[2 * word + 1]] =
                S::nibbles(S::load_bytes(codes.add(word * WORD_ROW_BYTES)));
        }
        if let Some(table) = table {
            for quad in 0..QUADS {
                levels[quad] = S::look_up(table, levels[quad]);
            }
        }
    }
}
