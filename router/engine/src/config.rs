//! The engine's configuration.

use crate::policy::Policy;
use crate::resolver::ResolverConfig;
use crate::shard::ShardTimeouts;
use lorabay_scheduler::QueueLimits;
use lorabay_types::proto::logprobs_params::Mode;
use std::time::Duration;

/// Names the base model, even where `--adapter-id` sets a default.
pub const BASE_MODEL: &str = "__base_model__";

/// Configures the engine. Most fields come from the flag of `lorabay serve` with the same name.
pub struct EngineConfig {
    pub model_id: String,
    pub served_model_name: String,
    /// This template replaces the base model's.
    pub chat_template: Option<String>,
    /// If true, a chat response has its reasoning apart from its content.
    pub separates_reasoning: bool,
    pub policy: Policy,
    pub max_concurrent_requests: usize,
    pub queue_limits: QueueLimits,
    pub timeouts: ShardTimeouts,
    pub max_restarts: u32,
    pub shutdown_timeout: Duration,
    pub max_input_length: Option<usize>,
    pub max_active_adapters: usize,
    pub adapter_cycle_time: Duration,
    pub adapter_disk_cache: u64,
    pub resolver: ResolverConfig,
    /// Requests that name no adapter get this one.
    pub default_adapter: Option<String>,
    /// Seeds the generator that gives a seed to each request without one.
    pub seed: Option<u64>,
    pub logprobs_mode: LogprobsMode,
    /// Embedding requests without `dimensions` get this many.
    pub embedding_dim: Option<usize>,
    pub max_images: usize,
    pub num_speculative_tokens: usize,
}

impl EngineConfig {
    pub fn is_base_model(&self, id: &str) -> bool {
        ["", BASE_MODEL, &self.served_model_name, &self.model_id].contains(&id)
    }
}

/// Says whether logprobs are taken before or after temperature and filters (`--logprobs-mode`).
#[derive(Clone, Copy, PartialEq)]
pub enum LogprobsMode {
    /// Requests for token ids, which trainers send, get processed logprobs. Others get raw ones.
    Auto,
    Raw,
    Processed,
}

impl LogprobsMode {
    /// Returns the mode for a request's sampled tokens.
    pub fn output(self, wants_ids: bool) -> Mode {
        match (self, wants_ids) {
            (Self::Raw, _) | (Self::Auto, false) => Mode::Raw,
            (Self::Processed, _) | (Self::Auto, true) => Mode::Processed,
        }
    }
}
