//! The shard dies.

use super::client::{Ask, Trap};
use super::world::{Source, World, roomy};
use crate::AdapterState::{Host, Resident};
use crate::status::WaitReason;
use crate::{SchedulerConfig, SchedulerStats};
use lorabay_types::{ErrorKind, Viewer};

fn run_to_first_tokens(world: &mut World) {
    world.run_until(|world| world.clients.iter().all(|client| client.first_token_at.is_some()));
}

/// For each client, its error if it has one.
fn failures(world: &mut World) -> Vec<Option<ErrorKind>> {
    world.finish();
    let ends = world.clients.iter().map(|client| client.end.clone().unwrap());
    ends.map(|end| end.err().map(|error| error.kind)).collect()
}

#[test]
fn only_what_is_in_use_pinned_or_named_is_read_again() {
    let source = Source { bytes: 10, ..Source::default() };
    let (pinned, named) = (Source { pinned: true, ..source }, Source { is_named: true, ..source });
    let mut world = World::new(roomy(), vec![source, pinned, named, source]);
    for (adapter, count) in [1, 1, 1, 50].into_iter().enumerate() {
        world.send(Some(adapter), &[1], count);
    }
    run_to_first_tokens(&mut world);
    world.kill();
    assert_eq!(failures(&mut world), [None; 4]);
    let states = [0, 1, 2, 3].map(|adapter| world.state(adapter));
    assert_eq!(states, [None, Some(Resident), Some(Host), Some(Resident)]);
}

#[test]
fn running_requests_go_on_before_idle_names_are_read_again() {
    let named = Source { is_named: true, download_ticks: 10, ..Source::default() };
    let mut world = World::new(roomy(), vec![named; 50]);
    (0..49).for_each(|adapter| _ = world.send(Some(adapter), &[1], 1));
    world.finish();
    let running = world.send(Some(49), &[1], 5);
    run_to_first_tokens(&mut world);
    world.kill();
    world.run_until(|world| world.clients[running].end.is_some());
    assert!(world.download_count <= 52);
    world.finish();
    assert!((0..49).all(|adapter| world.state(adapter) == Some(Host)));
}

#[test]
fn changed_or_missing_files_fail_only_their_own_requests_and_their_merges() {
    let merge = |members| Source { members: Some(members), ..Source::default() };
    let mut sources = vec![Source::default(); 4];
    sources.extend([merge([0, 3]), merge([2, 3])]);
    let mut world = World::new(roomy(), sources);
    [0, 1, 2, 4, 5].into_iter().for_each(|adapter| _ = world.send(Some(adapter), &[1], 50));
    run_to_first_tokens(&mut world);
    world.forget(3);
    (world.sources[0].version, world.sources[1].is_broken) = (1, true);
    world.kill();
    let lost = Some(ErrorKind::Unavailable);
    assert_eq!(failures(&mut world), [lost, lost, None, lost, None]);
}

#[test]
fn a_deadly_request_fails_alone_at_the_third_death() {
    for (steps_in_flight, at) in [(1, 0), (1, 20), (2, 0), (2, 20)] {
        let slow = Source { download_ticks: 200, ..Source::default() };
        let mut world = World::new(SchedulerConfig { steps_in_flight, ..roomy() }, vec![slow]);
        world.send(None, &[1], 100);
        world.send(Some(0), &[1], 100);
        world.ask(Ask { trap: Some(Trap::Kills(at)), ..Ask::new(None, &[2], 100) });
        world.send(None, &[3], 100);
        assert_eq!(failures(&mut world), [None, None, Some(ErrorKind::Internal), None]);
        assert_eq!(world.deaths, 3);
    }
}

#[test]
fn a_deadly_adapter_fails_alone_at_the_third_death() {
    let deadly = Source { is_deadly: true, download_ticks: 5, ..Source::default() };
    let slow = Source { download_ticks: 50, ..Source::default() };
    let mut world = World::new(roomy(), vec![slow, deadly, Source::default()]);
    (0..3).for_each(|adapter| _ = world.send(Some(adapter), &[1], 200));
    assert_eq!(failures(&mut world), [None, Some(ErrorKind::Unavailable), None]);
    assert_eq!(world.deaths, 3);
}

#[test]
fn deaths_that_strike_a_whole_batch_fail_nobody() {
    let mut world = World::new(roomy(), Vec::new());
    (0..3).for_each(|token| _ = world.send(None, &[token], 400));
    for _ in 0..4 {
        world.run_until(|world| {
            world.steps.front().is_some_and(|step| step.scheduled_requests.len() == 3)
        });
        world.kill();
    }
    assert_eq!(failures(&mut world), [None; 3]);
}

#[test]
fn interrupted_requests_wait_for_the_restart_and_count_once() {
    let mut world = World::new(roomy(), vec![Source::default()]);
    [None, Some(0)].into_iter().for_each(|adapter| _ = world.send(adapter, &[1], 50));
    run_to_first_tokens(&mut world);
    world.kill();
    let SchedulerStats { status, num_waiting: waiting, .. } =
        world.scheduler.stats(0, Viewer::Admin);
    assert_eq!(
        [status.base.waiting_for, status.adapters[0].waiting_for],
        [Some(WaitReason::Restart); 2]
    );
    assert_eq!(waiting, 2);
}
