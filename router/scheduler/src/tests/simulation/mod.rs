//! A scheduler with a simulated driver, shard and clients. This module has what tests call. A step
//! takes one tick, unless `step_ticks` is set.

mod clock;
mod driver;

use super::cache;
use super::client::{Client, End, RequestSpec};
use super::shard::Shard;
use crate::{
    AdapterHandle, AdapterSpec, AdapterState, Allocation, DownloadQueue, PauseMode, QueueLimits,
    Scheduler, SchedulerConfig, TierStatus,
};
use lorabay_types::fair::Capacity;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::proto::{AdapterSource, MoveRequest, Step};
use lorabay_types::{Draft, TenantId, Viewer};
use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

pub const TICK: Duration = Duration::from_millis(10);

pub fn roomy_config() -> SchedulerConfig {
    SchedulerConfig {
        pool_bytes: 100,
        host_bytes: 1000,
        disk_bytes: 0,
        tokenizer_bytes: Capacity::bytes(200, true),
        max_active_adapters: 100,
        cycle_time: Duration::from_millis(200),
        kv_cache: cache::full(4, 1000),
        max_num_batched_tokens: 64,
        step_time: Default::default(),
        max_bidirectional_span: 0,
        steps_in_flight: 1,
        queue_limits: QueueLimits {
            max_concurrent_downloads: usize::MAX,
            max_queued_per_adapter: usize::MAX,
            queue_timeout: Duration::MAX,
        },
        speculation: Default::default(),
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    pub bytes: u64,
    pub download_ticks: usize,
    /// The version of its files.
    pub version: usize,
    /// The versions that have been uploaded after the first, and the current one.
    pub uploads: u64,
    pub current: u64,
    pub tenant: TenantId,
    pub is_broken: bool,
    /// Reading it crashes the shard.
    pub crashes_shard: bool,
    pub is_named: bool,
    pub pinned: bool,
    pub tokenizer: Option<Allocation>,
    /// The directory that it lies under.
    pub mount: usize,
    /// The members, if it is a merge.
    pub members: Option<[usize; 2]>,
}

/// The time that a step takes, beyond its ticks.
#[derive(Clone, Copy, Default)]
pub struct StepCost {
    pub fixed: Duration,
    pub per_token: Duration,
    /// Each token takes this long for each token of its context.
    pub per_attended_token: Duration,
}

struct Download {
    ends_at: usize,
    handle: AdapterHandle,
    adapter: usize,
    upload: String,
    members: Vec<AdapterHandle>,
}

/// A client that waits for its adapter's download, and is not yet in a queue.
struct AcquiringClient {
    id: usize,
    /// Whether its leases are still those on its merge's members.
    needs_merge: bool,
}

struct PendingBitmask {
    ready_at: usize,
    client: usize,
    draft: Draft,
}

pub struct Simulation {
    pub scheduler: Scheduler,
    pub shard: Shard,
    pub clients: Vec<Client>,
    pub sources: Vec<Source>,
    /// The config that the shard gets at its next restart.
    pub config: SchedulerConfig,
    pub tick: usize,
    pub step_ticks: usize,
    pub step_cost: StepCost,
    /// The time that each step has taken, by `step_cost`.
    pub step_times: Vec<Duration>,
    pub restart_ticks: usize,
    pub download_count: usize,
    pub crashes: usize,
    /// Moves that are still to fail.
    pub failing_moves: usize,
    /// The bytes that the disk cache and a download can take together.
    pub disk_size: u64,
    pub steps: VecDeque<Step>,
    /// The tenants whose pauses have been acknowledged, and those whose have not yet.
    paused: HashSet<TenantId>,
    pausing: HashSet<TenantId>,
    /// The time of the first tick, plus all `step_times`.
    start: Instant,
    /// The tick at which a crashed shard is back.
    restart: Option<usize>,
    acquiring: Vec<AcquiringClient>,
    downloads: Vec<Download>,
    pending_bitmasks: Vec<PendingBitmask>,
    moves: VecDeque<MoveRequest>,
    /// Whether anything has happened since the last schedule.
    has_events: bool,
}

impl Simulation {
    pub fn new(config: SchedulerConfig, sources: Vec<Source>) -> Self {
        Self {
            scheduler: Scheduler::new(config.clone()),
            shard: Shard::new(&config),
            clients: Vec::new(),
            sources,
            config,
            tick: 0,
            step_ticks: 1,
            step_cost: StepCost::default(),
            step_times: Vec::new(),
            restart_ticks: 3,
            download_count: 0,
            crashes: 0,
            failing_moves: 0,
            disk_size: u64::MAX,
            steps: VecDeque::new(),
            paused: HashSet::new(),
            pausing: HashSet::new(),
            start: Instant::now(),
            restart: None,
            acquiring: Vec::new(),
            downloads: Vec::new(),
            pending_bitmasks: Vec::new(),
            moves: VecDeque::new(),
            has_events: false,
        }
    }

    pub fn with_sizes(config: SchedulerConfig, sizes: &[u64]) -> Self {
        let sources = sizes.iter().map(|&bytes| Source { bytes, ..Source::default() });
        Self::new(config, sources.collect())
    }

    pub fn send(&mut self, adapter: Option<usize>, prompt: &[u32], max_tokens: usize) -> usize {
        self.submit(RequestSpec::new(adapter, prompt, max_tokens))
    }

    pub fn submit(&mut self, spec: RequestSpec) -> usize {
        let id = self.clients.len();
        let adapter = spec.adapter;
        let version = spec.version;
        self.clients.push(Client { tokens: spec.prompt.clone(), spec, ..Client::default() });
        let members = adapter.and_then(|adapter| self.sources[adapter].members);
        for adapter in members.map_or(Vec::from_iter(adapter), Vec::from) {
            let Source { uploads, current, .. } = self.sources[adapter];
            let version = version.map_or(current, |version| version.min(uploads));
            self.clients[id].upload = version;
            self.acquire(id, self.spec(adapter, version));
        }
        self.acquiring.push(AcquiringClient { id, needs_merge: members.is_some() });
        self.schedule();
        id
    }

    pub fn cancel(&mut self, client: usize) {
        self.end(client, Ok(End::Cancelled));
        self.schedule();
    }

    pub fn invalidate(&mut self, adapter: usize) {
        for version in 0..=self.sources[adapter].uploads {
            self.scheduler.invalidate(&self.spec(adapter, version));
        }
        self.schedule();
    }

    /// Makes a version current, as an upload or a rollback does. A pin goes with that.
    pub fn activate(&mut self, adapter: usize, version: u64) {
        let Source { current, pinned, uploads, .. } = self.sources[adapter];
        for changed in [current, version].into_iter().filter(|_| pinned) {
            self.scheduler.invalidate(&self.spec(adapter, changed));
        }
        self.sources[adapter].current = version;
        self.sources[adapter].uploads = uploads.max(version);
        self.schedule();
    }

    pub fn pause(&mut self, by: TenantId, mode: Option<PauseMode>) {
        self.paused.remove(&by);
        self.pausing.remove(&by);
        self.pausing.extend(mode.map(|_| by));
        self.scheduler.pause(by, mode, self.now());
        self.schedule();
    }

    pub fn status(&self) -> TierStatus {
        self.scheduler.status(Viewer::Admin)
    }

    /// Expires timeouts, as the driver's timer does.
    pub fn expire(&mut self) {
        self.scheduler.expire_timeouts(self.now());
        self.schedule();
    }

    pub fn crash(&mut self) {
        if self.restart.replace(self.tick + self.restart_ticks).is_none() {
            self.crashes += 1;
            self.downloads.clear();
            self.moves.clear();
            self.steps.clear();
            self.shard = Shard::new(&self.config);
            self.scheduler.on_shards_lost(self.now());
            self.schedule();
        }
    }

    pub fn state(&self, adapter: usize) -> Option<AdapterState> {
        let status = self.status().adapters;
        status.iter().find(|status| status.id == adapter.to_string()).map(|status| status.state)
    }

    pub fn num_open(&self, adapter: Option<usize>) -> usize {
        let is_open = |client: &&Client| client.end.is_none() && client.spec.adapter == adapter;
        self.clients.iter().filter(is_open).count()
    }

    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.tick + 100_000;
        while !is_done(self) {
            assert!(self.tick < deadline, "no progress");
            self.advance();
        }
    }

    pub fn finish(&mut self) {
        self.run_until(|sim| {
            sim.restart.is_none()
                && sim.downloads.is_empty()
                && sim.pending_bitmasks.is_empty()
                && sim.moves.is_empty()
                && sim.steps.is_empty()
        });
        let has_ended = |client: &Client| client.end.is_some();
        assert!(self.clients.iter().all(has_ended), "a request waits for nothing");
    }

    fn now(&self) -> Instant {
        self.start + TICK * self.tick as u32
    }

    fn spec(&self, adapter: usize, version: u64) -> AdapterSpec {
        let id = adapter.to_string();
        let origin = Origin::Adapter(AdapterSource {
            id: id.clone(),
            source: Some(version.to_string()),
            ..AdapterSource::default()
        });
        let Source { is_named, pinned, mount, tenant, current, .. } = self.sources[adapter];
        let fingerprint = (is_named || pinned).then(Default::default);
        let download_queue = DownloadQueue::Directory(mount.to_string().into());
        AdapterSpec {
            tenant,
            id,
            origin,
            download_queue,
            version,
            fingerprint,
            pinned: pinned && version == current,
        }
    }
}
