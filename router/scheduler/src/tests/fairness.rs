//! One adapter floods the server, and another's request must hardly notice.

use super::cache;
use super::client::Ask;
use super::world::{World, roomy};
use crate::SchedulerConfig;
use crate::blocks::{KvCacheGroup, KvCacheKind};
use fastrand::Rng;

/// From a request's arrival until its first step is sent, with one step in flight and with two.
const STEPS_TO_START: [usize; 2] = [2, 5];
const FLOODED: Option<usize> = Some(0);
const OTHER: Option<usize> = Some(1);

fn with_two_residents(limits: SchedulerConfig) -> World {
    let mut world = World::with_sizes(limits, &[1, 1]);
    [FLOODED, OTHER].into_iter().for_each(|adapter| _ = world.send(adapter, &[1], 1));
    world.finish();
    world
}

/// The KV cache has room for the late request beside one of the flood, and often for no more.
pub fn check_flood(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let (block_size, step_tokens) = (rng.usize(1..6), rng.usize(2..24));
    let (longest_prompt, longest_output) = (rng.usize(1..60), rng.usize(1..40));
    let prompt = |rng: &mut Rng, length| (0..length).map(|_| rng.u32(..8) / 7).collect::<Vec<_>>();
    let (length, count) = (rng.usize(1..60), rng.usize(1..10));
    let (spare, steps_in_flight) = ([0, 10, 1000][rng.usize(..3)], rng.usize(1..=2));
    let kinds = cache::random_kinds(rng, 30);
    // Each snapshot ends a chunk.
    let cuts = if kinds.contains(&KvCacheKind::State) { 2 } else { 0 };
    let group = |kind| {
        let most = cache::request_blocks(kind, block_size, steps_in_flight * step_tokens);
        let blocks = |tokens: usize| match kind {
            KvCacheKind::State => 2,
            _ => tokens.div_ceil(block_size).min(most),
        };
        let both = blocks(longest_prompt + longest_output) + blocks(length + count);
        KvCacheGroup { kind, num_blocks: both + rng.usize(..=spare), max_blocks_per_request: most }
    };
    let cache = cache::layout(block_size, kinds.into_iter().map(group).collect());
    let limits = SchedulerConfig {
        kv_cache: cache,
        max_num_batched_tokens: step_tokens,
        steps_in_flight,
        ..roomy()
    };
    let mut world = with_two_residents(limits);
    for _ in 0..rng.usize(1..40) {
        let length = rng.usize(1..=longest_prompt);
        let ask = Ask::new(FLOODED, &prompt(rng, length), rng.usize(1..=longest_output));
        world.ask(Ask { mask_ticks: (rng.u8(..30) == 0).then_some(1), ..ask });
    }
    (0..rng.usize(..60)).for_each(|_| world.advance());

    let (sent, late) = (world.tick, world.send(OTHER, &prompt(rng, length), count));
    world.run_until(|world| world.clients[late].end.is_some());
    let client = &world.clients[late];
    let (started, answered) = (client.started_at.unwrap(), client.first_token_at.unwrap());
    assert!(started - sent <= STEPS_TO_START[steps_in_flight - 1], "it starts late");
    let steps_at_a_third = (3 * length).div_ceil(step_tokens) + cuts;
    assert!(answered - started <= steps_at_a_third + 2 + steps_in_flight, "its prompt crawls");
    assert!(world.tick - answered < count, "its decodes sit out steps");
}

/// The default limits of a CPU.
fn behind_a_flood(requests: usize, block_count: usize) -> World {
    let limits = SchedulerConfig {
        kv_cache: cache::full(64, block_count),
        max_num_batched_tokens: 256,
        ..roomy()
    };
    let mut world = with_two_residents(limits);
    (0..requests).for_each(|_| _ = world.send(FLOODED, &[1], 800));
    (0..70).for_each(|_| world.advance());
    world
}

#[test]
fn a_prompt_gets_half_of_each_step_beside_a_flood_of_decodes() {
    // With a row to spare, with none, and with no block.
    for (requests, block_count) in [(255, 4000), (600, 4000), (600, 256)] {
        let mut world = behind_a_flood(requests, block_count);
        let (sent, late) = (world.tick, world.send(OTHER, &[2; 1280], 1));
        world.run_until(|world| world.clients[late].end.is_some());
        assert!(world.tick - sent <= 1280 / 128 + 3, "{} steps", world.tick - sent);
    }
}

#[test]
fn a_second_flood_gets_half_of_the_rows_and_then_nothing_more_is_preempted() {
    let mut world = behind_a_flood(300, 4000);
    (0..300).for_each(|_| _ = world.send(OTHER, &[2], 800));
    (0..5).for_each(|_| world.advance());
    let started = world.shard.rows_started;
    (0..20).for_each(|_| world.advance());
    let working =
        world.steps[0].scheduled_requests.iter().map(|work| &world.clients[work.id as usize]);
    assert_eq!(working.filter(|client| client.ask.adapter == OTHER).count(), 128);
    assert_eq!(world.shard.rows_started, started);
}

#[test]
fn adapters_with_one_request_each_are_served_in_order_and_never_preempted() {
    let mut world =
        World::with_sizes(SchedulerConfig { max_num_batched_tokens: 8, ..roomy() }, &[1; 30]);
    (0..30).for_each(|adapter| _ = world.send(Some(adapter), &[1; 4], 20));
    world.finish();
    assert!(world.clients.is_sorted_by_key(|client| client.started_at));
    assert_eq!(world.shard.rows_started, 30);
}
