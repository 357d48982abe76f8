//! Reads what `lorabay.shard.sampling.host` requests for each row of logits.

use lorabay_kernels::sampling::{self, LogprobsMode, TokenChoice};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

#[derive(FromPyObject)]
pub struct SampleRequest {
    vocab_size: usize,
    given_token_id: usize,
    /// `None` if the token is given.
    sampling_params: Option<SamplingParams>,
    logprobs_mode: u8,
    num_top_logprobs: usize,
    returns_sampling_mask: bool,
}

#[derive(FromPyObject)]
struct SamplingParams {
    uniform: f64,
    temperature: f32,
    top_k: usize,
    min_p: f32,
    top_p: Option<f32>,
    typical_p: Option<f32>,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    token_ids: PyBackedBytes,
    counted_from: usize,
    logit_bias: PyBackedBytes,
    token_bitmask: PyBackedBytes,
    suppressed_token_ids: Vec<u32>,
}

impl SampleRequest {
    /// Returns the kernels' form of the request, which borrows its bytes.
    pub fn borrowed(&self) -> sampling::SampleRequest<'_> {
        let choice = match &self.sampling_params {
            Some(params) => TokenChoice::Sample(params.borrowed()),
            None => TokenChoice::Given(self.given_token_id),
        };
        // These are the numbers of the logprobs modes in proto/shard.proto.
        let logprobs_mode = match self.logprobs_mode {
            0 => LogprobsMode::None,
            1 => LogprobsMode::Raw,
            _ if self.returns_sampling_mask => LogprobsMode::ProcessedWithMask,
            _ => LogprobsMode::Processed,
        };
        let Self { vocab_size, num_top_logprobs, .. } = *self;
        sampling::SampleRequest { vocab_size, choice, logprobs_mode, num_top_logprobs }
    }
}

impl SamplingParams {
    fn borrowed(&self) -> sampling::SamplingParams<'_> {
        sampling::SamplingParams {
            uniform: self.uniform,
            temperature: self.temperature,
            top_k: self.top_k,
            min_p: self.min_p,
            top_p: self.top_p,
            typical_p: self.typical_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            token_ids: &self.token_ids,
            counted_from: self.counted_from,
            logit_bias: &self.logit_bias,
            token_bitmask: &self.token_bitmask,
            suppressed_token_ids: &self.suppressed_token_ids,
        }
    }
}
