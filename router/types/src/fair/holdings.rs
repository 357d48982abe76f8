//! Decides whether a tenant may take more of a shared resource.
//!
//! Any tenant may fill the resource's shared part. What it holds cannot be taken back, and may last
//! long, as a slow download or an unread response does. So there is a reserve beyond that part,
//! which a tenant may use for its first job, or while it stays within its weighted share. Its wait
//! then depends only on its own jobs, until so many tenants are busy that the reserve runs out.

use super::TenantShare;
use crate::TenantId;
use std::collections::BTreeMap;

/// A job counts as its tenant's only one while the others hold at most the shared part divided by
/// this. A busy tenant always holds a little memory, and must still get room for a large request.
const NEGLIGIBLE_DIVISOR: usize = 32;

/// The size of a resource, in jobs or in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The part that one tenant can fill.
    pub shared: usize,
    /// The most that all tenants together can hold.
    pub limit: usize,
}

impl Capacity {
    /// The number of further tenants that can each run a job while others fill the shared part.
    const RESERVED_JOBS: usize = 8;

    pub const fn jobs(shared: usize) -> Self {
        Self { shared, limit: shared + Self::RESERVED_JOBS }
    }

    /// Returns a capacity with no reserve, at which tenants can only take turns.
    pub const fn exactly(limit: usize) -> Self {
        Self { shared: limit, limit }
    }

    /// Divides a memory budget. On a server with tenants, half of it is the reserve.
    pub const fn bytes(limit: usize, has_tenants: bool) -> Self {
        Self { shared: if has_tenants { limit / 2 } else { limit }, limit }
    }
}

/// What one job asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub amount: usize,
    /// How much must stay free besides, for smaller jobs.
    pub headroom: usize,
    /// What the same job holds already.
    pub held: usize,
}

impl Demand {
    pub const ONE_JOB: Self = Self { amount: 1, headroom: 0, held: 0 };
}

#[derive(Clone, Copy)]
struct Holding {
    weight: f64,
    amount: usize,
}

/// How much of a resource each tenant holds.
#[derive(Clone, Default)]
pub struct Holdings {
    by_tenant: BTreeMap<TenantId, Holding>,
    total: usize,
}

impl Holdings {
    pub fn admits(&self, capacity: Capacity, share: TenantShare, demand: Demand) -> bool {
        let needed = demand.amount.saturating_add(demand.headroom);
        if self.total.saturating_add(needed) <= capacity.shared {
            return true;
        }
        let held = self.amount(share.tenant);
        let is_only_job = held - demand.held <= capacity.shared / NEGLIGIBLE_DIVISOR;
        let is_within_share = || held.saturating_add(needed) <= self.fair_share(capacity, share);
        self.total.saturating_add(demand.amount) <= capacity.limit
            && (is_only_job || is_within_share())
    }

    /// Returns what a tenant holds for its weight. The lowest is served first.
    pub fn load(&self, share: TenantShare) -> f64 {
        self.amount(share.tenant) as f64 / share.weight
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn add(&mut self, TenantShare { tenant, weight }: TenantShare, amount: usize) {
        if amount > 0 {
            let amount_before = self.amount(tenant);
            self.by_tenant.insert(tenant, Holding { weight, amount: amount_before + amount });
            self.total += amount;
        }
    }

    pub fn remove(&mut self, tenant: TenantId, amount: usize) {
        let Some(holding) = self.by_tenant.get_mut(&tenant) else { return };
        holding.amount -= amount;
        self.total -= amount;
        if holding.amount == 0 {
            self.by_tenant.remove(&tenant);
        }
    }

    fn amount(&self, tenant: TenantId) -> usize {
        self.by_tenant.get(&tenant).map_or(0, |holding| holding.amount)
    }

    /// Divides the shared part by weight between a tenant and those that hold any of the resource.
    fn fair_share(&self, capacity: Capacity, share: TenantShare) -> usize {
        let others = self.by_tenant.iter().filter(|(tenant, _)| **tenant != share.tenant);
        let other_weights: f64 = others.map(|(_, holding)| holding.weight).sum();
        (capacity.shared as f64 * (share.weight / (share.weight + other_weights))) as usize
    }
}
