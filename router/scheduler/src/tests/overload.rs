//! The limits on waiting.

use super::world::{Source, TICK, World, roomy};
use crate::{QueueLimits, SchedulerConfig};
use lorabay_types::ErrorKind;

/// One request runs at a time.
fn world(queues: QueueLimits, sources: usize) -> World {
    let slow = Source { download_ticks: 100, ..Source::default() };
    World::new(
        SchedulerConfig { queue_limits: queues, max_num_batched_tokens: 1, ..roomy() },
        vec![slow; sources],
    )
}

fn refused(world: &World, flag: &str) -> Vec<usize> {
    let errors = world.clients.iter().map(|client| client.end.clone().and_then(Result::err));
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
    let mut world = world(QueueLimits { max_queued_per_adapter: 2, ..roomy().queue_limits }, 2);
    for adapter in [None, None, None, None, Some(0), Some(0), Some(0), Some(1)] {
        world.send(adapter, &[1], 5);
    }
    assert_eq!(refused(&world, "--max-queued-per-adapter"), [3, 6]);
    world.finish();
    assert_eq!(refused(&world, "--max-queued-per-adapter"), [3, 6]);
}

#[test]
fn only_a_further_download_is_refused_and_that_is_not_remembered() {
    let mut world = world(QueueLimits { max_concurrent_downloads: 2, ..roomy().queue_limits }, 3);
    [0, 1, 2, 1].into_iter().for_each(|adapter| _ = world.send(Some(adapter), &[1], 1));
    assert_eq!(refused(&world, "--max-concurrent-downloads"), [2]);
    world.finish();
    world.send(Some(2), &[1], 1);
    world.finish();
    assert_eq!(refused(&world, "--max-concurrent-downloads"), [2]);
}

#[test]
fn time_runs_out_for_what_has_not_begun() {
    let mut world = world(QueueLimits { queue_timeout: TICK * 10, ..roomy().queue_limits }, 9);
    // Eight directories are read at once.
    (0..9).for_each(|adapter| _ = world.send(Some(adapter), &[1], 1));
    let [running, queued] = [0, 1].map(|token| world.send(None, &[token], 50));
    (0..9).for_each(|_| world.advance());
    world.expire();
    assert!(refused(&world, "--queue-timeout-s").is_empty());
    world.advance();
    world.expire();
    assert_eq!(refused(&world, "--queue-timeout-s"), [8, queued]);
    world.kill();
    world.expire();
    world.finish();
    assert_eq!(world.clients[running].end, Some(Ok(true)));
}
