//! aLoRA's shared prefix, and units of tokens that see each other.

use super::cache;
use super::client::Ask;
use super::world::{World, roomy};
use crate::blocks::{KvCacheGroup, KvCacheKind};
use crate::{SchedulerConfig, TenantShare};
use lorabay_types::TenantId;

#[test]
fn judges_that_come_together_compute_the_conversation_once() {
    let kinds = [KvCacheKind::Full, KvCacheKind::Sliding { window: 6 }, KvCacheKind::State];
    for (kind, steps_in_flight) in kinds.into_iter().flat_map(|kind| [(kind, 1), (kind, 2)]) {
        let request_blocks = cache::request_blocks(kind, 4, 32).min(1000);
        let cache = cache::layout(
            4,
            vec![KvCacheGroup { kind, num_blocks: 1000, max_blocks_per_request: request_blocks }],
        );
        let limits = SchedulerConfig {
            kv_cache: cache,
            max_num_batched_tokens: 16,
            steps_in_flight,
            ..roomy()
        };
        let mut world = World::with_sizes(limits, &[1; 8]);
        for judge in 0..8 {
            world.ask(Ask { adapter_start: 201, ..Ask::new(Some(judge), &[1; 210], 1) });
        }
        world.run_until(|world| world.clients[0].started_at.is_some());
        world.send(None, &[1; 201], 1);
        world.finish();
        assert_eq!(world.shard.computed_tokens, 200 + 8 * 10 + 1, "{kind:?}");
    }
}

#[test]
fn units_longer_than_a_share_of_the_step_are_served_by_weight() {
    let mut world = World::with_sizes(
        SchedulerConfig { max_num_batched_tokens: 40, max_bidirectional_span: 35, ..roomy() },
        &[],
    );
    let shares = [("light", 1.0), ("heavy", 3.0)]
        .map(|(name, weight)| TenantShare { tenant: TenantId(Some(name)), weight });
    for (number, share) in (0..200).flat_map(|number| shares.map(|share| (number, share))) {
        let (units, pools_from) = (std::iter::once(0..35).collect(), Some(0));
        world.ask(Ask { share, units, pools_from, ..Ask::new(None, &[number % 4; 35], 1) });
    }
    let ended = |world: &World, share: TenantShare| {
        let own = world.clients.iter().filter(|one| one.ask.share.tenant == share.tenant);
        own.filter(|one| one.end.is_some()).count()
    };
    world.run_until(|world| ended(world, shares[1]) >= 150);
    assert!((45..=55).contains(&ended(&world, shares[0])), "{}", ended(&world, shares[0]));
}
