//! The flags that say what happens under overload, after a fault and at the end.

use super::{count, seconds};
use anyhow::{Result, ensure};
use clap::Args;
use lorabay_engine::ShardTimeouts;
use lorabay_scheduler::QueueLimits;
use std::time::Duration;

#[derive(Args)]
pub struct OperationFlags {
    /// Outputs that wait for one adapter, or for the base model. More are refused with status 429
    /// [default: --max-concurrent-requests]
    #[arg(long, env, value_name = "N", value_parser = count(1 << 20), help_heading = "Limits")]
    max_queued_per_adapter: Option<usize>,
    /// Adapters that are being downloaded, or wait to be. A request for one more is refused with
    /// status 429
    #[arg(long, env, value_name = "N", default_value_t = 1024, value_parser = count(1 << 20), help_heading = "Limits")]
    max_concurrent_downloads: usize,
    /// A request that waits longer for its turn is refused with status 429
    #[arg(long, env, value_name = "SECONDS", default_value = "600", value_parser = timeout, help_heading = "Limits")]
    queue_timeout_s: Duration,
    /// An adapter that takes longer to fetch and pack, or to merge, fails
    #[arg(long, env, value_name = "SECONDS", default_value = "1800", value_parser = timeout, help_heading = "Limits")]
    download_timeout_s: Duration,

    /// Restarts of the shards in a row that may fail to help, before the server exits
    #[arg(long, env, value_name = "N", default_value_t = 10, help_heading = "Faults")]
    pub max_restarts: u32,
    /// A shard that does not even answer pings for this long is restarted. /health fails while a
    /// step has taken longer
    #[arg(long, env, value_name = "SECONDS", default_value = "30", value_parser = timeout, help_heading = "Faults")]
    shard_timeout_s: Duration,
    /// A shard that takes this long over a step, or to move an adapter, is restarted
    #[arg(long, env, value_name = "SECONDS", default_value = "300", value_parser = timeout, help_heading = "Faults")]
    step_timeout_s: Duration,
    /// How long open requests may go on after SIGTERM
    #[arg(long, env, value_name = "SECONDS", default_value = "30", value_parser = seconds, help_heading = "Faults")]
    pub shutdown_timeout_s: Duration,
}

impl OperationFlags {
    pub fn queue_limits(&self) -> QueueLimits {
        QueueLimits {
            max_concurrent_downloads: self.max_concurrent_downloads,
            max_queued_per_adapter: self.max_queued_per_adapter.unwrap_or(usize::MAX),
            queue_timeout: self.queue_timeout_s,
        }
    }

    pub fn timeouts(&self) -> ShardTimeouts {
        ShardTimeouts {
            silence: self.shard_timeout_s,
            step: self.step_timeout_s,
            download: self.download_timeout_s,
        }
    }
}

/// These are checked only a few times a second.
fn timeout(text: &str) -> Result<Duration> {
    let timeout = seconds(text)?;
    ensure!(timeout.as_secs() >= 1, "it must be at least 1");
    Ok(timeout)
}
