//! Defines the flags that say when shards are restarted, and how the server shuts down.

use super::values::{seconds, timeout};
use clap::Args;
use std::time::Duration;

#[derive(Args, Clone)]
pub struct FaultFlags {
    /// How many restarts of the shards in a row may fail to help before the server exits
    #[arg(long, env, value_name = "N", default_value_t = 10)]
    pub max_restarts: u32,
    /// Restarts a shard that answers nothing, not even pings, for this long. /health fails while a
    /// step has taken longer
    #[arg(long, env, value_name = "SECONDS", default_value = "30", value_parser = timeout)]
    pub shard_timeout_s: Duration,
    /// Restarts a shard that takes this long to run a step or to move an adapter
    #[arg(long, env, value_name = "SECONDS", default_value = "300", value_parser = timeout)]
    pub step_timeout_s: Duration,
    /// How long open requests may continue after SIGTERM
    #[arg(long, env, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub shutdown_timeout_s: Duration,
}
