//! The scheduler's budgets and limits.

use crate::{KvCacheConfig, QueueLimits, StepTimeConfig};
use lorabay_types::SpeculativeConfig;
use lorabay_types::fair::Capacity;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct SchedulerConfig {
    /// The bytes that adapters may take on the device, in host memory and in the disk cache.
    pub pool_bytes: u64,
    pub host_bytes: u64,
    pub disk_bytes: u64,
    /// The bytes that adapters' tokenizers and chat templates may take in the router.
    pub tokenizer_bytes: Capacity,
    pub max_active_adapters: usize,
    /// How long an adapter waits for room in the pool before busy ones are drained for it, and
    /// how long it then runs before a drain may preempt it.
    pub cycle_time: Duration,
    pub kv_cache: KvCacheConfig,
    /// The largest token budget of a step, which prefill chunks and decodes share.
    pub max_num_batched_tokens: usize,
    pub step_time: StepTimeConfig,
    /// A step may exceed its budget by this many tokens, to finish a bidirectional span.
    pub max_bidirectional_span: usize,
    /// How many steps may be unanswered at once.
    pub steps_in_flight: usize,
    pub queue_limits: QueueLimits,
    pub speculation: SpeculativeConfig,
}
