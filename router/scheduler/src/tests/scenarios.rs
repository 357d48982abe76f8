use super::cache;
use super::client::Ask;
use super::world::{Source, World, roomy};
use crate::AdapterState::{Disk, Draining, Host, Resident};
use crate::SchedulerConfig;
use lorabay_types::proto::move_request::Tier;

fn serve(world: &mut World, adapter: usize) {
    let client = world.send(Some(adapter), &[1], 1);
    world.finish();
    assert_eq!(world.clients[client].end, Some(Ok(true)));
}

#[test]
fn a_waiting_or_downloading_adapter_holds_up_nobody() {
    let slow = Source { bytes: 1, download_ticks: 500, ..Source::default() };
    let large = Source { bytes: 90, ..Source::default() };
    let mut world = World::new(roomy(), vec![large, large, slow]);
    let long = world.send(Some(0), &[1], 100);
    world.run_until(|world| world.clients[long].first_token_at.is_some());
    world.send(Some(1), &[1], 1);
    world.send(Some(2), &[1], 1);
    let (sent, others) = (world.tick, [None, Some(0)].map(|adapter| world.send(adapter, &[1], 1)));
    world.finish();
    assert_eq!(others.map(|client| world.clients[client].first_token_at), [Some(sent + 2); 2]);
}

#[test]
fn reads_that_hang_hold_up_only_their_own_mount() {
    let mut sources = vec![Source { download_ticks: 500, ..Source::default() }; 20];
    sources.push(Source { mount: 1, ..Source::default() });
    let mut world = World::new(roomy(), sources);
    (0..=20).for_each(|adapter| _ = world.send(Some(adapter), &[1], 1));
    world.run_until(|world| world.clients[20].end.is_some());
    assert!(world.tick < 5);
}

#[test]
fn a_disk_that_is_smaller_than_the_cache_fails_no_request() {
    let limits = SchedulerConfig { host_bytes: 0, disk_bytes: 10_000, ..roomy() };
    let mut world = World::with_sizes(limits, &[60; 12]);
    world.disk_size = 250;
    (0..36).for_each(|turn| serve(&mut world, turn * 5 % 12));
    assert!(world.shard.bytes_in(Tier::Disk) <= 180);

    world.disk_size = u64::MAX;
    (0..6000).for_each(|_| world.advance());
    (0..12).for_each(|adapter| serve(&mut world, adapter));
    assert_eq!(world.shard.bytes_in(Tier::Disk), 11 * 60);
}

#[test]
fn an_adapter_that_a_move_loses_is_downloaded_again_but_not_for_ever() {
    for (failing_moves, is_served) in [(2, true), (3, false)] {
        let mut world = World::with_sizes(roomy(), &[1]);
        world.failing_moves = failing_moves;
        world.send(Some(0), &[1], 1);
        world.finish();
        assert_eq!((world.clients[0].end == Some(Ok(true)), world.download_count), (is_served, 3));
    }
}

#[test]
fn a_flood_in_one_queue_does_not_delay_another() {
    let mut world =
        World::with_sizes(SchedulerConfig { kv_cache: cache::full(4, 8), ..roomy() }, &[1, 1]);
    (0..2).for_each(|adapter| serve(&mut world, adapter));
    (0..100).for_each(|_| _ = world.send(Some(0), &[1; 20], 10));
    let late = world.send(Some(1), &[1; 20], 10);
    world.run_until(|world| world.clients[late].end.is_some());
    assert!(world.open(Some(0)) >= 90);
}

#[test]
fn the_least_recently_used_idle_adapter_goes_down_the_tiers() {
    let mut world =
        World::with_sizes(SchedulerConfig { host_bytes: 50, disk_bytes: 50, ..roomy() }, &[50; 5]);
    [0, 1, 0, 2, 3, 4].into_iter().for_each(|adapter| serve(&mut world, adapter));
    let states = [0, 1, 2, 3, 4].map(|adapter| world.state(adapter));
    assert_eq!(states, [Some(Disk), None, Some(Host), Some(Resident), Some(Resident)]);
    serve(&mut world, 0);
    assert_eq!(world.download_count, 5);
}

#[test]
fn only_as_many_adapters_drain_as_the_waiter_needs() {
    let mut world = World::with_sizes(roomy(), &[10, 45, 45, 40]);
    for (adapter, count) in [100, 200, 300].into_iter().enumerate() {
        world.send(Some(adapter), &[1], count);
    }
    world.send(Some(3), &[1], 1);
    (0..50).for_each(|_| world.advance());
    assert_eq!(
        [0, 1, 2].map(|adapter| world.state(adapter).unwrap()),
        [Resident, Draining, Resident]
    );
    world.cancel(3);
    assert_eq!(world.state(1), Some(Resident));
}

#[test]
fn a_failure_is_remembered_only_for_a_while() {
    let mut world = World::new(roomy(), vec![Source { is_broken: true, ..Source::default() }]);
    for (pause, downloads) in [(0, 1), (10, 1), (300, 2)] {
        (0..pause).for_each(|_| world.advance());
        world.send(Some(0), &[1], 1);
        world.finish();
        assert_eq!(world.download_count, downloads);
    }
}

#[test]
fn downloads_pause_while_waiting_adapters_fill_the_host() {
    let mut world = World::with_sizes(SchedulerConfig { host_bytes: 100, ..roomy() }, &[100; 50]);
    for adapter in 0..50 {
        world.send(Some(adapter), &[1], 50);
        world.advance();
    }
    assert!(world.download_count <= 4);
    world.finish();
}

#[test]
fn a_prefix_is_reused_by_its_own_adapter_and_salt_only() {
    let mut world = World::with_sizes(roomy(), &[1, 1]);
    let unsalted = [Some(0), Some(0), Some(1), None].map(|adapter| (adapter, None));
    let salted = ["a", "b", "a"].map(|salt| (Some(0), Some(salt)));
    let computed = [&unsalted[..], &salted].concat().into_iter().map(|(adapter, cache_salt)| {
        world.ask(Ask { cache_salt, ..Ask::new(adapter, &[2; 41], 1) });
        world.finish();
        std::mem::take(&mut world.shard.computed_tokens)
    });
    assert_eq!(Vec::from_iter(computed), [41, 1, 41, 41, 41, 41, 1]);
}

#[test]
fn the_youngest_request_makes_way_when_blocks_run_out() {
    let mut world =
        World::with_sizes(SchedulerConfig { kv_cache: cache::full(4, 8), ..roomy() }, &[]);
    let [old, young] = [1, 2].map(|token| world.send(None, &[token], 30));
    world.run_until(|world| world.clients[old].end.is_some());
    assert_eq!(world.tick, 30);
    assert!(world.clients[young].output().len() < 20);
    world.finish();
    assert!(world.shard.rows_started > 2);
}

#[test]
fn two_steps_in_flight_give_the_tokens_of_one() {
    let [(one, never), (two, often)] = [1, 2].map(|steps_in_flight| {
        let limits = SchedulerConfig {
            steps_in_flight,
            kv_cache: cache::full(4, 20),
            max_num_batched_tokens: 8,
            ..roomy()
        };
        let mut world = World::with_sizes(limits, &[60, 60]);
        for case in 0..24 {
            let ask = Ask::new([None, Some(0), Some(1)][case % 3], &vec![1; 1 + case], 30);
            let mask_ticks = (case % 11 == 0).then_some(1);
            world.ask(Ask { heeds_eos: case % 2 == 0, mask_ticks, ..ask });
        }
        let mut overlaps = 0;
        while world.clients.iter().any(|client| client.end.is_none()) {
            overlaps += usize::from(world.steps.len() == 2);
            world.advance();
        }
        assert!(world.shard.rows_started > 24, "none was preempted");
        (Vec::from_iter(world.clients.into_iter().map(|client| client.tokens)), overlaps)
    });
    assert!(one == two && never == 0 && often > 100);
}

#[test]
fn a_chunked_prompt_and_the_base_model_take_no_extra_slots() {
    let limits = SchedulerConfig { max_active_adapters: 2, max_num_batched_tokens: 8, ..roomy() };
    let mut world = World::with_sizes(limits, &[1; 3]);
    let chunked = world.send(Some(0), &[1; 100], 30);
    let [_, third, _] = [Some(1), Some(2), None].map(|adapter| world.send(adapter, &[1], 50));
    world.run_until(|world| world.clients[chunked].first_token_at.is_some());
    assert!(world.state(2) == Some(Host) && world.clients[third].first_token_at.is_none());
    world.finish();
    assert!(world.clients.iter().all(|client| client.end == Some(Ok(true))));
}

#[test]
fn a_request_that_is_cancelled_at_any_moment_frees_its_adapter() {
    for (steps_in_flight, moment) in (1..=2).flat_map(|steps| (0..16).map(move |at| (steps, at))) {
        let source = Source { bytes: 100, download_ticks: 2, ..Source::default() };
        let limits = SchedulerConfig { steps_in_flight, max_num_batched_tokens: 4, ..roomy() };
        let mut world = World::new(limits, vec![source; 2]);
        // By the last moment it has been downloaded and loaded, and has left its prompt behind.
        let leaver = world.send(Some(0), &[1; 20], 1000);
        (0..moment).for_each(|_| world.advance());
        assert!(moment < 15 || world.clients[leaver].first_token_at.is_some());
        world.cancel(leaver);
        serve(&mut world, 1);
        assert!(world.tick < moment + 10);
    }
}

#[test]
fn a_merge_leaves_with_a_member() {
    let mut sources = vec![Source::default(); 2];
    sources.push(Source { members: Some([0, 1]), ..Source::default() });
    let mut world = World::new(roomy(), sources);
    serve(&mut world, 2);
    assert_eq!(world.state(2), Some(Resident));
    world.forget(0);
    assert_eq!([0, 1, 2].map(|adapter| world.state(adapter)), [None, Some(Host), None]);
}
