//! Decides which residents a waiting adapter may evict, by who uses them.
//!
//! A tenant may evict another's adapter only if that leaves the other with at least as much of the
//! pool, for its weight, as it holds itself. Among a tenant's own adapters, a more urgent waiter
//! evicts at once, and a less urgent one never does.
//!
//! An adapter counts as in use for a cycle after its last request. Otherwise a client that sends
//! one request after another would lose its place between any two.

use super::{Resident, Waiter};
use crate::adapters::{AdapterManager, Group};
use crate::batch::Batch;
use crate::queues::Queues;
use crate::request::Job;
use crate::{AdapterHandle, SchedulerConfig, TenantShare};
use lorabay_types::{Priority, TenantId};
use std::collections::{HashMap, HashSet};
use std::time::Instant;

/// The tenant that runs on a resident adapter, or else waits for it.
#[derive(Clone, Copy)]
pub struct User {
    share: TenantShare,
    /// The priority of its most urgent request, unless other tenants use the adapter too.
    priority: Option<Priority>,
    seen_at: Instant,
}

/// The lowest `priority` among each tenant's requests that are in the batch, or could join it
/// without a download.
#[derive(Default)]
pub(super) struct MostUrgent(HashMap<TenantId, Priority>);

impl MostUrgent {
    pub fn new(adapters: &AdapterManager, queues: &Queues, batch: &Batch) -> Self {
        let mut priorities = HashMap::<_, Priority>::new();
        let is_cached = |handle| adapters.table[handle].residency().is_some();
        let queued = queues.queue_keys().filter(|key| key.adapter.is_none_or(is_cached));
        for key in queued.chain(batch.jobs().map(Job::queue_key)) {
            let lowest = priorities.entry(key.tenant).or_insert(key.priority);
            *lowest = key.priority.min(*lowest);
        }
        Self(priorities)
    }

    /// Returns whether a tenant has a request that runs before those of this priority.
    pub fn outranks(&self, tenant: TenantId, priority: Priority) -> bool {
        self.0.get(&tenant).is_some_and(|lowest| *lowest < priority)
    }

    pub fn outranks_job(&self, job: &Job) -> bool {
        self.outranks(job.request.share.tenant, job.request.priority)
    }
}

/// What a tenant holds of the pool.
#[derive(Clone, Copy, Default)]
struct Usage {
    bytes: u64,
    slots: usize,
}

pub(super) struct Users<'a> {
    config: &'a SchedulerConfig,
    by_adapter: HashMap<AdapterHandle, User>,
    usages: HashMap<TenantId, Usage>,
    loading_tenants: HashSet<TenantId>,
}

impl<'a> Users<'a> {
    /// Finds the users of the adapters in the pool, and remembers them for a cycle.
    pub fn update(
        config: &'a SchedulerConfig,
        adapters: &mut AdapterManager,
        queues: &Queues,
        batch: &Batch,
        now: Instant,
    ) -> Self {
        let pool = Vec::from_iter(adapters.table.members(Group::Pool));
        let mut by_adapter = HashMap::<_, User>::new();
        for job in pool.iter().flat_map(|handle| queues.heads(*handle)).chain(batch.jobs()) {
            let Some(handle) = job.request.adapter else { continue };
            let share = job.request.share;
            let mut priority = Some(job.request.priority);
            if let Some(known) = by_adapter.get(&handle) {
                priority =
                    priority.min(known.priority).filter(|_| known.share.tenant == share.tenant);
            }
            by_adapter.insert(handle, User { share, priority, seen_at: now });
        }
        // With no step to come, no event would end a wait for a more urgent recent user.
        let has_steps = batch.num_running() > 0;
        let mut usages = HashMap::<_, Usage>::new();
        for handle in pool {
            if let Some(recent) = adapters.recent_users.get(&handle)
                && now - recent.seen_at < config.cycle_time
            {
                by_adapter
                    .entry(handle)
                    .or_insert(User { priority: recent.priority.filter(|_| has_steps), ..*recent });
            }
            let adapter = &adapters.table[handle];
            if let Some(user) = by_adapter.get(&handle).filter(|_| !adapter.is_pinned) {
                let usage = usages.entry(user.share.tenant).or_default();
                usage.bytes += adapter.bytes();
                usage.slots += 1;
            }
        }
        adapters.recent_users.clone_from(&by_adapter);
        let loading =
            adapters.table.members(Group::Loading).flat_map(|handle| queues.heads(handle));
        let loading_tenants = loading.map(|job| job.request.share.tenant).collect();
        Self { config, by_adapter, usages, loading_tenants }
    }

    /// Returns whether a waiter's drain preempts. A tenant's waiters preempt one at a time, as
    /// loads follow each other anyway, and the pool would stand empty meanwhile.
    pub fn may_preempt(&self, waiter: Waiter) -> bool {
        waiter.since.is_none()
            || (waiter.is_tenants_first && !self.loading_tenants.contains(&waiter.tenant))
    }

    /// Returns whether only less urgent requests of the waiter's own tenant use an adapter.
    pub fn yields_to(&self, handle: AdapterHandle, waiter: Waiter) -> bool {
        self.own_priority(handle, waiter).is_some_and(|priority| priority > waiter.priority)
    }

    /// Returns whether the waiter's tenant keeps a resident from it for more urgent requests, which
    /// may have ended within the last cycle.
    pub fn has_more_urgent_resident(&self, waiter: Waiter) -> bool {
        let mut priorities =
            self.by_adapter.keys().filter_map(|handle| self.own_priority(*handle, waiter));
        priorities.any(|priority| priority < waiter.priority)
    }

    /// Returns the residents that a waiter may evict or drain, in the order in which it should.
    /// Until it is overdue, it drains only those that yield to it.
    pub fn evictable_by(
        &self,
        waiter: Waiter,
        is_overdue: bool,
        residents: &[Resident],
    ) -> Vec<Resident> {
        let is_available = |resident: &&Resident| {
            let is_idle = resident.busy_since.is_none() && !resident.has_queue;
            match self.own_priority(resident.handle, waiter) {
                Some(priority) if priority != waiter.priority => priority > waiter.priority,
                _ => !resident.is_on_turn && (is_overdue || is_idle),
            }
        };
        let available = Vec::from_iter(residents.iter().filter(is_available).copied());
        let usage = self.usages.get(&waiter.tenant).copied().unwrap_or_default();
        let (mut fair, rest): (Vec<_>, Vec<_>) =
            available.into_iter().partition(|resident| self.may_take(waiter, usage, resident));

        // As a last resort, the adapters that the tenant is about to give up do not count as its
        // usage, so that a large adapter gets its room.
        let given_up = fair.iter().filter(|resident| self.is_given_up(waiter, resident));
        let kept = given_up.fold(usage, Usage::without);
        fair.extend(rest.into_iter().filter(|resident| self.may_take(waiter, kept, resident)));
        fair
    }

    /// Returns the residents among `allowed` that the waiter's tenant must give up to take these
    /// victims. They must stay drained, or the victims would be out of its reach again.
    pub fn given_up_for(
        &self,
        waiter: Waiter,
        victims: &[Resident],
        allowed: &[Resident],
    ) -> Vec<Resident> {
        let usage = self.usages.get(&waiter.tenant).copied().unwrap_or_default();
        if victims.iter().all(|victim| self.may_take(waiter, usage, victim)) {
            return Vec::new();
        }
        allowed.iter().filter(|resident| self.is_given_up(waiter, resident)).copied().collect()
    }

    fn is_given_up(&self, waiter: Waiter, resident: &Resident) -> bool {
        resident.busy_since.is_none()
            && self.user_of(resident.handle).is_some_and(|user| user.tenant == waiter.tenant)
    }

    /// Returns whether a waiter whose tenant holds `usage` may take a resident from its user.
    fn may_take(&self, waiter: Waiter, usage: Usage, resident: &Resident) -> bool {
        let Some(user) = self.user_of(resident.handle).filter(|user| user.tenant != waiter.tenant)
        else {
            return true;
        };
        let left =
            self.usages.get(&user.tenant).map_or(0.0, |held| self.fraction(held.without(resident)));
        left / user.weight >= self.fraction(usage) / waiter.weight
    }

    /// Returns the fraction of the pool's bytes or of its slots, whichever is larger.
    fn fraction(&self, usage: Usage) -> f64 {
        let of_bytes = usage.bytes as f64 / self.config.pool_bytes as f64;
        of_bytes.max(usage.slots as f64 / self.config.max_active_adapters as f64)
    }

    fn user_of(&self, handle: AdapterHandle) -> Option<TenantShare> {
        self.by_adapter.get(&handle).map(|user| user.share)
    }

    /// Returns the priority at which the waiter's tenant uses an adapter, if no other tenant does.
    /// A pinned waiter is no request, and so has no priority to compare.
    fn own_priority(&self, handle: AdapterHandle, waiter: Waiter) -> Option<Priority> {
        let user = self.by_adapter.get(&handle)?;
        user.priority.filter(|_| user.share.tenant == waiter.tenant && waiter.since.is_some())
    }
}

impl Usage {
    fn without(self, resident: &Resident) -> Self {
        Self { bytes: self.bytes - resident.bytes, slots: self.slots - 1 }
    }
}
