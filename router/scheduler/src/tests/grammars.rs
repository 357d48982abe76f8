//! How requests that follow a grammar take part in two steps in flight.

use super::client::RequestSpec;
use super::simulation::{Simulation, roomy_config};
use crate::SchedulerConfig;
use proptest::collection::vec;
use proptest::prelude::*;

const NUM_STEPS: usize = 30;

proptest! {
    #![proptest_config(lorabay_types::seeded!(200))]

    /// The clients check each token against its bitmask.
    #[test]
    fn steps_overlap_beside_grammars_and_only_a_slow_one_misses_any(
        bitmask_ticks in vec(0..4_usize, 1..6),
        prompt_length in 1..8_usize,
    ) {
        let config = SchedulerConfig { steps_in_flight: 2, ..roomy_config() };
        let mut sim = Simulation::with_sizes(config, &[]);
        let spec = RequestSpec::new(None, &vec![1; prompt_length], 2 * NUM_STEPS);
        sim.submit(spec.clone());
        for ticks in bitmask_ticks {
            sim.submit(RequestSpec { bitmask_ticks: Some(ticks), ..spec.clone() });
        }
        sim.run_until(|sim| sim.clients.iter().all(|client| client.first_token_at.is_some()));
        let lengths_before = Vec::from_iter(sim.clients.iter().map(|client| client.tokens.len()));
        for _ in 0..NUM_STEPS {
            sim.advance();
            prop_assert_eq!(sim.steps.len(), 2);
        }
        for (client, length_before) in sim.clients.iter().zip(lengths_before) {
            let steps_per_token = match client.spec.bitmask_ticks {
                None | Some(0) => 1,
                Some(ticks) => ticks + 2,
            };
            prop_assert!(client.tokens.len() - length_before >= NUM_STEPS / steps_per_token);
        }
        sim.finish();
    }
}
