//! Steps that are sized by their time.

use super::cache;
use super::simulation::{Simulation, StepCost, roomy_config};
use crate::{SchedulerConfig, StepTimeConfig};
use lorabay_types::proto::ShardInfo;
use std::mem::take;
use std::time::Duration;

/// An 8B model on two cores, whose attention costs as much as its matmuls after 2,500 tokens.
const LARGE_MODEL: StepCost = StepCost {
    fixed: Duration::from_millis(200),
    per_token: Duration::from_millis(10),
    per_attended_token: Duration::from_micros(4),
};
const GPU: StepCost = StepCost {
    fixed: Duration::from_millis(20),
    per_token: Duration::from_micros(50),
    per_attended_token: Duration::ZERO,
};

fn simulation(device: &str, step_cost: StepCost, steps_in_flight: usize) -> Simulation {
    let info =
        ShardInfo { device: device.into(), weight_bytes: 4 << 30, threads: 2, ..<_>::default() };
    let config = SchedulerConfig {
        kv_cache: cache::full(64, 1000),
        max_num_batched_tokens: 512,
        step_time: StepTimeConfig::from(&info),
        steps_in_flight,
        ..roomy_config()
    };
    let mut sim = Simulation::with_sizes(config, &[1]);
    sim.step_cost = step_cost;
    sim
}

fn start_streams(sim: &mut Simulation, count: usize) {
    for _ in 0..count {
        sim.send(Some(0), &[1], 10_000);
    }
    sim.run_until(|sim| sim.clients.iter().all(|client| client.first_token_at.is_some()));
}

/// Computes a prompt, and returns the seconds that each step took meanwhile.
fn prefill(sim: &mut Simulation, prompt: &[u32]) -> Vec<f64> {
    sim.step_times.clear();
    let client = sim.send(None, prompt, 1);
    sim.run_until(|sim| sim.clients[client].end.is_some());
    take(&mut sim.step_times).iter().map(Duration::as_secs_f64).collect()
}

/// Asserts that no step is much longer than the target, and that most are not much shorter.
fn assert_about(target: f64, seconds: &[f64]) {
    let mean = seconds.iter().sum::<f64>() / seconds.len() as f64;
    assert!(seconds.iter().all(|step| *step < 1.1 * target), "{seconds:?}");
    assert!(mean > 0.8 * target, "{seconds:?}");
}

#[test]
fn a_long_prompt_stalls_a_stream_for_about_a_second() {
    for steps_in_flight in [1, 2] {
        let mut sim = simulation("cpu", LARGE_MODEL, steps_in_flight);
        start_streams(&mut sim, 1);
        assert_about(1.0, &prefill(&mut sim, &[2; 5000]));
    }
}

#[test]
fn steps_are_longer_while_no_stream_waits() {
    let mut sim = simulation("cpu", LARGE_MODEL, 1);
    assert_about(3.0, &prefill(&mut sim, &[2; 5000]));
}

#[test]
fn a_prompt_that_continues_a_long_cached_prefix_stalls_no_stream() {
    let mut sim = simulation("cpu", LARGE_MODEL, 1);
    prefill(&mut sim, &[2; 5000]);
    start_streams(&mut sim, 1);
    assert_about(1.0, &prefill(&mut sim, &[3; 1000]));
    assert_about(1.0, &prefill(&mut sim, &[2; 5500]));
}

#[test]
fn decodes_miss_no_step_and_leave_a_prompt_its_tokens_on_the_slowest_model() {
    let step_cost = StepCost { fixed: Duration::from_secs(2), ..LARGE_MODEL };
    for (num_streams, prompt_tokens_per_step) in [(1, 15), (40, 40)] {
        let mut sim = simulation("cpu", step_cost, 1);
        start_streams(&mut sim, num_streams);
        let num_generated = sim.clients[0].output().len();
        let num_steps = prefill(&mut sim, &vec![2; 20 * prompt_tokens_per_step]).len();
        assert!((19..=21).contains(&num_steps), "{num_steps}");
        assert_eq!(sim.clients[0].output().len() - num_generated, num_steps);
    }
}

#[test]
fn a_fast_model_keeps_its_whole_budget_and_regains_it_after_a_delay() {
    let mut sim = simulation("cuda", GPU, 1);
    start_streams(&mut sim, 1);
    // The first step was sent before each prompt arrived.
    assert_eq!(prefill(&mut sim, &[2; 10 * 511]).len(), 1 + 10);
    sim.step_cost.fixed = Duration::from_secs(10);
    prefill(&mut sim, &[3; 20]);
    sim.step_cost = GPU;
    assert!(prefill(&mut sim, &[4; 10 * 511]).len() <= 1 + 10 + 2);
}
