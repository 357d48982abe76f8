//! A weighted fair semaphore.
//!
//! Each tenant has its own queue, ordered by priority and then by arrival. What becomes free goes
//! to the tenant that holds the least for its weight. Among equals, as when there is room for only
//! one job, it goes to the one that has held the resource for the least time for its weight.

use super::{Capacity, Demand, Holdings, Priority, Requester, TenantShare};
use crate::TenantId;
use std::collections::{BTreeMap, HashMap};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

#[derive(Clone)]
pub struct FairQueue(Arc<Mutex<State>>);

/// Orders one tenant's waiters: by priority, and then by the number of their arrival.
type Position = (Priority, u64);

struct Waiter {
    share: TenantShare,
    demand: Demand,
    waker: Waker,
}

struct State {
    capacity: Capacity,
    holdings: Holdings,
    /// No tenant's queue is empty.
    waiters: BTreeMap<TenantId, BTreeMap<Position, Waiter>>,
    num_arrivals: u64,
    /// The seconds for which each tenant has held the resource, divided by its weight.
    service: HashMap<TenantId, f64>,
    /// The service of the tenant that was last served. One that has been idle starts from here, so
    /// that it cannot save up.
    virtual_time: f64,
}

impl FairQueue {
    pub fn new(capacity: Capacity) -> Self {
        Self(Arc::new(Mutex::new(State {
            capacity,
            holdings: Holdings::default(),
            waiters: BTreeMap::new(),
            num_arrivals: 0,
            service: HashMap::new(),
            virtual_time: 0.0,
        })))
    }

    /// Joins the queue at once. Await the ticket for the permit, or drop it to leave.
    pub fn acquire(&self, Requester { share, priority }: Requester, demand: Demand) -> Ticket {
        let mut state = self.state();
        state.num_arrivals += 1;
        let position = (priority, state.num_arrivals);
        let virtual_time = state.virtual_time;
        let service = state.service.entry(share.tenant).or_default();
        *service = service.max(virtual_time);
        // Whatever fits has been granted, so this overtakes only waiters that cannot start.
        if state.holdings.admits(state.capacity, share, demand) {
            state.grant(share, demand.amount);
        } else {
            let waiter = Waiter { share, demand, waker: Waker::noop().clone() };
            state.waiters.entry(share.tenant).or_default().insert(position, waiter);
        }
        Ticket { queue: self.clone(), share, position, amount: demand.amount }
    }

    /// Returns a permit that holds nothing yet, and can grow.
    pub fn empty_permit(&self, share: TenantShare) -> Permit {
        Permit { queue: self.clone(), share, amount: 0, since: Instant::now() }
    }

    /// Returns how much all tenants hold.
    pub fn used(&self) -> usize {
        self.state().holdings.total()
    }

    fn release(&self, share: TenantShare, amount: usize, held_for: Duration) {
        if amount == 0 {
            return;
        }
        let mut state = self.state();
        state.holdings.remove(share.tenant, amount);
        let service = held_for.as_secs_f64() * amount as f64 / share.weight;
        *state.service.entry(share.tenant).or_default() += service;
        while let Some(waiter) = state.take_next_waiter() {
            state.grant(waiter.share, waiter.demand.amount);
            waiter.waker.wake();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn grant(&mut self, share: TenantShare, amount: usize) {
        self.holdings.add(share, amount);
        self.virtual_time = self.virtual_time.max(self.service_of(share.tenant));
    }

    fn service_of(&self, tenant: TenantId) -> f64 {
        self.service.get(&tenant).copied().unwrap_or(0.0)
    }

    /// Removes the waiter that is to start next, if any fits.
    fn take_next_waiter(&mut self) -> Option<Waiter> {
        let fits = |(_, waiter): &(&Position, &Waiter)| {
            self.holdings.admits(self.capacity, waiter.share, waiter.demand)
        };
        let heads = self.waiters.values().filter_map(|queue| queue.iter().find(fits));
        let (position, waiter) = heads.min_by(|(_, a), (_, b)| {
            let by_load = self.holdings.load(a.share).total_cmp(&self.holdings.load(b.share));
            by_load
                .then(self.service_of(a.share.tenant).total_cmp(&self.service_of(b.share.tenant)))
        })?;
        self.remove_waiter(waiter.share.tenant, *position)
    }

    fn remove_waiter(&mut self, tenant: TenantId, position: Position) -> Option<Waiter> {
        let queue = self.waiters.get_mut(&tenant)?;
        let waiter = queue.remove(&position);
        if queue.is_empty() {
            self.waiters.remove(&tenant);
        }
        waiter
    }
}

/// A place in a queue. It has been granted once the queue no longer lists it.
#[must_use]
pub struct Ticket {
    queue: FairQueue,
    share: TenantShare,
    position: Position,
    /// This is 0 once it has passed to the permit.
    amount: usize,
}

impl Future for Ticket {
    type Output = Permit;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Permit> {
        if let Some(queue) = self.queue.state().waiters.get_mut(&self.share.tenant)
            && let Some(waiter) = queue.get_mut(&self.position)
        {
            waiter.waker.clone_from(context.waker());
            return Poll::Pending;
        }
        let mut permit = self.queue.empty_permit(self.share);
        permit.amount = std::mem::take(&mut self.amount);
        Poll::Ready(permit)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let waiter = self.queue.state().remove_waiter(self.share.tenant, self.position);
        if waiter.is_none() {
            self.queue.release(self.share, self.amount, Duration::ZERO);
        }
    }
}

/// A part of a resource, which is released when this is dropped.
pub struct Permit {
    queue: FairQueue,
    share: TenantShare,
    amount: usize,
    since: Instant,
}

impl Permit {
    pub fn amount(&self) -> usize {
        self.amount
    }

    /// Takes `amount` more if that needs no wait, and returns whether it has.
    pub fn try_grow(&mut self, amount: usize, headroom: usize) -> bool {
        let mut state = self.queue.state();
        let demand = Demand { amount, headroom, held: self.amount };
        let is_admitted = state.holdings.admits(state.capacity, self.share, demand);
        if is_admitted {
            state.holdings.add(self.share, amount);
            self.amount += amount;
        }
        is_admitted
    }

    /// Takes `amount` more, even beyond the capacity.
    pub fn force_grow(&mut self, amount: usize) {
        self.queue.state().holdings.add(self.share, amount);
        self.amount += amount;
    }

    /// Releases everything beyond `amount`.
    pub fn shrink_to(&mut self, amount: usize) {
        let freed = self.amount.saturating_sub(amount);
        self.amount -= freed;
        self.queue.release(self.share, freed, self.since.elapsed());
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tenant(name: &'static str, weight: f64) -> Requester {
        TenantShare { tenant: TenantId(Some(name)), weight }.into()
    }

    fn tickets(queue: &FairQueue, requester: Requester, count: usize) -> Vec<Ticket> {
        (0..count).map(|_| queue.acquire(requester, Demand::ONE_JOB)).collect()
    }

    /// Removes the tickets that have been granted, and returns their permits.
    fn granted(tickets: &mut Vec<Ticket>) -> Vec<Permit> {
        let mut permits = Vec::new();
        tickets.retain_mut(|ticket| {
            match Pin::new(ticket).poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(permit) => permits.push(permit),
                Poll::Pending => return true,
            }
            false
        });
        permits
    }

    #[test]
    fn a_tenant_gets_its_share_while_anothers_jobs_never_end() {
        for (weight, share) in [(0.001, 1), (1.0, 4), (3.0, 6)] {
            let queue = FairQueue::new(Capacity::jobs(8));
            let mut flood = tickets(&queue, tenant("flood", 1.0), 100);
            let stuck = granted(&mut flood);
            let mut other = tickets(&queue, tenant("other", weight), 100);
            assert_eq!(stuck.len(), 8);
            for _ in 0..3 {
                assert_eq!(granted(&mut other).len(), share);
            }
            assert!(granted(&mut flood).is_empty());
        }
    }

    #[test]
    fn no_number_of_tenants_exceeds_the_limit() {
        let queue = FairQueue::new(Capacity { shared: 1, limit: 3 });
        let names = ["a", "b", "c", "d"].into_iter();
        let mut all = Vec::from_iter(names.flat_map(|name| tickets(&queue, tenant(name, 1.0), 2)));
        assert_eq!((granted(&mut all).len(), queue.used()), (3, 3));
        drop(all);
        assert_eq!(queue.used(), 0);
    }

    #[test]
    fn tenants_divide_the_time_of_a_single_slot_by_weight() {
        let queue = FairQueue::new(Capacity::exactly(1));
        let mut waiting = tickets(&queue, tenant("slow", 1.0), 100);
        waiting.extend(tickets(&queue, tenant("quick", 2.0), 1000));
        let mut num_slow = 0;
        for _ in 0..210 {
            let [mut permit] = granted(&mut waiting).try_into().ok().unwrap();
            let is_slow = permit.share.tenant == TenantId(Some("slow"));
            num_slow += usize::from(is_slow);
            let seconds = Duration::from_secs(if is_slow { 10 } else { 1 });
            queue.release(permit.share, std::mem::take(&mut permit.amount), seconds);
        }
        assert_eq!(num_slow, 10);
    }

    #[test]
    fn priority_orders_only_a_tenants_own_jobs() {
        let queue = FairQueue::new(Capacity::exactly(1));
        let acquire = |name, priority| {
            let requester = Requester { priority: Priority(priority), ..tenant(name, 1.0) };
            queue.acquire(requester, Demand::ONE_JOB)
        };
        let jobs = [("a", 0), ("a", 5), ("a", -5), ("b", 9)];
        let mut waiting = Vec::from(jobs.map(|(name, priority)| acquire(name, priority)));
        let mut order = Vec::new();
        while !waiting.is_empty() {
            let before = Vec::from_iter(waiting.iter().map(|ticket| ticket.position));
            let [mut permit] = granted(&mut waiting).try_into().ok().unwrap();
            let is_gone = |position: &Position| waiting.iter().all(|t| t.position != *position);
            order.extend(before.into_iter().filter(is_gone).map(|(priority, _)| priority.0));
            queue.release(permit.share, std::mem::take(&mut permit.amount), Duration::from_secs(1));
        }
        assert_eq!(order, [0, 9, -5, 5]);
    }

    #[test]
    fn a_ticket_that_is_dropped_passes_its_turn_on() {
        let queue = FairQueue::new(Capacity::exactly(1));
        let mut waiting = tickets(&queue, Requester::default(), 3);
        drop(waiting.remove(1));
        drop(waiting.remove(0));
        assert_eq!(granted(&mut waiting).len(), 1);
        assert_eq!(queue.used(), 0);
    }
}
