//! One adapter floods the server, and another's request must hardly notice.

use super::cache;
use super::client::RequestSpec;
use super::simulation::{Simulation, TICK, roomy_config};
use crate::kv_cache::{KvCacheGroup, KvCacheKind};
use crate::{SchedulerConfig, StepTimeConfig};
use fastrand::Rng;

/// The steps from a request's arrival until its first is sent, with one step in flight and with
/// two.
const STEPS_TO_START: [usize; 2] = [2, 5];
const FLOODED: Option<usize> = Some(0);
const OTHER: Option<usize> = Some(1);

fn with_two_residents(config: SchedulerConfig) -> Simulation {
    let mut sim = Simulation::with_sizes(config, &[1, 1]);
    for adapter in [FLOODED, OTHER] {
        sim.send(adapter, &[1], 1);
    }
    sim.finish();
    sim
}

/// Checks the bound on a late request's wait. The KV cache has room for that request beside one of
/// the flood's, and often for no more.
pub fn check_flood(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let block_size = rng.usize(1..6);
    let step_tokens = rng.usize(2..24);
    let longest_prompt = rng.usize(1..60);
    let longest_output = rng.usize(1..40);
    let prompt = |rng: &mut Rng, length| (0..length).map(|_| rng.u32(..8) / 7).collect::<Vec<_>>();
    let length = rng.usize(1..60);
    let max_tokens = rng.usize(1..10);
    let spare = [0, 10, 1000][rng.usize(..3)];
    let steps_in_flight = rng.usize(1..=2);
    let kinds = cache::random_kinds(rng, 30);
    // Each snapshot ends a chunk.
    let extra_chunks = if kinds.contains(&KvCacheKind::State) { 2 } else { 0 };
    let group = |kind| {
        let max_blocks = cache::request_blocks(kind, block_size, steps_in_flight * step_tokens);
        let blocks = |tokens: usize| match kind {
            KvCacheKind::State => 2,
            _ => tokens.div_ceil(block_size).min(max_blocks),
        };
        let both = blocks(longest_prompt + longest_output) + blocks(length + max_tokens);
        KvCacheGroup {
            kind,
            num_blocks: both + rng.usize(..=spare),
            max_blocks_per_request: max_blocks,
        }
    };
    let cache = cache::cache_config(block_size, kinds.into_iter().map(group).collect());
    // In half of the floods, slow steps lower the budget, down to this.
    let min_tokens = if rng.bool() { step_tokens } else { rng.usize(2..=step_tokens) };
    let config = SchedulerConfig {
        kv_cache: cache,
        max_num_batched_tokens: step_tokens,
        step_time: StepTimeConfig { min_tokens, ..StepTimeConfig::default() },
        steps_in_flight,
        ..roomy_config()
    };
    let mut sim = with_two_residents(config);
    sim.step_cost.per_token = TICK * rng.u32(5..100);
    for _ in 0..rng.usize(1..40) {
        let length = rng.usize(1..=longest_prompt);
        let spec = RequestSpec::new(FLOODED, &prompt(rng, length), rng.usize(1..=longest_output));
        sim.submit(RequestSpec { bitmask_ticks: (rng.u8(..30) == 0).then_some(1), ..spec });
    }
    for _ in 0..rng.usize(..60) {
        sim.advance();
    }

    let sent = sim.tick;
    let late = sim.send(OTHER, &prompt(rng, length), max_tokens);
    sim.run_until(|sim| sim.clients[late].end.is_some());
    let client = &sim.clients[late];
    let started = client.started_at.unwrap();
    let answered = client.first_token_at.unwrap();
    assert!(started - sent <= STEPS_TO_START[steps_in_flight - 1], "it starts late");
    let steps_at_a_third = (3 * length).div_ceil(min_tokens) + extra_chunks;
    assert!(answered - started <= steps_at_a_third + 2 + steps_in_flight, "its prefill is slow");
    assert!(sim.tick - answered < max_tokens, "its decodes miss steps");
}

/// Returns a flooded simulation with the default limits of a CPU.
fn behind_a_flood(requests: usize, num_blocks: usize) -> Simulation {
    let config = SchedulerConfig {
        kv_cache: cache::full(64, num_blocks),
        max_num_batched_tokens: 256,
        ..roomy_config()
    };
    let mut sim = with_two_residents(config);
    for _ in 0..requests {
        sim.send(FLOODED, &[1], 800);
    }
    for _ in 0..70 {
        sim.advance();
    }
    sim
}

#[test]
fn a_prompt_gets_half_of_each_step_beside_a_flood_of_decodes() {
    // The cases have a spare batch slot, no slot, and no block.
    for (requests, num_blocks) in [(255, 4000), (600, 4000), (600, 256)] {
        let mut sim = behind_a_flood(requests, num_blocks);
        let sent = sim.tick;
        let late = sim.send(OTHER, &[2; 1280], 1);
        sim.run_until(|sim| sim.clients[late].end.is_some());
        assert!(sim.tick - sent <= 1280 / 128 + 3, "{} steps", sim.tick - sent);
    }
}

#[test]
fn a_second_flood_gets_half_of_the_batch_and_then_nothing_more_is_preempted() {
    let mut sim = behind_a_flood(300, 4000);
    for _ in 0..300 {
        sim.send(OTHER, &[2], 800);
    }
    for _ in 0..5 {
        sim.advance();
    }
    let started = sim.shard.requests_started;
    for _ in 0..20 {
        sim.advance();
    }
    let scheduled =
        sim.steps[0].scheduled_requests.iter().map(|chunk| &sim.clients[chunk.id as usize]);
    assert_eq!(scheduled.filter(|client| client.spec.adapter == OTHER).count(), 128);
    assert_eq!(sim.shard.requests_started, started);
}

#[test]
fn adapters_with_one_request_each_are_served_in_order_and_never_preempted() {
    let mut sim = Simulation::with_sizes(
        SchedulerConfig { max_num_batched_tokens: 8, ..roomy_config() },
        &[1; 30],
    );
    for adapter in 0..30 {
        sim.send(Some(adapter), &[1; 4], 20);
    }
    sim.finish();
    assert!(sim.clients.is_sorted_by_key(|client| client.started_at));
    assert_eq!(sim.shard.requests_started, 30);
}
