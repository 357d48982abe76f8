//! Builds a schedule from its seed, and plays its random requests and faults.
//!
//! The regression tests name seeds, so the order in which random numbers are drawn must not change.

use super::random::{self, MAX_PROMPT};
use crate::kv_cache::KvCacheKind;
use crate::tests::client::RequestSpec;
use crate::tests::simulation::{Simulation, Source, TICK};
use crate::{KvCacheConfig, PauseMode, SchedulerConfig, StepTimeConfig, TenantShare};
use fastrand::Rng;
use lorabay_types::{Priority, SpeculativeConfig, TenantId};

const TENANTS: [TenantId; 3] = [TenantId::OPERATOR, TenantId(Some("a")), TenantId(Some("b"))];

/// One random run of the simulation, which its seed decides.
pub struct Schedule {
    pub rng: Rng,
    pub sim: Simulation,
    /// With tenants there are also uploads, rollbacks and pauses.
    pub shares: Vec<TenantShare>,
    /// The randomness for pooling, images and aLoRA, if the schedule has them.
    tasks: Option<Rng>,
    /// The randomness for predictions, if the schedule has drafts.
    drafts: Option<Rng>,
    /// The randomness for priorities, if the schedule has them.
    priorities: Option<Rng>,
    /// Whether every prompt is scored, so that many find logprobs in the prefix cache.
    scores_all: bool,
    pub has_tight_queues: bool,
    /// One fault excuses many failures, so each schedule has only some kinds.
    may_fail_moves: bool,
    may_change_files: bool,
    /// The faults that were injected.
    pub injected_crashes: usize,
    pub has_failed_moves: bool,
    pub has_changed_files: bool,
}

impl Schedule {
    pub fn of_any_kind(seed: u64) -> Self {
        let cache_config =
            (!seed.is_multiple_of(4)).then(|| random::cache_config(&mut Rng::with_seed(!seed)));
        let priorities = (seed % 19 < 7).then(|| Rng::with_seed(seed ^ 19));
        let schedule =
            Self { scores_all: seed % 17 < 4, priorities, ..Self::new(seed, cache_config) };
        let schedule = if seed % 7 < 3 { schedule.with_tasks(seed) } else { schedule };
        let schedule = if seed % 11 > 3 { schedule.with_drafts(seed) } else { schedule };
        let is_slow = (5..9).contains(&(seed % 13));
        let schedule = if is_slow { schedule.with_slow_steps(seed) } else { schedule };
        if seed.is_multiple_of(3) { schedule } else { schedule.with_tenants(seed) }
    }

    /// Without a `cache_config`, all layers use full attention.
    pub fn new(seed: u64, cache_config: Option<KvCacheConfig>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let has_tight_queues = rng.u8(..10) == 0;
        let config = random::scheduler_config(&mut rng, has_tight_queues);
        let sources = random::sources(&mut rng);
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

        let may_fail_moves = rng.u8(..3) == 0;
        let may_change_files = rng.u8(..3) == 0;
        Self {
            rng,
            sim,
            shares: Vec::new(),
            tasks: None,
            drafts: None,
            priorities: None,
            scores_all: false,
            has_tight_queues,
            may_fail_moves,
            may_change_files,
            injected_crashes: 0,
            has_failed_moves: false,
            has_changed_files: false,
        }
    }

    /// Adds pooling, images and aLoRA. Only a model with full attention gets bidirectional spans.
    fn with_tasks(mut self, seed: u64) -> Self {
        let mut config = self.sim.config.clone();
        let KvCacheConfig { groups, longrope_threshold, .. } = &config.kv_cache;
        if longrope_threshold.is_none()
            && groups.iter().all(|group| group.kind == KvCacheKind::Full)
        {
            config.max_bidirectional_span = MAX_PROMPT;
        }
        self.tasks = Some(Rng::with_seed(seed ^ 7));
        self.with_config(config)
    }

    /// Adds speculative decoding, unless the model has a recurrent state, which cannot roll back.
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
        self.with_config(config)
    }

    /// Makes steps take so long that the scheduler lowers their budgets.
    fn with_slow_steps(self, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed ^ 13);
        let step_time = StepTimeConfig {
            target: TICK * rng.u32(1..5),
            min_tokens: rng.usize(1..5),
            initial_token_time: TICK * rng.u32(..3),
        };
        let config = SchedulerConfig { step_time, ..self.sim.config.clone() };
        let mut schedule = self.with_config(config);
        schedule.sim.step_cost.per_token = TICK / rng.u32(1..8);
        schedule
    }

    fn with_config(mut self, config: SchedulerConfig) -> Self {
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

    /// Runs the schedule to its end, and checks the result.
    pub fn play(mut self) -> Simulation {
        for _ in 0..self.rng.usize(1..60) {
            self.act();
        }
        // The other tenants must make progress while one of them stays paused for good.
        let stays_paused = (!self.shares.is_empty() && self.rng.bool()).then_some(TENANTS[2]);
        for TenantShare { tenant, .. } in self.shares.clone() {
            self.sim.pause(tenant, (stays_paused == Some(tenant)).then_some(PauseMode::Keep));
        }
        if self.rng.u8(..5) == 0 {
            self.check_no_starvation(stays_paused);
        }
        if let Some(tenant) = stays_paused {
            self.sim.pause(tenant, None);
        }
        self.sim.finish();
        self.check_failures();
        self.check_no_leaks();
        self.sim
    }

    /// Does one random thing. The ranges below are the odds of each.
    fn act(&mut self) {
        let Self { rng, sim, shares, tasks, drafts, priorities, scores_all, .. } = self;
        let has_spans = sim.config.max_bidirectional_span > 0;
        let mut spec = |rng: &mut Rng, adapter| {
            let mispredicts = drafts.as_mut().map(|rng| rng.u64(..) & rng.u64(..) & rng.u64(..));
            let mut spec = RequestSpec { mispredicts, ..random::request(rng, adapter) };
            spec.prompt_logprobs |= *scores_all;
            spec.priority = Priority(priorities.as_mut().map_or(0, |rng| rng.i64(-1..=2)));
            match tasks {
                Some(tasks) => random::with_task(tasks, spec, has_spans),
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
            58..62 => sim.invalidate(adapter),
            62..64 if self.may_fail_moves => {
                sim.failing_moves += 1;
                self.has_failed_moves = true;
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
                    let fewest = random::fewest_blocks(group.kind, cache.block_size);
                    group.num_blocks = rng.usize(fewest..=group.num_blocks);
                    group.max_blocks_per_request =
                        group.max_blocks_per_request.min(group.num_blocks);
                }
                self.injected_crashes += 1;
                sim.crash();
            }
            69..72 => sim.expire(),
            _ => {
                for _ in 0..rng.usize(1..8) {
                    sim.advance();
                }
            }
        }
    }
}
