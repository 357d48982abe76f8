//! Decides which adapters are resident in the pool.
//!
//! An adapter enters the pool while its bytes and `--max-active-adapters` allow. The next to load
//! is the one with the oldest request that fits. It evicts idle adapters, least recently used
//! first.
//!
//! Busy adapters may fill the pool. After `--adapter-cycle-time-s`, a waiting adapter then reserves
//! its bytes, and just enough residents drain, starting with those that were loaded first. A
//! draining adapter admits no new requests, and its running ones are preempted and wait for the pool
//! again. So the oldest waiter waits for about one cycle and its own load, however long the running
//! outputs are.
//!
//! A new resident has a turn, so that it makes progress. It cannot be drained until the requests
//! that waited for the load are admitted, or for one cycle once the first of them is. A request is
//! preempted only when its adapter has been resident for a cycle, and it has generated a token.
//!
//! Tenants take turns to load. [`users`] decides whose adapters a waiter may evict, by the tenants'
//! weights and the requests' priorities.

mod users;

pub(super) use users::User;

use crate::adapters::{AdapterManager, Group, Residency, Turn};
use crate::batch::Batch;
use crate::queues::Queues;
use crate::request::Job;
use crate::{Action, AdapterHandle, RequestId, SchedulerConfig};
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{Priority, TenantId};
use std::collections::{HashMap, HashSet};
use std::time::Instant;
use users::{MostUrgent, Users};

/// An amount of the pool's bytes and adapter slots.
#[derive(Clone, Copy)]
struct Room {
    bytes: u64,
    slots: usize,
}

impl Room {
    fn fits(self, bytes: u64) -> bool {
        self.bytes >= bytes && self.slots >= 1
    }

    fn plus<'a>(self, freed: impl IntoIterator<Item = &'a Resident>) -> Self {
        freed.into_iter().fold(self, |room, freed| Room {
            bytes: room.bytes + freed.bytes,
            slots: room.slots + 1,
        })
    }

    fn minus(self, bytes: u64) -> Self {
        Room { bytes: self.bytes.saturating_sub(bytes), slots: self.slots.saturating_sub(1) }
    }
}

/// A resident adapter that could be evicted. The fields are ordered so that the cheapest to evict
/// sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Resident {
    /// When it was loaded, if it has requests in the batch.
    busy_since: Option<Instant>,
    has_queue: bool,
    last_used: u64,
    handle: AdapterHandle,
    bytes: u64,
    is_on_turn: bool,
    is_in_first_cycle: bool,
}

#[derive(Clone, Copy)]
struct Waiter {
    handle: AdapterHandle,
    /// Its next request, and when that began to wait. A pinned adapter has neither.
    request: Option<RequestId>,
    since: Option<Instant>,
    tenant: TenantId,
    weight: f64,
    priority: Priority,
    is_tenants_first: bool,
}

/// Which running requests must leave the batch, so that their adapters can leave the pool.
#[derive(Default)]
pub(super) struct Drains {
    /// The adapters that have been resident for a cycle, and drain for a waiter that may preempt.
    past_their_turn: HashSet<AdapterHandle>,
    /// The adapters that drain for a more urgent request of their own tenant.
    outranked: HashSet<AdapterHandle>,
    most_urgent: MostUrgent,
}

impl Drains {
    fn add(
        &mut self,
        adapters: &mut AdapterManager,
        victims: &[Resident],
        waiter: Waiter,
        users: &Users,
    ) {
        for victim in victims {
            set_draining(adapters, victim.handle, true);
            if users.yields_to(victim.handle, waiter) {
                self.outranked.insert(victim.handle);
            } else if !victim.is_in_first_cycle && users.may_preempt(waiter) {
                self.past_their_turn.insert(victim.handle);
            }
        }
    }

    /// A request that its tenant's more urgent ones may starve is not waited for, since that would
    /// let one tenant's priorities hold up another.
    pub fn preempts(&self, job: &Job) -> bool {
        job.request.adapter.is_some_and(|handle| {
            self.outranked.contains(&handle)
                || (self.past_their_turn.contains(&handle)
                    && (job.has_progressed() || self.most_urgent.outranks_job(job)))
        })
    }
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
) -> Drains {
    for handle in Vec::from_iter(adapters.table.members(Group::Draining)) {
        set_draining(adapters, handle, false);
    }
    let waiters = waiters(adapters, queues);
    if waiters.is_empty() {
        return Drains::default();
    }

    let mut drains =
        Drains { most_urgent: MostUrgent::new(adapters, queues, batch), ..Drains::default() };
    let users = Users::update(config, adapters, queues, batch, now);
    let mut free = Room {
        bytes: config.pool_bytes.saturating_sub(adapters.table.bytes(Group::Pool)),
        slots: config.max_active_adapters.saturating_sub(adapters.table.count(Group::Pool)),
    };
    // The candidates for eviction are listed only if some waiter needs them.
    let mut candidates = None;
    let mut blocked_tenant = None;
    let mut served = HashSet::new();
    // Where a waiter finds no room, its tenant's later ones of at least that size need not search.
    let mut unplaced = HashMap::new();
    for waiter in waiters {
        let Waiter { handle, since, tenant, .. } = waiter;
        let bytes = adapters.table[handle].bytes();
        let is_blocked =
            blocked_tenant.is_some_and(|blocked| blocked == tenant || !free.fits(bytes));
        if is_blocked || served.contains(&handle) {
            continue;
        }
        if let Err(error) = adapters.check_fits_pool(handle) {
            let spec = &adapters.table[handle].spec;
            queues.refuse(handle, spec, &spec.annotate_error(error), actions);
            continue;
        }
        let mut victims = Vec::new();
        if !free.fits(bytes) {
            let residents = candidates.get_or_insert_with(|| {
                eviction_candidates(config, adapters, queues, batch, &drains.most_urgent, now)
            });
            let is_overdue = since.is_none_or(|since| now - since >= config.cycle_time);
            let smallest_unplaced = unplaced.entry((tenant, is_overdue)).or_insert(u64::MAX);
            if bytes >= *smallest_unplaced {
                continue;
            }
            let allowed = users.evictable_by(waiter, is_overdue, residents);
            let Some(fewest) = fewest_victims(&allowed, free, bytes) else {
                *smallest_unplaced = bytes;
                // A waiter that its tenant's more urgent requests may starve holds up nobody.
                let may_starve = drains.most_urgent.outranks(tenant, waiter.priority)
                    || users.has_more_urgent_resident(waiter);
                if is_overdue && !may_starve {
                    // The other residents are still loading, or on their turn. Meanwhile only other
                    // tenants may overtake this waiter. They get only free room, which soon runs
                    // out, so they cannot starve it.
                    drains.add(adapters, &allowed, waiter, &users);
                    blocked_tenant = Some(tenant);
                }
                continue;
            };
            victims = fewest;
            drains.add(adapters, &users.given_up_for(waiter, &victims, &allowed), waiter, &users);
            residents.retain(|resident| !victims.contains(resident));
        }
        served.insert(handle);
        let free_after = free.plus(&victims).minus(bytes);
        if victims.iter().all(|victim| victim.busy_since.is_none()) {
            for victim in &victims {
                actions.push(adapters.start_move(victim.handle, Tier::Host));
            }
            if waiter.is_tenants_first {
                adapters.last_served.insert(tenant, now);
            }
            let request = request_with_the_turn(waiter, queues, &drains.most_urgent);
            adapters.table.update(handle, |adapter| adapter.loaded_for = request);
            actions.push(adapters.start_move(handle, Tier::Device));
            free = free_after;
        } else {
            drains.add(adapters, &victims, waiter, &users);
            // Later waiters get only what is free now and this one will not need.
            free = Room {
                bytes: free.bytes.min(free_after.bytes),
                slots: free.slots.min(free_after.slots),
            };
        }
    }
    drains
}

/// Returns the request that must be admitted before the waiter's adapter can be evicted again. A
/// request that its tenant's more urgent ones outrank is not waited for, so another tenant's takes
/// its place. Two adapters could otherwise evict each other for ever, each before its first step.
fn request_with_the_turn(
    waiter: Waiter,
    queues: &Queues,
    most_urgent: &MostUrgent,
) -> Option<RequestId> {
    if !most_urgent.outranks(waiter.tenant, waiter.priority) {
        return waiter.request;
    }
    let others = queues.heads(waiter.handle).filter(|job| !most_urgent.outranks_job(job));
    others.min_by_key(|job| (job.since, job.id)).map(|job| job.id).or(waiter.request)
}

/// Returns the adapters that wait for the pool, once for each tenant that waits for them: pinned
/// ones, then each tenant's first waiter, and then the rest. A tenant's next waiter counts its wait
/// from the last one's load, so that tenants take turns.
fn waiters(adapters: &AdapterManager, queues: &Queues) -> Vec<Waiter> {
    let mut waiters = Vec::new();
    for handle in adapters.table.members(Group::PinnedOutsidePool) {
        waiters.push(Waiter {
            handle,
            request: None,
            since: None,
            tenant: TenantId::OPERATOR,
            weight: 1.0,
            priority: Priority::FIRST,
            is_tenants_first: false,
        });
    }
    for handle in queues.adapters() {
        let adapter = &adapters.table[handle];
        let is_outside_pool = adapter.residency().is_some_and(|residency| !residency.takes_pool());
        if is_outside_pool && !adapter.is_pinned {
            waiters.extend(queues.heads(handle).map(|job| Waiter {
                handle,
                request: Some(job.id),
                since: Some(job.since),
                tenant: job.request.share.tenant,
                weight: job.request.share.weight,
                priority: job.request.priority,
                is_tenants_first: false,
            }));
        }
    }
    waiters.sort_by_key(|waiter| (waiter.priority, waiter.since, waiter.handle));
    // A waiter is not served before a more urgent one of its tenant, however long it has waited.
    let mut latest = HashMap::new();
    let mut ranked = Vec::new();
    for mut waiter in waiters {
        let rank = if waiter.since.is_none() {
            (false, None)
        } else if let Some(latest) = latest.get_mut(&waiter.tenant) {
            *latest = waiter.since.max(*latest);
            (true, *latest)
        } else {
            waiter.is_tenants_first = true;
            latest.insert(waiter.tenant, None);
            (false, waiter.since.max(adapters.last_served.get(&waiter.tenant).copied()))
        };
        ranked.push((rank, waiter));
    }
    ranked.sort_by_key(|(rank, waiter)| (*rank, waiter.is_tenants_first.then_some(waiter.since)));
    ranked.into_iter().map(|(_, waiter)| waiter).collect()
}

/// Returns the residents that are not pinned, cheapest to evict first.
fn eviction_candidates(
    config: &SchedulerConfig,
    adapters: &AdapterManager,
    queues: &Queues,
    batch: &Batch,
    most_urgent: &MostUrgent,
    now: Instant,
) -> Vec<Resident> {
    let is_in_first_cycle = |turn: Turn| now - turn.began < config.cycle_time;
    // A turn lasts until the requests that waited for the load are admitted, or for one cycle if
    // at least the first is, or if its tenant's more urgent requests may starve it.
    let is_on_turn = |handle, turn: Turn| {
        queues.heads(handle).any(|job| {
            let is_first = turn.first == Some(job.id) && job.since <= turn.began;
            (is_first && !most_urgent.outranks_job(job))
                || (is_in_first_cycle(turn) && (is_first || job.since < turn.began))
        })
    };
    let busy = HashSet::<_>::from_iter(batch.jobs().filter_map(|job| job.request.adapter));
    let mut residents = Vec::new();
    for handle in adapters.table.members(Group::Pool) {
        let adapter = &adapters.table[handle];
        if let Some(Residency::Resident(turn)) = adapter.residency()
            && !adapter.is_pinned
        {
            residents.push(Resident {
                busy_since: busy.contains(&handle).then_some(turn.began),
                has_queue: queues.queued(handle) > 0,
                last_used: adapter.last_used,
                handle,
                bytes: adapter.bytes(),
                is_on_turn: is_on_turn(handle, turn),
                is_in_first_cycle: is_in_first_cycle(turn),
            });
        }
    }
    residents.sort();
    residents
}

/// Returns the first candidates that make enough room, leaving out any that the rest make
/// unnecessary.
fn fewest_victims(candidates: &[Resident], free: Room, bytes: u64) -> Option<Vec<Resident>> {
    let mut room = free;
    let mut victims = Vec::new();
    while !room.fits(bytes) {
        victims.push(*candidates.get(victims.len())?);
        room = room.plus(victims.last());
    }
    for index in (0..victims.len()).rev() {
        if room.minus(victims[index].bytes).fits(bytes) {
            room = room.minus(victims.remove(index).bytes);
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
