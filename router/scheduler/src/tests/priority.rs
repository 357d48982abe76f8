//! A request's priority orders it among its own tenant's requests, and changes nothing for others.

use super::cache;
use super::client::{End, RequestSpec};
use super::simulation::{Simulation, Source, roomy_config};
use crate::{QueueLimits, SchedulerConfig, TenantShare};
use lorabay_types::{Priority, TenantId};

fn send(
    sim: &mut Simulation,
    adapter: usize,
    priority: i64,
    prompt: usize,
    output: usize,
) -> usize {
    let prompt = vec![sim.clients.len() as u32 + 1; prompt];
    let spec = RequestSpec::new(Some(adapter), &prompt, output);
    sim.submit(RequestSpec { priority: Priority(priority), ..spec })
}

fn with_residents(config: SchedulerConfig, count: usize) -> Simulation {
    let mut sim = Simulation::with_sizes(config, &[1; 16]);
    for adapter in 0..count {
        send(&mut sim, adapter, 0, 1, 1);
    }
    sim.finish();
    sim
}

/// Returns the ticks from now until a request ends.
fn ticks_to_end(sim: &mut Simulation, request: usize) -> usize {
    let start = sim.tick;
    sim.run_until(|sim| sim.clients[request].end.is_some());
    sim.tick - start
}

#[test]
fn waiting_requests_start_by_priority_across_adapters_and_then_by_arrival() {
    let mut sim =
        with_residents(SchedulerConfig { max_num_batched_tokens: 8, ..roomy_config() }, 3);
    send(&mut sim, 0, i64::MIN, 16, 1);
    let requests = [(0, i64::MAX), (1, 3), (0, 3), (2, 0), (0, -7), (1, 3), (2, 1)];
    let ids = requests.map(|(adapter, priority)| send(&mut sim, adapter, priority, 16, 1));
    sim.finish();
    let mut order = ids.map(|id| id - ids[0]);
    order.sort_by_key(|index| sim.clients[ids[*index]].first_token_at);
    assert_eq!(order, [4, 3, 6, 1, 2, 5, 0]);
}

#[test]
fn an_urgent_request_takes_tokens_slots_and_blocks_from_background_ones() {
    // The cases are short of tokens, of batch slots and of blocks.
    for (prompt, output, num_blocks) in [(400, 1, 4000), (1, 200, 4000), (40, 100, 60)] {
        for adapter in 0..2 {
            let kv_cache = cache::full(4, num_blocks);
            let config = SchedulerConfig { kv_cache, max_num_batched_tokens: 16, ..roomy_config() };
            let mut sim = with_residents(config, 2);
            for _ in 0..20 {
                send(&mut sim, 0, 1, prompt, output);
            }
            for _ in 0..30 {
                sim.advance();
            }
            // Its prompt gets at least half of each step, and its decodes miss none.
            let urgent = send(&mut sim, adapter, 0, 80, 20);
            assert!(ticks_to_end(&mut sim, urgent) <= 1 + 80 / 8 + 20);
            sim.finish();
            assert!(sim.clients.iter().all(|client| client.end == Some(Ok(End::Finished))));
        }
    }
}

#[test]
fn an_urgent_adapter_enters_the_pool_at_once_and_is_not_drained_for_background_ones() {
    let mut sim = with_residents(SchedulerConfig { max_active_adapters: 1, ..roomy_config() }, 0);
    let background = [0, 1, 2].map(|adapter| send(&mut sim, adapter, 1, 1, 100));
    sim.run_until(|sim| sim.clients[background[0]].first_token_at.is_some());
    let urgent = send(&mut sim, 3, 0, 1, 100);
    assert!(ticks_to_end(&mut sim, urgent) <= 100 + 4);
    sim.finish();
}

#[test]
fn an_urgent_download_overtakes_its_tenants_others() {
    let source = Source { bytes: 1, download_ticks: 10, ..Source::default() };
    let mut sim = Simulation::new(roomy_config(), vec![source; 50]);
    for adapter in 0..50 {
        send(&mut sim, adapter, 1, 1, 1);
    }
    let urgent = send(&mut sim, 49, 0, 1, 1);
    assert!(ticks_to_end(&mut sim, urgent) < 30);
}

#[test]
fn background_requests_that_fill_a_queue_get_no_other_refused() {
    let queue_limits = QueueLimits { max_queued_per_adapter: 2, ..roomy_config().queue_limits };
    let mut sim = with_residents(SchedulerConfig { queue_limits, ..roomy_config() }, 1);
    send(&mut sim, 0, 0, 200, 1);
    let requests = [1, 2, 3, 0, -1, -2].map(|priority| send(&mut sim, 0, priority, 1, 1));
    let is_refused = requests.map(|id| sim.clients[id].end.is_some());
    assert_eq!(is_refused, [false, false, true, false, false, true]);
}

#[test]
fn priority_takes_nothing_from_another_tenant() {
    let other = TenantShare { tenant: TenantId(Some("other")), weight: 1.0 };
    let usual = SchedulerConfig { max_num_batched_tokens: 16, ..roomy_config() };
    let cases = [
        SchedulerConfig { kv_cache: cache::full(4, 60), ..usual.clone() },
        SchedulerConfig { max_active_adapters: 2, ..usual.clone() },
        usual,
    ];
    for config in cases {
        let ticks_beside = |priority: fn(usize) -> i64| {
            let mut sim = with_residents(config.clone(), 0);
            for index in 0..60 {
                send(&mut sim, index % 6, priority(index), 20, 60);
            }
            let spec = RequestSpec { share: other, ..RequestSpec::new(Some(6), &[0; 30], 40) };
            let requests =
                [(); 4].map(|()| sim.submit(RequestSpec { priority: Priority(9), ..spec.clone() }));
            requests.map(|request| ticks_to_end(&mut sim, request)).iter().sum::<usize>()
        };
        let plain = ticks_beside(|_| 0);
        assert_eq!(ticks_beside(|_| i64::MIN), plain);
        let mixed = ticks_beside(|index| -(index as i64));
        assert!(mixed <= plain + plain / 10, "{mixed} ticks for {plain}");
    }
}

#[test]
fn an_adapter_that_yields_to_occasional_urgent_requests_drains_no_other_tenant() {
    let other = TenantShare { tenant: TenantId(Some("other")), weight: 1.0 };
    let mut sim = Simulation::with_sizes(roomy_config(), &[20, 40, 40, 90]);
    let streams = [Some(1), Some(2), None].map(|adapter| {
        sim.submit(RequestSpec { share: other, ..RequestSpec::new(adapter, &[0], 200) })
    });
    send(&mut sim, 0, 0, 1, 1);
    sim.run_until(|sim| sim.clients.iter().all(|client| client.first_token_at.is_some()));
    // It needs the room of all three adapters, and its tenant's is used more than once a cycle.
    send(&mut sim, 3, 1, 1, 1);
    for tick in 0..200 {
        if tick % 15 == 0 {
            send(&mut sim, 0, 0, 1, 1);
        }
        sim.advance();
    }
    assert_eq!(streams.map(|stream| sim.clients[stream].output().len()), [200; 3]);
    sim.finish();
}
