//! The scheduler decides what the shards do next: which requests run in each step, which KV blocks
//! they get, and which adapters are downloaded, loaded and evicted.
//!
//! [`Scheduler`] is one synchronous struct with no I/O and no clock. One task, the driver, feeds it
//! events and carries out the [`Action`]s that it returns. The tests run it against a simulated
//! shard, whose tokens depend on all that each layer may see.
//!
//! Each rule is described in the module that applies it:
//!
//! | Module | Decides |
//! |---|---|
//! | `adapters` | Each adapter's state, leases and pin |
//! | `downloads` | Which adapters are downloaded now |
//! | `residency` | Which adapters are in the pool, and which drain |
//! | `tiers` | What leaves host memory and the disk cache |
//! | `tokenizer_memory` | What leaves when adapters' tokenizers fill the router's memory |
//! | `batch` | Which requests run in a step, with how many tokens, and which are preempted |
//! | `kv_cache` | KV blocks, the prefix cache, its logprobs, and snapshots of recurrent states |
//! | `speculation` | Draft tokens |
//! | `overload`, `pause` | Which requests are refused or held back |
//! | `recovery` | What is replayed and what is blamed after the shards crash |

mod adapters;
mod batch;
mod config;
mod downloads;
mod kv_cache;
mod overload;
mod pause;
mod quarantine;
mod queues;
mod recovery;
mod request;
mod residency;
mod scheduler;
mod shares;
mod speculation;
mod status;
#[cfg(test)]
mod tests;
mod tiers;
mod tokenizer_memory;

pub use adapters::{AdapterHandle, AdapterInfo, AdapterSpec, Allocation, DownloadQueue};
pub use batch::StepTimeConfig;
pub use config::SchedulerConfig;
pub use kv_cache::KvCacheConfig;
pub use lorabay_types::TenantShare;
pub use overload::QueueLimits;
pub use pause::PauseMode;
pub use request::{
    Admission, GrammarBitmask, PrefillProgress, QueueKey, RequestId, SchedulerRequest, TokenOutput,
};
pub use scheduler::{Action, Scheduler};
pub use status::{AdapterState, AdapterStatus, BaseStatus, SchedulerStats, TierStatus, WaitReason};
pub use tiers::MAX_ADAPTERS_PER_TIER;
