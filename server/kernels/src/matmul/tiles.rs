//! The matmul with weights in panels.
//!
//! One block of a panel's weights stays in the L1 cache while all tokens stream past it. A *tile* is
//! the sums of a few tokens and one or two panels, which stay in registers for that block.
#![allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use super::{BLOCK_INPUTS, Block, Blocks, CACHE_LINE, Panels, Prefetcher};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Element, Isa, View};
use std::mem::MaybeUninit;

/// The sums of this many tokens stay in the L1 cache beside a block of weights.
pub const MAX_ROWS: usize = 128;
/// The vectors of each panel in one pass of the inner loop.
const UNROLL: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum WriteMode {
    Replace,
    Add,
}

/// Computes `out = x · Wᵀ` or `out += x · Wᵀ`.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn multiply<T: Element, const N: usize>(
    isa: Isa,
    x: Blocks<T, N>,
    panels: Panels<T>,
    out: View<f32>,
    write: WriteMode,
    prefetcher: Prefetcher,
) {
    let [count, length] = Panels::<T>::plain_shape(out.columns, x.inputs);
    assert!(
        x.num_tokens() == out.rows && x.inputs > 0 && (N == BLOCK_INPUTS || !panels.has_scales)
    );
    assert!(count <= panels.view.rows);
    assert!(length + x.view.rows * panels.scale_elements() <= panels.view.columns);
    for first in (0..out.rows).step_by(MAX_ROWS) {
        let rows = first..out.rows.min(first + MAX_ROWS);
        let matmul =
            Matmul { x: x.take_rows(rows.clone()), panels, out: out.take_rows(rows), write };
        // SAFETY: the shapes agree, and `run` checks the instruction set.
        with_simd!(dot: isa, S, S::run(isa, #[inline(always)] || unsafe { matmul.run::<S>(prefetcher) }));
    }
}

struct Matmul<T, const N: usize> {
    x: Blocks<T, N>,
    panels: Panels<T>,
    out: View<f32>,
    write: WriteMode,
}

/// Where the sums of consecutive tokens are kept between blocks.
#[derive(Clone, Copy)]
struct Rows {
    first: *mut f32,
    stride: usize,
}

/// Holds the sums until the last block, because the rows of `out` often share their cache sets.
#[repr(align(64))]
struct Sums([MaybeUninit<f32>; MAX_ROWS * 2 * LANES]);

impl<T: Element, const N: usize> Matmul<T, N> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, mut prefetcher: Prefetcher) {
        let count = self.out.columns.div_ceil(LANES);
        let mut sums = Sums([MaybeUninit::uninit(); _]);
        let mut panel = 0;
        // SAFETY: the caller's promise.
        unsafe {
            while S::TILE_PANELS == 2 && panel + 2 <= count {
                self.sum_panels::<S, 2>(panel, &mut sums, &mut prefetcher);
                panel += 2;
            }
            while panel < count {
                self.sum_panels::<S, 1>(panel, &mut sums, &mut prefetcher);
                panel += 1;
            }
        }
    }

    /// Writes all tokens' outputs of `PANELS` panels, from `panel` on.
    #[inline(always)]
    unsafe fn sum_panels<S: Simd, const PANELS: usize>(
        &self,
        panel: usize,
        sums: &mut Sums,
        prefetcher: &mut Prefetcher,
    ) {
        let rows = self.out.rows;
        let width = (self.out.columns - panel * LANES).min(PANELS * LANES);
        let out = Rows {
            first: self.out.pointer(0).wrapping_add(panel * LANES),
            stride: self.out.stride,
        };
        let buffer = Rows { first: sums.0.as_mut_ptr().cast(), stride: PANELS * LANES };
        // The last panel may reach beyond `out`, and is then summed in the buffer alone.
        let is_whole = width == PANELS * LANES;
        let result = if is_whole { out } else { buffer };
        let mut addend = (self.write == WriteMode::Add).then_some(result);
        // SAFETY: `multiply` has checked the shapes, and the buffer has room for `MAX_ROWS`.
        unsafe {
            if !is_whole && addend.is_some() {
                buffer.first.write_bytes(0, rows * buffer.stride);
                copy(out, buffer, rows, width);
            }
            let strips = rows.div_ceil(S::TILE_ROWS);
            let mut weights = self.panels.view.pointer(panel).cast_const();
            for index in 0..self.x.view.rows {
                let is_last = index + 1 == self.x.view.rows;
                let scales = self.panels.has_scales.then_some(weights);
                if scales.is_some() {
                    (0..PANELS).for_each(|_| prefetcher.advance(CACHE_LINE));
                }
                weights = weights.add(self.panels.scale_elements());
                let mut tile = Tile::<T, N, PANELS> {
                    x: self.x.view.pointer(index),
                    lanes: (self.x.inputs - index * N).min(N).div_ceil(T::PER_LANE),
                    weights,
                    scales,
                    panel_stride: self.panels.view.stride,
                    addend,
                    to: if is_last { result } else { buffer },
                    prefetcher: *prefetcher,
                    pace: PACES[strips],
                };
                tile.sum_strips::<S>(rows, strips);
                prefetcher.0 = prefetcher.0.wrapping_add(tile.lanes * PANELS * CACHE_LINE);
                weights = weights.wrapping_add(N * LANES);
                addend = Some(buffer);
            }
            if !is_whole {
                copy(buffer, out, rows, width);
            }
        }
    }
}

/// For each number of strips, the bytes that each prefetches for a vector of weights that it reads.
const PACES: [u8; MAX_ROWS + 1] = {
    let mut paces = [0; MAX_ROWS + 1];
    let mut strips = 1;
    while strips <= MAX_ROWS {
        paces[strips] = CACHE_LINE.div_ceil(strips) as u8;
        strips += 1;
    }
    paces
};

#[inline(never)]
unsafe fn copy(from: Rows, to: Rows, rows: usize, width: usize) {
    for row in 0..rows {
        // SAFETY: both have these rows and columns.
        unsafe { from.first.add(row * from.stride).copy_to(to.first.add(row * to.stride), width) };
    }
}

/// One block of weights, and the tokens that are multiplied by it next.
struct Tile<T, const N: usize, const PANELS: usize> {
    x: *const Block<T, N>,
    /// The vectors that the block has in each panel.
    lanes: usize,
    weights: *const T,
    scales: Option<*const T>,
    panel_stride: usize,
    addend: Option<Rows>,
    to: Rows,
    prefetcher: Prefetcher,
    pace: u8,
}

impl<T: Element, const N: usize, const PANELS: usize> Tile<T, N, PANELS> {
    /// Takes all rows through the block, in *strips* of about equal height.
    #[inline(always)]
    unsafe fn sum_strips<S: Simd>(&mut self, mut rows: usize, strips: usize) {
        for strips_after in (0..strips).rev() {
            // Strips have one row less than a whole tile as soon as the rest allows it.
            let shorter = S::TILE_ROWS - 1;
            let height = if rows > shorter * (strips_after + 1) {
                S::TILE_ROWS
            } else {
                rows.div_ceil(strips_after + 1)
            };
            rows -= height;
            macro_rules! by_height {
                ($($rows:literal)+) => {
                    match height {
                        // SAFETY: the caller's promise.
                        $($rows if const { $rows <= S::TILE_ROWS } => unsafe { self.sum::<S, $rows>() },)+
                        _ => unreachable!("no instruction set has taller tiles"),
                    }
                };
            }
            by_height!(1 2 3 4 5 6 7 8);
        }
    }

    /// Adds the block's products for the next `ROWS` tokens.
    #[inline(always)]
    unsafe fn sum<S: Simd, const ROWS: usize>(&mut self) {
        // SAFETY: the block has `lanes` vectors in each panel, and the rows have room for the tile.
        unsafe {
            let mut sums = [[S::zero(); PANELS]; ROWS];
            let pace = usize::from(self.pace);
            let mut x = self.x.cast::<T>();
            let mut weights = self.weights;
            for _ in 0..self.lanes / UNROLL {
                for _ in 0..PANELS {
                    if pace * UNROLL <= CACHE_LINE {
                        self.prefetcher.advance(pace * UNROLL);
                    } else {
                        (0..UNROLL).for_each(|_| self.prefetcher.advance(pace));
                    }
                }
                for _ in 0..UNROLL {
                    self.add_lane::<S, ROWS>(&mut sums, &mut x, &mut weights);
                }
            }
            for _ in 0..self.lanes % UNROLL {
                (0..PANELS).for_each(|_| self.prefetcher.advance(pace));
                self.add_lane::<S, ROWS>(&mut sums, &mut x, &mut weights);
            }

            for panel in 0..PANELS {
                let scales = match self.scales {
                    Some(scales) => S::load(scales.add(panel * self.panel_stride).cast()),
                    None => S::splat(1.0),
                };
                for row in 0..ROWS {
                    let at = |rows: Rows| rows.first.add(row * rows.stride + panel * LANES);
                    let addend = match self.addend {
                        Some(addend) => S::load(at(addend)),
                        None => S::zero(),
                    };
                    let total = if T::IS_FIXED_POINT {
                        let scales = S::mul(scales, S::splat((*self.x.add(row)).scale));
                        S::mul_add(S::convert(sums[row][panel]), scales, addend)
                    } else {
                        S::add(sums[row][panel], addend)
                    };
                    S::store(total, at(self.to));
                }
            }
        }
        self.x = self.x.wrapping_add(ROWS);
        for rows in self.addend.iter_mut().chain([&mut self.to]) {
            rows.first = rows.first.wrapping_add(ROWS * rows.stride);
        }
    }

    /// Adds the products of one vector of each panel, and moves on to the next.
    #[inline(always)]
    unsafe fn add_lane<S: Simd, const ROWS: usize>(
        &self,
        sums: &mut [[S::Vector; PANELS]; ROWS],
        x: &mut *const T,
        weights: &mut *const T,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut vectors = [S::zero(); PANELS];
            for panel in 0..PANELS {
                vectors[panel] = S::load_factors(weights.add(panel * self.panel_stride));
            }
            for row in 0..ROWS {
                let factors = S::splat_factors(x.byte_add(row * size_of::<Block<T, N>>()));
                for panel in 0..PANELS {
                    sums[row][panel] = S::dot::<T>(sums[row][panel], factors, vectors[panel]);
                }
            }
            *x = x.add(T::PER_LANE);
            *weights = weights.add(LANES * T::PER_LANE);
        }
    }
}
