//! The two matrix products that everything heavy is made of.
//!
//! [`multiply`] takes its weights in *panels*. A panel holds [`LANES`] output columns: for each
//! input (for each pair of inputs, in bfloat16) one vector, a lane per column. Missing inputs and
//! columns are zeros. A view of panels has one panel per row.
//!
//! Both products prefetch past the end of their weights, which is where the next ones usually lie.

use crate::simd::{LANES, Simd, prefetch, vectorized};
use crate::{Element, Isa, View};

const MAX_TILE_SIDE: usize = 4;
const CACHE_LINE: usize = 64;
/// Covers the latency of memory at its full bandwidth.
const MIN_PREFETCH_DISTANCE: usize = 4096;

/// The shape of the panels for a matrix.
pub fn panel_shape<T: Element>(outputs: usize, inputs: usize) -> [usize; 2] {
    [outputs.div_ceil(LANES), inputs.next_multiple_of(T::PER_LANE) * LANES]
}

/// Where a weight lies within its panel, which is number `output / LANES`.
#[inline(always)]
pub fn panel_index<T: Element>(output: usize, input: usize) -> usize {
    (input / T::PER_LANE * LANES + output % LANES) * T::PER_LANE + input % T::PER_LANE
}

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    Replace,
    Add,
}

/// `out = x · Wᵀ`, or `out += x · Wᵀ`, with W in panels.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn multiply<T: Element>(
    isa: Isa,
    x: View<T>,
    panels: View<T>,
    out: View<f32>,
    write: Write,
) {
    let [count, length] = panel_shape::<T>(out.columns, x.columns);
    assert!(x.rows == out.rows && count <= panels.rows && length <= panels.columns);
    // SAFETY: the shapes agree, and `vectorized` picks an instruction set that is present.
    unsafe { vectorized!(isa, S, multiply_with::<S, T>(x, panels, out, write)) }
}

#[inline(always)]
unsafe fn multiply_with<S: Simd, T: Element>(
    x: View<T>,
    panels: View<T>,
    out: View<f32>,
    write: Write,
) {
    let (max_rows, vectors) = S::TILE;
    let tiles = x.rows.div_ceil(max_rows);
    let panel_bytes = panels.stride * size_of::<T>();
    // One group of panels is fetched evenly while all tiles work through the group before it.
    let mut ahead = Prefetcher { next: std::ptr::null(), step: CACHE_LINE.div_ceil(tiles.max(1)) };
    for column in (0..out.columns).step_by(vectors * LANES) {
        let out = out.take_columns(column..out.columns.min(column + vectors * LANES));
        // A last, narrow group repeats its last panel and drops those sums.
        let last = (column + out.columns - 1) / LANES;
        let group: [*const T; MAX_TILE_SIDE] = std::array::from_fn(|index| {
            panels.pointer(last.min(column / LANES + index)).cast_const()
        });
        ahead.next =
            group[0].cast::<u8>().wrapping_add(MIN_PREFETCH_DISTANCE.max(vectors * panel_bytes));
        let mut row = 0;
        for tiles_left in (1..=tiles).rev() {
            let rows = row..row + (x.rows - row).div_ceil(tiles_left);
            row = rows.end;
            let (x, out) = (x.take_rows(rows.clone()), out.take_rows(rows));
            // SAFETY: `x` and `out` have the tile's rows, and `multiply` checked the panels.
            unsafe {
                match x.rows {
                    1 => tile::<S, T, 1>(x, group, out, write, &mut ahead),
                    2 => tile::<S, T, 2>(x, group, out, write, &mut ahead),
                    3 => tile::<S, T, 3>(x, group, out, write, &mut ahead),
                    4 => tile::<S, T, 4>(x, group, out, write, &mut ahead),
                    5 if max_rows >= 5 => tile::<S, T, 5>(x, group, out, write, &mut ahead),
                    6 if max_rows >= 6 => tile::<S, T, 6>(x, group, out, write, &mut ahead),
                    _ => unreachable!("no instruction set has taller tiles"),
                }
            }
        }
    }
}

struct Prefetcher {
    next: *const u8,
    step: usize,
}

impl Prefetcher {
    #[inline(always)]
    fn advance(&mut self) {
        prefetch(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}

/// One tile of [`multiply`], with its sums in registers.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
unsafe fn tile<S: Simd, T: Element, const ROWS: usize>(
    x: View<T>,
    panels: [*const T; MAX_TILE_SIDE],
    out: View<f32>,
    write: Write,
    ahead: &mut Prefetcher,
) {
    let vectors = S::TILE.1;
    // A narrow tile goes through a buffer of full width.
    let mut buffer = std::mem::MaybeUninit::<[[f32; MAX_TILE_SIDE * LANES]; ROWS]>::uninit();
    let is_narrow = out.columns < vectors * LANES;
    // SAFETY: reads stay within the `x.columns` inputs of `x` and of the panels, and writes within
    // `out` or the buffer.
    unsafe {
        let mut target = out;
        if is_narrow {
            target = View::new(
                buffer.write([[0.0; _]; _]).as_mut_ptr().cast(),
                ROWS,
                MAX_TILE_SIDE * LANES,
            );
            copy(out, target, out.columns);
        }
        let (to, from) = (target.pointer(0), x.pointer(0));
        let mut sums = [[S::load([0.0; LANES].as_ptr()); MAX_TILE_SIDE]; ROWS];
        if write == Write::Add {
            for row in 0..ROWS {
                for vector in 0..vectors {
                    sums[row][vector] = S::load(to.add(row * target.stride + vector * LANES));
                }
            }
        }
        let whole = x.columns / T::PER_LANE * T::PER_LANE;
        let mut input = 0;
        while input < whole {
            for _ in 0..vectors {
                ahead.advance();
            }
            accumulate::<S, T, ROWS>(&mut sums, from.add(input), x.stride, panels, input);
            input += T::PER_LANE;
        }
        if whole < x.columns {
            // The element after a row belongs to another request, and may not be finite.
            let last: [[T; 2]; ROWS] = std::array::from_fn(|row| [x.row(row)[whole], T::default()]);
            accumulate::<S, T, ROWS>(&mut sums, last.as_ptr().cast(), 2, panels, whole);
        }
        for row in 0..ROWS {
            for vector in 0..vectors {
                S::store(sums[row][vector], to.add(row * target.stride + vector * LANES));
            }
        }
        if is_narrow {
            copy(target, out, out.columns);
        }
    }
}

/// Adds one lane's worth of inputs to a tile.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
unsafe fn accumulate<S: Simd, T: Element, const ROWS: usize>(
    sums: &mut [[S::Sums; MAX_TILE_SIDE]; ROWS],
    x: *const T,
    stride: usize,
    panels: [*const T; MAX_TILE_SIDE],
    input: usize,
) {
    // SAFETY: `tile` passes an input that `x` and the panels have.
    unsafe {
        let mut weights = [S::factors(panels[0].add(input * LANES)); MAX_TILE_SIDE];
        for vector in 1..S::TILE.1 {
            weights[vector] = S::factors(panels[vector].add(input * LANES));
        }
        for row in 0..ROWS {
            let x = S::splat(x.add(row * stride));
            for vector in 0..S::TILE.1 {
                sums[row][vector] = S::dot::<T>(sums[row][vector], x, weights[vector]);
            }
        }
    }
}

#[inline(never)]
unsafe fn copy(from: View<f32>, to: View<f32>, columns: usize) {
    for row in 0..from.rows {
        // SAFETY: `tile` has both views to itself.
        unsafe { to.row_mut(row)[..columns].copy_from_slice(&from.row(row)[..columns]) };
    }
}

/// `out = x · Wᵀ` with W in plain rows, which needs no padding however few they are.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn dots<T: Element>(isa: Isa, x: View<T>, weights: View<T>, out: View<f32>) {
    assert!(x.columns == weights.columns && x.rows == out.rows && weights.rows == out.columns);
    // SAFETY: the shapes agree, and `vectorized` picks an instruction set that is present.
    unsafe { vectorized!(isa, S, dots_with::<S, T>(x, weights, out)) }
}

#[inline(always)]
unsafe fn dots_with<S: Simd, T: Element>(x: View<T>, weights: View<T>, out: View<f32>) {
    let side = S::DOT_TILE;
    let distance = MIN_PREFETCH_DISTANCE.max(side * weights.stride * size_of::<T>());
    for column in (0..out.columns).step_by(side) {
        let columns = column..out.columns.min(column + side);
        let (weights, out) = (weights.take_rows(columns.clone()), out.take_columns(columns));
        let mut row = 0;
        while row < x.rows {
            let rows = row..row + if x.rows - row >= side { side } else { 1 };
            row = rows.end;
            let next = weights.pointer(0).cast::<u8>().wrapping_add(distance);
            let ahead = Prefetcher { next, step: CACHE_LINE };
            let (x, out) = (x.take_rows(rows.clone()), out.take_rows(rows));
            // SAFETY: `x` and `out` have the tile's rows, and `dots` checked the widths.
            unsafe {
                match x.rows {
                    1 => dot_tile::<S, T, 1>(x, weights, out, ahead),
                    2 if side == 2 => dot_tile::<S, T, 2>(x, weights, out, ahead),
                    4 if side == 4 => dot_tile::<S, T, 4>(x, weights, out, ahead),
                    _ => unreachable!("no instruction set has other tiles"),
                }
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
unsafe fn dot_tile<S: Simd, T: Element, const ROWS: usize>(
    x: View<T>,
    weights: View<T>,
    out: View<f32>,
    mut ahead: Prefetcher,
) {
    let step = LANES * T::PER_LANE;
    let whole = x.columns / step * step;
    let from = x.pointer(0);
    let columns: [*mut T; MAX_TILE_SIDE] =
        std::array::from_fn(|index| weights.pointer(index.min(weights.rows - 1)));
    let mut totals = [[0.0; MAX_TILE_SIDE]; ROWS];
    // SAFETY: vectors are read only below `whole`, which the rows of both operands reach.
    unsafe {
        let mut sums = [[S::load([0.0; LANES].as_ptr()); MAX_TILE_SIDE]; ROWS];
        for input in (0..whole).step_by(step) {
            for column in 0..S::DOT_TILE {
                ahead.advance();
                let weights = S::factors(columns[column].add(input));
                for row in 0..ROWS {
                    let x = S::factors(from.add(row * x.stride + input));
                    sums[row][column] = S::dot::<T>(sums[row][column], x, weights);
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
        // SAFETY: the caller of `dots` has `out` to itself.
        for (column, (out, total)) in unsafe { out.row_mut(row) }.iter_mut().zip(totals).enumerate()
        {
            let rest = x.row(row)[whole..].iter().zip(&weights.row(column)[whole..]);
            *out = rest.fold(*total, |sum, (a, b)| sum + a.widen() * b.widen());
        }
    }
}
