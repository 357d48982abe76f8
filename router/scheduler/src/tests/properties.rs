//! Property tests of drains: the bound on an adapter's wait for the pool, and the progress of the
//! requests that are preempted for it.

use super::client::{End, RequestSpec};
use super::simulation::{Simulation, TICK, roomy_config};
use crate::{SchedulerConfig, TenantShare};
use lorabay_types::TenantId;
use proptest::collection::vec;
use proptest::prelude::*;

proptest! {
    #![proptest_config(lorabay_types::seeded!(1000))]

    #[test]
    fn busy_residents_delay_a_waiter_by_one_cycle_however_long_their_outputs(
        busy in vec((1..=25_u64, prop_oneof![1..=30_usize, Just(900)]), 1..=4),
        bytes in 1..=100_u64,
        cycle in 0..40_usize,
        delay in 8..50_usize,
        steps_in_flight in 1..=2_usize,
        is_other_tenant: bool,
    ) {
        let sizes: Vec<_> = busy.iter().map(|(bytes, _)| *bytes).chain([bytes]).collect();
        let cycle_time = TICK * cycle as u32;
        let config = SchedulerConfig { cycle_time, steps_in_flight, ..roomy_config() };
        let mut sim = Simulation::with_sizes(config, &sizes);
        // A tick each for its download, the steps in flight, every eviction, its load and its first
        // step.
        let bound = cycle + busy.len() + 3 + 2 * steps_in_flight;
        let share = TenantShare { tenant: TenantId(is_other_tenant.then_some("b")), weight: 1.0 };
        let mut waiter = 0;
        for tick in 0..delay + bound {
            for (adapter, (_, max_tokens)) in busy.iter().enumerate() {
                if sim.num_open(Some(adapter)) < 4 {
                    sim.send(Some(adapter), &[1], *max_tokens);
                }
            }
            if tick == delay {
                waiter = sim.submit(RequestSpec { share, ..RequestSpec::new(Some(busy.len()), &[1], 1) });
            }
            sim.advance();
        }
        prop_assert!(sim.clients[waiter].first_token_at.is_some());
    }
}

proptest! {
    #![proptest_config(lorabay_types::seeded!(100))]

    /// Each client checks that its tokens are those of an undisturbed run.
    #[test]
    fn drained_requests_finish_even_if_recomputing_them_outlasts_a_cycle(
        prompts in vec(1..60_usize, 2..6),
        cycle in 0..4_u32,
        steps_in_flight in 1..=2_usize,
        enable_prefix_caching: bool,
    ) {
        let mut config = SchedulerConfig {
            cycle_time: TICK * cycle,
            steps_in_flight,
            max_num_batched_tokens: 4,
            ..roomy_config()
        };
        config.kv_cache.enable_prefix_caching = enable_prefix_caching;
        let mut sim = Simulation::with_sizes(config, &[100; 2]);
        for (index, length) in prompts.iter().enumerate() {
            sim.send(Some(index % 2), &vec![index as u32 + 1; *length], 20);
        }
        sim.finish();
        prop_assert!(sim.clients.iter().all(|client| client.end == Some(Ok(End::Finished))));
        prop_assert!(sim.shard.requests_started > prompts.len(), "none was preempted");
    }
}
