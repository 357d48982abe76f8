//! Enforces `--max-concurrent-requests`, in which each sequence takes one slot.
//!
//! One tenant, or one of the operator's adapters, may fill the limit, but cannot lock the others
//! out: they may then exceed the limit by an eighth. Background requests, whose `priority` is above
//! 0, leave a quarter of their tenant's slots to its others.

use lorabay_types::{Error, ErrorKind, Priority, Result, Tenant, TenantId, require};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A chat of many short messages takes twenty times its size once it is parsed, so the limit on a
/// body's size does not bound the memory of the requests that wait.
const PARSED_BYTES_PER_SLOT: usize = 2 << 20;

/// Identifies who holds slots. A tenant is one owner, and each adapter of the operator's is one.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Owner {
    tenant: TenantId,
    /// This is `None` for a tenant, and for the operator's requests to the base model.
    adapter: Option<String>,
}

pub struct ConcurrencyLimiter {
    limit: usize,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    by_owner: HashMap<Owner, usize>,
    /// Counts the slots of each tenant's background requests again.
    background: HashMap<TenantId, usize>,
    total: usize,
    is_closed: bool,
}

/// Releases its slots when it is dropped.
pub struct ConcurrencyPermit {
    limiter: Arc<ConcurrencyLimiter>,
    owner: Owner,
    count: usize,
    num_background: usize,
}

impl ConcurrencyLimiter {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, slots: Mutex::default() })
    }

    /// Returns how many slots a request needs for the memory of its parsed body. That is at most an
    /// eighth of its tenant's limit, so that a small limit does not lock it out.
    pub fn slots_for_body(&self, tenant: &Tenant, parsed_bytes: usize) -> usize {
        (parsed_bytes / PARSED_BYTES_PER_SLOT).min(self.limit_of(tenant) / 8)
    }

    /// Takes `count` slots, or fails at once if they are not available.
    pub fn try_acquire(
        self: &Arc<Self>,
        tenant: &Tenant,
        adapter: Option<String>,
        priority: Priority,
        count: usize,
    ) -> Result<ConcurrencyPermit> {
        let adapter = adapter.filter(|_| tenant.id.is_operator());
        let owner = Owner { tenant: tenant.id, adapter };
        let limit = self.limit;
        let mut slots = self.slots();
        require!(
            count <= limit,
            "the request asks for {count} sequences, but --max-concurrent-requests is {limit}"
        );
        if slots.is_closed {
            return Err(Error::shutting_down());
        }
        let num_owned = slots.by_owner.get(&owner).unwrap_or(&0) + count;
        if let Some(quota) = tenant.max_concurrent_requests.filter(|quota| num_owned > *quota) {
            let cause = format!("the tenant's `max_concurrent_requests` is {quota}");
            require!(count <= quota, "the request asks for {count} sequences, but {cause}");
            return Err(ErrorKind::Overloaded.error(format!("Too many requests: {cause}")));
        }
        let held_in_background = slots.background.get(&tenant.id).copied().unwrap_or(0);
        let num_background = if priority.is_background() { count } else { 0 };
        let max_background = self.limit_of(tenant) * 3 / 4;
        if priority.is_background()
            && held_in_background > 0
            && held_in_background + count > max_background
        {
            return Err(ErrorKind::Overloaded.error(format!(
                "Too many requests: those whose `priority` is above 0 may have {max_background} sequences"
            )));
        }
        // Paused tenants may hold their slots indefinitely, so every tenant is guaranteed a few.
        let num_counted = if priority.is_background() {
            num_owned
        } else {
            num_owned.saturating_sub(held_in_background)
        };
        let is_guaranteed = !tenant.id.is_operator() && num_counted <= limit.div_ceil(32);
        if slots.total + count > limit && !is_guaranteed {
            // No owner's slots count for more than seven eighths of the limit.
            let max_share = limit - limit.div_ceil(8);
            let capped_total: usize =
                slots.by_owner.values().map(|owned| max_share.min(*owned)).sum();
            if capped_total + count > limit || num_owned > max_share {
                return Err(ErrorKind::Overloaded
                    .error(format!("Model is overloaded: --max-concurrent-requests is {limit}")));
            }
        }
        slots.total += count;
        *slots.background.entry(tenant.id).or_default() += num_background;
        *slots.by_owner.entry(owner.clone()).or_default() += count;
        Ok(ConcurrencyPermit { limiter: self.clone(), owner, count, num_background })
    }

    /// Rejects all further requests, as the server is stopping.
    pub fn close(&self) {
        self.slots().is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.slots().is_closed
    }

    pub fn is_idle(&self) -> bool {
        self.slots().total == 0
    }

    fn limit_of(&self, tenant: &Tenant) -> usize {
        tenant.max_concurrent_requests.unwrap_or(self.limit).min(self.limit)
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for ConcurrencyPermit {
    fn drop(&mut self) {
        let mut slots = self.limiter.slots();
        slots.total -= self.count;
        *slots.background.entry(self.owner.tenant).or_default() -= self.num_background;
        let num_owned = slots.by_owner.remove(&self.owner).unwrap_or(0) - self.count;
        if num_owned > 0 {
            slots.by_owner.insert(std::mem::take(&mut self.owner), num_owned);
        }
    }
}

#[test]
fn one_adapter_cannot_take_the_last_slots() {
    let limiter = ConcurrencyLimiter::new(1024);
    let take = |owner: &str, count| {
        limiter.try_acquire(&Tenant::default(), Some(owner.into()), Priority(0), count).ok()
    };
    let flood = take("flood", 1024);
    assert!(flood.is_some() && take("flood", 1).is_none() && take("other", 129).is_none());
    let others = [take("other", 127), take("third", 1)];
    assert!(others.iter().all(Option::is_some) && take("fourth", 1).is_none());
    drop((flood, others));
    assert!(limiter.is_idle() && limiter.slots().by_owner.is_empty());
}

#[test]
fn one_tenant_with_many_adapters_cannot_take_the_last_slots() {
    let limiter = ConcurrencyLimiter::new(64);
    let take = |name, adapter: usize| {
        let tenant = Tenant { id: TenantId::named(name), ..Tenant::default() };
        limiter.try_acquire(&tenant, Some(adapter.to_string()), Priority(0), 1).ok()
    };
    let flood = Vec::from_iter((0..100).filter_map(|adapter| take("flood", adapter)));
    let others = Vec::from_iter((0..100).filter_map(|adapter| take("other", adapter)));
    assert_eq!((flood.len(), others.len()), (64, 8));
    let third = Vec::from_iter((0..100).filter_map(|adapter| take("third", adapter)));
    assert_eq!(third.len(), 2);
}

#[test]
fn background_requests_leave_slots_to_their_tenants_others() {
    let limiter = ConcurrencyLimiter::new(64);
    let fill = |name, quota, priority| {
        let id = TenantId::named(name);
        let tenant = Tenant { id, max_concurrent_requests: quota, ..Tenant::default() };
        let take = |_| limiter.try_acquire(&tenant, None, Priority(priority), 1).ok();
        Vec::from_iter((0..100).filter_map(take))
    };
    for (quota, expected) in [(None, [48, 16]), (Some(8), [6, 2]), (Some(1), [1, 0])] {
        let permits = [1, 0].map(|priority| fill("a", quota, priority));
        assert_eq!(permits.each_ref().map(Vec::len), expected);
    }
    // On a full server, they do not use up the slots that every tenant is guaranteed.
    let _floods = ["b", "c"].map(|name| fill(name, None, 0));
    let permits = [1, 0].map(|priority| fill("a", None, priority));
    assert_eq!(permits.each_ref().map(Vec::len), [2, 2]);
}

#[test]
fn a_large_body_needs_more_slots_but_at_most_an_eighth_of_its_tenants() {
    let limiter = ConcurrencyLimiter::new(1024);
    let slots = |quota, parsed_bytes| {
        let tenant = Tenant { max_concurrent_requests: quota, ..Tenant::default() };
        limiter.slots_for_body(&tenant, parsed_bytes)
    };
    assert_eq!([1 << 20, 30 << 20, 1 << 30].map(|bytes| slots(None, bytes)), [0, 15, 128]);
    assert_eq!([4, 32].map(|quota| slots(Some(quota), 30 << 20)), [0, 4]);
}
