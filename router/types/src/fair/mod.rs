//! Shares the server's resources among tenants, so that none can hold up another.
//!
//! [`Holdings`] has the one rule that decides who may take more of a resource. [`FairQueue`] makes
//! callers wait by that rule, and [`Work`] lists the router's queues. The scheduler applies the
//! rule to downloads, and the shard uses the same queue for images and adapter conversion.

mod holdings;
mod queue;
mod work;

pub use holdings::{Capacity, Demand, Holdings};
pub use queue::{FairQueue, Permit, Ticket};
pub use work::{Work, lower_thread_priority};

use crate::{Tenant, TenantId, proto};

#[derive(Clone, Copy, Debug)]
pub struct TenantShare {
    pub tenant: TenantId,
    /// The tenant's weight, which is above 0.
    pub weight: f64,
}

impl Default for TenantShare {
    fn default() -> Self {
        Self { tenant: TenantId::OPERATOR, weight: 1.0 }
    }
}

impl From<&Tenant> for TenantShare {
    fn from(tenant: &Tenant) -> Self {
        Self { tenant: tenant.id, weight: tenant.weight.unwrap_or(1.0) }
    }
}

/// vLLM's `priority`, of which a lower value runs sooner. It orders only one tenant's own requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(pub i64);

impl Priority {
    pub const FIRST: Self = Self(i64::MIN);

    /// Returns whether a request yields to those without a priority, as a batch job's do.
    pub fn is_background(self) -> bool {
        self > Self::default()
    }
}

/// Identifies on whose behalf some work is done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Requester {
    pub share: TenantShare,
    pub priority: Priority,
}

impl From<TenantShare> for Requester {
    fn from(share: TenantShare) -> Self {
        Self { share, priority: Priority::default() }
    }
}

impl From<&Tenant> for Requester {
    fn from(tenant: &Tenant) -> Self {
        TenantShare::from(tenant).into()
    }
}

impl From<Requester> for proto::Requester {
    fn from(Requester { share, priority }: Requester) -> Self {
        Self { tenant: share.tenant.0.map(Into::into), weight: share.weight, priority: priority.0 }
    }
}

/// This interns the tenant's name, so the message must come from the router.
impl From<proto::Requester> for Requester {
    fn from(proto::Requester { tenant, weight, priority }: proto::Requester) -> Self {
        let tenant = tenant.as_deref().map_or(TenantId::OPERATOR, TenantId::named);
        // An empty message means the operator.
        let weight = if weight > 0.0 { weight } else { TenantShare::default().weight };
        Self { share: TenantShare { tenant, weight }, priority: Priority(priority) }
    }
}
