//! The online softmax, in base 2, which takes one KV block's scores at a time.

use super::kv_block::BLOCK_SIZE;
use crate::simd::{LANES, Simd};
use crate::{Element, View};
use std::ops::Range;

const VECTORS: usize = BLOCK_SIZE / LANES;
/// No weight is smaller than this power of two. That changes no sum in `f32`, and keeps subnormal
/// numbers, which are slow, out of the arithmetic.
const MIN_EXPONENT: f32 = -40.0;
/// A weight may grow to this power of two before the sums are rescaled, which is then rare.
const MAX_EXPONENT: f32 = 8.0;

/// The attention of some queries over a part of their context.
#[derive(Clone, Copy)]
pub struct Partial {
    /// For each query, the weighted sum of the values.
    pub values: View<f32>,
    pub states: View<State>,
}

/// What normalises one query's weighted sum.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct State {
    /// The sums of the weights, with a lane for every 16th token.
    totals: [f32; LANES],
    /// The score whose weight is 1. No score so far exceeds it by more than [`MAX_EXPONENT`].
    pub max: f32,
}

impl State {
    pub const EMPTY: Self = Self { totals: [0.0; LANES], max: f32::MIN };

    #[inline(always)]
    pub fn total(&self) -> f32 {
        let [a, b, c, d] = self.totals.as_chunks::<4>().0 else { unreachable!("it has 16 lanes") };
        (0..4).map(|lane| (a[lane] + b[lane]) + (c[lane] + d[lane])).sum()
    }

    /// Returns whether the query has seen no token yet.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.max == f32::MIN && self.totals == [0.0; LANES]
    }

    /// Makes `max` the score of weight 1, and rescales the sums to match.
    #[inline(always)]
    pub fn raise_max(&mut self, max: f32, values: &mut [f32]) {
        let factor = weight_of(self.max - max);
        self.totals.iter_mut().for_each(|total| *total *= factor);
        values.iter_mut().for_each(|value| *value *= factor);
        self.max = max;
    }

    /// Adds another partition's sums.
    #[inline(always)]
    pub fn merge(&mut self, values: &mut [f32], other: &Self, other_values: &[f32]) {
        self.raise_max(self.max.max(other.max), values);
        let factor = weight_of(other.max - self.max);
        for (total, other) in self.totals.iter_mut().zip(other.totals) {
            *total += other * factor;
        }
        for (value, other) in values.iter_mut().zip(other_values) {
            *value += other * factor;
        }
    }

    /// Hides the scores outside `visible`, and raises the maximum if the others need it.
    ///
    /// # Safety
    /// The processor must have the instruction set.
    #[inline(always)]
    pub unsafe fn observe<S: Simd>(
        &mut self,
        scores: &mut [f32; BLOCK_SIZE],
        visible: &Range<usize>,
        values: &mut [f32],
    ) {
        if visible.len() < BLOCK_SIZE {
            fill_outside(scores, visible, f32::MIN);
        }
        // SAFETY: each vector lies within the scores.
        let max = unsafe {
            let mut max = S::load(scores.as_ptr());
            for vector in 1..VECTORS {
                max = S::max(max, S::load(scores.as_ptr().add(vector * LANES)));
            }
            S::largest(max)
        };
        if self.max == f32::MIN {
            self.max = max;
        } else if max > self.max + MAX_EXPONENT {
            self.raise_max(max, values);
        }
    }

    /// Replaces the scores with their weights, which in fixed point include the values' scales.
    ///
    /// # Safety
    /// The processor must have the instruction set.
    #[inline(always)]
    pub unsafe fn weigh<S: Simd, T: Element>(
        &mut self,
        scores: &mut [f32; BLOCK_SIZE],
        visible: &Range<usize>,
        value_scales: View<f32>,
    ) {
        let is_masked = visible.len() < BLOCK_SIZE;
        // SAFETY: each vector lies within a row of `BLOCK_SIZE`.
        unsafe {
            let minus_max = S::splat(-self.max);
            let mut totals = S::load(self.totals.as_ptr());
            for vector in 0..VECTORS {
                let at = scores.as_mut_ptr().add(vector * LANES);
                let exponents = S::max(S::splat(MIN_EXPONENT), S::add(S::load(at), minus_max));
                let mut weights = S::exp2(exponents);
                if is_masked {
                    weights = S::mul(weights, mask::<S>(visible, vector * LANES));
                }
                totals = S::add(totals, weights);
                if T::IS_FIXED_POINT {
                    weights = S::mul(weights, S::load(value_scales.pointer(0).add(vector * LANES)));
                }
                S::store(weights, at);
            }
            S::store(totals, self.totals.as_mut_ptr());
        }
        // An earlier request may have left any scales beyond this one's tokens.
        if is_masked && T::IS_FIXED_POINT {
            fill_outside(scores, visible, 0.0);
        }
    }
}

/// Returns the weight of a score that differs so from the largest.
#[inline(always)]
pub fn weight_of(difference: f32) -> f32 {
    let difference = difference.max(2.0 * MIN_EXPONENT);
    crate::math::exp(difference * std::f32::consts::LN_2)
}

/// Returns 1 in the lanes of visible tokens and 0 in the others, for the tokens from `first` on.
#[inline(always)]
unsafe fn mask<S: Simd>(visible: &Range<usize>, first: usize) -> S::Vector {
    static STEP: [[f32; BLOCK_SIZE]; 3] = [[0.0; BLOCK_SIZE], [1.0; BLOCK_SIZE], [0.0; BLOCK_SIZE]];
    let step = STEP.as_flattened();
    let from_start = &step[BLOCK_SIZE + first - visible.start..][..LANES];
    let before_end = &step[2 * BLOCK_SIZE + first - visible.end..][..LANES];
    // SAFETY: both slices have a vector's length.
    unsafe { S::mul(S::load(from_start.as_ptr()), S::load(before_end.as_ptr())) }
}

#[inline(always)]
fn fill_outside(scores: &mut [f32; BLOCK_SIZE], visible: &Range<usize>, fill_value: f32) {
    let start = visible.start as i32;
    let end = visible.end as i32;
    for (token, score) in (0..).zip(scores) {
        *score = if (start <= token) & (token < end) { *score } else { fill_value };
    }
}
