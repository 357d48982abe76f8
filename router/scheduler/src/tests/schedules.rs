//! Random schedules with every kind of fault. The shard checks each order and the clients each
//! token. This checks that nobody starves, that nothing fails without cause and that nothing leaks.

use super::client::{Client, Fault, RequestSpec};
use super::simulation::{Simulation, Source, TICK, roomy_config};
use super::{cache, fairness};
use crate::kv_cache::{KvCacheGroup, KvCacheKind};
use crate::{KvCacheConfig, PauseMode, QueueLimits, SchedulerConfig, TenantShare};
use fastrand::Rng;
use lorabay_types::proto::Image;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{Error, ErrorKind, SpeculativeConfig, TenantId};
use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::thread::{available_parallelism, scope};
use std::time::Instant;

const MAX_PROMPT: usize = 14;
const MAX_OUTPUT: usize = 10;
/// Far more than a schedule's requests need, even one token at a time.
const STARVATION_TICKS: usize = 20_000;
const TENANTS: [TenantId; 3] = [TenantId::OPERATOR, TenantId(Some("a")), TenantId(Some("b"))];

#[test]
fn ten_thousand_schedules() {
    run(10_000);
}

#[test]
fn several_culprits_do_not_shield_each_other() {
    for seed in [20_340, 72_413, 337_921, 588_206, 918_241] {
        Schedule::new(seed, None).play();
    }
}

#[test]
fn a_failed_move_gets_no_bystander_blamed() {
    Schedule::new(81_388, None).play();
}

#[test]
fn a_paused_culprit_gets_no_bystander_blamed() {
    for seed in [81_553, 270_892] {
        Schedule::of_any_kind(seed).play();
    }
}

#[test]
fn tenants_take_turns_at_a_single_batch_slot() {
    Schedule::of_any_kind(318_776).play();
}

#[test]
#[ignore = "takes minutes: make simulate"]
fn a_million_schedules() {
    run(1_000_000);
}

fn run(count: u64) {
    let began = Instant::now();
    let threads = available_parallelism().map_or(1, usize::from);
    let totals = Mutex::new(BTreeMap::new());
    let play = |seed| {
        let outcome = catch_unwind(|| {
            if seed % 10 == 0 {
                fairness::check_flood(seed);
            }
            Schedule::of_any_kind(seed).play()
        });
        let sim = outcome.unwrap_or_else(|_| panic!("the schedule of seed {seed} failed"));
        let mut totals = totals.lock().unwrap();
        for (name, figure) in figures(&sim) {
            *totals.entry(name).or_default() += figure as u64;
        }
    };
    scope(|scope| {
        for first in 0..threads as u64 {
            scope.spawn(move || (first..count).step_by(threads).for_each(play));
        }
    });
    let totals: BTreeMap<_, u64> = totals.into_inner().unwrap();
    println!("{count} schedules in {:.0?} on {threads} threads:", began.elapsed());
    for (name, total) in &totals {
        println!("{total:>12} {name}");
        assert!(*total > count / 100, "the schedules have too few {name}");
    }
    assert!(totals["requests finished"] > 2 * totals["requests failed for a cause"]);
}

fn figures(sim: &Simulation) -> [(&'static str, usize); 11] {
    let ends = || sim.clients.iter().filter_map(|client| client.end.as_ref());
    [
        ("requests finished", ends().filter(|end| **end == Ok(true)).count()),
        ("requests cancelled", ends().filter(|end| **end == Ok(false)).count()),
        ("requests failed for a cause", ends().filter(|end| end.is_err()).count()),
        ("tokens checked", sim.clients.iter().map(|client| client.output().len()).sum()),
        ("states restored since the last crash", sim.shard.restores),
        ("uploads", sim.sources.iter().map(|source| source.uploads as usize).sum()),
        (
            "requests of tenants",
            sim.clients.iter().filter(|client| !client.spec.share.tenant.is_operator()).count(),
        ),
        ("draft tokens accepted", sim.clients.iter().map(|client| client.accepted).sum()),
        ("draft tokens rejected", sim.clients.iter().map(|client| client.rejected).sum()),
        ("downloads", sim.download_count),
        ("crashes of the shard", sim.crashes),
    ]
}

struct Schedule {
    rng: Rng,
    sim: Simulation,
    /// With tenants there are also uploads, rollbacks and pauses.
    shares: Vec<TenantShare>,
    /// The randomness for pooling, images and aLoRA, if the schedule has them.
    tasks: Option<Rng>,
    /// The randomness for predictions, if the schedule has drafts.
    drafts: Option<Rng>,
    has_tight_queues: bool,
    /// One fault excuses many failures, so each schedule has only some kinds.
    may_fail_moves: bool,
    may_change_files: bool,
    /// The faults that were injected.
    injected_crashes: usize,
    has_failed_moves: bool,
    has_changed_files: bool,
}

impl Schedule {
    fn of_any_kind(seed: u64) -> Self {
        let groups = (!seed.is_multiple_of(4)).then(|| cache_config(&mut Rng::with_seed(!seed)));
        let schedule = Self::new(seed, groups);
        let schedule = if seed % 7 < 3 { schedule.with_tasks(seed) } else { schedule };
        let schedule = if seed % 11 > 3 { schedule.with_drafts(seed) } else { schedule };
        if seed.is_multiple_of(3) { schedule } else { schedule.with_tenants(seed) }
    }

    /// Without a layout, all layers attend in full.
    fn new(seed: u64, cache_config: Option<KvCacheConfig>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let has_tight_queues = rng.u8(..10) == 0;
        let config = config(&mut rng, has_tight_queues);
        let sources = sources(&mut rng);
        let mut sim = Simulation::new(
            SchedulerConfig { kv_cache: cache_config.unwrap_or(config.kv_cache), ..config },
            sources,
        );
        sim.step_ticks = rng.usize(1..3);
        sim.restart_ticks = rng.usize(1..6);
        if rng.u8(..4) == 0 {
            // Any one download fits, but not beside a full cache.
            sim.disk_size = rng.u64(105..200);
        }
        let (injected_crashes, has_failed_moves, has_changed_files) = Default::default();
        let may_fail_moves = rng.u8(..3) == 0;
        let may_change_files = rng.u8(..3) == 0;
        Self {
            rng,
            sim,
            shares: Vec::new(),
            tasks: None,
            drafts: None,
            has_tight_queues,
            may_fail_moves,
            may_change_files,
            injected_crashes,
            has_failed_moves,
            has_changed_files,
        }
    }

    /// A model whose tokens see each other has room in its windows for that, and no state.
    fn with_tasks(mut self, seed: u64) -> Self {
        let mut config = self.sim.config.clone();
        let KvCacheConfig { groups, longrope_threshold, .. } = &config.kv_cache;
        if longrope_threshold.is_none()
            && groups.iter().all(|group| group.kind == KvCacheKind::Full)
        {
            config.max_bidirectional_span = MAX_PROMPT;
        }
        self.tasks = Some(Rng::with_seed(seed ^ 7));
        self.with_limits(config)
    }

    /// A state cannot be taken back, so a model with one verifies no drafts.
    fn with_drafts(mut self, seed: u64) -> Self {
        let mut config = self.sim.config.clone();
        let mut rng = Rng::with_seed(seed ^ 11);
        if config.kv_cache.groups.iter().all(|group| group.kind != KvCacheKind::State) {
            config.speculation = SpeculativeConfig {
                num_speculative_tokens: rng.usize(1..8),
                step_overhead_tokens: rng.usize(..200),
            };
            self.drafts = Some(rng);
        }
        self.with_limits(config)
    }

    fn with_limits(mut self, config: SchedulerConfig) -> Self {
        let Simulation { step_ticks, restart_ticks, disk_size, sources, .. } = self.sim;
        self.sim = Simulation::new(config, sources);
        self.sim.step_ticks = step_ticks;
        self.sim.restart_ticks = restart_ticks;
        self.sim.disk_size = disk_size;
        self
    }

    fn with_tenants(mut self, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed.rotate_left(32));
        let weights = [0.1, 1.0, 1.0, 7.0];
        self.shares
            .extend(TENANTS.map(|tenant| TenantShare { tenant, weight: weights[rng.usize(..4)] }));
        for source in self.sim.sources.iter_mut().filter(|source| !source.pinned) {
            source.tenant = TENANTS[rng.usize(..3)];
        }
        self
    }

    fn play(mut self) -> Simulation {
        for _ in 0..self.rng.usize(1..60) {
            self.act();
        }
        // The tenants must get on while one of them stays paused for good.
        let stays_paused = (!self.shares.is_empty() && self.rng.bool()).then_some(TENANTS[2]);
        for TenantShare { tenant, .. } in self.shares.clone() {
            self.sim.pause(tenant, (stays_paused == Some(tenant)).then_some(PauseMode::Keep));
        }
        if self.rng.u8(..5) == 0 {
            self.compete(stays_paused);
        }
        stays_paused.into_iter().for_each(|tenant| self.sim.pause(tenant, None));
        self.sim.finish();
        self.check_failures();
        self.check_no_leaks();
        self.sim
    }

    fn act(&mut self) {
        let Self { rng, sim, shares, tasks, drafts, .. } = self;
        let has_spans = sim.config.max_bidirectional_span > 0;
        let mut spec = |rng: &mut Rng, adapter| {
            let mispredicts = drafts.as_mut().map(|rng| rng.u64(..) & rng.u64(..) & rng.u64(..));
            let spec = RequestSpec { mispredicts, ..spec(rng, adapter) };
            match tasks {
                Some(tasks) => with_task(tasks, spec, has_spans),
                None => spec,
            }
        };
        let adapter = rng.usize(..sim.sources.len());
        let Source { uploads, tenant, members, .. } = sim.sources[adapter];
        match rng.u8(..if shares.is_empty() { 100 } else { 116 }) {
            0..48 if shares.is_empty() => _ = sim.submit(spec(rng, adapter)),
            0..48 => {
                let owner_share =
                    shares.iter().find(|share| share.tenant == tenant && !tenant.is_operator());
                let share = *owner_share.unwrap_or(&shares[rng.usize(..3)]);
                let version = (rng.u8(..4) == 0).then(|| rng.u64(..=uploads));
                sim.submit(RequestSpec { share, version, ..spec(rng, adapter) });
            }
            100..105 if members.is_none() => sim.activate(adapter, uploads + 1),
            105..108 if members.is_none() => sim.activate(adapter, rng.u64(..=uploads)),
            108.. => {
                let modes = [None, None, Some(PauseMode::Keep), Some(PauseMode::Wait)];
                sim.pause(TENANTS[rng.usize(..3)], modes[rng.usize(..4)]);
            }
            48..58 if !sim.clients.is_empty() => sim.cancel(rng.usize(..sim.clients.len())),
            58..62 => sim.forget(adapter),
            62..64 if self.may_fail_moves => {
                (sim.failing_moves, self.has_failed_moves) = (sim.failing_moves + 1, true)
            }
            64..66 if self.may_change_files => {
                let source = &mut sim.sources[adapter];
                source.version += 1;
                source.is_broken = rng.u8(..3) == 0;
                self.has_changed_files = true;
            }
            66..69 => {
                let cache = &mut sim.config.kv_cache;
                for group in &mut cache.groups {
                    let fewest = fewest_blocks(group.kind, cache.block_size);
                    group.num_blocks = rng.usize(fewest..=group.num_blocks);
                    group.max_blocks_per_request =
                        group.max_blocks_per_request.min(group.num_blocks);
                }
                self.injected_crashes += 1;
                sim.crash();
            }
            69..72 => sim.expire(),
            _ => (0..rng.usize(1..8)).for_each(|_| sim.advance()),
        }
    }

    /// Two queues never run dry, and still the requests that are open must end.
    fn compete(&mut self, paused: Option<TenantId>) {
        let Self { rng, sim, shares, .. } = self;
        let is_harmless = |adapter: &usize| {
            let source = sim.sources[*adapter];
            source.members.is_none()
                && !source.crashes_shard
                && !source.is_broken
                && source.bytes <= 100
        };
        let mut flooded =
            [(); 2].map(|()| Some(rng.usize(..sim.sources.len())).filter(is_harmless));
        let ordinary = sim.clients.len();
        let deadline = sim.tick + STARVATION_TICKS;
        let mut flows = [[None; 2]; 2];
        let share = if shares.is_empty() { TenantShare::default() } else { shares[rng.usize(..2)] };
        let is_open =
            |client: &Client| client.end.is_none() && paused != Some(client.spec.share.tenant);
        while sim.clients[..ordinary].iter().any(is_open) {
            assert!(sim.tick < deadline, "a request starves");
            for (adapter, flows) in flooded.iter_mut().zip(&mut flows) {
                for flow in flows {
                    let end = flow.map_or(Some(Ok(true)), |id: usize| sim.clients[id].end.clone());
                    if let Some(end) = end {
                        // An adapter that fails would compete for nothing.
                        *adapter = adapter.filter(|_| end.is_ok());
                        let spec = RequestSpec::new(*adapter, &[1], rng.usize(4..=MAX_OUTPUT));
                        *flow = Some(sim.submit(RequestSpec { share, ..spec }));
                    }
                }
            }
            sim.advance();
        }
    }

    fn check_failures(&self) {
        let sim = &self.sim;
        for client in &sim.clients {
            if let Some(Err(error)) = &client.end {
                assert!(self.has_cause(client, error), "{error}");
            }
        }
        let ways_to_crash = |client: &Client| {
            usize::from(matches!(client.spec.fault, Some(Fault::Crashes(_))))
                + self.sources_of(client).filter(|source| source.crashes_shard).count()
        };
        // A culprit causes three crashes, but each other cause may leave bystanders to be blamed
        // first.
        let culprits: usize = sim.clients.iter().map(ways_to_crash).sum();
        assert!(
            sim.crashes
                <= self.injected_crashes + 3 * culprits * (culprits + self.injected_crashes)
        );
    }

    fn has_cause(&self, client: &Client, error: &Error) -> bool {
        let sim = &self.sim;
        let num_generated = client.output().len();
        let mut sources = self.sources_of(client);
        match error.kind {
            ErrorKind::AdapterNotFound => {
                self.has_changed_files || sources.any(|source| source.is_broken)
            }
            ErrorKind::AdapterUnusable => {
                client.spec.fault == Some(Fault::Fails(num_generated))
                    || sources.any(|source| source.bytes > sim.config.pool_bytes)
                    || (client.spec.adapter.is_some()
                        && sim.sources.iter().any(|source| source.pinned))
            }
            ErrorKind::Unavailable => {
                let is_lost = sim.crashes > 0 || sim.disk_size < u64::MAX;
                // What was lost must be read again, which a full disk prevents.
                let lacks_room = sim.disk_size < u64::MAX
                    && error.to_string().ends_with("reading it again failed: full");
                client.spec.adapter.is_some()
                    && (self.has_failed_moves
                        || lacks_room
                        || sim.crashes >= 3
                        || (self.has_changed_files && is_lost))
            }
            // What is in use stays in the disk cache.
            ErrorKind::DiskFull => sim.disk_size < u64::MAX,
            // If only requests cause crashes, no other request is ever blamed.
            ErrorKind::Internal => {
                let has_others = self.injected_crashes > 0
                    || sim.sources.iter().any(|source| source.crashes_shard);
                sim.crashes >= 3
                    && (has_others || matches!(client.spec.fault, Some(Fault::Crashes(_))))
            }
            ErrorKind::Overloaded => {
                (self.has_tight_queues || error.message.contains("paused")) && num_generated == 0
            }
            _ => false,
        }
    }

    fn sources_of(&self, client: &Client) -> impl Iterator<Item = Source> {
        let sources = &self.sim.sources;
        let source = client.spec.adapter.map(|adapter| sources[adapter]);
        let members = source.and_then(|source| source.members).into_iter().flatten();
        source.into_iter().chain(members.map(|member| sources[member]))
    }

    fn check_no_leaks(&mut self) {
        let sim = &mut self.sim;
        sim.expire();
        sim.finish();
        let status = sim.status();
        let config = &sim.scheduler.config;
        assert!(sim.shard.is_empty() && status.host_used_bytes <= config.host_bytes);
        sim.scheduler.batch.kv_cache.assert_unused();
        assert_eq!(
            [status.used_bytes, status.host_used_bytes, status.disk_used_bytes],
            [Tier::Device, Tier::Host, Tier::Disk].map(|tier| sim.shard.bytes_in(tier))
        );
        for adapter in 0..sim.sources.len() {
            sim.forget(adapter);
        }
        sim.finish();
        assert!(sim.shard.adapters.is_empty() && sim.status().adapters.is_empty());
        assert!(sim.scheduler.adapters.pins.is_empty());
    }
}

/// Returns the fewest blocks with which any request can finish alone.
fn fewest_blocks(kind: KvCacheKind, block_size: usize) -> usize {
    cache::request_blocks(kind, block_size, 1).min((MAX_PROMPT + MAX_OUTPUT).div_ceil(block_size))
}

fn cache_config(rng: &mut Rng) -> KvCacheConfig {
    let block_size = rng.usize(1..6);
    let kinds = cache::random_kinds(rng, 12);
    let group = |kind| {
        let most_spare = [3, 20][rng.usize(..2)];
        let num_blocks = fewest_blocks(kind, block_size) + rng.usize(..most_spare);
        let max_blocks = cache::request_blocks(kind, block_size, rng.usize(1..12));
        KvCacheGroup { kind, num_blocks, max_blocks_per_request: max_blocks.min(num_blocks) }
    };
    KvCacheConfig {
        block_size,
        groups: kinds.into_iter().map(group).collect(),
        enable_prefix_caching: rng.u8(..8) > 0,
        longrope_threshold: (rng.u8(..4) == 0).then(|| rng.usize(1..MAX_PROMPT + MAX_OUTPUT)),
    }
}

fn config(rng: &mut Rng, has_tight_queues: bool) -> SchedulerConfig {
    let block_size = rng.usize(1..6);
    let tight = QueueLimits {
        max_concurrent_downloads: rng.usize(1..4),
        max_queued_per_adapter: rng.usize(1..6),
        queue_timeout: TICK * rng.u32(1..30),
    };
    SchedulerConfig {
        host_bytes: rng.u64(..200),
        disk_bytes: rng.u64(..200),
        max_active_adapters: rng.usize(1..5),
        cycle_time: TICK * rng.u32(..12),
        kv_cache: cache::full(
            block_size,
            fewest_blocks(KvCacheKind::Full, block_size) + rng.usize(..20),
        ),
        max_num_batched_tokens: rng.usize(1..24),
        steps_in_flight: rng.usize(1..=2),
        queue_limits: if has_tight_queues { tight } else { roomy_config().queue_limits },
        ..roomy_config()
    }
}

fn sources(rng: &mut Rng) -> Vec<Source> {
    let plain = rng.usize(1..8);
    let merges = rng.usize(..3);
    let source = |index| {
        let is_merge = index >= plain;
        Source {
            bytes: rng.u64(..105),
            download_ticks: rng.usize(..12),
            is_broken: rng.u8(..20) == 0,
            crashes_shard: rng.u8(..60) == 0,
            is_named: rng.bool(),
            mount: rng.usize(..2),
            pinned: !is_merge && rng.u8(..20) == 0,
            members: is_merge.then(|| [rng.usize(..plain), rng.usize(..plain)]),
            ..Source::default()
        }
    };
    (0..plain + merges).map(source).collect()
}

fn spec(rng: &mut Rng, adapter: usize) -> RequestSpec {
    let length = rng.usize(1..=MAX_PROMPT);
    let count = rng.usize(1..=MAX_OUTPUT);
    RequestSpec {
        adapter: (rng.u8(..7) > 0).then_some(adapter),
        // Mostly zeros, so that prompts share prefixes.
        prompt: (0..length).map(|_| if rng.u8(..10) == 0 { rng.u32(..4) } else { 0 }).collect(),
        count,
        stops_at_eos: rng.bool(),
        cache_salt: (rng.u8(..8) == 0).then_some("salt"),
        prompt_logprobs: rng.u8(..5) == 0,
        bitmask_ticks: (rng.u8(..4) == 0).then(|| rng.usize(..4)),
        fault: match rng.u8(..100) {
            0..2 => Some(Fault::Crashes(rng.usize(..count))),
            2..6 => Some(Fault::Fails(rng.usize(..count))),
            _ => None,
        },
        ..RequestSpec::default()
    }
}

fn with_task(rng: &mut Rng, mut spec: RequestSpec, has_spans: bool) -> RequestSpec {
    let length = spec.prompt.len();
    if spec.adapter.is_some() && rng.bool() {
        spec.adapter_start = if rng.u8(..5) == 0 { usize::MAX } else { rng.usize(..length) };
    }
    if rng.u8(..3) == 0 {
        let start = rng.usize(..length.min(4));
        let run = start..rng.usize(start + 1..=length);
        let digest = rng.u8(..2);
        // Its digest decides its length, as a real one's does.
        let digest = format!("{digest} of {}", run.len());
        spec.images.push(Image {
            digest,
            start: start as u32,
            end: run.end as u32,
            ..<_>::default()
        });
        spec.spans.extend((has_spans && !run.contains(&spec.adapter_start)).then_some(run));
    }
    if rng.u8(..3) == 0 && spec.fault.is_none() {
        spec.pools_from = Some(rng.usize(..length));
        spec.count = 1;
    }
    spec
}
