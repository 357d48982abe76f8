//! Starts the shards, and starts them again when they crash or hang.

use super::state::State;
use crate::shard::{ShardTimeouts, ShardedClient};
use anyhow::{Context, Result, ensure};
use lorabay_scheduler::SchedulerConfig;
use lorabay_text::TextProcessorCache;
use lorabay_types::proto::ShardInfo;
use prometheus::IntCounter;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};
use tracing::{error, info};

const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// How long to wait for a shard to exit after its connection breaks. The exit status explains more.
const EXIT_DELAY: Duration = Duration::from_millis(200);

/// The values from the first start that a restart must keep, where the flags leave them open.
#[derive(Clone, Copy)]
pub struct RestartSettings<'a> {
    /// The model's branch may have moved on since.
    pub commit: Option<&'a str>,
    /// A GPU may have less memory free.
    pub max_total_tokens: u32,
}

/// Starts and stops the shards' processes. The launcher crate implements this.
pub trait ShardLauncher {
    /// Starts the shards, and returns their sockets once all are ready.
    fn start(
        &mut self,
        settings: Option<RestartSettings>,
    ) -> impl Future<Output = Result<Vec<PathBuf>>>;
    /// Waits until a shard exits.
    fn exited(&mut self) -> impl Future<Output = anyhow::Error>;
    fn stop(&mut self) -> impl Future<Output = ()>;
}

pub struct Supervisor<'a, L> {
    launcher: &'a mut L,
    /// What the first shards reported. Clients rely on these limits, so a restart must meet them.
    info: ShardInfo,
    text_processors: Arc<TextProcessorCache>,
    timeouts: ShardTimeouts,
    start_timeout: Duration,
    max_restarts: u32,
    consecutive_restarts: u32,
}

impl<'a, L: ShardLauncher> Supervisor<'a, L> {
    /// Starts the shards for the first time. This has no time limit, as it may download the model,
    /// and it is not retried.
    pub async fn start(
        launcher: &'a mut L,
        timeouts: ShardTimeouts,
        max_restarts: u32,
        chat_template: Option<&str>,
    ) -> Result<(Self, ShardedClient)> {
        let started_at = Instant::now();
        let load_tokenizer = |files| TextProcessorCache::new(files, chat_template).map(Arc::new);
        let sockets = launcher.start(None).await?;
        let shards = ShardedClient::connect(&sockets, timeouts, load_tokenizer).await?;
        let supervisor = Self {
            launcher,
            info: shards.info.clone(),
            text_processors: shards.text_processors.clone(),
            timeouts,
            start_timeout: timeouts.step.saturating_add(4 * started_at.elapsed()),
            max_restarts,
            consecutive_restarts: 0,
        };
        Ok((supervisor, shards))
    }

    /// Runs the driver's event loop, and restarts the shards whenever they fail. It returns once
    /// `--max-restarts` consecutive restarts have not helped.
    pub(super) async fn run(
        mut self,
        mut state: State,
        config: SchedulerConfig,
        restart_counter: IntCounter,
    ) -> anyhow::Error {
        loop {
            let cause = tokio::select! {
                cause = state.run() => cause,
                cause = self.launcher.exited() => cause,
            };
            let were_stable = state.on_shards_lost();
            if were_stable {
                self.consecutive_restarts = 0;
            }
            // The event loop keeps running meanwhile, so that requests queue and /health answers.
            let restarted = tokio::select! {
                restarted = self.restart(cause, &restart_counter) => restarted,
                cause = state.run() => Err(cause),
            };
            match restarted {
                Ok(shards) => {
                    state.on_shards_restarted(shards.clamp_config(config.clone()), shards)
                }
                Err(error) => return error,
            }
        }
    }

    async fn restart(
        &mut self,
        cause: anyhow::Error,
        restart_counter: &IntCounter,
    ) -> Result<ShardedClient> {
        let mut cause = timeout(EXIT_DELAY, self.launcher.exited()).await.unwrap_or(cause);
        while self.consecutive_restarts < self.max_restarts {
            let backoff = backoff(self.consecutive_restarts);
            error!("Restarting the shards in {} s: {cause:#}", backoff.as_secs());
            self.launcher.stop().await;
            sleep(backoff).await;
            self.consecutive_restarts += 1;
            restart_counter.inc();
            let started = timeout(self.start_timeout, self.start_again()).await;
            match started.context("the shards did not start in time").flatten() {
                Ok(shards) => {
                    info!("The shards are back");
                    return Ok(shards);
                }
                Err(error) => cause = error,
            }
        }
        let limit = self.max_restarts;
        Err(cause.context(format!("giving up, as --max-restarts is {limit}")))
    }

    async fn start_again(&mut self) -> Result<ShardedClient> {
        let ShardInfo { model_sha, max_total_tokens, .. } = &self.info;
        let settings =
            RestartSettings { commit: model_sha.as_deref(), max_total_tokens: *max_total_tokens };
        let sockets = self.launcher.start(Some(settings)).await?;
        let text_processors = self.text_processors.clone();
        let shards =
            ShardedClient::connect(&sockets, self.timeouts, |_| Ok(text_processors)).await?;
        let old = &self.info;
        let new = &shards.info;
        ensure!(
            (&new.device, &new.dtype, new.block_size) == (&old.device, &old.dtype, old.block_size),
            "the shards came back in {} on {}",
            new.dtype,
            new.device
        );
        // Running requests would go on with other weights, and replicas would disagree.
        ensure!(
            new.model_digest == old.model_digest,
            "the model's files have changed since the server started"
        );
        ensure!(
            new.max_total_tokens >= old.max_total_tokens,
            "the shards came back with room for only {} tokens in a request",
            new.max_total_tokens
        );
        Ok(shards)
    }
}

/// Returns the delay before a restart: none at first, and then 1, 2, 4 … seconds.
fn backoff(num_restarts: u32) -> Duration {
    Duration::from_secs(2_u64.saturating_pow(num_restarts) / 2).min(MAX_BACKOFF)
}

#[test]
fn the_backoff_doubles_up_to_a_limit() {
    let seconds = [0, 1, 2, 3, 5, 6, u32::MAX].map(|num_restarts| backoff(num_restarts).as_secs());
    assert_eq!(seconds, [0, 1, 2, 4, 16, 30, 30]);
}
