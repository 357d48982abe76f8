//! The engine, and how it starts.

use crate::config::EngineConfig;
use crate::driver::{Driver, ShardLauncher, Supervisor};
use crate::generation::SeedGenerator;
use crate::memory::MemoryBudget;
use crate::metrics::{Metrics, ServerInfo};
use crate::policy::ConcurrencyLimiter;
use crate::resolver::AdapterResolver;
use anyhow::ensure;
use lorabay_scheduler::{KvCacheConfig, SchedulerConfig};
use lorabay_text::{ChatRenderer, GrammarCompiler, TextProcessor, marker_tokens};
use lorabay_types::proto::{ShardInfo, Tasks};
use lorabay_types::{SpeculativeConfig, unix_time};
use std::path::Path;
use std::sync::Arc;

/// Serves generation and pooling requests. Every API shares one.
pub struct Engine {
    pub config: EngineConfig,
    pub shard_info: ShardInfo,
    pub kv_cache: KvCacheConfig,
    pub text_processor: TextProcessor,
    pub tasks: Arc<Tasks>,
    pub max_input_length: usize,
    pub started_at: u64,
    pub limiter: Arc<ConcurrencyLimiter>,
    pub driver: Driver,
    pub resolver: AdapterResolver,
    pub chat_renderer: ChatRenderer,
    pub grammar_compiler: GrammarCompiler,
    pub memory: MemoryBudget,
    pub seeds: SeedGenerator,
    pub metrics: Arc<Metrics>,
}

impl Engine {
    /// Starts the shards. The returned future runs the scheduler, and ends only if the shards fail
    /// for good. `python` runs the sandboxes.
    pub async fn start<'a, P: ShardLauncher>(
        config: EngineConfig,
        python: &Path,
        processes: &'a mut P,
    ) -> anyhow::Result<(Arc<Self>, impl Future<Output = anyhow::Error> + use<'a, P>)> {
        let template = config.chat_template.as_deref();
        let (restarts, shards) =
            Supervisor::start(processes, config.timeouts, config.max_restarts, template).await?;
        let (mut info, vocabulary) = (shards.info.clone(), shards.text_processors.base.clone());
        let max_total = info.max_total_tokens as usize;
        let max_input_length = config.max_input_length.unwrap_or(max_total - 1);
        ensure!(
            max_input_length < max_total,
            "--max-input-length must be below --max-total-tokens, which is {max_total}"
        );

        let limits = SchedulerConfig {
            pool_bytes: info.pool_bytes,
            host_bytes: info.host_bytes,
            disk_bytes: config.adapter_disk_cache,
            max_active_adapters: config.max_active_adapters,
            cycle_time: config.adapter_cycle_time,
            kv_cache: (&info).into(),
            max_num_batched_tokens: info.max_num_batched_tokens as usize,
            max_bidirectional_span: info.max_bidirectional_span as usize,
            steps_in_flight: info.steps_in_flight as usize,
            queue_limits: config.queue_limits,
            speculation: info
                .step_overhead_tokens
                .map(|cost| SpeculativeConfig {
                    num_speculative_tokens: config.num_speculative_tokens,
                    step_overhead_tokens: cost as usize,
                })
                .unwrap_or_default(),
        };
        let metrics = Arc::new(Metrics::new(ServerInfo {
            model_name: config.served_model_name.clone(),
            cache: (&info).into(),
            max_active_adapters: config.max_active_adapters,
            has_tenants: config.policy.access.tenants.is_enabled(),
        })?);
        let (driver, driving) = Driver::new(limits, shards, restarts, &metrics);
        let engine = Arc::new(Engine {
            resolver: AdapterResolver::new(
                driver.clone(),
                &config.resolver,
                config.policy.access.tenants.clone(),
                &info.adapter_files,
            )?,
            limiter: ConcurrencyLimiter::new(config.max_concurrent_requests),
            chat_renderer: ChatRenderer::new(python.into(), config.policy.max_body_size),
            memory: MemoryBudget::new(config.policy.max_response_memory),
            seeds: SeedGenerator::new(config.seed),
            started_at: unix_time().as_secs(),
            kv_cache: (&info).into(),
            tasks: info.tasks.take().unwrap_or_default().into(),
            shard_info: info,
            config,
            text_processor: vocabulary,
            max_input_length,
            driver,
            grammar_compiler: GrammarCompiler::new(python.into(), marker_tokens()),
            metrics,
        });
        Ok((engine, driving))
    }
}
