//! The facts about the served model, which are fixed once the shards have started.

use crate::config::EngineConfig;
use crate::inputs::ContextLimits;
use crate::shard::ShardedClient;
use anyhow::ensure;
use lorabay_scheduler::{KvCacheConfig, SchedulerConfig};
use lorabay_text::TextProcessor;
use lorabay_types::fair::Capacity;
use lorabay_types::proto::{ShardInfo, Tasks};
use lorabay_types::{SpeculativeConfig, unix_time};
use std::sync::Arc;

/// Describes the base model and its limits.
pub struct EngineInfo {
    /// What the shards reported when they first started.
    pub shard: ShardInfo,
    pub kv_cache: KvCacheConfig,
    /// The base model's tokenizer, chat templates and generation config.
    pub text_processor: TextProcessor,
    /// The tasks that the base model supports.
    pub tasks: Arc<Tasks>,
    /// The most tokens in the prompt of a generation request.
    pub max_input_length: usize,
    /// The most tokens in a pooling input, which needs no room for generated tokens.
    pub max_pooling_length: usize,
    /// The start time, in seconds since the Unix epoch.
    pub started_at: u64,
}

impl EngineInfo {
    pub(crate) fn new(config: &EngineConfig, shards: &ShardedClient) -> anyhow::Result<Self> {
        let mut shard = shards.info.clone();
        let max_total_tokens = shard.max_total_tokens as usize;
        let max_input_length = config.limits.max_input_length.unwrap_or(max_total_tokens - 1);
        ensure!(
            max_input_length < max_total_tokens,
            "--max-input-length must be below --max-total-tokens, which is {max_total_tokens}"
        );
        Ok(Self {
            kv_cache: (&shard).into(),
            text_processor: shards.text_processors.base.clone(),
            tasks: shard.tasks.take().unwrap_or_default().into(),
            max_input_length,
            max_pooling_length: config.limits.max_input_length.unwrap_or(max_total_tokens),
            started_at: unix_time().as_secs(),
            shard,
        })
    }

    pub(crate) fn generation_limits(&self) -> ContextLimits {
        ContextLimits {
            max_total_tokens: self.shard.max_total_tokens as usize,
            max_input_tokens: self.max_input_length,
        }
    }

    /// Combines the flags with the capacities that the shards reported.
    pub(crate) fn scheduler_config(&self, config: &EngineConfig) -> SchedulerConfig {
        let shard = &self.shard;
        let speculation = shard.step_overhead_tokens.map(|overhead| SpeculativeConfig {
            num_speculative_tokens: config.generation.speculative_tokens,
            step_overhead_tokens: overhead as usize,
        });
        SchedulerConfig {
            pool_bytes: shard.pool_bytes,
            host_bytes: shard.host_bytes,
            disk_bytes: config.adapters.adapter_disk_cache.as_u64(),
            tokenizer_bytes: Capacity::bytes(
                config.limits.max_tokenizer_memory,
                config.access.tenants.is_enabled(),
            ),
            max_active_adapters: config.adapters.max_active_adapters,
            cycle_time: config.adapters.adapter_cycle_time_s,
            kv_cache: shard.into(),
            max_num_batched_tokens: shard.max_num_batched_tokens as usize,
            step_time: shard.into(),
            max_bidirectional_span: shard.max_bidirectional_span as usize,
            steps_in_flight: shard.steps_in_flight as usize,
            queue_limits: config.limits.queue_limits(),
            speculation: speculation.unwrap_or_default(),
        }
    }
}
