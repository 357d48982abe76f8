//! Tenants share the tokens by weight, whatever their adapters, and a pause holds only its own.

use super::cache;
use super::client::Ask;
use super::world::{Source, World, roomy};
use crate::{PauseMode, SchedulerConfig, TenantShare};
use lorabay_types::TenantId;

const MANY: TenantId = TenantId(Some("many"));
const ONE: TenantId = TenantId(Some("one"));

fn of(tenant: TenantId, ask: Ask) -> Ask {
    Ask { share: TenantShare { tenant, weight: 1.0 }, ..ask }
}

/// What a tenant with 100 busy adapters gets, over what another of that weight gets with one.
fn ratio(limits: SchedulerConfig, prompt: usize, weight: f64) -> f64 {
    let source = |index| Source {
        bytes: 1,
        tenant: if index < 100 { MANY } else { ONE },
        ..Source::default()
    };
    let mut world = World::new(limits, (0..=100).map(source).collect());
    let (mut flows, mut sent) = (vec![None; 400], 0);
    let mut tokens = [[0; 2]; 2];
    // The first period is not counted. It outlasts a round of all adapters, each of which may be left
    // with a prompt that has begun.
    for (period, ticks) in [800, 1600].into_iter().enumerate() {
        for _ in 0..ticks {
            for (index, flow) in flows.iter_mut().enumerate() {
                if flow.is_none_or(|id: usize| world.clients[id].end.is_some()) {
                    let (adapter, share) = match index < 200 {
                        true => (index / 2, TenantShare { tenant: MANY, weight: 1.0 }),
                        false => (100, TenantShare { tenant: ONE, weight }),
                    };
                    sent += 1;
                    let ask = Ask::new(Some(adapter), &vec![sent; prompt], 10 + sent as usize % 20);
                    *flow = Some(world.ask(Ask { share, ..ask }));
                }
            }
            world.advance();
        }
        for client in world.clients.iter().filter(|client| !client.output().is_empty()) {
            tokens[period][usize::from(client.ask.share.tenant == ONE)] += client.tokens.len();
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
        ..roomy()
    };
    let cases = [
        ("decodes fill the steps", usual.clone(), 1),
        ("prompts fill the steps", usual.clone(), 60),
        ("two steps are in flight", SchedulerConfig { steps_in_flight: 2, ..usual.clone() }, 20),
        ("blocks are short", SchedulerConfig { kv_cache: cache::full(4, 200), ..usual.clone() }, 8),
    ];
    for (case, limits, prompt) in cases {
        for weight in [1.0, 3.0] {
            let ratio = ratio(limits.clone(), prompt, weight) * weight;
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
    let mut world = World::new(roomy(), Vec::new());
    let computed = [MANY, ONE, MANY].map(|tenant| {
        world.ask(of(tenant, Ask::new(None, &[1; 41], 1)));
        world.finish();
        std::mem::take(&mut world.shard.computed_tokens)
    });
    assert_eq!(computed, [41, 41, 1]);
}

#[test]
fn a_paused_tenant_gives_up_its_blocks_and_the_pool_and_goes_on_where_it_was() {
    let limits = SchedulerConfig { pool_bytes: 1, kv_cache: cache::full(4, 12), ..roomy() };
    let mut world = World::with_sizes(limits, &[1, 1]);
    let held = world.ask(of(MANY, Ask::new(Some(0), &[1; 30], 10)));
    world.run_until(|world| world.clients[held].output().len() == 3);
    world.pause(MANY, Some(PauseMode::Keep));
    let other = world.ask(of(ONE, Ask::new(Some(1), &[2; 30], 10)));
    world.run_until(|world| world.clients[other].end.is_some());
    assert_eq!(world.clients[held].output().len(), 4);
    world.pause(MANY, None);
    world.finish();
    assert!(world.clients.iter().all(|client| client.end == Some(Ok(true))));
}

#[test]
fn a_pause_that_waits_lets_only_running_requests_finish() {
    let mut world = World::new(roomy(), Vec::new());
    let running = world.ask(of(ONE, Ask::new(None, &[1], 10)));
    world.pause(TenantId::OPERATOR, Some(PauseMode::Wait));
    let late = world.ask(of(ONE, Ask::new(None, &[1], 1)));
    world.run_until(|world| !world.scheduler.is_pausing(TenantId::OPERATOR));
    assert!(world.clients[running].end.is_some() && world.clients[late].started_at.is_none());
}

#[test]
fn a_paused_tenant_holds_no_more_adapters_than_the_pool_could() {
    let mut world = World::with_sizes(roomy(), &[40; 3]);
    world.pause(MANY, Some(PauseMode::Keep));
    [0, 1, 2, 0]
        .into_iter()
        .for_each(|adapter| _ = world.ask(of(MANY, Ask::new(Some(adapter), &[1], 1))));
    (0..5).for_each(|_| world.advance());
    assert_eq!([0, 1, 2].map(|adapter| world.open(Some(adapter))), [2, 1, 0]);
}

#[test]
fn a_tenant_downloads_and_loads_beside_anothers_backlog() {
    let source = |tenant, bytes| Source { tenant, bytes, download_ticks: 10, ..Source::default() };
    let mut sources = vec![source(ONE, 10), source(ONE, 10), source(MANY, 60), source(MANY, 95)];
    sources.extend([source(MANY, 1); 200]);
    let mut world = World::new(roomy(), sources);
    // Its second adapter must wait for the end of its first one's long request.
    for (tenant, adapter) in [(ONE, 0), (MANY, 2), (MANY, 3)] {
        world.ask(of(tenant, Ask::new(Some(adapter), &[1], 500)));
    }
    (0..50).for_each(|_| world.advance());
    (4..204).for_each(|adapter| _ = world.ask(of(MANY, Ask::new(Some(adapter), &[1], 1))));
    let (sent, late) = (world.tick, world.ask(of(ONE, Ask::new(Some(1), &[1], 1))));
    world.run_until(|world| world.clients[late].end.is_some());
    assert!(world.tick - sent < 40, "{} ticks", world.tick - sent);
}
