//! Simulates the driver and the clients. A step takes one tick, unless `step_ticks` is set.

use super::client::{Client, RequestSpec};
use super::shard::{Held, Shard};
use super::{cache, model};
use crate::{
    Action, AdapterHandle, AdapterInfo, AdapterSpec, AdapterState, DownloadQueue, PauseMode,
    QueueLimits, Scheduler, SchedulerConfig, TierStatus, TokenOutput,
};
use lorabay_types::proto::download_request::Origin;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::proto::{AdapterSource, Merge, MoveRequest, MoveResult, Step};
use lorabay_types::{Draft, ErrorKind, Result, TenantId, Viewer};
use std::collections::{HashSet, VecDeque};
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub const TICK: Duration = Duration::from_millis(10);

pub fn roomy_config() -> SchedulerConfig {
    SchedulerConfig {
        pool_bytes: 100,
        host_bytes: 1000,
        disk_bytes: 0,
        max_active_adapters: 100,
        cycle_time: Duration::from_millis(200),
        kv_cache: cache::full(4, 1000),
        max_num_batched_tokens: 64,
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
    /// The directory that it lies under.
    pub mount: usize,
    /// The members, if it is a merge.
    pub members: Option<[usize; 2]>,
}

struct Download {
    end: usize,
    handle: AdapterHandle,
    adapter: usize,
    upload: String,
    parts: Vec<AdapterHandle>,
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
    start: Instant,
    /// The tick at which a dead shard is back.
    restart: Option<usize>,
    /// Clients that are not yet submitted, and whether each still waits for a merge's members.
    acquiring: Vec<(usize, bool)>,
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

    pub fn send(&mut self, adapter: Option<usize>, prompt: &[u32], count: usize) -> usize {
        self.submit(RequestSpec::new(adapter, prompt, count))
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
        self.acquiring.push((id, members.is_some()));
        self.settle();
        id
    }

    pub fn cancel(&mut self, client: usize) {
        self.end(client, Ok(false));
        self.settle();
    }

    pub fn forget(&mut self, adapter: usize) {
        for version in 0..=self.sources[adapter].uploads {
            self.scheduler.invalidate(&self.spec(adapter, version));
        }
        self.settle();
    }

    /// Makes a version current, as an upload or a rollback does. A pin goes with that.
    pub fn activate(&mut self, adapter: usize, version: u64) {
        let Source { current, pinned, uploads, .. } = self.sources[adapter];
        for changed in [current, version].into_iter().filter(|_| pinned) {
            self.scheduler.invalidate(&self.spec(adapter, changed));
        }
        self.sources[adapter].current = version;
        self.sources[adapter].uploads = uploads.max(version);
        self.settle();
    }

    pub fn pause(&mut self, by: TenantId, mode: Option<PauseMode>) {
        self.paused.remove(&by);
        self.pausing.remove(&by);
        self.pausing.extend(mode.map(|_| by));
        self.scheduler.pause(by, mode, self.now());
        self.settle();
    }

    pub fn status(&self) -> TierStatus {
        self.scheduler.status(Viewer::Admin)
    }

    /// Expires timeouts, as the driver's timer does.
    pub fn expire(&mut self) {
        self.scheduler.expire_timeouts(self.now());
        self.settle();
    }

    pub fn crash(&mut self) {
        if self.restart.replace(self.tick + self.restart_ticks).is_none() {
            self.crashes += 1;
            (self.downloads, self.moves, self.steps) = Default::default();
            self.shard = Shard::new(&self.config);
            self.scheduler.on_shards_lost(self.now());
            self.settle();
        }
    }

    pub fn state(&self, adapter: usize) -> Option<AdapterState> {
        let status = self.status().adapters;
        status.iter().find(|status| status.id == adapter.to_string()).map(|status| status.state)
    }

    pub fn open(&self, adapter: Option<usize>) -> usize {
        let is_open = |client: &&Client| client.end.is_none() && client.spec.adapter == adapter;
        self.clients.iter().filter(is_open).count()
    }

    /// Advances one tick. Only an event leads to a schedule, so that a request which waits for no
    /// event is caught.
    pub fn advance(&mut self) {
        self.tick += 1;
        let tick = self.tick;
        let now = self.now();
        if self.restart.take_if(|end| *end <= tick).is_some() {
            self.shard = Shard::new(&self.config);
            self.has_events = true;
            self.scheduler.on_shards_restarted(self.config.clone());
        }
        let ready = self.pending_bitmasks.extract_if(.., |pending| pending.ready_at <= tick);
        for PendingBitmask { client, draft, .. } in Vec::from_iter(ready) {
            self.send_bitmask(client, draft);
        }
        for done in
            self.downloads.extract_if(.., |download| download.end <= tick).collect::<Vec<_>>()
        {
            if self.sources[done.adapter].crashes_shard {
                return self.crash();
            }
            let outcome = self.download(&done);
            self.scheduler.on_download_finished(done.handle, outcome, now);
            self.has_events = true;
        }
        // Moves run before the step, so that an eviction which is ordered too early is caught.
        if let Some(order) = self.moves.pop_front() {
            let is_drop = order.to() == Tier::Nowhere;
            let is_doomed = self.failing_moves > 0 && !is_drop;
            self.failing_moves -= usize::from(is_doomed);
            let bytes = self.shard.adapters.get(&order.handle).map_or(0, |held| held.bytes);
            let fails = is_doomed || (order.to() == Tier::Disk && !self.disk_holds(bytes));
            let error = (!self.shard.move_adapter(order, fails) && !is_drop).then(|| "lost".into());
            self.scheduler.on_move_finished(MoveResult { request: Some(order), error }, now);
            self.has_events = true;
        }
        if let Some(step) = self.steps.pop_front_if(|_| tick.is_multiple_of(self.step_ticks)) {
            let Some(result) = self.shard.step(step, &self.clients) else { return self.crash() };
            let actions = self.scheduler.update_from_output(result);
            self.carry_out(actions);
            self.has_events = true;
        }
        if self.has_events {
            self.settle();
        }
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

    fn disk_holds(&self, bytes: u64) -> bool {
        self.shard.bytes_in(Tier::Disk) + bytes <= self.disk_size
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

    fn acquire(&mut self, id: usize, spec: AdapterSpec) {
        if self.clients[id].end.is_none() {
            match self.scheduler.acquire_adapter(spec, self.now()) {
                Ok(handle) => self.clients[id].leases.push(handle),
                Err(error) => self.end(id, Err(error)),
            }
        }
    }

    fn download(&mut self, download: &Download) -> Result<AdapterInfo> {
        let Source { bytes, version, is_broken, .. } = self.sources[download.adapter];
        if is_broken {
            return Err(ErrorKind::AdapterNotFound.error("broken"));
        }
        if download.parts.is_empty() && !self.disk_holds(bytes) {
            return Err(ErrorKind::DiskFull.error("full"));
        }
        let mut digest = format!("{}.{version}@{}", download.adapter, download.upload);
        for part in &download.parts {
            let lost = || ErrorKind::Unavailable.error("a member is lost");
            digest += &self.shard.adapters.get(part).ok_or_else(lost)?.digest;
        }
        let digest: Arc<str> = digest.into();
        let held = Held { digest: digest.clone(), bytes, tier: Tier::Host };
        assert!(self.shard.adapters.insert(download.handle, held).is_none());
        Ok(AdapterInfo {
            digest,
            fingerprint: None,
            source: String::new(),
            bytes,
            memory_fraction: 0.0,
            rank: 1,
            metadata: Arc::new(()),
        })
    }

    fn settle(&mut self) {
        loop {
            self.submit_ready();
            self.has_events = false;
            let actions = self.scheduler.schedule(self.now());
            self.carry_out(actions);
            self.submit_ready();
            if !self.has_events {
                self.paused.extend(self.pausing.extract_if(|by| !self.scheduler.is_pausing(*by)));
                return;
            }
        }
    }

    fn submit_ready(&mut self) {
        for (id, needs_merge) in take(&mut self.acquiring) {
            let leases = self.clients[id].leases.iter();
            let outcomes: Option<Result<Vec<_>>> =
                leases.map(|handle| self.scheduler.download_result(*handle)).collect();
            self.has_events |= outcomes.is_some();
            match outcomes {
                _ if self.clients[id].end.is_some() => {}
                None => self.acquiring.push((id, needs_merge)),
                Some(Err(error)) => self.end(id, Err(error)),
                Some(Ok(_)) if needs_merge => self.merge(id),
                Some(Ok(infos)) => {
                    let now = self.now();
                    let client = &mut self.clients[id];
                    client.weights = model::weights(infos.first().map(|info| &*info.digest));
                    let version = infos.first().and_then(|info| info.digest.split('@').nth(1));
                    assert!(version.is_none_or(|version_number| {
                        version_number
                            .parse()
                            .ok()
                            .is_none_or(|version_number: u64| version_number == client.upload)
                    }));
                    let request = client.request(&self.config.kv_cache);
                    match self.scheduler.check_queue_capacity(request.queue_key()) {
                        Ok(()) => self.scheduler.add_request(id as u64, request, now),
                        Err(error) => self.end(id, Err(error)),
                    }
                }
            }
        }
    }

    fn merge(&mut self, id: usize) {
        let client = &mut self.clients[id];
        let name = client.spec.adapter.unwrap().to_string();
        let handles = take(&mut client.leases);
        let merge = Merge { handles: handles.clone(), strategy: name.clone(), ..Merge::default() };
        let spec = AdapterSpec::for_merge(client.spec.share.tenant, name, merge);
        self.acquire(id, spec);
        handles.into_iter().for_each(|member| _ = self.scheduler.release_adapter(member));
        self.acquiring.push((id, false));
    }

    fn advance_grammar(&mut self, id: usize, tokens: &[u32], draft: Draft) {
        let client = &mut self.clients[id];
        client.grammar_tokens.extend(tokens);
        assert_eq!(client.grammar_tokens, client.output());
        match client.spec.bitmask_ticks.expect("only a grammar follows") {
            0 => self.send_bitmask(id, draft),
            ticks => self.pending_bitmasks.push(PendingBitmask {
                ready_at: self.tick + ticks,
                client: id,
                draft,
            }),
        }
    }

    fn send_bitmask(&mut self, id: usize, mut draft: Draft) {
        let client = &self.clients[id];
        for (position, draft_token) in (client.tokens.len() + 1..).zip(&mut draft.tokens) {
            draft_token.grammar_bitmask = model::bitmask(position);
        }
        self.scheduler.set_grammar_bitmask(id as u64, client.bitmask().unwrap(), draft);
        self.has_events = true;
    }

    fn carry_out(&mut self, actions: Vec<Action>) {
        for output in actions {
            assert!(self.restart.is_none() || matches!(output, Action::Output(..)));
            match output {
                Action::Download(request) => {
                    let (name, upload, parts) = match request.origin.unwrap() {
                        Origin::Adapter(source) => (source.id, source.source.unwrap(), Vec::new()),
                        Origin::Merge(merge) => (merge.strategy, "merge".into(), merge.handles),
                    };
                    let adapter: usize = name.parse().unwrap();
                    let end = self.tick + self.sources[adapter].download_ticks;
                    self.downloads.push(Download {
                        end,
                        handle: request.handle,
                        adapter,
                        upload,
                        parts,
                    });
                    self.download_count += 1;
                }
                Action::Move { order, .. } => self.moves.push_back(order),
                Action::Step(step) => self.send_step(step),
                Action::Output(id, result) => self.receive(id as usize, result),
                Action::AdvanceGrammar(id, tokens, draft) => {
                    self.advance_grammar(id as usize, &tokens, draft)
                }
            }
        }
    }

    fn send_step(&mut self, step: Step) {
        assert!(self.steps.len() < self.config.steps_in_flight);
        for new in &step.new_requests {
            let client = &mut self.clients[new.id as usize];
            assert_eq!(new.token_ids, client.tokens);
            client.started_at.get_or_insert(self.tick);
        }
        let mut in_flight = self.steps.iter().flat_map(|earlier| &earlier.scheduled_requests);
        let is_free = |id| self.clients[id as usize].spec.bitmask_ticks.is_none();
        assert!(in_flight.all(|work| is_free(work.id) && work.draft_token_ids.is_empty()));
        self.steps.push_back(step);
    }

    fn receive(&mut self, id: usize, result: Result<TokenOutput>) {
        let client = &mut self.clients[id];
        assert!(client.end.is_none(), "an output after the end");
        let token_output = match result {
            Ok(token_output) => token_output,
            Err(error) => return self.end(id, Err(error)),
        };
        let pausers = [TenantId::OPERATOR, client.spec.share.tenant];
        assert!(!pausers.iter().any(|by| self.paused.contains(by)), "a token during a pause");
        client.receive(&token_output, &self.config.kv_cache);
        client.first_token_at.get_or_insert(self.tick);
        if token_output.is_last {
            self.end(id, Ok(true));
        }
    }

    fn end(&mut self, id: usize, end: Result<bool>) {
        self.clients[id].end.get_or_insert(end);
        self.scheduler.abort_request(id as u64);
        for handle in take(&mut self.clients[id].leases) {
            self.scheduler.release_adapter(handle);
        }
        self.has_events = true;
    }
}
