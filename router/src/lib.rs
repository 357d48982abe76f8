//! The router: HTTP → generation or pooling (naming, chat, text, grammar) → driver (scheduler) → shard.

mod chat;
mod driver;
mod error;
mod generation;
mod grammar;
mod http;
mod memory;
mod metrics;
mod mount;
mod naming;
mod policy;
mod pooling;
mod scheduler;
mod serving;
mod shard;
mod speculation;
mod tenant;
mod text;
mod worker;

mod proto {
    #![allow(clippy::all)]
    tonic::include_proto!("lorabay");
}

pub use chat::render_chat;
pub use driver::{Kept, Processes};
pub use grammar::{STACK_BYTES, try_grammar};
pub use http::LogprobsMode;
pub use metrics::DROPPED_LOG_LINES;
pub use naming::{NamedAdapter, NamingConfig, RegistryConfig, SOURCES, UploadLimits};
pub use policy::{Access, Cors, Policy, Tenants};
pub use scheduler::QueueLimits;
pub use serving::Listeners;
pub use shard::Timeouts;
pub use text::{check_vocabulary, without_bom};

use anyhow::ensure;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

/// Names the base model, even where `--adapter-id` sets a default.
const BASE_MODEL: &str = "__base_model__";

/// Most of these are flags of `lorabay serve`.
pub struct Config {
    pub model_id: String,
    pub served_model_name: String,
    /// In place of the base model's.
    pub chat_template: Option<String>,
    /// Whether a chat's reply has the thought apart from the answer.
    pub separates_reasoning: bool,
    pub policy: Policy,
    pub max_concurrent_requests: usize,
    pub queue_limits: QueueLimits,
    pub timeouts: Timeouts,
    pub max_restarts: u32,
    pub shutdown_timeout: Duration,
    pub max_input_length: Option<usize>,
    pub max_active_adapters: usize,
    pub adapter_cycle_time: Duration,
    pub adapter_disk_cache: u64,
    pub naming: NamingConfig,
    /// For requests that name no adapter.
    pub default_adapter: Option<String>,
    /// Of the seeds that requests without one get.
    pub seed: Option<u64>,
    pub logprobs_mode: LogprobsMode,
    /// For requests without `dimensions`.
    pub embedding_dim: Option<usize>,
    pub max_images: usize,
    pub speculative_tokens: usize,
}

impl Config {
    pub fn is_base_model(&self, id: &str) -> bool {
        ["", BASE_MODEL, &self.served_model_name, &self.model_id].contains(&id)
    }
}

/// What every handler shares.
struct App {
    config: Config,
    shard: proto::ShardInfo,
    cache: scheduler::CacheLayout,
    vocabulary: text::Vocabulary,
    tasks: Arc<proto::Tasks>,
    max_input_length: usize,
    started: u64,
    places: Arc<policy::Places>,
    driver: driver::Driver,
    names: naming::Names,
    chats: chat::Renderer,
    grammars: grammar::Compiler,
    memory: memory::Budget,
    seeds: generation::Seeds,
    metrics: Arc<metrics::Metrics>,
}

/// Starts the shards, and serves until `stop` or until they fail for good. The caller then ends
/// their processes. `python` will try new grammars.
pub async fn serve(
    config: Config,
    python: &Path,
    processes: &mut impl Processes,
    listeners: Listeners,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let (mut stop, template) = (pin!(stop), config.chat_template.as_deref());
    let (restarts, shards) = tokio::select! {
        started = driver::Restarts::start(processes, config.timeouts, config.max_restarts, template) => started?,
        () = &mut stop => return Ok(()),
    };
    let (mut info, vocabulary) = (shards.info.clone(), shards.vocabularies.base.clone());
    let max_total = info.max_total_tokens as usize;
    let max_input_length = config.max_input_length.unwrap_or(max_total - 1);
    ensure!(
        max_input_length < max_total,
        "--max-input-length must be below --max-total-tokens, which is {max_total}"
    );

    let limits = scheduler::Limits {
        pool_bytes: info.pool_bytes,
        host_bytes: info.host_bytes,
        disk_bytes: config.adapter_disk_cache,
        max_active_adapters: config.max_active_adapters,
        cycle_time: config.adapter_cycle_time,
        cache: (&info).into(),
        step_tokens: info.step_tokens as usize,
        longest_unit: info.longest_unit as usize,
        steps_in_flight: info.steps_in_flight as usize,
        queues: config.queue_limits,
        speculation: info
            .fixed_cost
            .map(|cost| speculation::Speculation {
                tokens: config.speculative_tokens,
                fixed_cost: cost as usize,
            })
            .unwrap_or_default(),
    };
    let metrics = Arc::new(metrics::Metrics::new(metrics::Server {
        model_name: config.served_model_name.clone(),
        cache: (&info).into(),
        max_active_adapters: config.max_active_adapters,
        has_tenants: config.policy.access.tenants.are_in_use(),
    })?);
    let (driver, driving) = driver::Driver::new(limits, shards, restarts, &metrics);
    let app = Arc::new(App {
        names: naming::Names::new(
            driver.clone(),
            &config.naming,
            config.policy.access.tenants.clone(),
            &info.adapter_files,
        )?,
        places: policy::Places::new(config.max_concurrent_requests),
        chats: chat::Renderer::new(python.into(), config.policy.max_body_size),
        memory: memory::Budget::new(config.policy.max_reply_memory),
        seeds: generation::Seeds::new(config.seed),
        started: unix_time().as_secs(),
        cache: (&info).into(),
        tasks: info.tasks.take().unwrap_or_default().into(),
        shard: info,
        config,
        vocabulary,
        max_input_length,
        driver,
        grammars: grammar::Compiler::new(python.into(), chat::markers()),
        metrics,
    });
    let mut server = serving::Server::default();
    let outcome = tokio::select! {
        error = driving => Err(error),
        outcome = server.run(app, listeners, stop) => outcome,
    };
    server.finish().await;
    outcome
}

/// Runs slow work beside the one thread that serves every request.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> error::Result<T> + Send + 'static,
) -> error::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn unix_time() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[tokio::test]
async fn a_panic_off_the_thread_is_the_servers_fault() {
    let error = off_thread::<()>(|| panic!("a secret prompt")).await.unwrap_err();
    assert_eq!(error, error::Error::panicked());
}
