//! Builds the sampling parameters that the shards get. Only this module applies the defaults of a
//! generation config to a request.

use super::GenerateRequest;
use lorabay_text::{GenerationConfig, TextProcessor};
use lorabay_types::proto::SamplingParams;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

/// Gives a seed to each sequence whose request has none.
pub struct SeedGenerator(Mutex<fastrand::Rng>);

impl SeedGenerator {
    /// With the server's `--seed`, each start gives the same seeds in the same order.
    pub fn new(seed: Option<u64>) -> Self {
        Self(Mutex::new(seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)))
    }

    /// Returns a seed that stays exact as a JSON number, so that any client can send it back.
    pub fn next(&self) -> u64 {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).u64(..1 << 52)
    }
}

/// The tokens that a request biases, and those that it restricts its output to.
#[derive(Default)]
pub struct LogitBias {
    pub biases: HashMap<u32, f32>,
    pub allowed_token_ids: Vec<u32>,
}

impl LogitBias {
    /// Packs each token id and its bias as two little-endian 32-bit values.
    fn packed_biases(&self) -> Vec<u8> {
        let words = self.biases.iter().flat_map(|(id, bias)| [*id, bias.to_bits()]);
        words.flat_map(u32::to_le_bytes).collect()
    }

    /// Returns an empty bitmask if all tokens are allowed. The ids must be within the vocabulary.
    fn allowed_token_bitmask(&self, vocab_size: u32) -> Vec<u8> {
        if self.allowed_token_ids.is_empty() {
            return Vec::new();
        }
        let mut bitmask = vec![0; vocab_size.div_ceil(8) as usize];
        for id in &self.allowed_token_ids {
            bitmask[*id as usize / 8] |= 1 << (id % 8);
        }
        bitmask
    }
}

/// Marks the parameters that a request leaves to the generation config. By default none is marked.
#[derive(Default)]
pub struct UnsetSamplingParams {
    pub temperature: bool,
    pub top_k: bool,
    pub top_p: bool,
    pub min_p: bool,
    pub typical_p: bool,
    pub repetition_penalty: bool,
    pub frequency_penalty: bool,
    pub presence_penalty: bool,
}

impl UnsetSamplingParams {
    /// Fills in the unset parameters that `config` has a default for. The shard has already checked
    /// the ranges of those defaults.
    fn with_defaults(
        &self,
        mut params: SamplingParams,
        config: &GenerationConfig,
    ) -> SamplingParams {
        for (name, &value) in &config.sampling_defaults {
            let unless_one = (value != 1.0).then_some(value);
            match name.as_str() {
                "temperature" if self.temperature => params.temperature = value,
                "top_k" if self.top_k => params.top_k = (value >= 1.0).then_some(value as u32),
                "top_p" if self.top_p => params.top_p = unless_one,
                "min_p" if self.min_p => params.min_p = Some(value),
                "typical_p" if self.typical_p => params.typical_p = unless_one,
                "repetition_penalty" if self.repetition_penalty => {
                    params.repetition_penalty = unless_one;
                }
                "frequency_penalty" if self.frequency_penalty => params.frequency_penalty = value,
                "presence_penalty" if self.presence_penalty => params.presence_penalty = value,
                _ => {}
            }
        }
        params
    }
}

/// Combines a request's sampling parameters with its adapter's generation config.
pub fn resolve_sampling_params(
    request: &GenerateRequest,
    text_processor: &TextProcessor,
) -> SamplingParams {
    let config = &text_processor.generation_config;
    SamplingParams {
        logit_bias: request.logit_bias.packed_biases(),
        allowed_token_bitmask: request.logit_bias.allowed_token_bitmask(text_processor.vocab_size),
        suppress_token_ids: config.suppress_token_ids.iter().copied().collect(),
        begin_suppress_token_ids: config.begin_suppress_token_ids.iter().copied().collect(),
        ..request.unset.with_defaults(request.sampling_params.clone(), config)
    }
}

/// Returns whether a filter such as `top_k` narrows the tokens that are sampled from.
pub fn is_filtered(params: &SamplingParams) -> bool {
    let has_filter = params.top_k.is_some()
        || params.top_p.is_some()
        || params.typical_p.is_some()
        || params.min_p > Some(0.0);
    params.temperature > 0.0 && has_filter
}
