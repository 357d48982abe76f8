//! Which adapters are on the device.

use super::adapters::{Adapters, Group, Place, Turn};
use super::batch::Batch;
use super::queues::Queues;
use super::{Handle, Limits, Output};
use crate::proto::r#move::Tier;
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
    handle: Handle,
    bytes: u64,
}

/// Loads waiting adapters, oldest request first. Any of them may evict idle residents, and one
/// that has waited a cycle drains busy ones. Draining is decided afresh each time, so it ends when
/// its reason does.
pub(super) fn plan(
    limits: &Limits,
    adapters: &mut Adapters,
    queues: &mut Queues,
    batch: &Batch,
    now: Instant,
    outputs: &mut Vec<Output>,
) {
    let draining = Vec::from_iter(adapters.all.members(Group::Draining));
    draining.into_iter().for_each(|handle| set_draining(adapters, handle, false));

    let mut free = Room {
        bytes: limits.pool_bytes.saturating_sub(adapters.all.bytes(Group::Pool)),
        slots: limits.max_active_adapters.saturating_sub(adapters.all.count(Group::Pool)),
    };
    let mut candidates = None;
    for (since, waiter) in waiters(adapters, queues) {
        if let Err(error) = adapters.can_ever_fit(waiter) {
            queues.refuse(waiter, &adapters.all[waiter].order.blame(error), outputs);
            continue;
        }
        let bytes = adapters.all[waiter].bytes();
        if free.holds(bytes) {
            outputs.push(adapters.start_move(waiter, Tier::Device));
            free = free.without(bytes);
            continue;
        }
        let residents =
            candidates.get_or_insert_with(|| residents(limits, adapters, queues, batch, now));
        let is_overdue = since.is_none_or(|since| now - since >= limits.cycle_time);
        let idle =
            residents.partition_point(|resident| resident.steps_left == 0 && !resident.has_queue);
        let Some(victims) = fewest_victims(
            &residents[..if is_overdue { residents.len() } else { idle }],
            free,
            bytes,
        ) else {
            if is_overdue {
                // Others are still loading or on their turn. Nobody may overtake meanwhile.
                return residents
                    .iter()
                    .for_each(|resident| set_draining(adapters, resident.handle, true));
            }
            continue;
        };
        residents.retain(|resident| victims.binary_search(resident).is_err());
        let after = free.with(&victims).without(bytes);
        if victims.iter().all(|victim| victim.steps_left == 0) {
            outputs.extend(
                victims.iter().map(|victim| adapters.start_move(victim.handle, Tier::Host)),
            );
            outputs.push(adapters.start_move(waiter, Tier::Device));
            free = after;
        } else {
            victims.iter().for_each(|victim| set_draining(adapters, victim.handle, true));
            // Later waiters get only what is free now and this one will not need.
            free = Room { bytes: free.bytes.min(after.bytes), slots: free.slots.min(after.slots) };
        }
    }
}

/// Each with the arrival of its oldest request. Pinned ones have none, and so come first.
fn waiters(adapters: &Adapters, queues: &Queues) -> Vec<(Option<Instant>, Handle)> {
    let pinned = adapters.all.members(Group::PinnedOutsidePool).map(|handle| (None, handle));
    let queued = queues.adapters().filter(|handle| !adapters.all[*handle].is_pinned);
    let mut waiters: Vec<_> = pinned
        .chain(queued.map(|handle| (queues.head(handle).map(|(_, since)| since), handle)))
        .filter(|(_, handle)| {
            adapters.all[*handle].place().is_some_and(|place| !place.takes_pool())
        })
        .collect();
    waiters.sort();
    waiters
}

fn residents(
    limits: &Limits,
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
            .is_some_and(|(id, since)| turn.first == Some(id) || (since < turn.began && in_cycle))
    };
    let steps_left = batch.steps_left();
    let mut residents: Vec<_> = (adapters.all.members(Group::Pool))
        .map(|handle| (handle, &adapters.all[handle]))
        .filter(|(handle, adapter)| matches!(adapter.place(), Some(Place::Resident(turn)) if !is_on_turn(*handle, turn)))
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

fn set_draining(adapters: &mut Adapters, handle: Handle, draining: bool) {
    if let Some(Place::Resident(turn) | Place::Draining(turn)) = adapters.all[handle].place() {
        adapters.set_place(
            handle,
            if draining { Place::Draining(turn) } else { Place::Resident(turn) },
        );
    }
}
