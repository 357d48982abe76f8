//! Which adapters are on the device.

use crate::adapters::{Adapters, Group, Residency, Turn};
use crate::batch::Batch;
use crate::queues::Queues;
use crate::{Action, AdapterHandle, SchedulerConfig, TenantShare, shares};
use lorabay_types::TenantId;
use lorabay_types::proto::move_request::Tier;
use std::collections::{HashMap, HashSet};
use std::time::Instant;

/// A share of the pool.
#[derive(Clone, Copy)]
struct Room {
    bytes: u64,
    slots: usize,
}

impl Room {
    fn holds(self, bytes: u64) -> bool {
        self.bytes >= bytes && self.slots >= 1
    }

    fn with<'a>(self, freed: impl IntoIterator<Item = &'a Resident>) -> Self {
        freed.into_iter().fold(self, |room, freed| Room {
            bytes: room.bytes + freed.bytes,
            slots: room.slots + 1,
        })
    }

    fn without(self, bytes: u64) -> Self {
        Room { bytes: self.bytes.saturating_sub(bytes), slots: self.slots.saturating_sub(1) }
    }
}

/// An adapter that could make room. They sort by how little that would cost.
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
    /// Of its oldest request. A pinned adapter has none.
    since: Option<Instant>,
    tenant: TenantId,
    is_tenants_oldest: bool,
}

/// Loads waiting adapters, oldest request first. Any of them may evict idle residents, and one
/// that has waited a cycle drains busy ones. Draining is decided afresh each time, so it ends when
/// its reason does.
pub(super) fn plan(
    limits: &SchedulerConfig,
    adapters: &mut Adapters,
    queues: &mut Queues,
    batch: &Batch,
    now: Instant,
    outputs: &mut Vec<Action>,
) {
    let draining = Vec::from_iter(adapters.all.members(Group::Draining));
    draining.into_iter().for_each(|handle| set_draining(adapters, handle, false));

    let mut free = Room {
        bytes: limits.pool_bytes.saturating_sub(adapters.all.bytes(Group::Pool)),
        slots: limits.max_active_adapters.saturating_sub(adapters.all.count(Group::Pool)),
    };
    let (mut candidates, mut blocked) = (None, None);
    let waiters = waiters(adapters, queues);
    let users = if waiters.is_empty() { HashMap::new() } else { users(queues, batch) };
    for Waiter { handle: waiter, since, tenant, is_tenants_oldest } in waiters {
        let load = |adapters: &mut Adapters| {
            adapters.last_served.extend(is_tenants_oldest.then_some((tenant, now)));
            adapters.start_move(waiter, Tier::Device)
        };
        let bytes = adapters.all[waiter].bytes();
        if blocked.is_some_and(|other| other == tenant || !free.holds(bytes)) {
            continue;
        }
        if let Err(error) = adapters.can_ever_fit(waiter) {
            let spec = &adapters.all[waiter].spec;
            queues.refuse(waiter, spec, &spec.annotate_error(error), outputs);
            continue;
        }
        if free.holds(bytes) {
            outputs.push(load(adapters));
            free = free.without(bytes);
            continue;
        }
        let residents =
            candidates.get_or_insert_with(|| residents(limits, adapters, queues, batch, now));
        let is_overdue = since.is_none_or(|since| now - since >= limits.cycle_time);
        let idle =
            residents.partition_point(|resident| resident.steps_left == 0 && !resident.has_queue);
        let allowed = match is_overdue {
            true => unprotected(limits, adapters, residents, &users, tenant),
            false => residents[..idle].to_vec(),
        };
        let Some(victims) = fewest_victims(&allowed, free, bytes) else {
            if is_overdue {
                // Others are still loading or on their turn. Only other tenants may overtake
                // meanwhile, and only into room that is free, which must come to an end.
                allowed.iter().for_each(|resident| set_draining(adapters, resident.handle, true));
                blocked = Some(tenant);
            }
            continue;
        };
        residents.retain(|resident| victims.binary_search(resident).is_err());
        let after = free.with(&victims).without(bytes);
        if victims.iter().all(|victim| victim.steps_left == 0) {
            outputs.extend(
                victims.iter().map(|victim| adapters.start_move(victim.handle, Tier::Host)),
            );
            outputs.push(load(adapters));
            free = after;
        } else {
            victims.iter().for_each(|victim| set_draining(adapters, victim.handle, true));
            // Later waiters get only what is free now and this one will not need.
            free = Room { bytes: free.bytes.min(after.bytes), slots: free.slots.min(after.slots) };
        }
    }
}

/// Pinned adapters, then each tenant's oldest waiter, and then the rest. A tenant's next waiter
/// counts its wait from the last one's load, so that tenants take turns.
fn waiters(adapters: &Adapters, queues: &Queues) -> Vec<Waiter> {
    let pinned = adapters.all.members(Group::PinnedOutsidePool);
    let pinned = pinned.map(|handle| (None, handle, TenantId::OPERATOR));
    let queued = queues.adapters().filter(|handle| {
        let adapter = &adapters.all[*handle];
        !adapter.is_pinned && adapter.place().is_some_and(|place| !place.takes_pool())
    });
    let queued = queued.filter_map(|handle| {
        queues.head(handle).map(|job| (Some(job.since), handle, job.request.share.tenant))
    });
    let mut oldest_first: Vec<_> = pinned.chain(queued).collect();
    oldest_first.sort();
    let mut tenants = HashSet::new();
    let waiter = |(since, handle, tenant): (Option<Instant>, _, _)| {
        let is_tenants_oldest = since.is_some() && tenants.insert(tenant);
        Waiter { handle, since, tenant, is_tenants_oldest }
    };
    let mut waiters: Vec<_> = oldest_first.into_iter().map(waiter).collect();
    waiters.sort_by_key(|waiter| match waiter.is_tenants_oldest {
        true => (false, waiter.since.max(adapters.last_served.get(&waiter.tenant).copied())),
        false => (waiter.since.is_some(), waiter.since),
    });
    waiters
}

/// For each adapter in use, a tenant that runs on it or else waits for it.
fn users(queues: &Queues, batch: &Batch) -> HashMap<AdapterHandle, TenantShare> {
    let jobs = queues.adapters().filter_map(|handle| queues.head(handle)).chain(batch.jobs());
    jobs.filter_map(|job| Some((job.request.adapter?, job.request.share))).collect()
}

/// A tenant may drain another's adapters only while that one has more of the pool.
fn unprotected(
    limits: &SchedulerConfig,
    adapters: &Adapters,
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
    // What it has drained of its own no longer counts, so that a large adapter gets its room.
    let is_drained =
        |resident: &&Resident| resident.steps_left == 0 && other_user(resident).is_none();
    let drained: HashSet<_> = residents.iter().filter(is_drained).map(|own| own.handle).collect();
    let user = |handle| users.get(&handle).copied().filter(|_| !drained.contains(&handle));
    let parts = shares::of_pool(limits, adapters, user);
    let has_more = |other| parts.get(&other) > parts.get(&tenant);
    residents.iter().filter(|resident| other_user(resident).is_none_or(has_more)).copied().collect()
}

fn residents(
    limits: &SchedulerConfig,
    adapters: &Adapters,
    queues: &Queues,
    batch: &Batch,
    now: Instant,
) -> Vec<Resident> {
    // A turn lasts until the requests that waited for the load are admitted, or for one cycle if
    // at least the first is.
    let is_on_turn = |handle, turn: Turn| {
        let in_cycle = now - turn.began < limits.cycle_time;
        queues
            .head(handle)
            .is_some_and(|job| turn.first == Some(job.id) || (job.since < turn.began && in_cycle))
    };
    let steps_left = batch.steps_left();
    let mut residents: Vec<_> = (adapters.all.members(Group::Pool))
        .map(|handle| (handle, &adapters.all[handle]))
        .filter(|(handle, adapter)| matches!(adapter.place(), Some(Residency::Resident(turn)) if !is_on_turn(*handle, turn)))
        .filter(|(_, adapter)| !adapter.is_pinned)
        .map(|(handle, adapter)| Resident {
            steps_left: steps_left.get(&handle).copied().unwrap_or(0),
            has_queue: queues.queued(handle) > 0,
            last_used: adapter.last_used,
            handle,
            bytes: adapter.bytes(),
        })
        .collect();
    residents.sort();
    residents
}

/// The cheapest candidates that make enough room, without any that the rest make needless.
fn fewest_victims(candidates: &[Resident], free: Room, bytes: u64) -> Option<Vec<Resident>> {
    let (mut room, mut victims) = (free, Vec::new());
    while !room.holds(bytes) {
        victims.push(*candidates.get(victims.len())?);
        room = room.with(victims.last());
    }
    for index in (0..victims.len()).rev() {
        if room.without(victims[index].bytes).holds(bytes) {
            room = room.without(victims.remove(index).bytes);
        }
    }
    Some(victims)
}

fn set_draining(adapters: &mut Adapters, handle: AdapterHandle, draining: bool) {
    if let Some(Residency::Resident(turn) | Residency::Draining(turn)) =
        adapters.all[handle].place()
    {
        adapters.set_place(
            handle,
            if draining { Residency::Draining(turn) } else { Residency::Resident(turn) },
        );
    }
}
