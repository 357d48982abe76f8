//! The matmul with row-major weights, such as LoRA's A. They need no padding, however few rows they
//! have.
#![allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use super::{CACHE_LINE, PREFETCH_DISTANCE, Prefetcher};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Element, Isa, View};

const MAX_SIDE: usize = 4;

/// Computes `out = x · Wᵀ`.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn multiply_row_major<T: Element>(
    isa: Isa,
    x: View<T>,
    weights: View<T>,
    out: View<f32>,
) {
    assert!(x.columns == weights.columns && x.rows == out.rows && weights.rows == out.columns);
    with_simd!(
        isa,
        S,
        S::run(
            isa,
            #[inline(always)]
            // SAFETY: the shapes agree, and `run` checks the instruction set.
            || unsafe { tiles::<S, T>(x, weights, out) }
        )
    )
}

#[inline(always)]
unsafe fn tiles<S: Simd, T: Element>(x: View<T>, weights: View<T>, out: View<f32>) {
    let side = S::DOT_TILE;
    let distance = PREFETCH_DISTANCE.max(side * weights.stride * size_of::<T>());
    for column in (0..out.columns).step_by(side) {
        let columns = column..out.columns.min(column + side);
        let weights = weights.take_rows(columns.clone());
        let out = out.take_columns(columns);
        let prefetcher = Prefetcher(Prefetcher::at(weights).0.wrapping_add(distance));
        let mut row = 0;
        while row < x.rows {
            let rows = row..row + if x.rows - row >= side { side } else { 1 };
            row = rows.end;
            let x = x.take_rows(rows.clone());
            let out = out.take_rows(rows);
            // SAFETY: `x` and `out` have the tile's rows, and `multiply_row_major` checked the widths.
            unsafe {
                match x.rows {
                    1 => tile::<S, T, 1>(x, weights, out, prefetcher),
                    2 if side == 2 => tile::<S, T, 2>(x, weights, out, prefetcher),
                    4 if side == 4 => tile::<S, T, 4>(x, weights, out, prefetcher),
                    _ => unreachable!("no instruction set has other tiles"),
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn tile<S: Simd, T: Element, const ROWS: usize>(
    x: View<T>,
    weights: View<T>,
    out: View<f32>,
    mut prefetcher: Prefetcher,
) {
    let step = LANES * T::PER_LANE;
    let whole = x.columns / step * step;
    let from = x.pointer(0);
    let columns: [*mut T; MAX_SIDE] =
        std::array::from_fn(|index| weights.pointer(index.min(weights.rows - 1)));
    let mut totals = [[0.0; MAX_SIDE]; ROWS];
    // SAFETY: vectors are read only below `whole`, which the rows of both operands reach.
    unsafe {
        let mut sums = [[S::zero(); MAX_SIDE]; ROWS];
        for input in (0..whole).step_by(step) {
            for _ in 0..S::DOT_TILE {
                prefetcher.advance(CACHE_LINE);
            }
            for pass in 0..S::passes::<T>() {
                for column in 0..S::DOT_TILE {
                    let weights = S::factors(columns[column].add(input), pass);
                    for row in 0..ROWS {
                        let x = S::factors(from.add(row * x.stride + input), pass);
                        sums[row][column] = S::dot::<T>(sums[row][column], x, weights);
                    }
                }
            }
        }
        for row in 0..ROWS {
            for column in 0..S::DOT_TILE {
                totals[row][column] = S::total(sums[row][column]);
            }
        }
    }
    for (row, totals) in totals.iter().enumerate() {
        // SAFETY: the caller of `multiply_row_major` has `out` to itself.
        let out = unsafe { out.row_mut(row) };
        for (column, (out, total)) in out.iter_mut().zip(totals).enumerate() {
            let rest = x.row(row)[whole..].iter().zip(&weights.row(column)[whole..]);
            *out = rest.fold(*total, |sum, (a, b)| sum + a.widen() * b.widen());
        }
    }
}
