//! Prefix hits and memory use with sliding windows, recurrent states and LongRoPE.

use super::cache;
use super::client::RequestSpec;
use super::simulation::{Simulation, roomy_config};
use crate::SchedulerConfig;
use crate::kv_cache::KvCacheGroup;
use crate::kv_cache::KvCacheKind;
use crate::kv_cache::KvCacheKind::{Full, Sliding, State};
use lorabay_types::Viewer;
use std::mem::take;

const BLOCK: usize = 16;
const STEP: usize = 32;
const WINDOW: KvCacheKind = Sliding { window: 32 };

fn config(groups: &[(KvCacheKind, usize)], steps_in_flight: usize) -> SchedulerConfig {
    let group = |&(kind, num_blocks): &(_, usize)| {
        let max_blocks = cache::request_blocks(kind, BLOCK, steps_in_flight * STEP);
        KvCacheGroup { kind, num_blocks, max_blocks_per_request: max_blocks.min(num_blocks) }
    };
    let cache = cache::cache_config(BLOCK, groups.iter().map(group).collect());
    SchedulerConfig {
        kv_cache: cache,
        max_num_batched_tokens: STEP,
        steps_in_flight,
        ..roomy_config()
    }
}

/// Returns a simulation with one step in flight, and one with two.
fn simulations(groups: &[(KvCacheKind, usize)]) -> [Simulation; 2] {
    [1, 2].map(|steps_in_flight| Simulation::with_sizes(config(groups, steps_in_flight), &[]))
}

struct Served {
    num_cached_tokens: usize,
    /// The prompt and the output.
    tokens: Vec<u32>,
}

/// Runs one request to its end.
fn serve(sim: &mut Simulation, prompt: &[u32], max_tokens: usize) -> Served {
    sim.shard.computed_tokens = 0;
    let client = sim.send(None, prompt, max_tokens);
    sim.finish();
    let tokens = sim.clients[client].tokens.clone();
    Served { num_cached_tokens: tokens.len() - 1 - sim.shard.computed_tokens, tokens }
}

fn extended(start: &[u32], token: u32, count: usize) -> Vec<u32> {
    [start, &vec![token; count]].concat()
}

#[test]
fn requests_far_longer_than_a_sliding_group_run_together_in_it() {
    for groups in [&[(WINDOW, 16)][..], &[(Full, 200), (WINDOW, 16)]] {
        for mut sim in simulations(groups) {
            for token in 4..7 {
                sim.send(None, &[token; 500], 300);
            }
            sim.run_until(|sim| sim.clients[2].first_token_at.is_some());
            assert_eq!(sim.num_open(None), 3);
            sim.finish();
            assert_eq!((sim.shard.requests_started, sim.shard.computed_tokens), (3, 3 * 799));
        }
    }
}

#[test]
fn a_hit_needs_only_the_last_window() {
    for groups in [&[(WINDOW, 10)][..], &[(Full, 200), (WINDOW, 10)]] {
        for mut sim in simulations(groups) {
            let first = serve(&mut sim, &[4; 500], 70).tokens;
            // The prompt's end has left the window, and its start has left the cache.
            assert_eq!(serve(&mut sim, &extended(&first[..500], 5, 9), 1).num_cached_tokens, 496);
            assert_eq!(serve(&mut sim, &extended(&first, 5, 9), 1).num_cached_tokens, 560);
            assert_eq!(serve(&mut sim, &extended(&first[..200], 5, 9), 1).num_cached_tokens, 0);
        }
    }
}

#[test]
fn a_second_turn_starts_from_a_state_with_or_without_the_output() {
    for mut sim in simulations(&[(Full, 200), (State, 3)]) {
        let first = serve(&mut sim, &[4; 200], 300).tokens;
        assert_eq!(sim.shard.snapshots, 1 + 19);
        assert_eq!(serve(&mut sim, &extended(&first, 5, 3), 1).num_cached_tokens, 496);
        assert_eq!(serve(&mut sim, &extended(&first[..200], 5, 9), 1).num_cached_tokens, 192);
    }
}

#[test]
fn a_second_turn_may_lack_the_last_tokens_of_the_prompt() {
    for mut sim in simulations(&[(Full, 200), (State, 4)]) {
        serve(&mut sim, &[4; 193], 1);
        assert_eq!(serve(&mut sim, &[4; 193], 1).num_cached_tokens, 192);
        assert_eq!(serve(&mut sim, &extended(&[4; 191], 5, 50), 1).num_cached_tokens, 176);
    }
}

#[test]
fn a_shared_prefix_gets_a_snapshot_at_its_second_use() {
    for mut sim in simulations(&[(Full, 200), (State, 8)]) {
        let reused = [5, 6, 7]
            .map(|end| serve(&mut sim, &extended(&[4; 100], end, 100), 1).num_cached_tokens);
        assert_eq!((reused, sim.shard.snapshots), ([0, 0, 96], 4));
    }
}

#[test]
fn further_sequences_start_from_the_snapshot_of_a_prompt_with_logprobs() {
    for mut sim in simulations(&[(Full, 200), (State, 8)]) {
        sim.submit(RequestSpec { prompt_logprobs: true, ..RequestSpec::new(None, &[4; 100], 30) });
        sim.run_until(|sim| sim.clients[0].first_token_at.is_some());
        for _ in 0..4 {
            sim.send(None, &[4; 100], 30);
        }
        sim.finish();
        assert_eq!(sim.shard.computed_tokens, 129 + 4 * (129 - 96));
    }
}

#[test]
fn states_limit_how_many_requests_run() {
    for mut sim in simulations(&[(Full, 200), (State, 2)]) {
        for token in 4..9 {
            sim.send(None, &[token; 5], 40);
        }
        for _ in 0..10 {
            sim.advance();
        }
        let stats = sim.scheduler.stats(0, Viewer::Admin);
        assert_eq!((stats.num_running, stats.num_waiting, stats.kv_cache_usage), (2, 3, 1.0));
        sim.finish();
    }
}

#[test]
fn a_request_is_recomputed_when_it_crosses_the_longrope_threshold() {
    for steps_in_flight in [1, 2] {
        let mut config = config(&[(Full, 200)], steps_in_flight);
        config.kv_cache.longrope_threshold = Some(64);
        let mut sim = Simulation::with_sizes(config, &[]);
        // The last token of the first is sampled from 64, and that of the second from 65.
        let cases = [(4, 60, 5), (5, 60, 6), (4, 65, 1), (4, 64, 1), (4, 70, 1)];
        let computed = cases.map(|(token, length, max_tokens)| {
            sim.send(None, &vec![token; length], max_tokens);
            sim.finish();
            take(&mut sim.shard.computed_tokens)
        });
        assert_eq!(computed, [64, 64 + 65, 65, 16, 6]);
    }
}
