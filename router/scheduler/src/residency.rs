//! Decides which adapters are resident in the pool.
//!
//! An adapter enters the pool while its bytes and `--max-active-adapters` allow. The next to load
//! is the one with the oldest request that fits. It evicts idle adapters, least recently used
//! first.
//!
//! Busy adapters may fill the pool. After `--adapter-cycle-time-s`, a waiting adapter then reserves
//! its bytes, and just enough residents drain, starting with those nearest their end. A draining
//! adapter finishes its running requests and admits no new ones. So the oldest waiter waits for the
//! cycle time, the rest of the running requests, and its own load.
//!
//! A new resident cannot be drained at once. Its turn lasts until the requests that waited for the
//! load are admitted, or for one cycle once the first of them is.
//!
//! Tenants take turns to load, and one may drain another's adapters only while the other holds more
//! of the pool for its weight.

use crate::adapters::{AdapterManager, Group, Residency, Turn};
use crate::batch::Batch;
use crate::queues::Queues;
use crate::{Action, AdapterHandle, SchedulerConfig, TenantShare, shares};
use lorabay_types::TenantId;
use lorabay_types::proto::move_request::Tier;
use std::collections::{HashMap, HashSet};
use std::time::Instant;

/// An amount of the pool's bytes and adapter slots.
#[derive(Clone, Copy)]
struct Capacity {
    bytes: u64,
    slots: usize,
}

impl Capacity {
    fn fits(self, bytes: u64) -> bool {
        self.bytes >= bytes && self.slots >= 1
    }

    fn plus<'a>(self, freed: impl IntoIterator<Item = &'a Resident>) -> Self {
        freed.into_iter().fold(self, |capacity, freed| Capacity {
            bytes: capacity.bytes + freed.bytes,
            slots: capacity.slots + 1,
        })
    }

    fn minus(self, bytes: u64) -> Self {
        Capacity { bytes: self.bytes.saturating_sub(bytes), slots: self.slots.saturating_sub(1) }
    }
}

/// A resident adapter that could be evicted. The fields are ordered so that the cheapest to evict
/// sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Resident {
    steps_left: usize,
    has_queue: bool,
    last_used: u64,
    handle: AdapterHandle,
    bytes: u64,
}

struct Waiter {
    handle: AdapterHandle,
    /// When its oldest request arrived. A pinned adapter has none.
    since: Option<Instant>,
    tenant: TenantId,
    is_tenants_oldest: bool,
}

/// Loads waiting adapters, and evicts or drains residents to make room for them. Draining is
/// decided afresh on each call, so it ends when its reason does.
pub(super) fn schedule(
    config: &SchedulerConfig,
    adapters: &mut AdapterManager,
    queues: &mut Queues,
    batch: &Batch,
    now: Instant,
    actions: &mut Vec<Action>,
) {
    let draining = Vec::from_iter(adapters.table.members(Group::Draining));
    for handle in draining {
        set_draining(adapters, handle, false);
    }

    let mut free = Capacity {
        bytes: config.pool_bytes.saturating_sub(adapters.table.bytes(Group::Pool)),
        slots: config.max_active_adapters.saturating_sub(adapters.table.count(Group::Pool)),
    };
    // The candidates for eviction are listed only if some waiter needs them.
    let mut candidates = None;
    let mut blocked_tenant = None;
    let waiters = waiters(adapters, queues);
    let users = if waiters.is_empty() { HashMap::new() } else { users(queues, batch) };
    for Waiter { handle: waiter, since, tenant, is_tenants_oldest } in waiters {
        let load = |adapters: &mut AdapterManager| {
            if is_tenants_oldest {
                adapters.last_served.insert(tenant, now);
            }
            adapters.start_move(waiter, Tier::Device)
        };
        let bytes = adapters.table[waiter].bytes();
        if blocked_tenant
            .is_some_and(|blocked_tenant| blocked_tenant == tenant || !free.fits(bytes))
        {
            continue;
        }
        if let Err(error) = adapters.check_fits_pool(waiter) {
            let spec = &adapters.table[waiter].spec;
            queues.refuse(waiter, spec, &spec.annotate_error(error), actions);
            continue;
        }
        if free.fits(bytes) {
            actions.push(load(adapters));
            free = free.minus(bytes);
            continue;
        }
        let residents = candidates
            .get_or_insert_with(|| eviction_candidates(config, adapters, queues, batch, now));
        let is_overdue = since.is_none_or(|since| now - since >= config.cycle_time);
        let num_idle =
            residents.partition_point(|resident| resident.steps_left == 0 && !resident.has_queue);
        let allowed = match is_overdue {
            true => drainable_by(config, adapters, residents, &users, tenant),
            false => residents[..num_idle].to_vec(),
        };
        let Some(victims) = fewest_victims(&allowed, free, bytes) else {
            if is_overdue {
                // The other residents are still loading, or on their turn. Meanwhile only other
                // tenants may overtake this waiter. They get only free room, which soon runs out,
                // so they cannot starve it.
                for resident in &allowed {
                    set_draining(adapters, resident.handle, true);
                }
                blocked_tenant = Some(tenant);
            }
            continue;
        };
        residents.retain(|resident| victims.binary_search(resident).is_err());
        let free_after = free.plus(&victims).minus(bytes);
        if victims.iter().all(|victim| victim.steps_left == 0) {
            for victim in &victims {
                actions.push(adapters.start_move(victim.handle, Tier::Host));
            }
            actions.push(load(adapters));
            free = free_after;
        } else {
            for victim in &victims {
                set_draining(adapters, victim.handle, true);
            }
            // Later waiters get only what is free now and this one will not need.
            free = Capacity {
                bytes: free.bytes.min(free_after.bytes),
                slots: free.slots.min(free_after.slots),
            };
        }
    }
}

/// Returns the adapters that wait for the pool: pinned ones, then each tenant's oldest waiter, and
/// then the rest. A tenant's next waiter counts its wait from the last one's load, so that tenants
/// take turns.
fn waiters(adapters: &AdapterManager, queues: &Queues) -> Vec<Waiter> {
    let mut waiters = Vec::new();
    for handle in adapters.table.members(Group::PinnedOutsidePool) {
        let tenant = TenantId::OPERATOR;
        waiters.push(Waiter { handle, since: None, tenant, is_tenants_oldest: false });
    }
    for handle in queues.adapters() {
        let adapter = &adapters.table[handle];
        let is_outside_pool = adapter.residency().is_some_and(|residency| !residency.takes_pool());
        if is_outside_pool
            && !adapter.is_pinned
            && let Some(job) = queues.head(handle)
        {
            let tenant = job.request.share.tenant;
            waiters.push(Waiter {
                handle,
                since: Some(job.since),
                tenant,
                is_tenants_oldest: false,
            });
        }
    }
    waiters.sort_by_key(|waiter| (waiter.since, waiter.handle));
    let mut tenants = HashSet::new();
    for waiter in &mut waiters {
        waiter.is_tenants_oldest = waiter.since.is_some() && tenants.insert(waiter.tenant);
    }
    waiters.sort_by_key(|waiter| match waiter.is_tenants_oldest {
        true => (false, waiter.since.max(adapters.last_served.get(&waiter.tenant).copied())),
        false => (waiter.since.is_some(), waiter.since),
    });
    waiters
}

/// Returns, for each adapter in use, a tenant that runs on it or else waits for it.
fn users(queues: &Queues, batch: &Batch) -> HashMap<AdapterHandle, TenantShare> {
    let jobs = queues.adapters().filter_map(|handle| queues.head(handle)).chain(batch.jobs());
    jobs.filter_map(|job| Some((job.request.adapter?, job.request.share))).collect()
}

/// Returns the residents that a tenant may drain. It may drain another tenant's only while that one
/// has more of the pool for its weight.
fn drainable_by(
    config: &SchedulerConfig,
    adapters: &AdapterManager,
    residents: &[Resident],
    users: &HashMap<AdapterHandle, TenantShare>,
    tenant: TenantId,
) -> Vec<Resident> {
    let other_user = |resident: &Resident| {
        users.get(&resident.handle).map(|user| user.tenant).filter(|user| *user != tenant)
    };
    if residents.iter().all(|resident| other_user(resident).is_none()) {
        return residents.to_vec();
    }
    // The tenant's own drained adapters do not count as its usage, so that a large adapter gets its
    // room.
    let is_drained =
        |resident: &&Resident| resident.steps_left == 0 && other_user(resident).is_none();
    let drained: HashSet<_> =
        residents.iter().filter(is_drained).map(|resident| resident.handle).collect();
    let user = |handle| users.get(&handle).copied().filter(|_| !drained.contains(&handle));
    let pool_shares = shares::pool_usage_by_tenant(config, adapters, user);
    let has_more = |other_tenant| pool_shares.get(&other_tenant) > pool_shares.get(&tenant);
    residents.iter().filter(|resident| other_user(resident).is_none_or(has_more)).copied().collect()
}

/// Returns the residents that may be evicted or drained, cheapest first.
fn eviction_candidates(
    config: &SchedulerConfig,
    adapters: &AdapterManager,
    queues: &Queues,
    batch: &Batch,
    now: Instant,
) -> Vec<Resident> {
    // A turn lasts until the requests that waited for the load are admitted, or for one cycle if
    // at least the first is.
    let is_on_turn = |handle, turn: Turn| {
        let in_cycle = now - turn.began < config.cycle_time;
        queues
            .head(handle)
            .is_some_and(|job| turn.first == Some(job.id) || (job.since < turn.began && in_cycle))
    };
    let steps_left = batch.steps_left();
    let mut residents = Vec::new();
    for handle in adapters.table.members(Group::Pool) {
        let adapter = &adapters.table[handle];
        let Some(Residency::Resident(turn)) = adapter.residency() else { continue };
        if is_on_turn(handle, turn) || adapter.is_pinned {
            continue;
        }
        residents.push(Resident {
            steps_left: steps_left.get(&handle).copied().unwrap_or(0),
            has_queue: queues.queued(handle) > 0,
            last_used: adapter.last_used,
            handle,
            bytes: adapter.bytes(),
        });
    }
    residents.sort();
    residents
}

/// Returns the cheapest candidates that make enough room, leaving out any that the rest make
/// unnecessary.
fn fewest_victims(candidates: &[Resident], free: Capacity, bytes: u64) -> Option<Vec<Resident>> {
    let mut capacity = free;
    let mut victims = Vec::new();
    while !capacity.fits(bytes) {
        victims.push(*candidates.get(victims.len())?);
        capacity = capacity.plus(victims.last());
    }
    for index in (0..victims.len()).rev() {
        if capacity.minus(victims[index].bytes).fits(bytes) {
            capacity = capacity.minus(victims.remove(index).bytes);
        }
    }
    Some(victims)
}

fn set_draining(adapters: &mut AdapterManager, handle: AdapterHandle, draining: bool) {
    if let Some(Residency::Resident(turn) | Residency::Draining(turn)) =
        adapters.table[handle].residency()
    {
        adapters.set_residency(
            handle,
            if draining { Residency::Draining(turn) } else { Residency::Resident(turn) },
        );
    }
}
