use super::world::{ROOMY, Source, TICK, World};
use crate::error::Kind;
use crate::proto::r#move::Tier;
use crate::scheduler::Limits;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

const MAX_PROMPT: usize = 14;
const MAX_OUTPUT: usize = 10;

#[derive(Clone, Debug)]
enum Action {
    Send(Option<Index>, Vec<u32>, usize, Option<usize>),
    Cancel(Index),
    Forget(Index),
    FailMove,
    Wait(usize),
}

fn actions() -> impl Strategy<Value = Vec<Action>> {
    // Mostly zeros, so that prompts share prefixes.
    let prompt = vec(prop_oneof![9 => Just(0), 1 => 0..4_u32], 1..=MAX_PROMPT);
    let send = (
        prop::option::weighted(0.85, any::<Index>()),
        prompt,
        1..=MAX_OUTPUT,
        prop::option::weighted(0.3, 0..4_usize),
    );
    let action = prop_oneof![
        20 => send.prop_map(|(adapter, prompt, count, mask_ticks)| Action::Send(adapter, prompt, count, mask_ticks)),
        5 => any::<Index>().prop_map(Action::Cancel),
        2 => any::<Index>().prop_map(Action::Forget),
        1 => Just(Action::FailMove),
        12 => (1..8_usize).prop_map(Action::Wait),
    ];
    vec(action, 1..120)
}

prop_compose! {
    fn sources()(
        bytes in 0..115_u64,
        download_ticks in 0..12_usize,
        is_broken in prop::bool::weighted(0.1),
        pinned in prop::bool::weighted(0.07),
    ) -> Source {
        Source { bytes, download_ticks, is_broken, pinned }
    }
}

prop_compose! {
    fn limits()(
        host_bytes in 0..200_u64,
        disk_bytes in 0..200_u64,
        max_active_adapters in 1..5_usize,
        cycle in 0..12_u32,
        block_size in 1..6_usize,
        spare_blocks in 0..20_usize,
        step_tokens in 1..24_usize,
    ) -> Limits {
        let block_count = (MAX_PROMPT + MAX_OUTPUT).div_ceil(block_size) + spare_blocks;
        Limits { host_bytes, disk_bytes, max_active_adapters, cycle_time: TICK * cycle, block_size, block_count, step_tokens, ..ROOMY }
    }
}

proptest! {
    #![proptest_config(crate::seeded(3000))]

    /// The shard checks the budgets at every order, and the world each finished request's tokens.
    #[test]
    fn every_request_ends_and_gives_back_what_it_took(limits in limits(), sources in vec(sources(), 1..9), actions in actions()) {
        let mut world = World::new(limits, sources.clone());
        for action in &actions {
            match action {
                Action::Send(adapter, prompt, count, mask_ticks) => {
                    world.send_guided(adapter.map(|index| index.index(sources.len())), prompt, *count, *mask_ticks);
                }
                Action::Cancel(client) if !world.clients.is_empty() => world.cancel(client.index(world.clients.len())),
                Action::Cancel(_) => {}
                Action::Forget(adapter) => world.forget(adapter.index(sources.len())),
                Action::FailMove => world.failing_moves += 1,
                Action::Wait(ticks) => (0..*ticks).for_each(|_| world.advance()),
            }
        }
        world.finish();

        for client in &world.clients {
            let Some(Err(error)) = &client.end else { continue };
            let source = sources[client.adapter.expect("the base model cannot fail")];
            let is_justified = match error.kind {
                Kind::AdapterNotFound => source.is_broken,
                Kind::AdapterUnusable => source.bytes > limits.pool_bytes || sources.iter().any(|source| source.pinned),
                _ => actions.iter().any(|action| matches!(action, Action::FailMove)),
            };
            prop_assert!(is_justified, "{error}");
        }
        let status = world.scheduler.status();
        prop_assert!(world.shard.is_empty() && status.host_used_bytes <= limits.host_bytes);
        prop_assert_eq!(world.scheduler.batch.blocks.available(), limits.block_count);
        prop_assert_eq!(
            [status.used_bytes, status.host_used_bytes, status.disk_used_bytes],
            [Tier::Device, Tier::Host, Tier::Disk].map(|tier| world.shard.bytes_in(tier))
        );

        (0..sources.len()).for_each(|adapter| world.forget(adapter));
        world.finish();
        prop_assert!(world.shard.adapters.is_empty() && world.scheduler.status().adapters.is_empty());
    }

    #[test]
    fn busy_residents_delay_a_waiter_by_a_cycle_and_their_running_requests(
        busy in vec((1..=25_u64, 1..=30_usize), 1..=4),
        bytes in 1..=100_u64,
        cycle in 0..40_usize,
        delay in 8..50_usize,
    ) {
        let sizes: Vec<_> = busy.iter().map(|(bytes, _)| *bytes).chain([bytes]).collect();
        let mut world = World::with_sizes(Limits { cycle_time: TICK * cycle as u32, ..ROOMY }, &sizes);
        let longest = busy.iter().map(|(_, count)| *count).max().unwrap();
        // A tick each for its download, every eviction, its load and its first step.
        let bound = cycle + longest + busy.len() + 4;
        let mut waiter = 0;
        for tick in 0..delay + bound {
            for (adapter, (_, count)) in busy.iter().enumerate() {
                if world.open(Some(adapter)) < 4 {
                    world.send(Some(adapter), &[1], *count);
                }
            }
            if tick == delay {
                waiter = world.send(Some(busy.len()), &[1], 1);
            }
            world.advance();
        }
        prop_assert!(world.clients[waiter].first_token_at.is_some());
    }
}
