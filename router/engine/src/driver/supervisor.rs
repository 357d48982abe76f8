//! Starts the shards, and starts them again when they die or are stuck.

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

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A broken connection is noticed just before the exit, whose status says more.
const EXIT_DELAY: Duration = Duration::from_millis(200);

/// What a restart keeps of the first start, in place of what the flags leave open.
#[derive(Clone, Copy)]
pub struct RestartSettings<'a> {
    /// The model's branch may have moved on since.
    pub commit: Option<&'a str>,
    /// A GPU may have less memory free.
    pub max_total_tokens: u32,
}

/// The shards' processes. The launcher has them.
pub trait ShardLauncher {
    /// Returns their sockets once all are ready.
    fn start(
        &mut self,
        kept: Option<RestartSettings>,
    ) -> impl Future<Output = Result<Vec<PathBuf>>>;
    /// Waits until one of them ends.
    fn exited(&mut self) -> impl Future<Output = anyhow::Error>;
    fn stop(&mut self) -> impl Future<Output = ()>;
}

pub struct Supervisor<'a, P> {
    processes: &'a mut P,
    /// What the first shards reported. Clients have been promised this.
    info: ShardInfo,
    vocabularies: Arc<TextProcessorCache>,
    timeouts: ShardTimeouts,
    start_limit: Duration,
    max_in_a_row: u32,
    in_a_row: u32,
}

impl<'a, P: ShardLauncher> Supervisor<'a, P> {
    /// The first start has no time limit, as it may download the model, and is not tried again.
    pub async fn start(
        processes: &'a mut P,
        timeouts: ShardTimeouts,
        max_in_a_row: u32,
        chat_template: Option<&str>,
    ) -> Result<(Self, ShardedClient)> {
        let began = Instant::now();
        let read = |files| TextProcessorCache::new(files, chat_template).map(Arc::new);
        let shards = ShardedClient::connect(&processes.start(None).await?, timeouts, read).await?;
        let restarts = Self {
            processes,
            info: shards.info.clone(),
            vocabularies: shards.text_processors.clone(),
            timeouts,
            start_limit: timeouts.step.saturating_add(4 * began.elapsed()),
            max_in_a_row,
            in_a_row: 0,
        };
        Ok((restarts, shards))
    }

    /// Ends once restarts have not helped.
    pub(super) async fn drive(
        mut self,
        mut state: State,
        limits: SchedulerConfig,
        counter: IntCounter,
    ) -> anyhow::Error {
        loop {
            let cause = tokio::select! {
                cause = state.work() => cause,
                cause = self.processes.exited() => cause,
            };
            if state.lose_shards() {
                self.in_a_row = 0;
            }
            let restarted = tokio::select! {
                restarted = self.restart(cause, &counter) => restarted,
                cause = state.work() => Err(cause),
            };
            match restarted {
                Ok(shards) => state.resume(shards.narrow(limits.clone()), shards),
                Err(error) => return error,
            }
        }
    }

    async fn restart(
        &mut self,
        cause: anyhow::Error,
        counter: &IntCounter,
    ) -> Result<ShardedClient> {
        let mut cause = timeout(EXIT_DELAY, self.processes.exited()).await.unwrap_or(cause);
        while self.in_a_row < self.max_in_a_row {
            let pause = pause(self.in_a_row);
            error!("Restarting the shards in {} s: {cause:#}", pause.as_secs());
            self.processes.stop().await;
            sleep(pause).await;
            self.in_a_row += 1;
            counter.inc();
            let started = timeout(self.start_limit, self.start_again()).await;
            match started.context("the shards did not start in time").flatten() {
                Ok(shards) => {
                    info!("The shards are back");
                    return Ok(shards);
                }
                Err(error) => cause = error,
            }
        }
        let limit = self.max_in_a_row;
        Err(cause.context(format!("giving up, as --max-restarts is {limit}")))
    }

    async fn start_again(&mut self) -> Result<ShardedClient> {
        let ShardInfo { model_sha, max_total_tokens, .. } = &self.info;
        let kept =
            RestartSettings { commit: model_sha.as_deref(), max_total_tokens: *max_total_tokens };
        let sockets = self.processes.start(Some(kept)).await?;
        let known = self.vocabularies.clone();
        let shards = ShardedClient::connect(&sockets, self.timeouts, |_| Ok(known)).await?;
        let (old, new) = (&self.info, &shards.info);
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

/// None at first, then 1, 2, 4 … seconds.
fn pause(restarts_before: u32) -> Duration {
    Duration::from_secs(2_u64.saturating_pow(restarts_before) / 2).min(LONGEST_PAUSE)
}

#[test]
fn pauses_double_up_to_a_limit() {
    let seconds = [0, 1, 2, 3, 5, 6, u32::MAX].map(|restarts| pause(restarts).as_secs());
    assert_eq!(seconds, [0, 1, 2, 4, 16, 30, 30]);
}
