//! The integer matmul.
//!
//! All tokens pass through one block of a panel's weights before the next is read. A *tile* is the
//! sums of a few tokens and two registers of outputs. Codes of fewer than 8 bits are unpacked once
//! for all tiles.
#![allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use super::activations::Block;
use super::{PANEL, QuantizedMatrix, WORD_ROW_BYTES};
use crate::matmul::{Backlog, CACHE_LINE, MAX_ROWS, Prefetcher};
use crate::simd::{Integers, with_integers};
use crate::{Isa, View};
use std::array::from_fn;
use std::mem::MaybeUninit;

const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 2;

/// Computes `out = x · Wᵀ` for the outputs from panel `first` on. `x` has a row for each block, and
/// a column for each token.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn multiply<const QUADS: usize>(
    isa: Isa,
    x: View<Block<QUADS>>,
    weights: &QuantizedMatrix,
    first: usize,
    out: View<f32>,
    mut backlog: Backlog,
) {
    assert!(weights.block_quads() == Some(QUADS) && x.rows * 4 * QUADS == weights.positions());
    assert!(x.columns == out.rows && (1..=MAX_ROWS).contains(&out.rows));
    backlog.bytes = backlog.bytes.div_ceil(out.columns.div_ceil(PANEL));
    for (panel, column) in (first..).zip((0..out.columns).step_by(PANEL)) {
        let out = out.take_columns(column..out.columns.min(column + PANEL));
        macro_rules! with_constants {
            ($($pattern:pat => $wide:literal $offsets:literal),+) => {
                with_integers!(isa, S, match (weights.levels().are_wide(), weights.layout.has_offsets()) {
                    // SAFETY: the shapes agree, and `run` checks the instruction set.
                    $($pattern => S::run(isa, #[inline(always)] || unsafe {
                        sum_panel::<S, QUADS, $wide, $offsets>(x, weights, panel, out, &mut backlog)
                    }),)+
                })
            };
        }
        with_constants!(
            (false, false) => false false,
            (false, true) => false true,
            (true, false) => true false,
            (true, true) => true true
        );
    }
}

#[repr(align(64))]
struct Sums([f32; PANEL]);

/// A block's levels, with a byte for each weight, as 8-bit codes are stored.
#[repr(align(64))]
struct Unpacked<const QUADS: usize>([[MaybeUninit<u8>; WORD_ROW_BYTES]; QUADS]);

#[inline(always)]
unsafe fn sum_panel<S: Integers, const QUADS: usize, const WIDE: bool, const OFFSETS: bool>(
    x: View<Block<QUADS>>,
    weights: &QuantizedMatrix,
    panel: usize,
    out: View<f32>,
    backlog: &mut Backlog,
) {
    let layout = &weights.layout;
    let levels = weights.levels();
    let rows = out.rows;
    let mut sums = [const { MaybeUninit::<Sums>::uninit() }; MAX_ROWS];
    sums[..rows].iter_mut().for_each(|sums| _ = sums.write(Sums([0.0; PANEL])));
    // SAFETY: these rows have just been written.
    let sums = unsafe { sums[..rows].assume_init_mut() };
    let mut unpacked = Unpacked::<QUADS>([[MaybeUninit::uninit(); _]; _]);

    let group_blocks = layout.group_size / (4 * QUADS);
    let code_bytes = QUADS * WORD_ROW_BYTES * layout.low_bits() / 8;
    // Each tile prefetches its share of a block.
    let tiles = rows.div_ceil(TILE_ROWS) * PANEL / (TILE_COLUMNS * S::LANES);
    let pace = Pace::of(layout.group_bytes().div_ceil(group_blocks * tiles));
    let backlog_pace = Pace::of(backlog.bytes.div_ceil(x.rows * tiles));
    Pace::of(weights.header_bytes).advance(&mut Prefetcher::beyond(weights.panels.row(panel)));
    for index in 0..x.rows / group_blocks {
        let group = weights.group(panel, index);
        let (low_words, high_words) = group.codes();
        let scales = group.scales();
        let mut tiles = Tiles::<WIDE, OFFSETS> {
            scales: &scales,
            offsets: &if OFFSETS { group.offsets(&scales) } else { [0.0; PANEL] },
            prefetcher: Prefetcher::beyond(group.bytes),
            pace,
            backlog: backlog.prefetcher,
            backlog_pace,
        };
        for block in 0..group_blocks {
            let codes = low_words[block * code_bytes..][..code_bytes].as_ptr();
            let x = x.row(index * group_blocks + block);
            // The constants rule out the sources that this copy of the function never has.
            let source = match &levels.table {
                Some(table) if !OFFSETS => Source::Table(codes, table),
                _ if WIDE => Source::Bytes(codes),
                _ if high_words.is_empty() => Source::Nibbles(codes),
                _ => {
                    let high = &high_words[block * WORD_ROW_BYTES..][..WORD_ROW_BYTES];
                    Source::Split(codes, high.as_ptr())
                }
            };
            // SAFETY: every register lies within the panel's outputs and the block's codes.
            unsafe { tiles.sum_block::<S, QUADS>(x, source, &mut unpacked, sums) };
        }
        backlog.prefetcher = tiles.backlog;
        backlog.follow_ranges();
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

/// Where a block's levels come from. Each use names its variant, so the match costs nothing.
#[derive(Clone, Copy)]
enum Source<'a> {
    Bytes(*const u8),
    Nibbles(*const u8),
    Table(*const u8, &'a [u8; 16]),
    /// The codes' low nibbles, and the one row of words with their high bits.
    Split(*const u8, *const u8),
}

impl Source<'_> {
    /// Returns the levels of a quad, for the register of outputs that starts at `lane`.
    #[inline(always)]
    unsafe fn load<S: Integers, const QUADS: usize>(self, quad: usize, lane: usize) -> S::Bytes {
        // SAFETY: the caller names a quad and a register within the block.
        unsafe {
            let packed_offset = quad / 2 * WORD_ROW_BYTES + 4 * lane;
            match self {
                Self::Bytes(levels) => S::load_bytes(levels.add(quad * WORD_ROW_BYTES + 4 * lane)),
                Self::Nibbles(codes) => {
                    S::nibbles(S::load_bytes(codes.add(packed_offset)))[quad % 2]
                }
                Self::Table(codes, table) => {
                    S::look_up(table, S::nibbles(S::load_bytes(codes.add(packed_offset)))[quad % 2])
                }
                Self::Split(codes, high) => {
                    let high_bits = 8 / QUADS;
                    let low = S::nibbles(S::load_bytes(codes.add(packed_offset)))[quad % 2];
                    let high = S::load_bytes(high.add(4 * lane));
                    let shift = 4 - (quad * high_bits) as i32;
                    S::add_bits(low, high, shift, ((1 << high_bits) - 1) << 4)
                }
            }
        }
    }
}

impl<const QUADS: usize> Unpacked<QUADS> {
    #[inline(always)]
    unsafe fn fill<S: Integers>(&mut self, source: Source) {
        for register in 0..PANEL / S::LANES {
            let lane = register * S::LANES;
            for word in 0..QUADS / 2 {
                // Both are read before either is stored, so that they share one load.
                // SAFETY: they lie within the block.
                let pair = unsafe {
                    [
                        source.load::<S, QUADS>(2 * word, lane),
                        source.load::<S, QUADS>(2 * word + 1, lane),
                    ]
                };
                for half in 0..2 {
                    let to = self.0[2 * word + half][4 * lane..].as_mut_ptr();
                    // SAFETY: the row has a register's bytes from there on.
                    unsafe { to.cast::<S::Bytes>().write_unaligned(pair[half]) };
                }
            }
        }
    }
}

/// What all tiles of one group share.
struct Tiles<'a, const WIDE: bool, const OFFSETS: bool> {
    scales: &'a [f32; PANEL],
    offsets: &'a [f32; PANEL],
    prefetcher: Prefetcher,
    pace: Pace,
    backlog: Prefetcher,
    backlog_pace: Pace,
}

/// How a tile prefetches a number of bytes.
#[derive(Clone, Copy)]
struct Pace {
    count: usize,
    step: usize,
}

impl Pace {
    #[inline(always)]
    fn of(bytes: usize) -> Self {
        let count = bytes.div_ceil(CACHE_LINE);
        Self { count, step: bytes.div_ceil(count.max(1)) }
    }

    #[inline(always)]
    fn advance(self, prefetcher: &mut Prefetcher) {
        (0..self.count).for_each(|_| prefetcher.advance(self.step));
    }
}

impl<const WIDE: bool, const OFFSETS: bool> Tiles<'_, WIDE, OFFSETS> {
    /// Adds all tokens' products with a block.
    #[inline(always)]
    unsafe fn sum_block<S: Integers, const QUADS: usize>(
        &mut self,
        x: &[Block<QUADS>],
        source: Source,
        unpacked: &mut Unpacked<QUADS>,
        sums: &mut [Sums],
    ) {
        use Source::{Bytes, Nibbles, Split, Table};
        // SAFETY: the caller names a block.
        unsafe {
            match (source, x.len()) {
                // So few tokens would not repay storing the levels.
                (Nibbles(codes), 1) => return self.sum::<S, QUADS, 1>(x, Nibbles(codes), sums),
                (Nibbles(codes), 2) => return self.sum::<S, QUADS, 2>(x, Nibbles(codes), sums),
                (Table(codes, table), 1) => {
                    return self.sum::<S, QUADS, 1>(x, Table(codes, table), sums);
                }
                (Split(codes, high), 1) => {
                    return self.sum::<S, QUADS, 1>(x, Split(codes, high), sums);
                }
                (Nibbles(codes), _) => unpacked.fill::<S>(Nibbles(codes)),
                (Table(codes, table), _) => unpacked.fill::<S>(Table(codes, table)),
                (Split(codes, high), _) => unpacked.fill::<S>(Split(codes, high)),
                (Bytes(_), _) => {}
            }
            let levels = if let Bytes(codes) = source { codes } else { unpacked.0.as_ptr().cast() };
            self.sum_rows::<S, QUADS>(x, levels, sums);
        }
    }

    /// Adds all tokens' products with a block of `levels`, which has a byte for each weight.
    #[inline(always)]
    unsafe fn sum_rows<S: Integers, const QUADS: usize>(
        &mut self,
        x: &[Block<QUADS>],
        levels: *const u8,
        sums: &mut [Sums],
    ) {
        for (x, sums) in x.chunks(TILE_ROWS).zip(sums.chunks_mut(TILE_ROWS)) {
            // Or the compiler would load all levels before the loop, and spill them.
            let source = Source::Bytes(opaque(levels));
            // SAFETY: the block has a row of words for each quad.
            unsafe {
                match x.len() {
                    TILE_ROWS => self.sum::<S, QUADS, TILE_ROWS>(x, source, sums),
                    3 => self.sum::<S, QUADS, 3>(x, source, sums),
                    2 => self.sum::<S, QUADS, 2>(x, source, sums),
                    _ => self.sum::<S, QUADS, 1>(x, source, sums),
                }
            }
        }
    }

    /// Adds the products of `ROWS` tokens with a block.
    #[inline(always)]
    unsafe fn sum<S: Integers, const QUADS: usize, const ROWS: usize>(
        &mut self,
        x: &[Block<QUADS>],
        source: Source,
        sums: &mut [Sums],
    ) {
        let sums = &mut sums[..ROWS];
        for first in (0..PANEL).step_by(TILE_COLUMNS * S::LANES) {
            self.pace.advance(&mut self.prefetcher);
            self.backlog_pace.advance(&mut self.backlog);
            // SAFETY: `x` has these rows, and every register lies within the panel's outputs.
            unsafe {
                let x = &*opaque(x[..ROWS].as_ptr()).cast::<[Block<QUADS>; ROWS]>();
                let mut dots = [[S::zero_sums(); TILE_COLUMNS]; ROWS];
                // The compiler would not unroll a loop with this large a body.
                macro_rules! add_quads {
                    ($($quad:literal)+) => {
                        $(if $quad < QUADS {
                            Self::add_quad::<S, QUADS, ROWS>(&mut dots, x, source, $quad, first);
                        })+
                    };
                }
                add_quads!(0 1 2 3 4 5 6 7);
                for row in 0..ROWS {
                    let scale = S::splat(x[row].scale);
                    let offset = S::splat(x[row].offset);
                    for column in 0..TILE_COLUMNS {
                        let lane = first + column * S::LANES;
                        let dots = S::finish::<WIDE>(dots[row][column], &x[row].codes);
                        let scales = S::load(self.scales.as_ptr().add(lane));
                        let sums = sums[row].0.as_mut_ptr().add(lane);
                        let total = if OFFSETS {
                            let offsets = S::load(self.offsets.as_ptr().add(lane));
                            let earlier = S::mul_add(offsets, offset, S::load(sums));
                            S::mul_add(S::mul(dots, scale), scales, earlier)
                        } else {
                            S::mul_add(S::mul_add(dots, scale, offset), scales, S::load(sums))
                        };
                        S::store(total, sums);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add_quad<S: Integers, const QUADS: usize, const ROWS: usize>(
        dots: &mut [[S::Sums; TILE_COLUMNS]; ROWS],
        x: &[Block<QUADS>; ROWS],
        source: Source,
        quad: usize,
        first_lane: usize,
    ) {
        // SAFETY: the caller names a quad and two registers within the block.
        unsafe {
            let weights = [
                source.load::<S, QUADS>(quad, first_lane),
                source.load::<S, QUADS>(quad, first_lane + S::LANES),
            ];
            for row in 0..ROWS {
                let x = S::splat_quad(&x[row].codes[quad]);
                for column in 0..TILE_COLUMNS {
                    dots[row][column] = S::dot_bytes::<WIDE>(dots[row][column], weights[column], x);
                }
            }
        }
    }
}

/// Returns the same pointer, at no cost, but the compiler cannot know that.
#[inline(always)]
fn opaque<T>(mut pointer: *const T) -> *const T {
    // SAFETY: the assembly is only a comment.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) pointer, options(readonly, nostack, preserves_flags));
    }
    pointer
}
