//! Completes a request's sampling parameters from its model's generation config.

use lorabay_text::GenerationConfig;
use lorabay_types::proto::SamplingParams;
use std::sync::{Mutex, PoisonError};

/// Gives a seed to each sequence whose request has none.
pub struct SeedGenerator(Mutex<fastrand::Rng>);

impl SeedGenerator {
    /// With the `--seed` of the server, each start gives the same seeds in the same order.
    pub fn new(seed: Option<u64>) -> Self {
        Self(Mutex::new(seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)))
    }

    /// Each is below 2^53, so that any JSON client can send it back.
    pub(super) fn next(&self) -> u64 {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).u64(..1 << 52)
    }
}

/// Which parameters a request has left to the generation config. The default is none.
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
    /// Sets those for which `config` has a default. The shard has checked their ranges.
    pub(super) fn fill(&self, sampling: &mut SamplingParams, config: &GenerationConfig) {
        for (name, &value) in &config.sampling_defaults {
            let unless_one = (value != 1.0).then_some(value);
            match name.as_str() {
                "temperature" if self.temperature => sampling.temperature = value,
                "top_k" if self.top_k => sampling.top_k = (value >= 1.0).then_some(value as u32),
                "top_p" if self.top_p => sampling.top_p = unless_one,
                "min_p" if self.min_p => sampling.min_p = Some(value),
                "typical_p" if self.typical_p => sampling.typical_p = unless_one,
                "repetition_penalty" if self.repetition_penalty => {
                    sampling.repetition_penalty = unless_one;
                }
                "frequency_penalty" if self.frequency_penalty => sampling.frequency_penalty = value,
                "presence_penalty" if self.presence_penalty => sampling.presence_penalty = value,
                _ => {}
            }
        }
    }
}

/// Whether a filter narrows the tokens that a sample is drawn from.
pub(super) fn is_filtered(sampling: &SamplingParams) -> bool {
    let shares = [sampling.top_p, sampling.typical_p];
    let has_filter = sampling.top_k.is_some()
        || shares.iter().any(Option::is_some)
        || sampling.min_p > Some(0.0);
    sampling.temperature > 0.0 && has_filter
}
