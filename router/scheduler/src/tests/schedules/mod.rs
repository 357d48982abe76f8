//! Random schedules with every kind of fault. The shard checks each step and move, and the clients
//! check each token. [`checks`] adds that nobody starves, nothing fails without cause and nothing
//! leaks.

mod checks;
mod random;
mod schedule;

use super::client::End;
use super::fairness;
use super::simulation::Simulation;
use schedule::Schedule;
use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::thread::{available_parallelism, scope};
use std::time::Instant;

#[test]
fn ten_thousand_schedules() {
    run(10_000);
}

#[test]
fn several_culprits_do_not_shield_each_other() {
    for seed in [20_340, 72_413, 337_921, 588_206, 918_241] {
        Schedule::new(seed, None).play();
    }
}

#[test]
fn a_failed_move_gets_no_bystander_blamed() {
    Schedule::new(81_388, None).play();
}

#[test]
fn a_paused_culprit_gets_no_bystander_blamed() {
    for seed in [81_553, 270_892] {
        Schedule::of_any_kind(seed).play();
    }
}

#[test]
fn tenants_take_turns_at_a_single_batch_slot() {
    Schedule::of_any_kind(318_776).play();
}

#[test]
fn priorities_and_drains_leave_no_request_waiting_for_ever() {
    for seed in [10_380, 12_849, 23_979, 26_373] {
        Schedule::of_any_kind(seed).play();
    }
}

#[test]
fn adapters_that_tenants_rank_differently_do_not_evict_each_other_for_ever() {
    for seed in [40_568, 186_523] {
        Schedule::of_any_kind(seed).play();
    }
}

#[test]
#[ignore = "takes minutes: make simulate"]
fn a_million_schedules() {
    run(1_000_000);
}

fn run(count: u64) {
    let began = Instant::now();
    let threads = available_parallelism().map_or(1, usize::from);
    let totals = Mutex::new(BTreeMap::new());
    let play = |seed| {
        let outcome = catch_unwind(|| {
            if seed % 10 == 0 {
                fairness::check_flood(seed);
            }
            Schedule::of_any_kind(seed).play()
        });
        let sim = outcome.unwrap_or_else(|_| panic!("the schedule of seed {seed} failed"));
        let mut totals = totals.lock().unwrap();
        for (name, num_events) in event_counts(&sim) {
            *totals.entry(name).or_default() += num_events as u64;
        }
    };
    scope(|scope| {
        for first in 0..threads as u64 {
            scope.spawn(move || (first..count).step_by(threads).for_each(play));
        }
    });
    let totals: BTreeMap<_, u64> = totals.into_inner().unwrap();
    println!("{count} schedules in {:.0?} on {threads} threads:", began.elapsed());
    for (name, total) in &totals {
        println!("{total:>12} {name}");
        assert!(*total > count / 100, "the schedules have too few {name}");
    }
    assert!(totals["requests finished"] > 2 * totals["requests failed for a cause"]);
}

fn event_counts(sim: &Simulation) -> [(&'static str, usize); 14] {
    let ends = || sim.clients.iter().filter_map(|client| client.end.as_ref());
    [
        ("requests finished", ends().filter(|end| **end == Ok(End::Finished)).count()),
        ("requests cancelled", ends().filter(|end| **end == Ok(End::Cancelled)).count()),
        ("requests failed for a cause", ends().filter(|end| end.is_err()).count()),
        ("tokens checked", sim.clients.iter().map(|client| client.output().len()).sum()),
        (
            "cached logprobs checked",
            sim.clients.iter().map(|client| client.num_cached_logprobs).sum(),
        ),
        ("states restored since the last crash", sim.shard.restores),
        ("bitmasks after their steps since the last crash", sim.shard.followed_bitmasks),
        ("samples discarded since the last crash", sim.shard.discarded_samples),
        ("uploads", sim.sources.iter().map(|source| source.uploads as usize).sum()),
        (
            "requests of tenants",
            sim.clients.iter().filter(|client| !client.spec.share.tenant.is_operator()).count(),
        ),
        ("draft tokens accepted", sim.clients.iter().map(|client| client.accepted).sum()),
        ("draft tokens rejected", sim.clients.iter().map(|client| client.rejected).sum()),
        ("downloads", sim.download_count),
        ("crashes of the shard", sim.crashes),
    ]
}
