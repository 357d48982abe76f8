//! `--max-concurrent-requests`. One tenant, or one of the operator's adapters, may fill it, but that
//! leaves an eighth for the others.

use lorabay_types::{Error, ErrorKind, Result, Tenant, TenantId, require};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// For the operator, also what a request calls its adapter. `None` is the base model.
type Owner = (TenantId, Option<String>);

pub struct ConcurrencyLimiter {
    limit: usize,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    by_owner: HashMap<Owner, usize>,
    total: usize,
    is_closed: bool,
}

/// Gives its places back when it is dropped.
pub struct ConcurrencyPermit {
    places: Arc<ConcurrencyLimiter>,
    owner: Owner,
    count: usize,
}

impl ConcurrencyLimiter {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, taken: Mutex::default() })
    }

    pub fn try_acquire(
        self: &Arc<Self>,
        tenant: &Tenant,
        adapter: Option<String>,
        count: usize,
    ) -> Result<ConcurrencyPermit> {
        let owner = (tenant.id, adapter.filter(|_| tenant.id.is_operator()));
        let (limit, mut taken) = (self.limit, self.taken());
        require!(
            count <= limit,
            "the request asks for {count} outputs, but --max-concurrent-requests is {limit}"
        );
        if taken.is_closed {
            return Err(Error::shutting_down());
        }
        let own = taken.by_owner.get(&owner).unwrap_or(&0) + count;
        if let Some(quota) = tenant.max_concurrent_requests.filter(|quota| own > *quota) {
            let cause = format!("the tenant's `max_concurrent_requests` is {quota}");
            require!(count <= quota, "the request asks for {count} outputs, but {cause}");
            return Err(ErrorKind::Overloaded.error(format!("Too many requests: {cause}")));
        }
        // Others may hold their places for as long as they are paused.
        let is_assured = !tenant.id.is_operator() && own <= limit.div_ceil(32);
        if taken.total + count > limit && !is_assured {
            let share = limit - limit.div_ceil(8);
            let counted: usize = taken.by_owner.values().map(|own| share.min(*own)).sum();
            if counted + count > limit || own > share {
                return Err(ErrorKind::Overloaded
                    .error(format!("Model is overloaded: --max-concurrent-requests is {limit}")));
            }
        }
        taken.total += count;
        *taken.by_owner.entry(owner.clone()).or_default() += count;
        Ok(ConcurrencyPermit { places: self.clone(), owner, count })
    }

    /// The server is stopping.
    pub fn close(&self) {
        self.taken().is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.taken().is_closed
    }

    pub fn is_idle(&self) -> bool {
        self.taken().total == 0
    }

    fn taken(&self) -> MutexGuard<'_, Taken> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for ConcurrencyPermit {
    fn drop(&mut self) {
        let mut taken = self.places.taken();
        taken.total -= self.count;
        let own = taken.by_owner.remove(&self.owner).unwrap_or(0) - self.count;
        if own > 0 {
            taken.by_owner.insert(std::mem::take(&mut self.owner), own);
        }
    }
}

#[test]
fn one_adapter_cannot_take_the_last_places() {
    let places = ConcurrencyLimiter::new(1024);
    let take =
        |owner: &str, count| places.try_acquire(&Tenant::default(), Some(owner.into()), count).ok();
    let flood = take("flood", 1024);
    assert!(flood.is_some() && take("flood", 1).is_none() && take("other", 129).is_none());
    let others = [take("other", 127), take("third", 1)];
    assert!(others.iter().all(Option::is_some) && take("fourth", 1).is_none());
    drop((flood, others));
    assert!(places.is_idle() && places.taken().by_owner.is_empty());
}

#[test]
fn nor_can_one_tenant_with_many_adapters() {
    let places = ConcurrencyLimiter::new(64);
    let take = |name, adapter: usize| {
        let tenant = Tenant { id: TenantId::named(name), ..Tenant::default() };
        places.try_acquire(&tenant, Some(adapter.to_string()), 1).ok()
    };
    let flood = Vec::from_iter((0..100).filter_map(|adapter| take("flood", adapter)));
    let others = Vec::from_iter((0..100).filter_map(|adapter| take("other", adapter)));
    assert_eq!((flood.len(), others.len()), (64, 8));
    let third = Vec::from_iter((0..100).filter_map(|adapter| take("third", adapter)));
    assert_eq!(third.len(), 2);
}
