//! What windows, recurrent states and a short context save and cost. Clients check every token.

use super::cache;
use super::client::Ask;
use super::world::{World, roomy};
use crate::SchedulerConfig;
use crate::blocks::KvCacheGroup;
use crate::blocks::KvCacheKind;
use crate::blocks::KvCacheKind::{Full, Sliding, State};
use lorabay_types::Viewer;
use std::mem::take;

const BLOCK: usize = 16;
const STEP: usize = 32;
const WINDOW: KvCacheKind = Sliding { window: 32 };

fn limits(groups: &[(KvCacheKind, usize)], steps_in_flight: usize) -> SchedulerConfig {
    let group = |&(kind, block_count): &(_, usize)| {
        let most = cache::request_blocks(kind, BLOCK, steps_in_flight * STEP);
        KvCacheGroup {
            kind,
            num_blocks: block_count,
            max_blocks_per_request: most.min(block_count),
        }
    };
    let cache = cache::layout(BLOCK, groups.iter().map(group).collect());
    SchedulerConfig { kv_cache: cache, max_num_batched_tokens: STEP, steps_in_flight, ..roomy() }
}

/// With one step in flight, and with two.
fn worlds(groups: &[(KvCacheKind, usize)]) -> [World; 2] {
    [1, 2].map(|steps_in_flight| World::with_sizes(limits(groups, steps_in_flight), &[]))
}

/// The prompt's tokens that the shard did not compute, and the prompt with its output.
fn serve(world: &mut World, prompt: &[u32], count: usize) -> (usize, Vec<u32>) {
    world.shard.computed_tokens = 0;
    let client = world.send(None, prompt, count);
    world.finish();
    let tokens = world.clients[client].tokens.clone();
    (tokens.len() - 1 - world.shard.computed_tokens, tokens)
}

fn followed(start: &[u32], token: u32, count: usize) -> Vec<u32> {
    [start, &vec![token; count]].concat()
}

#[test]
fn requests_far_longer_than_a_sliding_group_run_together_in_it() {
    for groups in [&[(WINDOW, 16)][..], &[(Full, 200), (WINDOW, 16)]] {
        for mut world in worlds(groups) {
            (4..7).for_each(|token| _ = world.send(None, &[token; 500], 300));
            world.run_until(|world| world.clients[2].first_token_at.is_some());
            assert_eq!(world.open(None), 3);
            world.finish();
            assert_eq!((world.shard.rows_started, world.shard.computed_tokens), (3, 3 * 799));
        }
    }
}

#[test]
fn a_hit_needs_only_the_last_window() {
    for groups in [&[(WINDOW, 10)][..], &[(Full, 200), (WINDOW, 10)]] {
        for mut world in worlds(groups) {
            let (_, first) = serve(&mut world, &[4; 500], 70);
            // The prompt's end has left the window, and its start has left the cache.
            assert_eq!(serve(&mut world, &followed(&first[..500], 5, 9), 1).0, 496);
            assert_eq!(serve(&mut world, &followed(&first, 5, 9), 1).0, 560);
            assert_eq!(serve(&mut world, &followed(&first[..200], 5, 9), 1).0, 0);
        }
    }
}

#[test]
fn a_second_turn_starts_from_a_state_with_or_without_the_output() {
    for mut world in worlds(&[(Full, 200), (State, 3)]) {
        let (_, first) = serve(&mut world, &[4; 200], 300);
        assert_eq!(world.shard.snapshots, 1 + 19);
        assert_eq!(serve(&mut world, &followed(&first, 5, 3), 1).0, 496);
        assert_eq!(serve(&mut world, &followed(&first[..200], 5, 9), 1).0, 192);
    }
}

#[test]
fn a_second_turn_may_lack_the_last_tokens_of_the_prompt() {
    for mut world in worlds(&[(Full, 200), (State, 4)]) {
        serve(&mut world, &[4; 193], 1);
        assert_eq!(serve(&mut world, &[4; 193], 1).0, 192);
        assert_eq!(serve(&mut world, &followed(&[4; 191], 5, 50), 1).0, 176);
    }
}

#[test]
fn a_shared_start_gets_a_snapshot_once_it_has_come_twice() {
    for mut world in worlds(&[(Full, 200), (State, 8)]) {
        let reused = [5, 6, 7].map(|end| serve(&mut world, &followed(&[4; 100], end, 100), 1).0);
        assert_eq!((reused, world.shard.snapshots), ([0, 0, 96], 4));
    }
}

#[test]
fn further_samples_start_from_the_snapshot_of_a_scored_prompt() {
    for mut world in worlds(&[(Full, 200), (State, 8)]) {
        world.ask(Ask { scores_prompt: true, ..Ask::new(None, &[4; 100], 30) });
        world.run_until(|world| world.clients[0].first_token_at.is_some());
        (0..4).for_each(|_| _ = world.send(None, &[4; 100], 30));
        world.finish();
        assert_eq!(world.shard.computed_tokens, 129 + 4 * (129 - 96));
    }
}

#[test]
fn states_limit_how_many_requests_run() {
    for mut world in worlds(&[(Full, 200), (State, 2)]) {
        (4..9).for_each(|token| _ = world.send(None, &[token; 5], 40));
        (0..10).for_each(|_| world.advance());
        let load = world.scheduler.stats(0, Viewer::Admin);
        assert_eq!((load.num_running, load.num_waiting, load.kv_cache_usage), (2, 3, 1.0));
        world.finish();
    }
}

#[test]
fn a_request_is_computed_again_where_it_outgrows_the_short_context() {
    for steps_in_flight in [1, 2] {
        let mut limits = limits(&[(Full, 200)], steps_in_flight);
        limits.kv_cache.longrope_threshold = Some(64);
        let mut world = World::with_sizes(limits, &[]);
        // The last token of the first is sampled from 64, and that of the second from 65.
        let asks = [(4, 60, 5), (5, 60, 6), (4, 65, 1), (4, 64, 1), (4, 70, 1)];
        let computed = asks.map(|(token, length, count)| {
            world.send(None, &vec![token; length], count);
            world.finish();
            take(&mut world.shard.computed_tokens)
        });
        assert_eq!(computed, [64, 64 + 65, 65, 16, 6]);
    }
}
