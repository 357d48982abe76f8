//! Quantises weights to integers, with a scale for each group of inputs, for `--quantize`.
//!
//! The result depends neither on the instruction set nor on the number of threads.

use crate::element::ROUND;
use crate::simd::{LANES, Simd, with_simd};
use crate::{Isa, StoredFloat, View};
use std::thread;

/// The inputs of one output that share a scale.
pub const GROUP_SIZE: usize = 32;
/// The candidate codes for a group's largest weight, with 4 bits. Below -8 it is clipped, which
/// gives the other weights finer steps.
const INT4_ENDS: [f32; 4] = [-7.0, -7.6, -8.2, -8.8];
const INT8_END: f32 = -127.5;
const MIN_SCALE: f32 = 1e-30;
/// Below this many weights, starting a thread costs more than it saves.
const MIN_THREAD_WEIGHTS: usize = 1 << 16;

/// One number for each of the groups whose scales are chosen together.
type Lanes = [f32; LANES];
/// Those groups' weights, with a lane for each group, so that no sum crosses lanes.
type Tile = [Lanes; GROUP_SIZE];

/// Quantises each row to codes of 4 or 8 `bits`, as if zeros filled up its last group.
///
/// A weight stands for `(code - 2^(bits - 1)) * scale`. The scales are exact in bfloat16, and that
/// of a group is NaN if one of its weights is not finite.
///
/// # Safety
/// The caller must have `codes` and `scales` to itself.
pub unsafe fn quantize<F: StoredFloat>(
    isa: Isa,
    threads: usize,
    weights: View<F>,
    bits: usize,
    codes: View<u8>,
    scales: View<f32>,
) {
    let num_groups = weights.columns.div_ceil(GROUP_SIZE);
    assert!(bits == 4 || bits == 8);
    assert_eq!([scales.rows, scales.columns], [weights.rows, num_groups]);
    assert_eq!([codes.rows, codes.columns], [weights.rows, num_groups * GROUP_SIZE]);
    let threads = threads.min(weights.rows * weights.columns / MIN_THREAD_WEIGHTS).max(1);
    let quantize_share = |thread: usize| {
        let rows = weights.rows * thread / threads..weights.rows * (thread + 1) / threads;
        with_simd!(
            isa,
            S,
            S::run(
                isa,
                #[inline(always)]
                // SAFETY: each row belongs to one thread, and `run` checks the instruction set.
                || unsafe {
                    for row in rows.clone() {
                        let row_codes = codes.row_mut(row);
                        quantize_row::<S, F>(
                            weights.row(row),
                            bits,
                            row_codes,
                            scales.row_mut(row),
                        );
                    }
                }
            )
        )
    };
    thread::scope(|scope| {
        for thread in 1..threads {
            scope.spawn(move || quantize_share(thread));
        }
        quantize_share(0);
    });
}

/// # Safety
/// The processor must have the instruction set, here and in the functions that this calls.
#[inline(always)]
unsafe fn quantize_row<S: Simd, F: StoredFloat>(
    weights: &[F],
    bits: usize,
    codes: &mut [u8],
    scales: &mut [f32],
) {
    const TILE_WEIGHTS: usize = LANES * GROUP_SIZE;
    let middle = (1 << (bits - 1)) as f32;
    let outputs = codes.chunks_mut(TILE_WEIGHTS).zip(scales.chunks_mut(LANES));
    for (weights, (codes, scales)) in weights.chunks(TILE_WEIGHTS).zip(outputs) {
        let mut groups = [[0f32; GROUP_SIZE]; LANES];
        for (float, weight) in groups.as_flattened_mut().iter_mut().zip(weights) {
            *float = weight.to_f32();
        }
        // SAFETY: the caller's promise.
        let chosen = unsafe { choose_scales::<S>(&groups, bits) };
        scales.copy_from_slice(&chosen[..scales.len()]);
        let (group_codes, _) = codes.as_chunks_mut::<GROUP_SIZE>();
        for ((codes, group), scale) in group_codes.iter_mut().zip(&groups).zip(chosen) {
            let inverse = 1.0 / scale;
            for (code, weight) in codes.iter_mut().zip(group) {
                let level = nearest_level(weight * inverse, middle);
                *code = (level + middle + ROUND).to_bits() as u8;
            }
        }
    }
}

#[inline(always)]
unsafe fn choose_scales<S: Simd>(groups: &[[f32; GROUP_SIZE]; LANES], bits: usize) -> Lanes {
    let mut tile: Tile = [[0.0; LANES]; GROUP_SIZE];
    for (lane, group) in groups.iter().enumerate() {
        for (weights, weight) in tile.iter_mut().zip(group) {
            weights[lane] = *weight;
        }
    }
    let largest = largest_weights(&tile);
    let mut scales = match bits {
        // SAFETY: the caller's promise.
        4 => unsafe { search_int4_scales::<S>(&tile, largest) },
        _ => lanewise(|lane| largest[lane] / INT8_END),
    };
    for (scale, largest) in scales.iter_mut().zip(largest) {
        *scale = if largest.is_nan() { f32::NAN } else { as_stored(*scale) };
    }
    scales
}

/// Returns each group's largest weight with its sign, as codes reach further below zero. It is NaN
/// if a weight is not finite.
#[inline(always)]
fn largest_weights(tile: &Tile) -> Lanes {
    let mut low = [0f32; LANES];
    let mut high = [0f32; LANES];
    let mut zero_or_nan = [0f32; LANES];
    for weights in tile {
        low = lanewise(|lane| at_most(weights[lane], low[lane]));
        high = lanewise(|lane| at_least(weights[lane], high[lane]));
        zero_or_nan = lanewise(|lane| zero_or_nan[lane] + weights[lane] * 0.0);
    }
    lanewise(|lane| {
        let largest = if high[lane] > -low[lane] { high[lane] } else { low[lane] };
        largest + zero_or_nan[lane]
    })
}

/// Gives each group the scale with the least squared error, out of a few candidates.
#[inline(always)]
unsafe fn search_int4_scales<S: Simd>(tile: &Tile, largest: Lanes) -> Lanes {
    let mut best_scales = lanewise(|lane| largest[lane] / -8.0);
    let mut best_gains = [0f32; LANES];
    for end in INT4_ENDS {
        let inverses = lanewise(|lane| 1.0 / as_stored(largest[lane] / end));
        // SAFETY: the caller's promise.
        let [overlaps, squares] = unsafe { sum_int4_levels::<S>(tile, &inverses) };
        for lane in 0..LANES {
            // The least-squares scale for these levels lowers the squared error by `gain`.
            let fitted_scale = overlaps[lane] / squares[lane];
            let gain = fitted_scale * overlaps[lane];
            if gain > best_gains[lane] {
                best_gains[lane] = gain;
                best_scales[lane] = fitted_scale;
            }
        }
    }
    best_scales
}

/// Returns each group's sum of levels times weights, and its sum of squared levels.
#[inline(always)]
unsafe fn sum_int4_levels<S: Simd>(tile: &Tile, inverses: &Lanes) -> [Lanes; 2] {
    let mut sums = [[0f32; LANES]; 2];
    // SAFETY: each array is one vector, and the caller has checked the instruction set.
    unsafe {
        let inverses = S::load(inverses.as_ptr());
        let minus_one = S::splat(-1.0);
        let mut overlaps = S::zero();
        let mut squares = S::zero();
        for weights in tile {
            let weights = S::load(weights.as_ptr());
            // These three lines do what `nearest_level` does.
            let negated = S::mul(S::max(S::mul(weights, inverses), S::splat(-8.0)), minus_one);
            let clamped = S::mul(S::max(negated, S::splat(-7.0)), minus_one);
            let levels = S::add(S::add(clamped, S::splat(ROUND)), S::splat(-ROUND));
            // Not every instruction set would fuse these, and the result must not depend on that.
            overlaps = S::add(overlaps, S::mul(levels, weights));
            squares = S::add(squares, S::mul(levels, levels));
        }
        S::store(overlaps, sums[0].as_mut_ptr());
        S::store(squares, sums[1].as_mut_ptr());
    }
    sums
}

/// Rounds to the nearest integer from `-middle` to `middle - 1`.
#[inline(always)]
fn nearest_level(value: f32, middle: f32) -> f32 {
    at_most(at_least(value, -middle), middle - 1.0) + ROUND - ROUND
}

/// Rounds a scale to bfloat16, as it is stored, and keeps it from being zero.
#[inline(always)]
fn as_stored(scale: f32) -> f32 {
    let bits = if scale.abs() < MIN_SCALE { MIN_SCALE } else { scale }.to_bits();
    let is_odd = (bits >> 16) & 1;
    f32::from_bits(bits.wrapping_add(0x7fff + is_odd) & 0xffff_0000)
}

/// Compiles to one instruction, unlike `f32::max`.
#[inline(always)]
fn at_least(value: f32, bound: f32) -> f32 {
    if value > bound { value } else { bound }
}

#[inline(always)]
fn at_most(value: f32, bound: f32) -> f32 {
    if value < bound { value } else { bound }
}

/// Works as `array::from_fn` does, but is always inlined, and so gets the caller's instruction set.
#[inline(always)]
fn lanewise(value_of: impl Fn(usize) -> f32) -> Lanes {
    let mut values = [0f32; LANES];
    for (lane, value) in values.iter_mut().enumerate() {
        *value = value_of(lane);
    }
    values
}

#[test]
fn the_result_depends_neither_on_the_instruction_set_nor_on_the_threads() {
    const ROWS: usize = 401;
    const COLUMNS: usize = 601;
    const GROUPS: usize = COLUMNS.div_ceil(GROUP_SIZE);
    let mut weights = Vec::from_iter((0..ROWS * COLUMNS).map(|n| (n as f32).sin().powi(3)));
    let mut run = |isa, threads, bits| {
        let mut codes = vec![0u8; ROWS * GROUPS * GROUP_SIZE];
        let mut scales = vec![0f32; ROWS * GROUPS];
        // SAFETY: the vectors outlive the views, and nothing else uses them meanwhile.
        unsafe {
            let weights = View::new(weights.as_mut_ptr(), ROWS, COLUMNS);
            let codes = View::new(codes.as_mut_ptr(), ROWS, GROUPS * GROUP_SIZE);
            let scales = View::new(scales.as_mut_ptr(), ROWS, GROUPS);
            quantize(isa, threads, weights, bits, codes, scales);
        }
        (codes, scales)
    };
    for bits in [4, 8] {
        let expected = run(Isa::available()[0], 1, bits);
        assert!(expected.1.iter().all(|scale| scale.is_normal()));
        for isa in Isa::available() {
            assert!(run(isa, 3, bits) == expected, "{} with {bits} bits", isa.name);
        }
    }
}
