//! Prometheus metrics. Counters and histograms are updated as things happen, and gauges are read
//! from the scheduler at each scrape.

mod gateway;
mod gauges;
mod loads;
mod usage;
mod versions;

pub use gauges::MAX_ADAPTERS_IN_METRICS;
pub use loads::AdapterLoadMetrics;
pub use versions::{RequestOutcome, VersionCounters, VersionMetrics, VersionSummary};

use crate::policy::Tenants;
use crate::usage::Ledger;
use lorabay_scheduler::{KvCacheConfig, SchedulerStats};
use lorabay_types::{ErrorKind, Result, Viewer};
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
};
use std::sync::{Arc, LazyLock};

const LATENCY_BUCKETS: [f64; 16] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0,
];

/// This is a static because logging starts before the engine does.
pub static DROPPED_LOG_LINES: LazyLock<IntCounter> = LazyLock::new(|| {
    IntCounter::new("lorabay_dropped_log_lines_total", "Log lines that stderr did not take.")
        .expect("the name is valid")
});

/// The facts about the server that the gauges report.
pub struct ServerInfo {
    pub model_name: String,
    pub kv_cache: KvCacheConfig,
    pub max_active_adapters: usize,
    pub tenants: Tenants,
}

pub struct Metrics {
    server: ServerInfo,
    registry: Registry,
    pub requests: IntCounterVec,
    pub queue_wait: Histogram,
    pub adapter_wait: Histogram,
    pub time_to_first_token: Histogram,
    pub time_per_token: Histogram,
    pub prompt_tokens: IntCounter,
    pub cached_tokens: IntCounter,
    pub generated_tokens: IntCounter,
    pub draft_tokens: IntCounter,
    pub accepted_draft_tokens: IntCounter,
    pub restarts: IntCounter,
    pub loads: AdapterLoadMetrics,
    pub versions: Arc<VersionMetrics>,
}

impl Metrics {
    pub fn new(server: ServerInfo) -> prometheus::Result<Self> {
        let registry = Registry::new();
        register(&registry, Ok(DROPPED_LOG_LINES.clone()))?;
        let counter = |name, help| register(&registry, IntCounter::new(name, help));
        let histogram =
            |name, help| register(&registry, Histogram::with_opts(latency_opts(name, help)));
        let requests = Opts::new(
            "lorabay_requests_total",
            "POST, PUT and DELETE requests, by the status they began with.",
        );
        Ok(Self {
            requests: register(&registry, IntCounterVec::new(requests, &["route", "status"]))?,
            queue_wait: histogram(
                "lorabay_queue_wait_seconds",
                "From a ready adapter to the first step.",
            )?,
            adapter_wait: histogram(
                "lorabay_adapter_wait_seconds",
                "The wait for the download, room in the pool and the load.",
            )?,
            time_to_first_token: histogram(
                "lorabay_time_to_first_token_seconds",
                "From arrival to the first token.",
            )?,
            time_per_token: histogram(
                "lorabay_time_per_token_seconds",
                "Between two tokens of a sequence.",
            )?,
            prompt_tokens: counter(
                "lorabay_prompt_tokens_total",
                "Prompt tokens, counted for each sequence.",
            )?,
            cached_tokens: counter(
                "lorabay_prefix_cache_hit_tokens_total",
                "Prompt tokens from the prefix cache.",
            )?,
            generated_tokens: counter("lorabay_generated_tokens_total", "Output tokens.")?,
            draft_tokens: counter(
                "lorabay_draft_tokens_total",
                "Draft tokens that steps verified.",
            )?,
            accepted_draft_tokens: counter(
                "lorabay_accepted_draft_tokens_total",
                "Draft tokens that were accepted.",
            )?,
            restarts: counter("lorabay_shard_restarts_total", "Attempts to restart the shards.")?,
            loads: AdapterLoadMetrics::new(&registry)?,
            versions: Arc::new(VersionMetrics::new(server.tenants.is_enabled())),
            server,
            registry,
        })
    }

    /// Returns the metrics that `viewer` may see, in Prometheus's text format.
    pub fn scrape(
        &self,
        stats: &SchedulerStats,
        ledger: &Ledger,
        is_registry_up: bool,
        viewer: Viewer,
    ) -> Result<String> {
        self.encode(stats, ledger, is_registry_up, viewer)
            .map_err(|error| ErrorKind::Internal.error(error))
    }

    fn encode(
        &self,
        stats: &SchedulerStats,
        ledger: &Ledger,
        is_registry_up: bool,
        viewer: Viewer,
    ) -> prometheus::Result<String> {
        // A new registry for each scrape ensures that no series outlives what it describes.
        let snapshot = Registry::new();
        gateway::report(&snapshot, &self.server, stats)?;
        gauges::report(&snapshot, &stats.status, self.server.tenants.is_enabled())?;
        self.versions.report(&snapshot, viewer)?;
        let help = "1 while the adapter registry answers, and 0 while it is down.";
        let registry_up = gauge(&snapshot, "lorabay_registry_up", help, &[])?;
        registry_up.with_label_values::<&str>(&[]).set(is_registry_up.into());
        let help = "Memory of the earlier outputs that drafts come from.";
        let history_bytes = gauge(&snapshot, "lorabay_draft_history_bytes", help, &[])?;
        history_bytes.with_label_values::<&str>(&[]).set(stats.draft_history_bytes as f64);
        usage::report(&snapshot, ledger, viewer)?;
        if self.server.tenants.is_enabled() {
            let help = "Whether the tenants file has a mistake, or cannot be read.";
            let is_invalid = gauge(&snapshot, "lorabay_tenants_file_invalid", help, &[])?;
            let has_error = self.server.tenants.file_error().is_some();
            is_invalid.with_label_values::<&str>(&[]).set(has_error.into());
        }
        TextEncoder.encode_to_string(&[snapshot.gather(), self.registry.gather()].concat())
    }
}

fn latency_opts(name: &str, help: &str) -> HistogramOpts {
    HistogramOpts::new(name, help).buckets(LATENCY_BUCKETS.into())
}

fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    collector: prometheus::Result<C>,
) -> prometheus::Result<C> {
    let collector = collector?;
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}

fn gauge(
    registry: &Registry,
    name: &str,
    help: &str,
    labels: &[&str],
) -> prometheus::Result<prometheus::GaugeVec> {
    register(registry, prometheus::GaugeVec::new(Opts::new(name, help), labels))
}
