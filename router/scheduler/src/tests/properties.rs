//! A property test of the bound on an adapter's wait for the pool.

use super::simulation::{Simulation, TICK, roomy_config};
use crate::SchedulerConfig;
use proptest::collection::vec;
use proptest::prelude::*;

proptest! {
    #![proptest_config(lorabay_types::seeded!(1000))]

    #[test]
    fn busy_residents_delay_a_waiter_by_a_cycle_and_their_running_requests(
        busy in vec((1..=25_u64, 1..=30_usize), 1..=4),
        bytes in 1..=100_u64,
        cycle in 0..40_usize,
        delay in 8..50_usize,
        steps_in_flight in 1..=2_usize,
    ) {
        let sizes: Vec<_> = busy.iter().map(|(bytes, _)| *bytes).chain([bytes]).collect();
        let cycle_time = TICK * cycle as u32;
        let config = SchedulerConfig { cycle_time, steps_in_flight, ..roomy_config() };
        let mut sim = Simulation::with_sizes(config, &sizes);
        let longest = busy.iter().map(|(_, max_tokens)| *max_tokens).max().unwrap();
        // A tick each for its download, every eviction, its load and its first step.
        let bound = cycle + longest + busy.len() + 3 + steps_in_flight;
        let mut waiter = 0;
        for tick in 0..delay + bound {
            for (adapter, (_, max_tokens)) in busy.iter().enumerate() {
                if sim.num_open(Some(adapter)) < 4 {
                    sim.send(Some(adapter), &[1], *max_tokens);
                }
            }
            if tick == delay {
                waiter = sim.send(Some(busy.len()), &[1], 1);
            }
            sim.advance();
        }
        prop_assert!(sim.clients[waiter].first_token_at.is_some());
    }
}
