//! Counts the requests, errors and latency of each uploaded version, so that a release can be
//! compared with the version that it is to replace.

use super::{LATENCY_BUCKETS, register};
use lorabay_registry::AdapterName;
use lorabay_types::{TenantId, Viewer};
use prometheus::{Histogram, HistogramOpts, IntCounterVec, Opts, Registry};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use utoipa::ToSchema;

/// Counts are kept for this many of each tenant's most recently used versions.
const MAX_VERSIONS_PER_TENANT: usize = 1000;
/// A scrape has series for this many of the most recently used versions.
const MAX_VERSIONS_IN_METRICS: usize = 100;

/// How a request ended.
#[derive(Clone, Copy, PartialEq)]
pub enum RequestOutcome {
    Finished,
    /// The client left.
    Cancelled,
    /// It was refused before it reached the scheduler, perhaps by the version's chat template.
    Rejected,
    /// The version could not be loaded, or the request failed after its submission.
    Failed,
}

impl RequestOutcome {
    const ALL: [Self; 4] = [Self::Finished, Self::Cancelled, Self::Rejected, Self::Failed];

    pub fn label(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Cancelled => "cancelled",
            Self::Rejected => "rejected",
            Self::Failed => "failed",
        }
    }
}

/// What this replica has seen of a version since it started.
#[derive(Default, Serialize, ToSchema)]
pub struct VersionSummary {
    requests: u64,
    /// The requests that were rejected or failed.
    errors: u64,
    /// The mean time from the arrival of a finished request to its end.
    mean_latency_s: Option<f64>,
    mean_time_to_first_token_s: Option<f64>,
}

/// The metrics of one version.
pub struct VersionCounters {
    requests: IntCounterVec,
    latency: Histogram,
    time_to_first_token: Histogram,
}

impl VersionCounters {
    fn new(labels: HashMap<String, String>) -> prometheus::Result<Self> {
        let opts = |name: &str, help: &str| Opts::new(name, help).const_labels(labels.clone());
        let histogram = |name, help| {
            Histogram::with_opts(
                HistogramOpts::from(opts(name, help)).buckets(LATENCY_BUCKETS.into()),
            )
        };
        let requests = opts("lorabay_adapter_requests_total", "Requests for an uploaded version.");
        let requests = IntCounterVec::new(requests, &["outcome"])?;
        // Series that start at zero let `rate` see their first event.
        for outcome in RequestOutcome::ALL {
            requests.with_label_values(&[outcome.label()]);
        }
        Ok(Self {
            requests,
            latency: histogram(
                "lorabay_adapter_request_seconds",
                "From arrival to the end of a version's finished requests.",
            )?,
            time_to_first_token: histogram(
                "lorabay_adapter_time_to_first_token_seconds",
                "From arrival to the first token of a version's requests.",
            )?,
        })
    }

    pub fn count(&self, outcome: RequestOutcome) {
        self.requests.with_label_values(&[outcome.label()]).inc();
    }

    /// Counts a request that took `latency`. Only a finished one says how fast the version is.
    pub fn record(&self, outcome: RequestOutcome, latency: Duration) {
        self.count(outcome);
        if outcome == RequestOutcome::Finished {
            self.latency.observe(latency.as_secs_f64());
        }
    }

    pub fn observe_time_to_first_token(&self, time: Duration) {
        self.time_to_first_token.observe(time.as_secs_f64());
    }

    fn summary(&self) -> VersionSummary {
        let count =
            |outcome: RequestOutcome| self.requests.with_label_values(&[outcome.label()]).get();
        let mean = |histogram: &Histogram| {
            let count = histogram.get_sample_count();
            (count > 0).then(|| histogram.get_sample_sum() / count as f64)
        };
        VersionSummary {
            requests: RequestOutcome::ALL.into_iter().map(count).sum(),
            errors: count(RequestOutcome::Rejected) + count(RequestOutcome::Failed),
            mean_latency_s: mean(&self.latency),
            mean_time_to_first_token_s: mean(&self.time_to_first_token),
        }
    }
}

#[derive(Clone)]
struct Entry {
    counters: Arc<VersionCounters>,
    last_used_at: Instant,
}

/// Maps each tenant's names and version numbers to their counters.
type Entries = HashMap<TenantId, HashMap<(String, u32), Entry>>;

/// Holds the counters of the versions in use. They belong to the name's owner, whoever calls it.
pub struct VersionMetrics {
    has_tenants: bool,
    entries: Mutex<Entries>,
}

impl VersionMetrics {
    pub fn new(has_tenants: bool) -> Self {
        Self { has_tenants, entries: Mutex::default() }
    }

    /// Returns the counters for a request that has been routed to this version.
    pub fn counters(&self, name: &AdapterName, version: u32) -> Arc<VersionCounters> {
        let mut entries = self.entries();
        let versions = entries.entry(name.tenant).or_default();
        let key = (name.text.clone(), version);
        if versions.len() >= MAX_VERSIONS_PER_TENANT && !versions.contains_key(&key) {
            let oldest = versions.iter().min_by_key(|(_, entry)| entry.last_used_at);
            let oldest = oldest.map(|(key, _)| key.clone()).expect("the map is full");
            versions.remove(&oldest);
        }
        let entry = versions.entry(key).or_insert_with(|| {
            let counters = VersionCounters::new(self.labels(name, version));
            let counters = Arc::new(counters.expect("the names are valid"));
            Entry { counters, last_used_at: Instant::now() }
        });
        entry.last_used_at = Instant::now();
        entry.counters.clone()
    }

    pub fn summary(&self, name: &AdapterName, version: u32) -> VersionSummary {
        let entries = self.entries();
        let entry =
            entries.get(&name.tenant).and_then(|own| own.get(&(name.text.clone(), version)));
        entry.map(|entry| entry.counters.summary()).unwrap_or_default()
    }

    /// Reports the most recently used versions that `viewer` may see.
    pub(super) fn report(&self, registry: &Registry, viewer: Viewer) -> prometheus::Result<()> {
        // Requests take the lock too, so it is held only for the copy.
        let mut visible = Vec::new();
        for (_, versions) in self.entries().iter().filter(|(owner, _)| viewer.can_see(**owner)) {
            visible.extend(versions.values().cloned());
        }
        visible.sort_unstable_by_key(|entry| Reverse(entry.last_used_at));
        for Entry { counters, .. } in visible.into_iter().take(MAX_VERSIONS_IN_METRICS) {
            register(registry, Ok(counters.requests.clone()))?;
            register(registry, Ok(counters.latency.clone()))?;
            register(registry, Ok(counters.time_to_first_token.clone()))?;
        }
        Ok(())
    }

    fn labels(&self, name: &AdapterName, version: u32) -> HashMap<String, String> {
        let mut labels = HashMap::from([
            ("adapter".into(), name.text.clone()),
            ("version".into(), version.to_string()),
        ]);
        if self.has_tenants {
            labels.insert("tenant".into(), name.tenant.0.unwrap_or_default().into());
        }
        labels
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[test]
fn many_versions_take_bounded_series_and_displace_no_other_tenants() {
    let metrics = VersionMetrics::new(true);
    let [quiet, busy] =
        ["quiet", "busy"].map(|name| AdapterName::new(TenantId::named(name), "sql"));
    metrics.counters(&quiet, 1).count(RequestOutcome::Failed);
    for version in 1..=1100 {
        metrics.counters(&busy, version).count(RequestOutcome::Finished);
    }
    assert_eq!(metrics.entries()[&busy.tenant].len(), MAX_VERSIONS_PER_TENANT);
    assert_eq!([1, 1100].map(|version| metrics.summary(&busy, version).requests), [0, 1]);
    assert_eq!(metrics.summary(&quiet, 1).errors, 1);

    let num_histograms = |viewer| {
        let registry = Registry::new();
        metrics.report(&registry, viewer).unwrap();
        registry.gather().first().map_or(0, |family| family.get_metric().len())
    };
    let viewers = [Viewer::Admin, Viewer::Tenant(quiet.tenant), Viewer::Tenant(TenantId::NOBODY)];
    assert_eq!(viewers.map(num_histograms), [MAX_VERSIONS_IN_METRICS, 1, 0]);
}
