//! The matmul with weights in panels.
//!
//! A *strip* of rows is staged in the L1 cache, a run of inputs at a time and in the form that the
//! instruction set multiplies. *Tiles* of its outputs are then summed in registers. A single row
//! takes a wide tile, which streams several panels at once. Many rows take a tall one, which reuses
//! each weight more often.
#![allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use super::{CACHE_LINE, Prefetcher, panel_shape};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Element, Isa, View};
use std::mem::MaybeUninit;

/// The number of 32-bit operands that are staged for each row.
const DEPTH: usize = 192;

#[repr(align(64))]
struct Staged([MaybeUninit<f32>; DEPTH]);

#[derive(Clone, Copy, PartialEq)]
pub enum WriteMode {
    Replace,
    Add,
}

/// Computes `out = x · Wᵀ` or `out += x · Wᵀ`, with W in panels.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn multiply<T: Element>(
    isa: Isa,
    x: View<T>,
    panels: View<T>,
    out: View<f32>,
    write: WriteMode,
    mut prefetcher: Prefetcher,
) {
    let [count, length] = panel_shape::<T>(out.columns, x.columns);
    assert!(x.rows == out.rows && count <= panels.rows && length <= panels.columns);
    let strips = x.rows.div_ceil(with_simd!(isa, S, S::TILE_ROWS));
    // Each strip reads all the weights, and fetches its share of the next ones.
    let pace = CACHE_LINE.div_ceil(strips.max(1));
    let mut done = 0;
    for strips_left in (1..=strips).rev() {
        let rows = done..done + (x.rows - done).div_ceil(strips_left);
        done = rows.end;
        let x = x.take_rows(rows.clone());
        let out = out.take_rows(rows);
        let mut strip = Strip { x, panels, out, write, prefetcher, pace };
        macro_rules! by_height {
            ($($rows:literal)+) => {
                with_simd!(isa, S, match x.rows {
                    $($rows if const { $rows <= S::TILE_ROWS } => {
                        // SAFETY: the shapes agree, and `run` checks the instruction set.
                        S::run(isa, #[inline(always)] || unsafe { strip.compute::<S, $rows>() })
                    })+
                    _ => unreachable!("no instruction set has taller tiles"),
                })
            };
        }
        by_height!(1 2 3 4 5 6 7 8 9 10 11 12);
        prefetcher = strip.prefetcher;
    }
}

struct Strip<T> {
    x: View<T>,
    panels: View<T>,
    out: View<f32>,
    write: WriteMode,
    prefetcher: Prefetcher,
    /// The bytes to prefetch for each vector of weights.
    pace: usize,
}

impl<T: Element> Strip<T> {
    #[inline(always)]
    unsafe fn compute<S: Simd, const ROWS: usize>(&mut self) {
        let mut staged = [const { Staged([MaybeUninit::uninit(); DEPTH]) }; ROWS];
        let inputs = self.x.columns;
        let outputs = self.out.columns;
        let depth = DEPTH / S::passes::<T>() * T::PER_LANE;
        let mut start = 0;
        while start < inputs {
            let run = start..inputs.min(start + depth);
            for row in 0..ROWS {
                stage::<S, T>(&self.x.row(row)[run.clone()], &mut staged[row]);
            }
            let mut tile = Tile {
                staged: &staged,
                lanes: run.len().div_ceil(T::PER_LANE),
                weights: self.panels.pointer(0).wrapping_add(start * LANES),
                stride: self.panels.stride,
                write: if start == 0 { self.write } else { WriteMode::Add },
                prefetcher: self.prefetcher,
                pace: self.pace,
            };
            let to = self.out.pointer(0);
            let stride = self.out.stride;
            let mut column = 0;
            // SAFETY: each tile lies within the columns of `out` or of `edge`.
            unsafe {
                while const { 4 * ROWS <= S::TILE_SUMS } && outputs - column >= 4 * LANES {
                    column += tile.sum::<S, 4>(to.add(column), stride);
                }
                while const { 2 * ROWS <= S::TILE_SUMS } && outputs - column >= 2 * LANES {
                    column += tile.sum::<S, 2>(to.add(column), stride);
                }
                while outputs - column >= LANES {
                    column += tile.sum::<S, 1>(to.add(column), stride);
                }
                if column < outputs {
                    let mut edge = [[0.0; LANES]; ROWS];
                    let edge = View::new(edge.as_mut_ptr().cast(), ROWS, LANES);
                    let out = self.out.take_columns(column..outputs);
                    let copy = edge.take_columns(0..out.columns);
                    copy.copy_from(out);
                    tile.sum::<S, 1>(edge.pointer(0), LANES);
                    out.copy_from(copy);
                }
            }
            (self.prefetcher, start) = (tile.prefetcher, run.end);
        }
    }
}

#[inline(always)]
fn stage<S: Simd, T: Element>(x: &[T], Staged(factors): &mut Staged) {
    if S::passes::<T>() == T::PER_LANE {
        pad(x, factors, T::PER_LANE, T::widen);
    } else {
        // SAFETY: `T` is a plain number, and `PER_LANE` of them fill a factor.
        let elements = unsafe {
            std::slice::from_raw_parts_mut(factors.as_mut_ptr().cast(), DEPTH * T::PER_LANE)
        };
        pad(x, elements, T::PER_LANE, |element| element);
    }
}

/// Converts `from`, and pads its last lane with zero.
#[inline(always)]
fn pad<T: Copy, U: Default>(
    from: &[T],
    to: &mut [MaybeUninit<U>],
    per_lane: usize,
    convert: impl Fn(T) -> U,
) {
    to[from.len().next_multiple_of(per_lane) - 1].write(U::default());
    for (to, from) in to.iter_mut().zip(from) {
        to.write(convert(*from));
    }
}

/// The staged inputs, and the panel that they are multiplied by next.
struct Tile<'a, T, const ROWS: usize> {
    staged: &'a [Staged; ROWS],
    lanes: usize,
    weights: *const T,
    stride: usize,
    write: WriteMode,
    prefetcher: Prefetcher,
    pace: usize,
}

impl<T: Element, const ROWS: usize> Tile<'_, T, ROWS> {
    /// Writes the outputs of the next `PANELS` panels, and returns their number.
    #[inline(always)]
    unsafe fn sum<S: Simd, const PANELS: usize>(&mut self, to: *mut f32, stride: usize) -> usize {
        // SAFETY: the panels have the staged inputs, and `to` has room for the tile.
        unsafe {
            let mut sums = [[S::zero(); PANELS]; ROWS];
            if self.write == WriteMode::Add {
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        sums[row][panel] = S::load(to.add(row * stride + panel * LANES));
                    }
                }
            }
            let mut x = self.staged.as_ptr().cast::<f32>();
            let mut lane = self.weights;
            for _ in 0..self.lanes {
                for _ in 0..PANELS {
                    self.prefetcher.advance(self.pace);
                }
                for pass in 0..S::passes::<T>() {
                    let mut weights = [S::zero(); PANELS];
                    for panel in 0..PANELS {
                        weights[panel] = S::factors(lane.add(panel * self.stride), pass);
                    }
                    for row in 0..ROWS {
                        let x = S::splat(x.add(row * DEPTH));
                        for panel in 0..PANELS {
                            sums[row][panel] = S::dot::<T>(sums[row][panel], x, weights[panel]);
                        }
                    }
                    x = x.add(1);
                }
                lane = lane.add(LANES * T::PER_LANE);
            }
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    S::store(sums[row][panel], to.add(row * stride + panel * LANES));
                }
            }
        }
        self.weights = self.weights.wrapping_add(PANELS * self.stride);
        PANELS * LANES
    }
}
