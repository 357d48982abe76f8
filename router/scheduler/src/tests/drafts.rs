//! How draft tokens share a step with other work.

use super::client::RequestSpec;
use super::simulation::{Simulation, roomy_config};
use crate::SchedulerConfig;
use lorabay_types::SpeculativeConfig;

fn sim(config: SchedulerConfig) -> Simulation {
    let speculation = SpeculativeConfig { num_speculative_tokens: 8, step_overhead_tokens: 100 };
    Simulation::with_sizes(SchedulerConfig { speculation, ..config }, &[])
}

fn well_predicted(max_tokens: usize) -> RequestSpec {
    RequestSpec { mispredicts: Some(0), ..RequestSpec::new(None, &[1], max_tokens) }
}

#[test]
fn a_right_prediction_saves_most_steps() {
    for (steps_in_flight, bitmask_ticks) in [(1, None), (2, None), (2, Some(0))] {
        let mut sim = sim(SchedulerConfig { steps_in_flight, ..roomy_config() });
        sim.submit(RequestSpec { bitmask_ticks, ..well_predicted(90) });
        sim.finish();
        assert!(sim.tick < 20 && sim.clients[0].accepted > 70, "{}", sim.tick);
    }
}

#[test]
fn drafts_take_no_token_from_a_prompt() {
    let first_token = |spec| {
        let mut sim = sim(SchedulerConfig { max_num_batched_tokens: 8, ..roomy_config() });
        sim.submit(spec);
        for _ in 0..3 {
            sim.advance();
        }
        let other = sim.send(None, &[2; 70], 1);
        sim.finish();
        sim.clients[other].first_token_at
    };
    assert_eq!(first_token(well_predicted(200)), first_token(RequestSpec::new(None, &[1], 200)));
}

#[test]
fn a_small_gain_leaves_two_steps_in_flight() {
    let mut sim = sim(SchedulerConfig { steps_in_flight: 2, ..roomy_config() });
    for token in 0..8 {
        sim.send(None, &[token % 4; 3][..1 + token as usize / 4], 400);
    }
    for _ in 0..200 {
        sim.advance();
    }
    let doubles = (0..100).filter(|_| {
        sim.advance();
        sim.steps.len() == 2
    });
    assert!(doubles.count() > 90);
}
