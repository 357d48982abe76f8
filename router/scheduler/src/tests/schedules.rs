//! Random schedules with every kind of fault. The shard checks each order and the clients each
//! token. This checks that nobody starves, that nothing fails without cause and that nothing leaks.

use super::client::{Ask, Client, Trap};
use super::world::{Source, TICK, World, roomy};
use super::{cache, fairness};
use crate::blocks::{KvCacheGroup, KvCacheKind};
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
fn a_quick_share_of_the_schedules() {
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
fn tenants_take_turns_at_a_single_row() {
    Schedule::of_any_kind(318_776).play();
}

#[test]
#[ignore = "takes minutes: make simulate"]
fn a_million_schedules() {
    run(1_000_000);
}

fn run(count: u64) {
    let (began, threads) = (Instant::now(), available_parallelism().map_or(1, usize::from));
    let totals = Mutex::new(BTreeMap::new());
    let play = |seed| {
        let outcome = catch_unwind(|| {
            if seed % 10 == 0 {
                fairness::check_flood(seed);
            }
            Schedule::of_any_kind(seed).play()
        });
        let world = outcome.unwrap_or_else(|_| panic!("the schedule of seed {seed} failed"));
        let mut totals = totals.lock().unwrap();
        for (name, figure) in figures(&world) {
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

fn figures(world: &World) -> [(&'static str, usize); 11] {
    let ends = || world.clients.iter().filter_map(|client| client.end.as_ref());
    [
        ("requests finished", ends().filter(|end| **end == Ok(true)).count()),
        ("requests cancelled", ends().filter(|end| **end == Ok(false)).count()),
        ("requests failed for a cause", ends().filter(|end| end.is_err()).count()),
        ("tokens checked", world.clients.iter().map(|client| client.output().len()).sum()),
        ("states restored since the last death", world.shard.restores),
        ("uploads", world.sources.iter().map(|source| source.uploads as usize).sum()),
        (
            "requests of tenants",
            world.clients.iter().filter(|one| !one.ask.share.tenant.is_operator()).count(),
        ),
        ("guesses accepted", world.clients.iter().map(|client| client.accepted).sum()),
        ("guesses rejected", world.clients.iter().map(|client| client.rejected).sum()),
        ("downloads", world.download_count),
        ("deaths of the shard", world.deaths),
    ]
}

struct Schedule {
    rng: Rng,
    world: World,
    /// With tenants there are also uploads, rollbacks and pauses.
    shares: Vec<TenantShare>,
    /// For pooling, images and aLoRA, if the schedule has them.
    tasks: Option<Rng>,
    /// For predictions, if it has drafts.
    drafts: Option<Rng>,
    has_tight_queues: bool,
    /// One fault excuses many failures, so each schedule has only some kinds.
    may_fail_moves: bool,
    may_change_files: bool,
    /// The faults that were injected.
    kills: usize,
    has_failed_moves: bool,
    has_changed_files: bool,
}

impl Schedule {
    fn of_any_kind(seed: u64) -> Self {
        let groups = (!seed.is_multiple_of(4)).then(|| layout(&mut Rng::with_seed(!seed)));
        let schedule = Self::new(seed, groups);
        let schedule = if seed % 7 < 3 { schedule.with_tasks(seed) } else { schedule };
        let schedule = if seed % 11 > 3 { schedule.with_drafts(seed) } else { schedule };
        if seed.is_multiple_of(3) { schedule } else { schedule.with_tenants(seed) }
    }

    /// Without a layout, all layers attend in full.
    fn new(seed: u64, layout: Option<KvCacheConfig>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let has_tight_queues = rng.u8(..10) == 0;
        let (limits, sources) = (limits(&mut rng, has_tight_queues), sources(&mut rng));
        let mut world = World::new(
            SchedulerConfig { kv_cache: layout.unwrap_or(limits.kv_cache), ..limits },
            sources,
        );
        (world.step_ticks, world.restart_ticks) = (rng.usize(1..3), rng.usize(1..6));
        if rng.u8(..4) == 0 {
            // Any one download fits, but not beside a full cache.
            world.disk_size = rng.u64(105..200);
        }
        let (kills, has_failed_moves, has_changed_files) = Default::default();
        let (may_fail_moves, may_change_files) = (rng.u8(..3) == 0, rng.u8(..3) == 0);
        Self {
            rng,
            world,
            shares: Vec::new(),
            tasks: None,
            drafts: None,
            has_tight_queues,
            may_fail_moves,
            may_change_files,
            kills,
            has_failed_moves,
            has_changed_files,
        }
    }

    /// A model whose tokens see each other has room in its windows for that, and no state.
    fn with_tasks(mut self, seed: u64) -> Self {
        let mut limits = self.world.limits.clone();
        let KvCacheConfig { groups, longrope_threshold: short_context, .. } = &limits.kv_cache;
        if short_context.is_none() && groups.iter().all(|group| group.kind == KvCacheKind::Full) {
            limits.max_bidirectional_span = MAX_PROMPT;
        }
        self.tasks = Some(Rng::with_seed(seed ^ 7));
        self.with_limits(limits)
    }

    /// A state cannot be taken back, so a model with one verifies no drafts.
    fn with_drafts(mut self, seed: u64) -> Self {
        let (mut limits, mut rng) = (self.world.limits.clone(), Rng::with_seed(seed ^ 11));
        if limits.kv_cache.groups.iter().all(|group| group.kind != KvCacheKind::State) {
            limits.speculation = SpeculativeConfig {
                num_speculative_tokens: rng.usize(1..8),
                step_overhead_tokens: rng.usize(..200),
            };
            self.drafts = Some(rng);
        }
        self.with_limits(limits)
    }

    fn with_limits(mut self, limits: SchedulerConfig) -> Self {
        let World { step_ticks, restart_ticks, disk_size, sources, .. } = self.world;
        self.world = World::new(limits, sources);
        (self.world.step_ticks, self.world.restart_ticks) = (step_ticks, restart_ticks);
        self.world.disk_size = disk_size;
        self
    }

    fn with_tenants(mut self, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed.rotate_left(32));
        let weights = [0.1, 1.0, 1.0, 7.0];
        self.shares
            .extend(TENANTS.map(|tenant| TenantShare { tenant, weight: weights[rng.usize(..4)] }));
        for source in self.world.sources.iter_mut().filter(|source| !source.pinned) {
            source.tenant = TENANTS[rng.usize(..3)];
        }
        self
    }

    fn play(mut self) -> World {
        (0..self.rng.usize(1..60)).for_each(|_| self.act());
        // The tenants must get on while one of them stays paused for good.
        let stays_paused = (!self.shares.is_empty() && self.rng.bool()).then_some(TENANTS[2]);
        for TenantShare { tenant, .. } in self.shares.clone() {
            self.world.pause(tenant, (stays_paused == Some(tenant)).then_some(PauseMode::Keep));
        }
        if self.rng.u8(..5) == 0 {
            self.compete(stays_paused);
        }
        stays_paused.into_iter().for_each(|tenant| self.world.pause(tenant, None));
        self.world.finish();
        self.check_failures();
        self.check_books();
        self.world
    }

    fn act(&mut self) {
        let Self { rng, world, shares, tasks, drafts, .. } = self;
        let has_units = world.limits.max_bidirectional_span > 0;
        let mut ask = |rng: &mut Rng, adapter| {
            let mispredicts = drafts.as_mut().map(|own| own.u64(..) & own.u64(..) & own.u64(..));
            let ask = Ask { mispredicts, ..ask(rng, adapter) };
            match tasks {
                Some(tasks) => with_task(tasks, ask, has_units),
                None => ask,
            }
        };
        let adapter = rng.usize(..world.sources.len());
        let Source { uploads, tenant, members, .. } = world.sources[adapter];
        match rng.u8(..if shares.is_empty() { 100 } else { 116 }) {
            0..48 if shares.is_empty() => _ = world.ask(ask(rng, adapter)),
            0..48 => {
                let own = shares.iter().find(|own| own.tenant == tenant && !tenant.is_operator());
                let share = *own.unwrap_or(&shares[rng.usize(..3)]);
                let version = (rng.u8(..4) == 0).then(|| rng.u64(..=uploads));
                world.ask(Ask { share, version, ..ask(rng, adapter) });
            }
            100..105 if members.is_none() => world.activate(adapter, uploads + 1),
            105..108 if members.is_none() => world.activate(adapter, rng.u64(..=uploads)),
            108.. => {
                let modes = [None, None, Some(PauseMode::Keep), Some(PauseMode::Wait)];
                world.pause(TENANTS[rng.usize(..3)], modes[rng.usize(..4)]);
            }
            48..58 if !world.clients.is_empty() => world.cancel(rng.usize(..world.clients.len())),
            58..62 => world.forget(adapter),
            62..64 if self.may_fail_moves => {
                (world.failing_moves, self.has_failed_moves) = (world.failing_moves + 1, true)
            }
            64..66 if self.may_change_files => {
                let source = &mut world.sources[adapter];
                (source.version, source.is_broken) = (source.version + 1, rng.u8(..3) == 0);
                self.has_changed_files = true;
            }
            66..69 => {
                let cache = &mut world.limits.kv_cache;
                for group in &mut cache.groups {
                    let fewest = fewest_blocks(group.kind, cache.block_size);
                    group.num_blocks = rng.usize(fewest..=group.num_blocks);
                    group.max_blocks_per_request =
                        group.max_blocks_per_request.min(group.num_blocks);
                }
                self.kills += 1;
                world.kill();
            }
            69..72 => world.expire(),
            _ => (0..rng.usize(1..8)).for_each(|_| world.advance()),
        }
    }

    /// Two queues never run dry, and still the requests that are open must end.
    fn compete(&mut self, paused: Option<TenantId>) {
        let Self { rng, world, shares, .. } = self;
        let is_harmless = |adapter: &usize| {
            let source = world.sources[*adapter];
            source.members.is_none()
                && !source.is_deadly
                && !source.is_broken
                && source.bytes <= 100
        };
        let mut hogs = [(); 2].map(|()| Some(rng.usize(..world.sources.len())).filter(is_harmless));
        let (ordinary, deadline) = (world.clients.len(), world.tick + STARVATION_TICKS);
        let mut flows = [[None; 2]; 2];
        let share = if shares.is_empty() { TenantShare::default() } else { shares[rng.usize(..2)] };
        let is_open = |one: &Client| one.end.is_none() && paused != Some(one.ask.share.tenant);
        while world.clients[..ordinary].iter().any(is_open) {
            assert!(world.tick < deadline, "a request starves");
            for (hog, flows) in hogs.iter_mut().zip(&mut flows) {
                for flow in flows {
                    let end =
                        flow.map_or(Some(Ok(true)), |id: usize| world.clients[id].end.clone());
                    if let Some(end) = end {
                        // An adapter that fails would compete for nothing.
                        *hog = hog.filter(|_| end.is_ok());
                        let ask = Ask::new(*hog, &[1], rng.usize(4..=MAX_OUTPUT));
                        *flow = Some(world.ask(Ask { share, ..ask }));
                    }
                }
            }
            world.advance();
        }
    }

    fn check_failures(&self) {
        let world = &self.world;
        for client in &world.clients {
            if let Some(Err(error)) = &client.end {
                assert!(self.has_cause(client, error), "{error}");
            }
        }
        let ways_to_kill = |client: &Client| {
            usize::from(matches!(client.ask.trap, Some(Trap::Kills(_))))
                + self.sources_of(client).filter(|source| source.is_deadly).count()
        };
        // A culprit kills three times, but each other cause may leave bystanders to be blamed first.
        let culprits: usize = world.clients.iter().map(ways_to_kill).sum();
        assert!(world.deaths <= self.kills + 3 * culprits * (culprits + self.kills));
    }

    fn has_cause(&self, client: &Client, error: &Error) -> bool {
        let world = &self.world;
        let (made, mut sources) = (client.output().len(), self.sources_of(client));
        match error.kind {
            ErrorKind::AdapterNotFound => {
                self.has_changed_files || sources.any(|one| one.is_broken)
            }
            ErrorKind::AdapterUnusable => {
                client.ask.trap == Some(Trap::Fails(made))
                    || sources.any(|source| source.bytes > world.limits.pool_bytes)
                    || (client.ask.adapter.is_some() && world.sources.iter().any(|one| one.pinned))
            }
            ErrorKind::Unavailable => {
                let is_lost = world.deaths > 0 || world.disk_size < u64::MAX;
                // What was lost must be read again, which a full disk prevents.
                let lacks_room = world.disk_size < u64::MAX
                    && error.to_string().ends_with("reading it again failed: full");
                client.ask.adapter.is_some()
                    && (self.has_failed_moves
                        || lacks_room
                        || world.deaths >= 3
                        || (self.has_changed_files && is_lost))
            }
            // What is in use stays in the disk cache.
            ErrorKind::DiskFull => world.disk_size < u64::MAX,
            // Where only requests kill, no other is ever blamed.
            ErrorKind::Internal => {
                let has_others = self.kills > 0 || world.sources.iter().any(|one| one.is_deadly);
                world.deaths >= 3 && (has_others || matches!(client.ask.trap, Some(Trap::Kills(_))))
            }
            ErrorKind::Overloaded => {
                (self.has_tight_queues || error.message.contains("paused")) && made == 0
            }
            _ => false,
        }
    }

    fn sources_of(&self, client: &Client) -> impl Iterator<Item = Source> {
        let sources = &self.world.sources;
        let own = client.ask.adapter.map(|adapter| sources[adapter]);
        let members = own.and_then(|source| source.members).into_iter().flatten();
        own.into_iter().chain(members.map(|member| sources[member]))
    }

    fn check_books(&mut self) {
        let world = &mut self.world;
        world.expire();
        world.finish();
        let (status, limits) = (world.status(), &world.scheduler.limits);
        assert!(world.shard.is_empty() && status.host_used_bytes <= limits.host_bytes);
        world.scheduler.batch.blocks.assert_unused();
        assert_eq!(
            [status.used_bytes, status.host_used_bytes, status.disk_used_bytes],
            [Tier::Device, Tier::Host, Tier::Disk].map(|tier| world.shard.bytes_in(tier))
        );
        (0..world.sources.len()).for_each(|adapter| world.forget(adapter));
        world.finish();
        assert!(world.shard.adapters.is_empty() && world.status().adapters.is_empty());
        assert!(world.scheduler.adapters.pins.is_empty());
    }
}

/// With which any request can finish alone.
fn fewest_blocks(kind: KvCacheKind, block_size: usize) -> usize {
    cache::request_blocks(kind, block_size, 1).min((MAX_PROMPT + MAX_OUTPUT).div_ceil(block_size))
}

fn layout(rng: &mut Rng) -> KvCacheConfig {
    let (block_size, kinds) = (rng.usize(1..6), cache::random_kinds(rng, 12));
    let group = |kind| {
        let most_spare = [3, 20][rng.usize(..2)];
        let block_count = fewest_blocks(kind, block_size) + rng.usize(..most_spare);
        let most = cache::request_blocks(kind, block_size, rng.usize(1..12));
        KvCacheGroup {
            kind,
            num_blocks: block_count,
            max_blocks_per_request: most.min(block_count),
        }
    };
    KvCacheConfig {
        block_size,
        groups: kinds.into_iter().map(group).collect(),
        enable_prefix_caching: rng.u8(..8) > 0,
        longrope_threshold: (rng.u8(..4) == 0).then(|| rng.usize(1..MAX_PROMPT + MAX_OUTPUT)),
    }
}

fn limits(rng: &mut Rng, has_tight_queues: bool) -> SchedulerConfig {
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
        queue_limits: if has_tight_queues { tight } else { roomy().queue_limits },
        ..roomy()
    }
}

fn sources(rng: &mut Rng) -> Vec<Source> {
    let (plain, merges) = (rng.usize(1..8), rng.usize(..3));
    let source = |index| {
        let is_merge = index >= plain;
        Source {
            bytes: rng.u64(..105),
            download_ticks: rng.usize(..12),
            is_broken: rng.u8(..20) == 0,
            is_deadly: rng.u8(..60) == 0,
            is_named: rng.bool(),
            mount: rng.usize(..2),
            pinned: !is_merge && rng.u8(..20) == 0,
            members: is_merge.then(|| [rng.usize(..plain), rng.usize(..plain)]),
            ..Source::default()
        }
    };
    (0..plain + merges).map(source).collect()
}

fn ask(rng: &mut Rng, adapter: usize) -> Ask {
    let (length, count) = (rng.usize(1..=MAX_PROMPT), rng.usize(1..=MAX_OUTPUT));
    Ask {
        adapter: (rng.u8(..7) > 0).then_some(adapter),
        // Mostly zeros, so that prompts share prefixes.
        prompt: (0..length).map(|_| if rng.u8(..10) == 0 { rng.u32(..4) } else { 0 }).collect(),
        count,
        heeds_eos: rng.bool(),
        cache_salt: (rng.u8(..8) == 0).then_some("salt"),
        scores_prompt: rng.u8(..5) == 0,
        mask_ticks: (rng.u8(..4) == 0).then(|| rng.usize(..4)),
        trap: match rng.u8(..100) {
            0..2 => Some(Trap::Kills(rng.usize(..count))),
            2..6 => Some(Trap::Fails(rng.usize(..count))),
            _ => None,
        },
        ..Ask::default()
    }
}

fn with_task(rng: &mut Rng, mut ask: Ask, has_units: bool) -> Ask {
    let length = ask.prompt.len();
    if ask.adapter.is_some() && rng.bool() {
        ask.adapter_start = if rng.u8(..5) == 0 { usize::MAX } else { rng.usize(..length) };
    }
    if rng.u8(..3) == 0 {
        let start = rng.usize(..length.min(4));
        let (run, digest) = (start..rng.usize(start + 1..=length), rng.u8(..2));
        // Its digest decides its length, as a real one's does.
        let digest = format!("{digest} of {}", run.len());
        ask.images.push(Image {
            digest,
            start: start as u32,
            end: run.end as u32,
            ..<_>::default()
        });
        ask.units.extend((has_units && !run.contains(&ask.adapter_start)).then_some(run));
    }
    if rng.u8(..3) == 0 && ask.trap.is_none() {
        (ask.pools_from, ask.count) = (Some(rng.usize(..length)), 1);
    }
    ask
}
