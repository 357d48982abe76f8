//! Recovery from crashes of the shard.

use super::client::{Fault, RequestSpec};
use super::simulation::{Simulation, Source, roomy_config};
use crate::AdapterState::{Host, Resident};
use crate::status::WaitReason;
use crate::{SchedulerConfig, SchedulerStats};
use lorabay_types::{ErrorKind, Viewer};

fn run_to_first_tokens(sim: &mut Simulation) {
    sim.run_until(|sim| sim.clients.iter().all(|client| client.first_token_at.is_some()));
}

/// Runs to the end, and returns each client's error, if it has one.
fn failures(sim: &mut Simulation) -> Vec<Option<ErrorKind>> {
    sim.finish();
    let ends = sim.clients.iter().map(|client| client.end.clone().unwrap());
    ends.map(|end| end.err().map(|error| error.kind)).collect()
}

#[test]
fn only_what_is_in_use_pinned_or_named_is_read_again() {
    let source = Source { bytes: 10, ..Source::default() };
    let pinned = Source { pinned: true, ..source };
    let named = Source { is_named: true, ..source };
    let mut sim = Simulation::new(roomy_config(), vec![source, pinned, named, source]);
    for (adapter, max_tokens) in [1, 1, 1, 50].into_iter().enumerate() {
        sim.send(Some(adapter), &[1], max_tokens);
    }
    run_to_first_tokens(&mut sim);
    sim.crash();
    assert_eq!(failures(&mut sim), [None; 4]);
    let states = [0, 1, 2, 3].map(|adapter| sim.state(adapter));
    assert_eq!(states, [None, Some(Resident), Some(Host), Some(Resident)]);
}

#[test]
fn running_requests_go_on_before_idle_names_are_read_again() {
    let named = Source { is_named: true, download_ticks: 10, ..Source::default() };
    let mut sim = Simulation::new(roomy_config(), vec![named; 50]);
    for adapter in 0..49 {
        sim.send(Some(adapter), &[1], 1);
    }
    sim.finish();
    let running = sim.send(Some(49), &[1], 5);
    run_to_first_tokens(&mut sim);
    sim.crash();
    sim.run_until(|sim| sim.clients[running].end.is_some());
    assert!(sim.download_count <= 52);
    sim.finish();
    assert!((0..49).all(|adapter| sim.state(adapter) == Some(Host)));
}

#[test]
fn changed_or_missing_files_fail_only_their_own_requests_and_their_merges() {
    let merge = |members| Source { members: Some(members), ..Source::default() };
    let mut sources = vec![Source::default(); 4];
    sources.extend([merge([0, 3]), merge([2, 3])]);
    let mut sim = Simulation::new(roomy_config(), sources);
    for adapter in [0, 1, 2, 4, 5] {
        sim.send(Some(adapter), &[1], 50);
    }
    run_to_first_tokens(&mut sim);
    sim.invalidate(3);
    sim.sources[0].version = 1;
    sim.sources[1].is_broken = true;
    sim.crash();
    let lost = Some(ErrorKind::Unavailable);
    assert_eq!(failures(&mut sim), [lost, lost, None, lost, None]);
}

#[test]
fn a_request_that_crashes_the_shard_fails_alone_at_the_third_crash() {
    for (steps_in_flight, at) in [(1, 0), (1, 20), (2, 0), (2, 20)] {
        let slow = Source { download_ticks: 200, ..Source::default() };
        let mut sim =
            Simulation::new(SchedulerConfig { steps_in_flight, ..roomy_config() }, vec![slow]);
        sim.send(None, &[1], 100);
        sim.send(Some(0), &[1], 100);
        sim.submit(RequestSpec {
            fault: Some(Fault::Crashes(at)),
            ..RequestSpec::new(None, &[2], 100)
        });
        sim.send(None, &[3], 100);
        assert_eq!(failures(&mut sim), [None, None, Some(ErrorKind::Internal), None]);
        assert_eq!(sim.crashes, 3);
    }
}

#[test]
fn an_adapter_that_crashes_the_shard_fails_alone_at_the_third_crash() {
    let crashing = Source { crashes_shard: true, download_ticks: 5, ..Source::default() };
    let slow = Source { download_ticks: 50, ..Source::default() };
    let mut sim = Simulation::new(roomy_config(), vec![slow, crashing, Source::default()]);
    for adapter in 0..3 {
        sim.send(Some(adapter), &[1], 200);
    }
    assert_eq!(failures(&mut sim), [None, Some(ErrorKind::Unavailable), None]);
    assert_eq!(sim.crashes, 3);
}

#[test]
fn crashes_during_a_whole_batch_fail_nobody() {
    let mut sim = Simulation::new(roomy_config(), Vec::new());
    for token in 0..3 {
        sim.send(None, &[token], 400);
    }
    for _ in 0..4 {
        sim.run_until(|sim| {
            sim.steps.front().is_some_and(|step| step.scheduled_requests.len() == 3)
        });
        sim.crash();
    }
    assert_eq!(failures(&mut sim), [None; 3]);
}

#[test]
fn interrupted_requests_wait_for_the_restart_and_count_once() {
    let mut sim = Simulation::new(roomy_config(), vec![Source::default()]);
    for adapter in [None, Some(0)] {
        sim.send(adapter, &[1], 50);
    }
    run_to_first_tokens(&mut sim);
    sim.crash();
    let SchedulerStats { status, num_waiting, .. } = sim.scheduler.stats(0, Viewer::Admin);
    assert_eq!(
        [status.base.waiting_for, status.adapters[0].waiting_for],
        [Some(WaitReason::Restart); 2]
    );
    assert_eq!(num_waiting, 2);
}
