//! The matmul with row-major weights, such as LoRA's A. They need no padding, however few rows they
//! have.
#![allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use super::prefetch::{CACHE_LINE, PREFETCH_DISTANCE, Prefetcher};
use super::{BLOCK_INPUTS, Blocks};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Element, Isa, View};

const MAX_SIDE: usize = 4;

/// Computes `out = scale · x · Wᵀ`.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn multiply_row_major<T: Element>(
    isa: Isa,
    x: Blocks<T>,
    weights: View<T>,
    scale: f32,
    out: View<f32>,
) {
    assert!(
        x.inputs == weights.columns && x.num_tokens() == out.rows && weights.rows == out.columns
    );
    // SAFETY: the shapes agree, and `run` checks the instruction set.
    with_simd!(dot: isa, S, S::run(isa, #[inline(always)] || unsafe { tiles::<S, T>(x, weights, scale, out) }))
}

#[inline(always)]
unsafe fn tiles<S: Simd, T: Element>(x: Blocks<T>, weights: View<T>, scale: f32, out: View<f32>) {
    let side = S::DOT_TILE;
    let distance = PREFETCH_DISTANCE.max(side * weights.stride * size_of::<T>());
    for column in (0..out.columns).step_by(side) {
        let columns = column..out.columns.min(column + side);
        let weights = weights.take_rows(columns.clone());
        let out = out.take_columns(columns);
        let prefetcher = Prefetcher::at(weights).skip(distance);
        let mut row = 0;
        while row < out.rows {
            let rows = row..row + if out.rows - row >= side { side } else { 1 };
            row = rows.end;
            let x = x.take_rows(rows.clone());
            let out = out.take_rows(rows);
            // SAFETY: `x` and `out` have the tile's rows, and the caller has checked the widths.
            unsafe {
                match out.rows {
                    1 => tile::<S, T, 1>(x, weights, scale, out, prefetcher),
                    2 if side == 2 => tile::<S, T, 2>(x, weights, scale, out, prefetcher),
                    4 if side == 4 => tile::<S, T, 4>(x, weights, scale, out, prefetcher),
                    _ => unreachable!("no instruction set has other tiles"),
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn tile<S: Simd, T: Element, const ROWS: usize>(
    x: Blocks<T>,
    weights: View<T>,
    scale: f32,
    out: View<f32>,
    mut prefetcher: Prefetcher,
) {
    let step = LANES * T::PER_LANE;
    let whole = x.inputs / step * step;
    let columns: [*mut T; MAX_SIDE] =
        std::array::from_fn(|index| weights.pointer(index.min(weights.rows - 1)));
    // SAFETY: vectors are read only below `whole`, which the rows of both operands reach.
    unsafe {
        let mut totals = [[S::zero(); MAX_SIDE]; ROWS];
        for index in 0..whole.div_ceil(BLOCK_INPUTS) {
            let start = index * BLOCK_INPUTS;
            let blocks = &x.view.row(index)[..ROWS];
            let mut sums = [[S::zero(); MAX_SIDE]; ROWS];
            for vector in 0..(whole - start).min(BLOCK_INPUTS) / step {
                let input = vector * step;
                for column in 0..S::DOT_TILE {
                    prefetcher.advance(CACHE_LINE);
                    let weights = S::load_factors(columns[column].add(start + input));
                    for row in 0..ROWS {
                        let x = S::load_factors(blocks[row].values.as_ptr().add(input));
                        sums[row][column] = S::dot::<T>(sums[row][column], x, weights);
                    }
                }
            }
            for row in 0..ROWS {
                let scale = S::splat(blocks[row].scale());
                for column in 0..S::DOT_TILE {
                    let sums = S::floats::<T>(sums[row][column]);
                    totals[row][column] = S::mul_add(sums, scale, totals[row][column]);
                }
            }
        }
        for row in 0..ROWS {
            let out = out.row_mut(row);
            for column in (0..S::DOT_TILE).take(out.len()) {
                let mut total = S::total(totals[row][column]);
                if whole < x.inputs {
                    total += dot_of_rest(x, row, &weights.row(column)[whole..]);
                }
                out[column] = scale * total;
            }
        }
    }
}

/// Multiplies a token's last inputs, which fill no vector.
#[inline(never)]
fn dot_of_rest<T: Element>(x: Blocks<T>, row: usize, weights: &[T]) -> f32 {
    let start = x.inputs - weights.len();
    let block = &x.view.row(start / BLOCK_INPUTS)[row];
    let pairs = block.values[start % BLOCK_INPUTS..].iter().zip(weights);
    block.scale() * pairs.map(|(x, weight)| x.widen() * weight.widen()).sum::<f32>()
}
