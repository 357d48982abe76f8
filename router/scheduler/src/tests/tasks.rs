//! The prefix that aLoRAs share, and bidirectional spans.

use super::cache;
use super::client::RequestSpec;
use super::simulation::{Simulation, roomy_config};
use crate::kv_cache::{KvCacheGroup, KvCacheKind};
use crate::{SchedulerConfig, TenantShare};
use lorabay_types::TenantId;

#[test]
fn aloras_that_arrive_together_compute_their_shared_prefix_once() {
    let kinds = [KvCacheKind::Full, KvCacheKind::Sliding { window: 6 }, KvCacheKind::State];
    for (kind, steps_in_flight) in kinds.into_iter().flat_map(|kind| [(kind, 1), (kind, 2)]) {
        let request_blocks = cache::request_blocks(kind, 4, 32).min(1000);
        let cache = cache::cache_config(
            4,
            vec![KvCacheGroup { kind, num_blocks: 1000, max_blocks_per_request: request_blocks }],
        );
        let config = SchedulerConfig {
            kv_cache: cache,
            max_num_batched_tokens: 16,
            steps_in_flight,
            ..roomy_config()
        };
        let mut sim = Simulation::with_sizes(config, &[1; 8]);
        for adapter in 0..8 {
            sim.submit(RequestSpec {
                adapter_start: 201,
                ..RequestSpec::new(Some(adapter), &[1; 210], 1)
            });
        }
        sim.run_until(|sim| sim.clients[0].started_at.is_some());
        sim.send(None, &[1; 201], 1);
        sim.finish();
        assert_eq!(sim.shard.computed_tokens, 200 + 8 * 10 + 1, "{kind:?}");
    }
}

#[test]
fn spans_longer_than_a_share_of_the_step_are_served_by_weight() {
    let mut sim = Simulation::with_sizes(
        SchedulerConfig {
            max_num_batched_tokens: 40,
            max_bidirectional_span: 35,
            ..roomy_config()
        },
        &[],
    );
    let shares = [("light", 1.0), ("heavy", 3.0)]
        .map(|(name, weight)| TenantShare { tenant: TenantId(Some(name)), weight });
    for (number, share) in (0..200).flat_map(|number| shares.map(|share| (number, share))) {
        let spans = std::iter::once(0..35).collect();
        let pools_from = Some(0);
        sim.submit(RequestSpec {
            share,
            spans,
            pools_from,
            ..RequestSpec::new(None, &[number % 4; 35], 1)
        });
    }
    let ended = |sim: &Simulation, share: TenantShare| {
        let tenant_clients =
            sim.clients.iter().filter(|client| client.spec.share.tenant == share.tenant);
        tenant_clients.filter(|client| client.end.is_some()).count()
    };
    sim.run_until(|sim| ended(sim, shares[1]) >= 150);
    assert!((45..=55).contains(&ended(&sim, shares[0])), "{}", ended(&sim, shares[0]));
}
