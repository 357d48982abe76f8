//! Tenants share the tokens by weight, however many adapters they have, and one tenant's pause
//! delays no other.

use super::cache;
use super::client::{End, RequestSpec};
use super::simulation::{Simulation, Source, roomy_config};
use crate::AdapterState::{Downloading, Host};
use crate::{Allocation, PauseMode, SchedulerConfig, TenantShare};
use lorabay_types::{ErrorKind, TenantId};

const MANY: TenantId = TenantId(Some("many"));
const ONE: TenantId = TenantId(Some("one"));

fn for_tenant(tenant: TenantId, spec: RequestSpec) -> RequestSpec {
    RequestSpec { share: TenantShare { tenant, weight: 1.0 }, ..spec }
}

/// Returns the tokens of a tenant with 100 busy adapters, divided by those of a tenant of the given
/// weight with one.
fn ratio(config: SchedulerConfig, prompt: usize, weight: f64) -> f64 {
    let source = |index| Source {
        bytes: 1,
        tenant: if index < 100 { MANY } else { ONE },
        ..Source::default()
    };
    let mut sim = Simulation::new(config, (0..=100).map(source).collect());
    let mut connections = vec![None; 400];
    let mut sent = 0;
    let mut tokens = [[0; 2]; 2];
    // The first period is not counted. It outlasts a round of all adapters, each of which may be
    // left with a prompt that has begun.
    for (period, ticks) in [800, 1600].into_iter().enumerate() {
        for _ in 0..ticks {
            for (index, connection) in connections.iter_mut().enumerate() {
                if connection.is_none_or(|id: usize| sim.clients[id].end.is_some()) {
                    let (adapter, share) = match index < 200 {
                        true => (index / 2, TenantShare { tenant: MANY, weight: 1.0 }),
                        false => (100, TenantShare { tenant: ONE, weight }),
                    };
                    sent += 1;
                    let spec = RequestSpec::new(
                        Some(adapter),
                        &vec![sent; prompt],
                        10 + sent as usize % 20,
                    );
                    *connection = Some(sim.submit(RequestSpec { share, ..spec }));
                }
            }
            sim.advance();
        }
        for client in sim.clients.iter().filter(|client| !client.output().is_empty()) {
            tokens[period][usize::from(client.spec.share.tenant == ONE)] += client.tokens.len();
        }
    }
    let [many, one] = [0, 1].map(|tenant| (tokens[1][tenant] - tokens[0][tenant]) as f64);
    many / one
}

#[test]
fn a_hundred_adapters_earn_a_tenant_no_more_than_one() {
    let usual = SchedulerConfig {
        pool_bytes: 200,
        max_active_adapters: 200,
        kv_cache: cache::full(4, 8000),
        ..roomy_config()
    };
    let cases = [
        ("decodes fill the steps", usual.clone(), 1),
        ("prompts fill the steps", usual.clone(), 60),
        ("two steps are in flight", SchedulerConfig { steps_in_flight: 2, ..usual.clone() }, 20),
        ("blocks are short", SchedulerConfig { kv_cache: cache::full(4, 200), ..usual.clone() }, 8),
    ];
    for (case, config, prompt) in cases {
        for weight in [1.0, 3.0] {
            let ratio = ratio(config.clone(), prompt, weight) * weight;
            println!("{case}, weight {weight}: {ratio:.3}");
            assert!((0.9..=1.1).contains(&ratio), "{case}, weight {weight}: {ratio}");
        }
    }
    // Where its adapters must take turns in the pool, it also loses the time of their loads.
    let ratio = ratio(SchedulerConfig { pool_bytes: 50, ..usual }, 8, 1.0);
    assert!((0.5..=1.1).contains(&ratio), "{ratio}");
}

#[test]
fn tenants_share_no_prefixes() {
    let mut sim = Simulation::new(roomy_config(), Vec::new());
    let computed = [MANY, ONE, MANY].map(|tenant| {
        sim.submit(for_tenant(tenant, RequestSpec::new(None, &[1; 41], 1)));
        sim.finish();
        std::mem::take(&mut sim.shard.computed_tokens)
    });
    assert_eq!(computed, [41, 41, 1]);
}

#[test]
fn a_paused_tenant_gives_up_its_blocks_and_the_pool_and_goes_on_where_it_was() {
    let config = SchedulerConfig { pool_bytes: 1, kv_cache: cache::full(4, 12), ..roomy_config() };
    let mut sim = Simulation::with_sizes(config, &[1, 1]);
    let paused = sim.submit(for_tenant(MANY, RequestSpec::new(Some(0), &[1; 30], 10)));
    sim.run_until(|sim| sim.clients[paused].output().len() == 3);
    sim.pause(MANY, Some(PauseMode::Keep));
    let other = sim.submit(for_tenant(ONE, RequestSpec::new(Some(1), &[2; 30], 10)));
    sim.run_until(|sim| sim.clients[other].end.is_some());
    assert_eq!(sim.clients[paused].output().len(), 4);
    sim.pause(MANY, None);
    sim.finish();
    assert!(sim.clients.iter().all(|client| client.end == Some(Ok(End::Finished))));
}

#[test]
fn a_pause_that_waits_lets_only_running_requests_finish() {
    let mut sim = Simulation::new(roomy_config(), Vec::new());
    let running = sim.submit(for_tenant(ONE, RequestSpec::new(None, &[1], 10)));
    sim.pause(TenantId::OPERATOR, Some(PauseMode::Wait));
    let late = sim.submit(for_tenant(ONE, RequestSpec::new(None, &[1], 1)));
    sim.run_until(|sim| !sim.scheduler.is_pausing(TenantId::OPERATOR));
    assert!(sim.clients[running].end.is_some() && sim.clients[late].started_at.is_none());
}

#[test]
fn a_paused_tenant_holds_no_more_adapters_than_the_pool_could() {
    let mut sim = Simulation::with_sizes(roomy_config(), &[40; 3]);
    sim.pause(MANY, Some(PauseMode::Keep));
    for adapter in [0, 1, 2, 0] {
        sim.submit(for_tenant(MANY, RequestSpec::new(Some(adapter), &[1], 1)));
    }
    for _ in 0..5 {
        sim.advance();
    }
    assert_eq!([0, 1, 2].map(|adapter| sim.num_open(Some(adapter))), [2, 1, 0]);
}

#[test]
fn a_tenant_downloads_and_loads_beside_anothers_backlog() {
    let source = |tenant, bytes| Source { tenant, bytes, download_ticks: 10, ..Source::default() };
    let mut sources = vec![source(ONE, 10), source(ONE, 10), source(MANY, 60), source(MANY, 95)];
    sources.extend([source(MANY, 1); 200]);
    let mut sim = Simulation::new(roomy_config(), sources);
    // Its second adapter does not fit beside its first.
    for (tenant, adapter) in [(ONE, 0), (MANY, 2), (MANY, 3)] {
        sim.submit(for_tenant(tenant, RequestSpec::new(Some(adapter), &[1], 500)));
    }
    for _ in 0..50 {
        sim.advance();
    }
    for adapter in 4..204 {
        sim.submit(for_tenant(MANY, RequestSpec::new(Some(adapter), &[1], 1)));
    }
    let sent = sim.tick;
    let late = sim.submit(for_tenant(ONE, RequestSpec::new(Some(1), &[1], 1)));
    sim.run_until(|sim| sim.clients[late].end.is_some());
    assert!(sim.tick - sent < 40, "{} ticks", sim.tick - sent);
}

fn source_of(tenant: TenantId) -> Source {
    Source { tenant, bytes: 1, ..Source::default() }
}

#[test]
fn downloads_that_hang_hold_up_only_their_own_tenant() {
    // The operator's names count against the tenant that asks for them.
    for owner in [MANY, TenantId::OPERATOR] {
        let mut sources = vec![Source { download_ticks: 500, ..source_of(owner) }; 20];
        sources.push(source_of(TenantId::OPERATOR));
        let mut sim = Simulation::new(roomy_config(), sources);
        for adapter in 0..=20 {
            sim.submit(for_tenant(MANY, RequestSpec::new(Some(adapter), &[1], 1)));
        }
        let late = sim.submit(for_tenant(ONE, RequestSpec::new(Some(20), &[1], 1)));
        sim.run_until(|sim| sim.clients[late].end.is_some());
        assert!(sim.tick < 5 && sim.download_count == 9);
    }
}

#[test]
fn a_backlog_in_host_memory_pauses_only_its_own_tenants_downloads() {
    let config = SchedulerConfig { host_bytes: 0, max_active_adapters: 1, ..roomy_config() };
    let mut sim = Simulation::new(config, vec![source_of(TenantId::OPERATOR); 4]);
    for (adapter, tenant) in [MANY, MANY, MANY, ONE].into_iter().enumerate() {
        sim.submit(for_tenant(tenant, RequestSpec::new(Some(adapter), &[1], 500)));
        sim.advance();
        sim.advance();
    }
    assert_eq!([2, 3].map(|adapter| sim.state(adapter).unwrap()), [Downloading, Host]);
}

#[test]
fn a_tenant_keeps_its_place_in_the_pool_between_its_requests() {
    let mut sources = vec![Source { bytes: 30, ..source_of(MANY) }; 8];
    sources.push(Source { bytes: 40, ..source_of(ONE) });
    let mut sim = Simulation::new(roomy_config(), sources);
    for adapter in 0..8 {
        sim.submit(for_tenant(MANY, RequestSpec::new(Some(adapter), &[1], 900)));
    }
    for round in 0..50 {
        let sent = sim.tick;
        let request = sim.submit(for_tenant(ONE, RequestSpec::new(Some(8), &[1], 5)));
        sim.run_until(|sim| sim.clients[request].end.is_some());
        assert!(round == 0 || sim.tick - sent <= 6, "request {round} waited");
        sim.advance();
    }
}

#[test]
fn tokenizers_stay_within_their_budget_at_the_cost_of_the_tenant_that_fills_it() {
    let source = |index| Source {
        // The first ten share a tokenizer.
        tokenizer: Some(Allocation { address: usize::max(index, 9), bytes: 30 }),
        ..source_of(if index < 10 { ONE } else { MANY })
    };
    let mut sim = Simulation::new(roomy_config(), (0..30).map(source).collect());
    let send = |sim: &mut Simulation, adapter: usize, max_tokens| {
        let tenant = sim.sources[adapter].tenant;
        sim.submit(for_tenant(tenant, RequestSpec::new(Some(adapter), &[1], max_tokens)))
    };
    for adapter in 0..30 {
        send(&mut sim, adapter, 1);
        sim.finish();
    }
    assert!(sim.clients.iter().all(|client| client.end == Some(Ok(End::Finished))));
    let cached = Vec::from_iter((0..30).filter(|adapter| sim.state(*adapter).is_some()));
    assert_eq!(cached, Vec::from_iter((0..10).chain([28, 29])));

    // Tokenizers that are in use cannot be evicted.
    let [.., refused] = [28, 29, 10].map(|adapter| send(&mut sim, adapter, 50));
    sim.finish();
    let error = sim.clients[refused].end.clone().unwrap().unwrap_err();
    assert!(
        error.kind == ErrorKind::Overloaded && error.message.contains("--max-tokenizer-memory")
    );
}
