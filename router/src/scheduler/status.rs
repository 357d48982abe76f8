//! What the scheduler tells of itself.

use super::adapters::{Adapter, Place, State};
use super::{Handle, Scheduler};
use serde::Serialize;
use std::cmp::Reverse;
use utoipa::ToSchema;

/// The tiers, and the adapters in them.
#[derive(Serialize, ToSchema)]
pub struct Status {
    pub budget_bytes: u64,
    pub used_bytes: u64,
    pub host_budget_bytes: u64,
    pub host_used_bytes: u64,
    pub disk_budget_bytes: u64,
    pub disk_used_bytes: u64,
    pub adapters: Vec<AdapterStatus>,
}

#[derive(Serialize, ToSchema)]
pub struct AdapterStatus {
    pub id: String,
    pub digest: Option<String>,
    pub state: AdapterState,
    pub rank: Option<u32>,
    pub bytes: u64,
    pub memory_fraction: f64,
    pub queued: usize,
    pub running: usize,
    pub pinned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum AdapterState {
    Downloading,
    Disk,
    Host,
    Loading,
    Resident,
    Draining,
    Failed,
}

pub struct Load {
    /// Its adapters are those in the pool or in demand, and then some idle ones. Each part has
    /// the most recently used first.
    pub status: Status,
    pub waiting: usize,
    pub running: usize,
    /// Blocks that only the prefix cache holds count as free.
    pub used_blocks: usize,
}

impl Scheduler {
    pub fn status(&self) -> Status {
        self.describe(self.adapters.all.keys().copied())
    }

    /// Quick enough for many calls a second, as it leaves out all but `max_idle` idle adapters.
    pub fn load(&self, max_idle: usize) -> Load {
        let is_active = |adapter: &Adapter| {
            adapter.leases > 0 || adapter.place().is_some_and(Place::takes_pool)
        };
        let all = self.adapters.all.iter();
        let mut order: Vec<_> = all
            .map(|(handle, adapter)| (!is_active(adapter), Reverse(adapter.last_used), *handle))
            .collect();
        order.sort_unstable();
        order.truncate(order.partition_point(|(is_idle, ..)| !is_idle) + max_idle);
        let status = self.describe(order.into_iter().map(|(.., handle)| handle));

        let downloading =
            status.adapters.iter().filter(|adapter| adapter.state == AdapterState::Downloading);
        let before_queues: usize = downloading.map(|adapter| adapter.queued).sum();
        let (running, preempted) = self.batch.counts();
        Load {
            status,
            waiting: before_queues + self.queues.count() + preempted,
            running,
            used_blocks: self.limits.block_count - self.batch.blocks.available(),
        }
    }

    fn describe(&self, handles: impl Iterator<Item = Handle>) -> Status {
        Status {
            budget_bytes: self.limits.pool_bytes,
            used_bytes: self.adapters.bytes_in(Place::takes_pool),
            host_budget_bytes: self.limits.host_bytes,
            host_used_bytes: self.adapters.bytes_in(|place| place == Place::Host),
            disk_budget_bytes: self.limits.disk_bytes,
            disk_used_bytes: self.adapters.bytes_in(|place| place == Place::Disk),
            adapters: handles.map(|handle| self.describe_adapter(handle)).collect(),
        }
    }

    fn describe_adapter(&self, handle: Handle) -> AdapterStatus {
        let adapter = &self.adapters.all[&handle];
        let state = match adapter.state {
            State::Wanted { .. } | State::Downloading => AdapterState::Downloading,
            State::Failed { .. } => AdapterState::Failed,
            State::Held(_, Place::Disk) => AdapterState::Disk,
            State::Held(_, Place::Host) => AdapterState::Host,
            State::Held(_, Place::Loading) => AdapterState::Loading,
            State::Held(_, Place::Resident(_)) => AdapterState::Resident,
            State::Held(_, Place::Draining(_)) => AdapterState::Draining,
        };
        let is_downloading = state == AdapterState::Downloading;
        AdapterStatus {
            id: adapter.order.id.clone(),
            digest: adapter.info().map(|info| info.digest.to_string()),
            state,
            rank: adapter.info().map(|info| info.rank),
            bytes: adapter.bytes(),
            memory_fraction: adapter.info().map_or(0.0, |info| info.memory_fraction),
            queued: if is_downloading { adapter.leases } else { self.queues.queued(handle) },
            running: self.queues.running(handle),
            pinned: self.adapters.is_pinned(handle),
        }
    }
}
