//! The limits on waiting.

use super::client::End;
use super::simulation::{Simulation, Source, TICK, roomy_config};
use crate::{QueueLimits, SchedulerConfig};
use lorabay_types::ErrorKind;

/// Returns a simulation in which one request runs at a time.
fn sim(queue_limits: QueueLimits, sources: usize) -> Simulation {
    let slow = Source { download_ticks: 100, ..Source::default() };
    Simulation::new(
        SchedulerConfig { queue_limits, max_num_batched_tokens: 1, ..roomy_config() },
        vec![slow; sources],
    )
}

fn refused(sim: &Simulation, flag: &str) -> Vec<usize> {
    let errors = sim.clients.iter().map(|client| client.end.clone().and_then(Result::err));
    let errors = errors.enumerate().filter_map(|(id, error)| Some((id, error?)));
    errors
        .inspect(|(_, error)| {
            assert!(error.kind == ErrorKind::Overloaded && error.message.contains(flag))
        })
        .map(|(id, _)| id)
        .collect()
}

#[test]
fn a_full_queue_refuses_only_its_own_requests() {
    let mut sim = sim(QueueLimits { max_queued_per_adapter: 2, ..roomy_config().queue_limits }, 2);
    for adapter in [None, None, None, None, Some(0), Some(0), Some(0), Some(1)] {
        sim.send(adapter, &[1], 5);
    }
    assert_eq!(refused(&sim, "--max-queued-per-adapter"), [3, 6]);
    sim.finish();
    assert_eq!(refused(&sim, "--max-queued-per-adapter"), [3, 6]);
}

#[test]
fn only_a_further_download_is_refused_and_that_is_not_remembered() {
    let mut sim =
        sim(QueueLimits { max_concurrent_downloads: 2, ..roomy_config().queue_limits }, 3);
    for adapter in [0, 1, 2, 1] {
        sim.send(Some(adapter), &[1], 1);
    }
    assert_eq!(refused(&sim, "--max-concurrent-downloads"), [2]);
    sim.finish();
    sim.send(Some(2), &[1], 1);
    sim.finish();
    assert_eq!(refused(&sim, "--max-concurrent-downloads"), [2]);
}

#[test]
fn time_runs_out_for_what_has_not_begun() {
    let mut sim = sim(QueueLimits { queue_timeout: TICK * 10, ..roomy_config().queue_limits }, 9);
    // Eight directories are read at once.
    for adapter in 0..9 {
        sim.send(Some(adapter), &[1], 1);
    }
    let [running, queued] = [0, 1].map(|token| sim.send(None, &[token], 50));
    for _ in 0..9 {
        sim.advance();
    }
    sim.expire();
    assert!(refused(&sim, "--queue-timeout-s").is_empty());
    sim.advance();
    sim.expire();
    assert_eq!(refused(&sim, "--queue-timeout-s"), [8, queued]);
    sim.crash();
    sim.expire();
    sim.finish();
    assert_eq!(sim.clients[running].end, Some(Ok(End::Finished)));
}
