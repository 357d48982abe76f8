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
    in_progress: HashMap<AdapterHandle, PendingLoad>,
}

/// A download or a load into the pool that has not finished yet.
#[derive(Clone)]
struct PendingLoad {
    from: Tier,
    started_at: Instant,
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
        for from in [Tier::Nowhere, Tier::Host, Tier::Disk] {
            seconds.with_label_values(&[label(from)]);
        }
        for from in [Tier::Device, Tier::Host, Tier::Disk] {
            evictions.with_label_values(&[label(from)]);
        }
        Ok(Self { seconds, evictions, in_progress: HashMap::new() })
    }

    pub fn on_download_started(&mut self, handle: AdapterHandle) {
        self.in_progress
            .insert(handle, PendingLoad { from: Tier::Nowhere, started_at: Instant::now() });
    }

    pub fn on_load_finished(&mut self, handle: AdapterHandle, has_succeeded: bool) {
        if let Some(load) = self.in_progress.remove(&handle)
            && has_succeeded
        {
            let seconds = load.started_at.elapsed().as_secs_f64();
            self.seconds.with_label_values(&[label(load.from)]).observe(seconds);
        }
    }

    pub fn on_move_started(&mut self, request: &MoveRequest, from: Tier) {
        if request.to() == Tier::Device {
            self.in_progress
                .insert(request.handle, PendingLoad { from, started_at: Instant::now() });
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
