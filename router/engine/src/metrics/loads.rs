//! Times adapters on their way to the pool, and counts those that leave a tier.

use super::{add, timed};
use lorabay_scheduler::AdapterHandle;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::proto::{MoveRequest, MoveResult};
use prometheus::{HistogramVec, IntCounterVec, Opts, Registry};
use std::collections::HashMap;
use std::time::Instant;

#[derive(Clone)]
pub struct Loads {
    seconds: HistogramVec,
    evictions: IntCounterVec,
    under_way: HashMap<AdapterHandle, (Tier, Instant)>,
}

impl Loads {
    pub(super) fn new(registry: &Registry) -> prometheus::Result<Self> {
        let seconds = timed(
            "lorabay_adapter_load_seconds",
            "From a source into host memory, or from a tier into the pool.",
        );
        let evictions = Opts::new(
            "lorabay_adapter_evictions_total",
            "Adapters moved down or dropped from a tier.",
        );
        let seconds = add(registry, HistogramVec::new(seconds, &["tier"]))?;
        let evictions = add(registry, IntCounterVec::new(evictions, &["tier"]))?;
        // Series that start at zero let `rate` see their first event.
        for (from, left) in
            [(Tier::Nowhere, Tier::Device), (Tier::Host, Tier::Host), (Tier::Disk, Tier::Disk)]
        {
            seconds.with_label_values(&[label(from)]);
            evictions.with_label_values(&[label(left)]);
        }
        Ok(Self { seconds, evictions, under_way: HashMap::new() })
    }

    pub fn downloading(&mut self, handle: AdapterHandle) {
        self.under_way.insert(handle, (Tier::Nowhere, Instant::now()));
    }

    pub fn downloaded(&mut self, handle: AdapterHandle, has_succeeded: bool) {
        if let Some((from, start)) = self.under_way.remove(&handle).filter(|_| has_succeeded) {
            self.seconds.with_label_values(&[label(from)]).observe(start.elapsed().as_secs_f64());
        }
    }

    pub fn moving(&mut self, order: &MoveRequest, from: Tier) {
        if order.to() == Tier::Device {
            self.under_way.insert(order.handle, (from, Instant::now()));
        } else if from != Tier::Nowhere {
            self.evictions.with_label_values(&[label(from)]).inc();
        }
    }

    /// What was under way on lost shards will never end.
    pub fn interrupt(&mut self) {
        self.under_way.clear();
    }

    pub fn moved(&mut self, moved: &MoveResult) {
        if let Some(order) = moved.request.filter(|order| order.to() == Tier::Device) {
            self.downloaded(order.handle, moved.error.is_none());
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
