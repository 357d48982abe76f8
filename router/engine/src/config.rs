//! The engine's configuration.

use crate::policy::Policy;
use crate::resolver::ResolverConfig;
use crate::shard::ShardTimeouts;
use lorabay_scheduler::QueueLimits;
use lorabay_types::proto::logprobs_params::Mode;
use std::time::Duration;

/// Names the base model, even where `--adapter-id` sets a default.
pub const BASE_MODEL: &str = "__base_model__";

/// Most of these are flags of `lorabay serve`.
pub struct EngineConfig {
    pub model_id: String,
    pub served_model_name: String,
    /// In place of the base model's.
    pub chat_template: Option<String>,
    /// Whether a chat's reply has the thought apart from the answer.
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
    /// For requests that name no adapter.
    pub default_adapter: Option<String>,
    /// Of the seeds that requests without one get.
    pub seed: Option<u64>,
    pub logprobs_mode: LogprobsMode,
    /// For requests without `dimensions`.
    pub embedding_dim: Option<usize>,
    pub max_images: usize,
    pub num_speculative_tokens: usize,
}

impl EngineConfig {
    pub fn is_base_model(&self, id: &str) -> bool {
        ["", BASE_MODEL, &self.served_model_name, &self.model_id].contains(&id)
    }
}

/// `--logprobs-mode`.
#[derive(Clone, Copy, PartialEq)]
pub enum LogprobsMode {
    /// Processed for requests that want tokens as ids, as trainers do, and raw for others.
    Auto,
    Raw,
    Processed,
}

impl LogprobsMode {
    pub fn output(self, wants_ids: bool) -> Mode {
        match (self, wants_ids) {
            (Self::Raw, _) | (Self::Auto, false) => Mode::Raw,
            (Self::Processed, _) | (Self::Auto, true) => Mode::Processed,
        }
    }
}
