//! Samples tokens and computes their logprobs, with one task for each row of logits.
//! `lorabay/shard/sampling/` has the same sampler in PyTorch.

mod filters;
mod penalties;
mod selection;

use crate::cpu::Scratch;
use crate::simd::vectorized;
use crate::{Cpu, Isa, View, math};
use filters::Candidates;
use std::sync::OnceLock;

/// The parameters for sampling one token, as in proto/shard.proto. A zero disables a setting.
#[derive(Default)]
pub struct SamplingParams<'a> {
    /// The uniform random number in (0, 1] that selects the token.
    pub uniform: f64,
    pub temperature: f32,
    pub top_k: usize,
    pub min_p: f32,
    pub top_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub repetition_penalty: f32,
    /// Subtracted for each time that a counted token occurs.
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    /// The request's tokens, as little-endian `i64`, if there is a penalty.
    pub token_ids: &'a [u8],
    /// The index of the first token that the frequency and presence penalties count.
    pub counted_from: usize,
    /// Pairs of a `u32` token id and an `f32` bias, little-endian.
    pub logit_bias: &'a [u8],
    /// A bitmask of the allowed tokens, or empty if all are allowed.
    pub token_bitmask: &'a [u8],
    /// Tokens that are sampled only if no other can be.
    pub suppressed_token_ids: &'a [u32],
}

/// Which logprobs to return: of the model's raw logits, or after the penalties and filters.
#[derive(Clone, Copy, PartialEq)]
pub enum LogprobsMode {
    None,
    Raw,
    Processed,
    /// The processed logprobs, and the sampling mask.
    ProcessedWithMask,
}

/// Whether a row's token is already known, as in a prompt, or must be sampled.
pub enum TokenChoice<'a> {
    Given(usize),
    Sample(SamplingParams<'a>),
}

/// What to compute from one row of logits.
pub struct SampleRequest<'a> {
    pub vocab_size: usize,
    pub choice: TokenChoice<'a>,
    pub logprobs_mode: LogprobsMode,
    pub num_top_logprobs: usize,
}

#[derive(Default)]
pub struct SampleOutput {
    pub token_id: usize,
    pub logprob: f32,
    pub rank: usize,
    /// The most likely tokens, with their logprobs.
    pub top_logprobs: Vec<(usize, f32)>,
    /// A bit for each token that the filters have left, lowest bit first.
    pub sampling_mask: Vec<u8>,
}

impl Cpu {
    /// Runs a request for each row. A row whose logits are not finite gives `None`.
    pub fn sample(
        &self,
        logits: View<f32>,
        requests: &[SampleRequest],
    ) -> Vec<Option<SampleOutput>> {
        let isa = self.isa;
        let outputs = Vec::from_iter(requests.iter().map(|_| OnceLock::new()));
        self.pool.run(requests.len(), &|row| {
            let logits = &logits.row(row)[..requests[row].vocab_size];
            Scratch::with(4 * logits.len(), |mut scratch| {
                // SAFETY: the scratch is this task's own.
                let buffers =
                    [(); 4].map(|_| unsafe { scratch.matrix(1, logits.len()).row_mut(0) });
                _ = outputs[row].set(sample_row(isa, logits, &requests[row], buffers));
            });
        });
        outputs.into_iter().map(|output| output.into_inner().flatten()).collect()
    }
}

fn sample_row(
    isa: Isa,
    raw: &[f32],
    request: &SampleRequest,
    [adjusted, filtered, weights, keys]: [&mut [f32]; 4],
) -> Option<SampleOutput> {
    let mut token = argmax(isa, raw)?;
    let mut logprob_logits = raw;
    match &request.choice {
        TokenChoice::Given(given) => token = *given,
        TokenChoice::Sample(params) => {
            let wants_processed = matches!(
                request.logprobs_mode,
                LogprobsMode::Processed | LogprobsMode::ProcessedWithMask
            );
            let is_adjusted = penalties::is_needed(params);
            if is_adjusted {
                adjusted.copy_from_slice(raw);
                penalties::adjust(isa, adjusted, params, weights);
                token = argmax(isa, adjusted)?;
            }
            let is_random = params.temperature > 0.0;
            if is_random {
                let source = if is_adjusted { &*adjusted } else { raw };
                let buffers = [filtered, weights, keys];
                let candidates = Candidates::filter(isa, source, source[token], params, buffers);
                token = candidates.sample(params.uniform);
                if wants_processed {
                    candidates.write_logits(adjusted);
                }
            }
            if wants_processed && (is_adjusted || is_random) {
                logprob_logits = adjusted;
            }
        }
    }
    let mut output = match request.logprobs_mode {
        LogprobsMode::None => SampleOutput { token_id: token, ..SampleOutput::default() },
        _ => compute_logprobs(isa, logprob_logits, token, request.num_top_logprobs.min(raw.len())),
    };
    if request.logprobs_mode == LogprobsMode::ProcessedWithMask {
        let push_bit = |bits: u8, logit: &f32| bits << 1 | u8::from(logit.is_finite());
        output
            .sampling_mask
            .extend(logprob_logits.chunks(8).map(|eight| eight.iter().rfold(0, push_bit)));
    }
    Some(output)
}

/// Returns the first token with the highest logit, or `None` if that is not finite or any is NaN.
fn argmax(isa: Isa, logits: &[f32]) -> Option<usize> {
    const RUN: usize = 256;
    vectorized!(isa, {
        let has_nan = logits.iter().fold(false, |found, logit| found | logit.is_nan());
        let max = Some(math::max(logits)).filter(|max| max.is_finite() && !has_nan)?;
        let has_max = |run: &[f32]| run.iter().fold(false, |found, &logit| found | (logit == max));
        let first = logits.chunks(RUN).position(has_max)? * RUN;
        Some(first + logits[first..].iter().position(|&logit| logit == max)?)
    })
}

/// Computes the logprob and the rank of `token`, and the `count` top logprobs.
fn compute_logprobs(isa: Isa, logits: &[f32], token: usize, count: usize) -> SampleOutput {
    let (max, total, above) = vectorized!(isa, {
        let max = math::max(logits);
        let token_logit = logits[token];
        let total = math::sum_of(logits, |logit| math::exp(logit - max));
        (max, total.ln(), logits.iter().map(|&logit| u32::from(logit > token_logit)).sum::<u32>())
    });
    let logprob = |id: usize| logits[id] - max - total;
    let mut top_ids = Vec::new();
    if count > 0 {
        let lowest = selection::kth_largest(isa, logits, count);
        selection::find(isa, logits, |logit| logit > lowest, count, &mut top_ids);
        selection::find(isa, logits, |logit| logit == lowest, count, &mut top_ids);
        top_ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    }
    let top_logprobs = top_ids.into_iter().map(|id| (id as usize, logprob(id as usize))).collect();
    SampleOutput {
        token_id: token,
        logprob: logprob(token),
        rank: 1 + above as usize,
        top_logprobs,
        sampling_mask: Vec::new(),
    }
}
