//! The matmul with weights in panels.
//!
//! One block of a panel's weights stays in the L1 cache while all tokens stream past it, a
//! [`Tile`] at a time.

use super::tile::{Rows, Tile, UNROLL};
use super::{BLOCK_INPUTS, Backlog, Blocks, CACHE_LINE, Panels, Prefetcher};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Element, Isa, View};
use std::mem::MaybeUninit;

/// The sums of this many tokens stay in the L1 cache beside a block of weights.
pub const MAX_ROWS: usize = 128;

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
    backlog: Backlog,
) {
    let [count, length] = Panels::<T>::plain_shape(out.columns, x.inputs);
    assert!(x.num_tokens() == out.rows && x.inputs > 0);
    assert!(count <= panels.view.rows && (N == BLOCK_INPUTS || !panels.has_scales));
    assert!(length + x.view.rows * panels.scale_elements() <= panels.view.columns);
    for first in (0..out.rows).step_by(MAX_ROWS) {
        let rows = first..out.rows.min(first + MAX_ROWS);
        let x = x.take_rows(rows.clone());
        let matmul = Matmul { x, panels, out: out.take_rows(rows), write, prefetcher, backlog };
        // SAFETY: the shapes agree, and `run` checks the instruction set.
        with_simd!(dot: isa, S, S::run(isa, #[inline(always)] || unsafe { matmul.run::<S>() }));
    }
}

struct Matmul<'a, T, const N: usize> {
    x: Blocks<T, N>,
    panels: Panels<T>,
    out: View<f32>,
    write: WriteMode,
    prefetcher: Prefetcher,
    backlog: Backlog<'a>,
}

/// Holds the sums until the last block, because the rows of `out` often share their cache sets.
#[repr(align(64))]
struct Sums([MaybeUninit<f32>; MAX_ROWS * 2 * LANES]);

/// How the tokens are divided into *strips* of about equal height, each of which is a tile's rows.
#[derive(Clone, Copy)]
struct Strips {
    count: usize,
    /// The height of the shorter ones.
    height: usize,
    num_taller: usize,
    /// The bytes that a strip prefetches for each vector of weights that it reads.
    pace: usize,
    /// The bytes of the backlog that it prefetches for each [`UNROLL`] of them.
    backlog_pace: usize,
}

impl<T: Element, const N: usize> Matmul<'_, T, N> {
    #[inline(always)]
    unsafe fn run<S: Simd>(mut self) {
        let num_panels = self.out.columns.div_ceil(LANES);
        let count = self.out.rows.div_ceil(S::TILE_ROWS);
        let passes = count * num_panels * self.x.inputs.div_ceil(UNROLL * T::PER_LANE);
        let strips = Strips {
            count,
            height: self.out.rows / count,
            num_taller: self.out.rows % count,
            pace: CACHE_LINE.div_ceil(count),
            backlog_pace: self.backlog.bytes.div_ceil(passes).min(CACHE_LINE),
        };
        let mut sums = Sums([MaybeUninit::uninit(); _]);
        let mut panel = 0;
        // SAFETY: the caller's promise.
        unsafe {
            while S::TILE_PANELS == 2 && panel + 2 <= num_panels {
                self.sum_panels::<S, 2>(panel, strips, &mut sums);
                panel += 2;
            }
            while panel < num_panels {
                self.sum_panels::<S, 1>(panel, strips, &mut sums);
                panel += 1;
            }
        }
    }

    /// Writes all tokens' outputs of `PANELS` panels, from `panel` on.
    #[inline(always)]
    unsafe fn sum_panels<S: Simd, const PANELS: usize>(
        &mut self,
        panel: usize,
        strips: Strips,
        sums: &mut Sums,
    ) {
        let rows = self.out.rows;
        let width = (self.out.columns - panel * LANES).min(PANELS * LANES);
        let first = self.out.pointer(0).wrapping_add(panel * LANES);
        let out = Rows { first, stride: self.out.stride };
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
            let mut weights = self.panels.view.pointer(panel).cast_const();
            for index in 0..self.x.view.rows {
                let is_last = index + 1 == self.x.view.rows;
                let scales = self.panels.has_scales.then_some(weights);
                if scales.is_some() {
                    (0..PANELS).for_each(|_| self.prefetcher.advance(CACHE_LINE));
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
                    prefetcher: self.prefetcher,
                    pace: strips.pace,
                    backlog_pace: strips.backlog_pace,
                };
                for strip in 0..strips.count {
                    let height = strips.height + usize::from(strip < strips.num_taller);
                    tile.sum_rows::<S>(height, &mut self.backlog.prefetcher);
                    self.backlog.follow_ranges();
                }
                self.prefetcher = self.prefetcher.skip(tile.lanes * PANELS * CACHE_LINE);
                weights = weights.wrapping_add(N * LANES);
                addend = Some(buffer);
            }
            if !is_whole {
                copy(buffer, out, rows, width);
            }
        }
    }
}

#[inline(never)]
unsafe fn copy(from: Rows, to: Rows, rows: usize, width: usize) {
    for row in 0..rows {
        // SAFETY: both have these rows and columns.
        unsafe { from.first.add(row * from.stride).copy_to(to.first.add(row * to.stride), width) };
    }
}
