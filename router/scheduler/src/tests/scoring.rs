//! Scored prompts and the prefix cache. Each client checks its logprobs against an uncached pass.

use super::cache;
use super::client::RequestSpec;
use super::simulation::{Simulation, roomy_config};
use crate::kv_cache::{KvCacheGroup, KvCacheKind};
use crate::{SchedulerConfig, TenantShare};
use lorabay_types::TenantId;
use lorabay_types::proto::{Image, Token};

const BLOCK: usize = 16;

fn simulation() -> Simulation {
    let config = SchedulerConfig { kv_cache: cache::full(BLOCK, 1000), ..roomy_config() };
    Simulation::with_sizes(config, &[1, 1])
}

/// Returns a request that scores a choice of 3 tokens after a context.
fn choice(context_length: usize, token: u32) -> RequestSpec {
    let prompt = [vec![0; context_length], vec![token; 3]].concat();
    RequestSpec { prompt_logprobs: true, ..RequestSpec::new(None, &prompt, 1) }
}

/// Runs a request to its end, and returns how many of its logprobs came from the cache.
fn serve(sim: &mut Simulation, spec: RequestSpec) -> usize {
    let client = sim.submit(spec);
    sim.finish();
    sim.clients[client].num_cached_logprobs
}

#[test]
fn choices_that_arrive_together_compute_their_context_once() {
    let kinds = [KvCacheKind::Full, KvCacheKind::Sliding { window: 20 }, KvCacheKind::State];
    for (kind, steps_in_flight) in kinds.into_iter().flat_map(|kind| [(kind, 1), (kind, 2)]) {
        let max_blocks_per_request = cache::request_blocks(kind, BLOCK, 128).min(1000);
        let group = KvCacheGroup { kind, num_blocks: 1000, max_blocks_per_request };
        let kv_cache = cache::cache_config(BLOCK, vec![group]);
        let config = SchedulerConfig { kv_cache, steps_in_flight, ..roomy_config() };
        let mut sim = Simulation::with_sizes(config, &[1]);
        for token in 1..=4 {
            sim.submit(RequestSpec { adapter: Some(0), ..choice(100, token) });
        }
        sim.finish();
        assert_eq!(sim.shard.computed_tokens, 96 + 4 * 7, "{kind:?}");
    }
}

#[test]
fn a_blocks_logprobs_serve_only_prompts_with_the_same_next_token() {
    let mut sim = simulation();
    let cached = [1, 2, 1, 2].map(|token| serve(&mut sim, choice(3 * BLOCK, token)));
    assert_eq!(cached, [0, 2 * BLOCK, 3 * BLOCK, 3 * BLOCK]);
}

#[test]
fn blocks_of_unscored_prompts_and_of_decodes_are_scored_once() {
    let mut sim = simulation();
    serve(&mut sim, RequestSpec { prompt_logprobs: false, ..choice(40, 1) });
    assert_eq!(serve(&mut sim, RequestSpec { max_tokens: 30, ..choice(40, 1) }), 0);
    let with_output = RequestSpec { prompt: sim.clients[1].tokens.clone(), ..choice(40, 1) };
    assert_eq!(serve(&mut sim, with_output.clone()), 2 * BLOCK);
    assert_eq!(serve(&mut sim, with_output), 4 * BLOCK);
}

#[test]
fn requests_share_logprobs_only_if_they_would_compute_the_same() {
    let base = || choice(40, 1);
    let image = Image { digest: "cat".into(), start: 2, end: 5, ..Image::default() };
    let share = TenantShare { tenant: TenantId(Some("a")), weight: 1.0 };
    let mut sim = simulation();
    for spec in [
        base(),
        RequestSpec { num_top_logprobs: 2, ..base() },
        RequestSpec { adapter: Some(0), ..base() },
        RequestSpec { adapter: Some(1), adapter_start: 38, ..base() },
        RequestSpec { images: vec![image], ..base() },
        RequestSpec { cache_salt: Some("salt"), ..base() },
        RequestSpec { share, ..base() },
    ] {
        let cached = [(); 2].map(|()| serve(&mut sim, spec.clone()));
        assert_eq!(cached, [0, 2 * BLOCK], "{spec:?}");
    }
}

#[test]
fn the_least_recently_used_logprobs_are_evicted() {
    let mut config = simulation().config;
    config.kv_cache.max_logprob_bytes = 2 * BLOCK * size_of::<Token>();
    let mut sim = Simulation::with_sizes(config, &[]);
    let cached = ["a", "b", "a", "c", "a", "b"]
        .map(|salt| serve(&mut sim, RequestSpec { cache_salt: Some(salt), ..choice(BLOCK, 1) }));
    assert_eq!(cached, [0, 0, BLOCK, 0, BLOCK, 0]);
}
