//! The temperature and the filters, each as in transformers. None of them sorts.

use super::SamplingParams;
use crate::simd::{LANES, vectorized};
use crate::{Isa, math};

/// Below this, exp(logit) is subnormal. That is slow to compute, and the token is never sampled.
const MIN_LOGIT: f32 = -87.0;
/// Weights are summed as `f32` in runs of this many, and the runs as `f64`.
const RUN: usize = 2048;

/// Scales `logits` so that the `max_logit` is 0, filters them, and writes exp(logit) to `weights`.
pub fn apply_filters(
    isa: Isa,
    logits: &mut [f32],
    max_logit: f32,
    params: &SamplingParams,
    weights: &mut [f32],
    keys: &mut [f32],
) {
    let temperature = params.temperature;
    vectorized!(
        isa,
        logits.iter_mut().for_each(|logit| *logit = (*logit - max_logit) / temperature)
    );
    let mut floor = params.min_p.ln();
    if (1..logits.len()).contains(&params.top_k) {
        weights.fill(1.0);
        floor = floor.max(threshold(isa, logits, weights, params.top_k as f64));
    }
    vectorized!(
        isa,
        for (logit, weight) in logits.iter_mut().zip(&mut *weights) {
            *logit = if *logit >= floor { *logit } else { f32::NEG_INFINITY };
            *weight = if *logit > MIN_LOGIT { math::exp(*logit) } else { 0.0 };
        }
    );
    if let Some(share) = params.top_p {
        keys.copy_from_slice(logits);
        keep_share(isa, keys, share, logits, weights);
    }
    if let Some(share) = params.typical_p {
        // Typical tokens have -log p near the entropy, and so logits near this mean.
        let terms =
            logits.iter().zip(&*weights).map(|(logit, weight)| weight * logit.max(MIN_LOGIT));
        let mean =
            terms.map(f64::from).sum::<f64>() / mass(isa, logits, weights, f32::NEG_INFINITY);
        keys.iter_mut().zip(&*logits).for_each(|(key, logit)| *key = -(logit - mean as f32).abs());
        keep_share(isa, keys, share, logits, weights);
    }
}

/// Keeps the tokens with the highest keys that have that share of the weight.
fn keep_share(isa: Isa, keys: &[f32], share: f32, logits: &mut [f32], weights: &mut [f32]) {
    let target = f64::from(share) * mass(isa, keys, weights, f32::NEG_INFINITY);
    let lowest = threshold(isa, keys, weights, target);
    vectorized!(
        isa,
        for ((logit, weight), &key) in logits.iter_mut().zip(weights).zip(keys) {
            *logit = if key >= lowest { *logit } else { f32::NEG_INFINITY };
            *weight = if key >= lowest { *weight } else { 0.0 };
        }
    );
}

/// Finds the highest key such that it and those above have the `target` weight, or at least some.
pub fn threshold(isa: Isa, keys: &[f32], weights: &[f32], target: f64) -> f32 {
    // Bisects over all floats, as integers in the same order. The map is its own inverse.
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let float = |place: i32| f32::from_bits(ordered(place) as u32);
    let [mut low, mut high] =
        [f32::NEG_INFINITY, f32::INFINITY].map(|end| ordered(end.to_bits() as i32));
    while high.abs_diff(low) > 1 {
        let middle = low.midpoint(high);
        match mass(isa, keys, weights, float(middle)) >= target.max(f64::MIN_POSITIVE) {
            true => low = middle,
            false => high = middle,
        }
    }
    float(low)
}

/// Sums the weights of the keys from `lowest` up.
fn mass(isa: Isa, keys: &[f32], weights: &[f32], lowest: f32) -> f64 {
    const WIDTH: usize = 4 * LANES;
    vectorized!(isa, {
        let term = |key: f32, weight: f32| if key >= lowest { weight } else { 0.0 };
        let mut totals = [0.0; WIDTH];
        for (keys, weights) in keys.chunks(RUN).zip(weights.chunks(RUN)) {
            let (keys, last_keys) = keys.as_chunks::<WIDTH>();
            let (weights, last) = weights.as_chunks::<WIDTH>();
            let mut sums = [0.0; WIDTH];
            for (keys, weights) in keys.iter().zip(weights) {
                for lane in 0..WIDTH {
                    sums[lane] += term(keys[lane], weights[lane]);
                }
            }
            totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += f64::from(sum));
            for (&key, &weight) in last_keys.iter().zip(last) {
                totals[0] += f64::from(term(key, weight));
            }
        }
        totals.iter().sum()
    })
}

/// Finds the index at which the weights add up to a share of their sum. Its weight is not zero.
pub fn search_cumulative(isa: Isa, weights: &[f32], share: f64) -> usize {
    const RUN: usize = 256;
    let sums: Vec<_> =
        weights.chunks(RUN).map(|run| vectorized!(isa, math::sum_of(run, |w| w))).collect();
    let target = share * sums.iter().map(|&sum| f64::from(sum)).sum::<f64>();
    let (run, left) = first_at(&sums, target);
    run * RUN + first_at(&weights[run * RUN..weights.len().min((run + 1) * RUN)], left).0
}

/// Finds the first weight with which the sum reaches `target`, or else the last that is not zero.
/// Also returns how much was still missing before it.
fn first_at(weights: &[f32], mut target: f64) -> (usize, f64) {
    let mut found = (0, target);
    for (index, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
        found = (index, target);
        target -= f64::from(weight);
        if target <= 0.0 {
            break;
        }
    }
    found
}
