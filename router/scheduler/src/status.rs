//! Reports the state of the tiers and the queues, for the status route and the metrics.

use crate::adapters::{Group, Residency, State};
use crate::queues::Demand;
use crate::{AdapterHandle, DownloadQueue, Scheduler};
use lorabay_types::{TenantId, Viewer};
use serde::Serialize;
use utoipa::ToSchema;

/// The tiers, and the adapters in them.
#[derive(Serialize, ToSchema)]
#[schema(as = Status)]
pub struct TierStatus {
    pub budget_bytes: u64,
    pub used_bytes: u64,
    pub host_budget_bytes: u64,
    pub host_used_bytes: u64,
    pub disk_budget_bytes: u64,
    pub disk_used_bytes: u64,
    pub base: BaseStatus,
    pub adapters: Vec<AdapterStatus>,
}

/// The requests that name no adapter.
#[derive(Serialize, ToSchema)]
pub struct BaseStatus {
    pub queued: usize,
    pub running: usize,
    pub waiting_for: Option<WaitReason>,
}

#[derive(Serialize, ToSchema)]
pub struct AdapterStatus {
    pub id: String,
    /// The adapter's tenant. It is absent for the operator's adapters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<&'static str>,
    /// The version number of an upload. `ID@VERSION` runs this adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    /// The registry's id of an upload, by which it fills in `version`.
    #[serde(skip)]
    pub upload_id: Option<u64>,
    pub digest: Option<String>,
    pub state: AdapterState,
    pub rank: Option<u32>,
    pub bytes: u64,
    pub memory_fraction: f64,
    pub queued: usize,
    pub running: usize,
    pub pinned: bool,
    /// Null if nothing is queued.
    pub waiting_for: Option<WaitReason>,
    /// Why it failed.
    pub error: Option<String>,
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

/// What an adapter's queued requests are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Wait)]
pub enum WaitReason {
    /// Too many downloads run, or adapters that wait for the pool fill host memory.
    DownloadSlot,
    Download,
    /// Room in the pool.
    Pool,
    /// The copy into the pool.
    Load,
    /// The adapter makes room for another, and takes nothing new.
    Drain,
    KvBlocks,
    /// A step with tokens to spare.
    Batch,
    /// The shards are restarting.
    Restart,
    /// The end of a pause.
    Resume,
}

pub struct SchedulerStats {
    /// Lists the adapters that are in the pool or in demand, and then some idle ones. Each part has
    /// the most recently used first.
    pub status: TierStatus,
    pub num_waiting: usize,
    pub num_running: usize,
    /// The used fraction of the fullest cache group. Blocks that only the prefix cache holds count
    /// as free.
    pub kv_cache_usage: f64,
    pub draft_history_bytes: usize,
}

impl Scheduler {
    pub fn status(&self, viewer: Viewer) -> TierStatus {
        self.describe(
            self.adapters.table.handles().filter(|handle| self.is_visible(*handle, viewer)),
            viewer,
        )
    }

    /// Returns the figures for metrics. It lists at most `max_idle` idle adapters, and so is quick
    /// enough for many calls a second.
    pub fn stats(&self, max_idle: usize, viewer: Viewer) -> SchedulerStats {
        let table = &self.adapters.table;
        let visible =
            |group| table.members(group).rev().filter(|handle| self.is_visible(*handle, viewer));
        let status = self
            .describe(visible(Group::Active).chain(visible(Group::Idle).take(max_idle)), viewer);

        // After a restart, some of a download's requests are in its queue already.
        let awaited = table.members(Group::Wanted).chain(table.members(Group::Downloading));
        let num_awaiting_download: usize = awaited
            .map(|handle| table[handle].leases.saturating_sub(self.queues.queued(handle)))
            .sum();
        let running = self.batch.num_running();
        let preempted = self.batch.num_preempted();
        // A tenant's own pause says nothing of how busy the server is.
        let is_paused = self.is_paused(TenantId::OPERATOR);
        let demand = is_paused.then(|| self.queues.demand(Viewer::Admin).into_values());
        let paused: usize = demand.into_iter().flatten().map(|demand| demand.paused).sum();
        SchedulerStats {
            status,
            num_waiting: num_awaiting_download + self.queues.count() + preempted + paused,
            num_running: running,
            kv_cache_usage: self.batch.kv_cache.usage(),
            draft_history_bytes: self.histories.bytes(),
        }
    }

    fn is_visible(&self, handle: AdapterHandle, viewer: Viewer) -> bool {
        let adapter = &self.adapters.table[handle];
        let spec = &adapter.spec;
        // Callers without a tenant differ only by their Hub tokens.
        if spec.tenant.is_operator() && adapter.may_be_private() {
            return matches!(viewer, Viewer::Admin);
        }
        viewer.can_see(spec.tenant) || (spec.tenant.is_operator() && spec.is_named())
    }

    fn describe(&self, handles: impl Iterator<Item = AdapterHandle>, viewer: Viewer) -> TierStatus {
        let demand = self.queues.demand(viewer);
        let demand = |adapter| demand.get(&adapter).copied().unwrap_or_default();
        let base = demand(None);
        TierStatus {
            budget_bytes: self.config.pool_bytes,
            used_bytes: self.adapters.table.bytes(Group::Pool),
            host_budget_bytes: self.config.host_bytes,
            host_used_bytes: self.adapters.table.bytes(Group::Host),
            disk_budget_bytes: self.config.disk_bytes,
            disk_used_bytes: self.adapters.table.bytes(Group::Disk),
            base: BaseStatus {
                queued: base.queued + base.paused,
                running: base.running,
                waiting_for: self.wait_reason(base, self.admission_wait()),
            },
            adapters: handles
                .map(|handle| self.describe_adapter(handle, demand(Some(handle)), viewer))
                .collect(),
        }
    }

    fn describe_adapter(
        &self,
        handle: AdapterHandle,
        mut demand: Demand,
        viewer: Viewer,
    ) -> AdapterStatus {
        let adapter = &self.adapters.table[handle];
        let (state, wait) = match adapter.state {
            State::Wanted { .. } => (AdapterState::Downloading, Some(WaitReason::DownloadSlot)),
            State::Downloading => (AdapterState::Downloading, Some(WaitReason::Download)),
            State::Failed { .. } => (AdapterState::Failed, None),
            State::Held(_, Residency::Disk) => (AdapterState::Disk, Some(WaitReason::Pool)),
            State::Held(_, Residency::Host) => (AdapterState::Host, Some(WaitReason::Pool)),
            State::Held(_, Residency::Loading) => (AdapterState::Loading, Some(WaitReason::Load)),
            State::Held(_, Residency::Resident(_)) => {
                (AdapterState::Resident, Some(self.admission_wait()))
            }
            State::Held(_, Residency::Draining(_)) => {
                (AdapterState::Draining, Some(WaitReason::Drain))
            }
        };
        if state == AdapterState::Downloading {
            demand.queued = demand.queued.max(adapter.leases.saturating_sub(demand.paused));
        }
        AdapterStatus {
            id: adapter.spec.id.clone(),
            tenant: adapter.spec.tenant.0,
            version: None,
            upload_id: (adapter.spec.download_queue == DownloadQueue::Uploads)
                .then_some(adapter.spec.version),
            digest: adapter.info().map(|info| info.digest.to_string()),
            state,
            rank: adapter.info().map(|info| info.rank),
            bytes: adapter.bytes(),
            memory_fraction: adapter.info().map_or(0.0, |info| info.memory_fraction),
            queued: demand.queued + demand.paused,
            running: demand.running,
            pinned: adapter.is_pinned,
            waiting_for: wait.and_then(|wait| self.wait_reason(demand, wait)),
            error: match &adapter.state {
                State::Failed { error, .. } => {
                    Some(adapter.spec.redact_error(viewer, error).message)
                }
                _ => None,
            },
        }
    }

    /// Returns why an adapter's requests wait, if any do.
    fn wait_reason(&self, demand: Demand, reason: WaitReason) -> Option<WaitReason> {
        if demand.queued > 0 {
            return Some(if self.has_shards { reason } else { WaitReason::Restart });
        }
        (demand.paused > 0).then_some(WaitReason::Resume)
    }

    /// Returns why a runnable queue waits. KV blocks count as short if a request is preempted, or
    /// if the free ones would not hold another request of the running ones' mean size.
    fn admission_wait(&self) -> WaitReason {
        let is_short = self.batch.num_preempted() > 0
            || !self.batch.kv_cache.has_room_for_another(self.batch.num_running());
        if is_short { WaitReason::KvBlocks } else { WaitReason::Batch }
    }
}
