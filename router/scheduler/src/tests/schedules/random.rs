//! Draws random configs, adapters and requests. They are tiny, so that every limit is reached.

use crate::kv_cache::{KvCacheGroup, KvCacheKind};
use crate::tests::cache;
use crate::tests::client::{Fault, RequestSpec};
use crate::tests::simulation::{Source, TICK, roomy_config};
use crate::{KvCacheConfig, QueueLimits, SchedulerConfig};
use fastrand::Rng;
use lorabay_types::proto::Image;

pub const MAX_PROMPT: usize = 14;
pub const MAX_OUTPUT: usize = 10;

/// Returns the fewest blocks with which any request can finish alone.
pub fn fewest_blocks(kind: KvCacheKind, block_size: usize) -> usize {
    cache::request_blocks(kind, block_size, 1).min((MAX_PROMPT + MAX_OUTPUT).div_ceil(block_size))
}

pub fn cache_config(rng: &mut Rng) -> KvCacheConfig {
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
        max_logprob_bytes: [1000, usize::MAX][rng.usize(..2)],
    }
}

pub fn scheduler_config(rng: &mut Rng, has_tight_queues: bool) -> SchedulerConfig {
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

pub fn sources(rng: &mut Rng) -> Vec<Source> {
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

pub fn request(rng: &mut Rng, adapter: usize) -> RequestSpec {
    let length = rng.usize(1..=MAX_PROMPT);
    let max_tokens = rng.usize(1..=MAX_OUTPUT);
    RequestSpec {
        adapter: (rng.u8(..7) > 0).then_some(adapter),
        // Mostly zeros, so that prompts share prefixes.
        prompt: (0..length).map(|_| if rng.u8(..10) == 0 { rng.u32(..4) } else { 0 }).collect(),
        max_tokens,
        stops_at_eos: rng.bool(),
        cache_salt: (rng.u8(..8) == 0).then_some("salt"),
        prompt_logprobs: rng.u8(..5) == 0,
        num_top_logprobs: u32::from(max_tokens > 8),
        bitmask_ticks: (rng.u8(..4) == 0).then(|| rng.usize(..4)),
        fault: match rng.u8(..100) {
            0..2 => Some(Fault::Crashes(rng.usize(..max_tokens))),
            2..6 => Some(Fault::Fails(rng.usize(..max_tokens))),
            _ => None,
        },
        ..RequestSpec::default()
    }
}

pub fn with_task(rng: &mut Rng, mut spec: RequestSpec, has_spans: bool) -> RequestSpec {
    let length = spec.prompt.len();
    if spec.adapter.is_some() && rng.bool() {
        spec.adapter_start = if rng.u8(..5) == 0 { usize::MAX } else { rng.usize(..length) };
    }
    if rng.u8(..3) == 0 {
        let start = rng.usize(..length.min(4));
        let span = start..rng.usize(start + 1..=length);
        let digest = rng.u8(..2);
        // Its digest decides its length, as a real one's does.
        let digest = format!("{digest} of {}", span.len());
        spec.images.push(Image {
            digest,
            start: start as u32,
            end: span.end as u32,
            ..<_>::default()
        });
        spec.spans.extend((has_spans && !span.contains(&spec.adapter_start)).then_some(span));
    }
    if rng.u8(..3) == 0 && spec.fault.is_none() {
        spec.pools_from = Some(rng.usize(..length));
        spec.max_tokens = 1;
    }
    spec
}
