//! The temperature and the filters, each as in transformers. None of them sorts, and each works
//! only on the tokens that the earlier ones have left.

use super::SamplingParams;
use super::selection::{find, kth_largest};
use crate::simd::{LANES, vectorized};
use crate::{Isa, math};

/// Below this, exp(logit) is subnormal. That is slow to compute, and the token is never sampled.
const MIN_LOGIT: f32 = -87.0;
/// Weights are summed as `f32` in runs of this many, and the runs as `f64`.
const RUN: usize = 2048;

/// The tokens that may still be sampled, in the order of their ids.
pub struct Candidates<'a> {
    isa: Isa,
    /// `None` stands for the whole vocabulary.
    ids: Option<Vec<u32>>,
    /// After the temperature, and shifted so that the largest is 0.
    logits: &'a mut [f32],
    /// exp(logit).
    weights: &'a mut [f32],
}

impl<'a> Candidates<'a> {
    /// Applies the temperature and all filters to `source`. Each buffer is as long as that.
    pub fn filter(
        isa: Isa,
        source: &[f32],
        max_logit: f32,
        params: &SamplingParams,
        [logits, weights, keys]: [&'a mut [f32]; 3],
    ) -> Self {
        let temperature = params.temperature;
        let scaled = move |logit: f32| (logit - max_logit) / temperature;
        vectorized!(
            isa,
            for (logit, &source) in logits.iter_mut().zip(source) {
                *logit = scaled(source);
            }
        );
        let mut floor = params.min_p.ln();
        if (1..source.len()).contains(&params.top_k) {
            floor = floor.max(kth_largest(isa, logits, params.top_k));
        }
        let mut candidates = Self { isa, ids: None, logits, weights };
        if floor > f32::NEG_INFINITY {
            candidates.retain(|logit| logit >= floor);
        }
        vectorized!(
            isa,
            for (weight, &logit) in candidates.weights.iter_mut().zip(&*candidates.logits) {
                *weight = if logit > MIN_LOGIT { math::exp(logit) } else { 0.0 };
            }
        );
        if let Some(share) = params.top_p {
            candidates.keep_top_p(share);
        }
        if let Some(share) = params.typical_p {
            candidates.keep_typical(share, keys);
        }
        candidates
    }

    /// Returns the token at which the weights add up to a share of their sum.
    pub fn sample(&self, share: f64) -> usize {
        let index = search_cumulative(self.isa, self.weights, share);
        self.ids.as_ref().map_or(index, |ids| ids[index] as usize)
    }

    /// Writes every token's logit, which is minus infinity if a filter has removed it.
    pub fn write_logits(&self, out: &mut [f32]) {
        let Some(ids) = &self.ids else { return out.copy_from_slice(self.logits) };
        out.fill(f32::NEG_INFINITY);
        for (&id, &logit) in ids.iter().zip(&*self.logits) {
            out[id as usize] = logit;
        }
    }

    fn total_weight(&self) -> f64 {
        mass(self.isa, self.logits, self.weights, f32::NEG_INFINITY)
    }

    fn keep_top_p(&mut self, share: f32) {
        let total = self.total_weight();
        let target = f64::from(share) * total;
        // Even all tokens below this could not make up the rest, so none of them is in the nucleus.
        let floor = ((total - target) / (2 * self.logits.len()) as f64).ln() as f32;
        self.retain(|logit| logit >= floor);
        let lowest = threshold(self.isa, self.logits, self.weights, target);
        self.retain(|logit| logit >= lowest);
    }

    fn keep_typical(&mut self, share: f32, keys: &mut [f32]) {
        // Typical tokens have -log p near the entropy, and so logits near this mean.
        let total = self.total_weight();
        let pairs = self.logits.iter().zip(&*self.weights);
        let terms = pairs.map(|(logit, weight)| f64::from(weight * logit.max(MIN_LOGIT)));
        let mean = (terms.sum::<f64>() / total) as f32;
        let key_of = |logit: f32| -(logit - mean).abs();
        let keys = &mut keys[..self.logits.len()];
        keys.iter_mut().zip(&*self.logits).for_each(|(key, &logit)| *key = key_of(logit));
        let lowest = threshold(self.isa, keys, self.weights, f64::from(share) * total);
        self.retain(|logit| key_of(logit) >= lowest);
    }

    /// Keeps the tokens whose logits pass a test.
    fn retain(&mut self, is_kept: impl Fn(f32) -> bool) {
        let mut kept = Vec::new();
        find(self.isa, self.logits, is_kept, usize::MAX, &mut kept);
        for (index, kept) in kept.iter_mut().enumerate() {
            let old_index = *kept as usize;
            self.logits[index] = self.logits[old_index];
            self.weights[index] = self.weights[old_index];
            if let Some(ids) = &self.ids {
                *kept = ids[old_index];
            }
        }
        self.logits = &mut std::mem::take(&mut self.logits)[..kept.len()];
        self.weights = &mut std::mem::take(&mut self.weights)[..kept.len()];
        self.ids = Some(kept);
    }
}

/// Finds the highest key such that it and those above have the `target` weight, or at least some.
fn threshold(isa: Isa, keys: &[f32], weights: &[f32], target: f64) -> f32 {
    // Bisects over all floats, as integers in the same order. The map is its own inverse.
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let float = |rank: i32| f32::from_bits(ordered(rank) as u32);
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
fn search_cumulative(isa: Isa, weights: &[f32], share: f64) -> usize {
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
