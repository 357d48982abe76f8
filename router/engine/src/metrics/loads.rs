//! Times adapter downloads and loads, and counts evictions.

use super::{latency_opts, register};
use lorabay_scheduler::AdapterHandle;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::proto::{MoveRequest, MoveResult};
use prometheus::{HistogramVec, IntCounterVec, Opts, Registry};
use std::collections::HashMap;
use std::time::Instant;

#[derive(Clone)]
pub struct AdapterLoadMetrics {
    seconds: HistogramVec,
    evictions: IntCounterVec,
    /// The source tier and start time of each download or load in progress.
    in_progress: HashMap<AdapterHandle, (Tier, Instant)>,
}

impl AdapterLoadMetrics {
    pub(super) fn new(registry: &Registry) -> prometheus::Result<Self> {
        let seconds = latency_opts(
            "lorabay_adapter_load_seconds",
            "From a source into host memory, or from a tier into the pool.",
        );
        let evictions = Opts::new(
            "lorabay_adapter_evictions_total",
            "Adapters moved down or dropped from a tier.",
        );
        let seconds = register(registry, HistogramVec::new(seconds, &["tier"]))?;
        let evictions = register(registry, IntCounterVec::new(evictions, &["tier"]))?;
        // Series that start at zero let `rate` see their first event.
        for (from, evicted_from) in
            [(Tier::Nowhere, Tier::Device), (Tier::Host, Tier::Host), (Tier::Disk, Tier::Disk)]
        {
            seconds.with_label_values(&[label(from)]);
            evictions.with_label_values(&[label(evicted_from)]);
        }
        Ok(Self { seconds, evictions, in_progress: HashMap::new() })
    }

    pub fn on_download_started(&mut self, handle: AdapterHandle) {
        self.in_progress.insert(handle, (Tier::Nowhere, Instant::now()));
    }

    pub fn on_load_finished(&mut self, handle: AdapterHandle, has_succeeded: bool) {
        if let Some((from, start)) = self.in_progress.remove(&handle).filter(|_| has_succeeded) {
            self.seconds.with_label_values(&[label(from)]).observe(start.elapsed().as_secs_f64());
        }
    }

    pub fn on_move_started(&mut self, request: &MoveRequest, from: Tier) {
        if request.to() == Tier::Device {
            self.in_progress.insert(request.handle, (from, Instant::now()));
        } else if from != Tier::Nowhere {
            self.evictions.with_label_values(&[label(from)]).inc();
        }
    }

    /// Forgets the loads in progress, which lost shards will never finish.
    pub fn on_shards_lost(&mut self) {
        self.in_progress.clear();
    }

    pub fn on_move_finished(&mut self, result: &MoveResult) {
        if let Some(request) = result.request.filter(|request| request.to() == Tier::Device) {
            self.on_load_finished(request.handle, result.error.is_none());
        }
    }
}

fn label(tier: Tier) -> &'static str {
    match tier {
        Tier::Nowhere => "source",
        Tier::Disk => "disk",
        Tier::Host => "host",
        Tier::Device => "pool",
    }
}
