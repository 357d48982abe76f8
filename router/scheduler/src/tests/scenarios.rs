//! Hand-written scenarios for downloads, tiers, the prefix cache and preemption.

use super::cache;
use super::client::{End, RequestSpec};
use super::simulation::{Simulation, Source, roomy_config};
use crate::AdapterState::{Disk, Draining, Host, Resident};
use crate::SchedulerConfig;
use lorabay_types::proto::move_request::Tier;

fn serve(sim: &mut Simulation, adapter: usize) {
    let client = sim.send(Some(adapter), &[1], 1);
    sim.finish();
    assert_eq!(sim.clients[client].end, Some(Ok(End::Finished)));
}

#[test]
fn a_waiting_or_downloading_adapter_holds_up_nobody() {
    let slow = Source { bytes: 1, download_ticks: 500, ..Source::default() };
    let large = Source { bytes: 90, ..Source::default() };
    let mut sim = Simulation::new(roomy_config(), vec![large, large, slow]);
    let long = sim.send(Some(0), &[1], 100);
    sim.run_until(|sim| sim.clients[long].first_token_at.is_some());
    sim.send(Some(1), &[1], 1);
    sim.send(Some(2), &[1], 1);
    let sent = sim.tick;
    let others = [None, Some(0)].map(|adapter| sim.send(adapter, &[1], 1));
    sim.finish();
    assert_eq!(others.map(|client| sim.clients[client].first_token_at), [Some(sent + 2); 2]);
}

#[test]
fn reads_that_hang_hold_up_only_their_own_mount() {
    let mut sources = vec![Source { download_ticks: 500, ..Source::default() }; 20];
    sources.push(Source { mount: 1, ..Source::default() });
    let mut sim = Simulation::new(roomy_config(), sources);
    for adapter in 0..=20 {
        sim.send(Some(adapter), &[1], 1);
    }
    sim.run_until(|sim| sim.clients[20].end.is_some());
    assert!(sim.tick < 5);
}

#[test]
fn a_disk_that_is_smaller_than_the_cache_fails_no_request() {
    let config = SchedulerConfig { host_bytes: 0, disk_bytes: 10_000, ..roomy_config() };
    let mut sim = Simulation::with_sizes(config, &[60; 12]);
    sim.disk_size = 250;
    for turn in 0..36 {
        serve(&mut sim, turn * 5 % 12);
    }
    assert!(sim.shard.bytes_in(Tier::Disk) <= 180);

    sim.disk_size = u64::MAX;
    for _ in 0..6000 {
        sim.advance();
    }
    for adapter in 0..12 {
        serve(&mut sim, adapter);
    }
    assert_eq!(sim.shard.bytes_in(Tier::Disk), 11 * 60);
}

#[test]
fn an_adapter_that_a_move_loses_is_downloaded_again_but_not_for_ever() {
    for (failing_moves, is_served) in [(2, true), (3, false)] {
        let mut sim = Simulation::with_sizes(roomy_config(), &[1]);
        sim.failing_moves = failing_moves;
        sim.send(Some(0), &[1], 1);
        sim.finish();
        assert_eq!(
            (sim.clients[0].end == Some(Ok(End::Finished)), sim.download_count),
            (is_served, 3)
        );
    }
}

#[test]
fn a_flood_in_one_queue_does_not_delay_another() {
    let mut sim = Simulation::with_sizes(
        SchedulerConfig { kv_cache: cache::full(4, 8), ..roomy_config() },
        &[1, 1],
    );
    for adapter in 0..2 {
        serve(&mut sim, adapter);
    }
    for _ in 0..100 {
        sim.send(Some(0), &[1; 20], 10);
    }
    let late = sim.send(Some(1), &[1; 20], 10);
    sim.run_until(|sim| sim.clients[late].end.is_some());
    assert!(sim.num_open(Some(0)) >= 90);
}

#[test]
fn the_least_recently_used_idle_adapter_goes_down_the_tiers() {
    let mut sim = Simulation::with_sizes(
        SchedulerConfig { host_bytes: 50, disk_bytes: 50, ..roomy_config() },
        &[50; 5],
    );
    for adapter in [0, 1, 0, 2, 3, 4] {
        serve(&mut sim, adapter);
    }
    let states = [0, 1, 2, 3, 4].map(|adapter| sim.state(adapter));
    assert_eq!(states, [Some(Disk), None, Some(Host), Some(Resident), Some(Resident)]);
    serve(&mut sim, 0);
    assert_eq!(sim.download_count, 5);
}

#[test]
fn only_as_many_adapters_drain_as_the_waiter_needs() {
    let mut sim = Simulation::with_sizes(roomy_config(), &[10, 45, 45, 40]);
    for (adapter, max_tokens) in [100, 200, 300].into_iter().enumerate() {
        sim.send(Some(adapter), &[1], max_tokens);
    }
    sim.send(Some(3), &[1], 1);
    sim.run_until(|sim| sim.state(1) == Some(Draining));
    assert_eq!([0, 2].map(|adapter| sim.state(adapter).unwrap()), [Resident; 2]);
    sim.cancel(3);
    assert_eq!(sim.state(1), Some(Resident));
}

#[test]
fn a_failure_is_remembered_only_for_a_while() {
    let mut sim =
        Simulation::new(roomy_config(), vec![Source { is_broken: true, ..Source::default() }]);
    for (pause, downloads) in [(0, 1), (10, 1), (300, 2)] {
        for _ in 0..pause {
            sim.advance();
        }
        sim.send(Some(0), &[1], 1);
        sim.finish();
        assert_eq!(sim.download_count, downloads);
    }
}

#[test]
fn downloads_pause_while_waiting_adapters_fill_the_host() {
    let mut sim =
        Simulation::with_sizes(SchedulerConfig { host_bytes: 100, ..roomy_config() }, &[100; 50]);
    for adapter in 0..50 {
        sim.send(Some(adapter), &[1], 50);
        sim.advance();
    }
    assert!(sim.download_count <= 4);
    sim.finish();
}

#[test]
fn a_prefix_is_reused_by_its_own_adapter_and_salt_only() {
    let mut sim = Simulation::with_sizes(roomy_config(), &[1, 1]);
    let unsalted = [Some(0), Some(0), Some(1), None].map(|adapter| (adapter, None));
    let salted = ["a", "b", "a"].map(|salt| (Some(0), Some(salt)));
    let computed = [&unsalted[..], &salted].concat().into_iter().map(|(adapter, cache_salt)| {
        sim.submit(RequestSpec { cache_salt, ..RequestSpec::new(adapter, &[2; 41], 1) });
        sim.finish();
        std::mem::take(&mut sim.shard.computed_tokens)
    });
    assert_eq!(Vec::from_iter(computed), [41, 1, 41, 41, 41, 41, 1]);
}

#[test]
fn the_youngest_request_makes_way_when_blocks_run_out() {
    let mut sim = Simulation::with_sizes(
        SchedulerConfig { kv_cache: cache::full(4, 8), ..roomy_config() },
        &[],
    );
    let [old, young] = [1, 2].map(|token| sim.send(None, &[token], 30));
    sim.run_until(|sim| sim.clients[old].end.is_some());
    assert_eq!(sim.tick, 30);
    assert!(sim.clients[young].output().len() < 20);
    sim.finish();
    assert!(sim.shard.requests_started > 2);
}

#[test]
fn two_steps_in_flight_give_the_tokens_of_one() {
    let [(one, never), (two, often)] = [1, 2].map(|steps_in_flight| {
        let config = SchedulerConfig {
            steps_in_flight,
            kv_cache: cache::full(4, 20),
            max_num_batched_tokens: 8,
            ..roomy_config()
        };
        let mut sim = Simulation::with_sizes(config, &[60, 60]);
        for case in 0..24 {
            let spec = RequestSpec::new([None, Some(0), Some(1)][case % 3], &vec![1; 1 + case], 30);
            let bitmask_ticks = (case % 11 == 0).then_some(1);
            sim.submit(RequestSpec { stops_at_eos: case % 2 == 0, bitmask_ticks, ..spec });
        }
        let mut overlaps = 0;
        while sim.clients.iter().any(|client| client.end.is_none()) {
            overlaps += usize::from(sim.steps.len() == 2);
            sim.advance();
        }
        assert!(sim.shard.requests_started > 24, "none was preempted");
        (Vec::from_iter(sim.clients.into_iter().map(|client| client.tokens)), overlaps)
    });
    assert!(one == two && never == 0 && often > 100);
}

#[test]
fn a_chunked_prompt_and_the_base_model_take_no_extra_slots() {
    let config =
        SchedulerConfig { max_active_adapters: 2, max_num_batched_tokens: 8, ..roomy_config() };
    let mut sim = Simulation::with_sizes(config, &[1; 3]);
    let chunked = sim.send(Some(0), &[1; 100], 30);
    let [_, third, _] = [Some(1), Some(2), None].map(|adapter| sim.send(adapter, &[1], 50));
    sim.run_until(|sim| sim.clients[chunked].first_token_at.is_some());
    assert!(sim.state(2) == Some(Host) && sim.clients[third].first_token_at.is_none());
    sim.finish();
    assert!(sim.clients.iter().all(|client| client.end == Some(Ok(End::Finished))));
}

#[test]
fn a_request_that_is_cancelled_at_any_moment_frees_its_adapter() {
    for (steps_in_flight, moment) in (1..=2).flat_map(|steps| (0..16).map(move |at| (steps, at))) {
        let source = Source { bytes: 100, download_ticks: 2, ..Source::default() };
        let config =
            SchedulerConfig { steps_in_flight, max_num_batched_tokens: 4, ..roomy_config() };
        let mut sim = Simulation::new(config, vec![source; 2]);
        // By the last moment it has been downloaded and loaded, and has left its prompt behind.
        let leaver = sim.send(Some(0), &[1; 20], 1000);
        for _ in 0..moment {
            sim.advance();
        }
        assert!(moment < 15 || sim.clients[leaver].first_token_at.is_some());
        sim.cancel(leaver);
        serve(&mut sim, 1);
        assert!(sim.tick < moment + 10);
    }
}

#[test]
fn a_merge_leaves_with_a_member() {
    let mut sources = vec![Source::default(); 2];
    sources.push(Source { members: Some([0, 1]), ..Source::default() });
    let mut sim = Simulation::new(roomy_config(), sources);
    serve(&mut sim, 2);
    assert_eq!(sim.state(2), Some(Resident));
    sim.invalidate(0);
    assert_eq!([0, 1, 2].map(|adapter| sim.state(adapter)), [None, Some(Host), None]);
}
