//! Accounts for the tokens of every request.
//!
//! A request reports its work to one [`Meter`], which passes it to the [`Ledger`]. The tenants'
//! rate limits, their token metrics and the stored usage all come from that one call.

mod meter;
mod rate_limit;
mod storage;

pub use meter::{Meter, TokenDemand};
pub use storage::UsageStorage;

use lorabay_registry::{Account, Day, OTHER_ADAPTERS, Usage};
use lorabay_types::{Result, Tenant, TenantId, Viewer};
use rate_limit::RateLimits;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

/// This many of a tenant's adapters get series. Further ones share one, so totals stay right.
const MAX_ADAPTERS_WITH_SERIES: usize = 1000;

pub struct Ledger {
    pub storage: UsageStorage,
    /// This is keyed by name, and so outlives a reload of the tenants file.
    tenants: Mutex<HashMap<TenantId, TenantUsage>>,
}

#[derive(Default)]
struct TenantUsage {
    rate_limits: RateLimits,
    /// The usage since this process started, by adapter.
    totals: HashMap<Arc<str>, Usage>,
}

impl Ledger {
    pub fn new(storage: UsageStorage) -> Arc<Self> {
        Arc::new(Self { storage, tenants: Mutex::default() })
    }

    /// Counts a request against `requests_per_minute`, or refuses it.
    pub fn admit_request(&self, tenant: &Tenant) -> Result<()> {
        self.with_tenant(tenant.id, |state| state.rate_limits.admit_request(tenant, Instant::now()))
    }

    /// Returns the usage that `viewer` may see since this process started, by tenant and adapter.
    pub fn totals(&self, viewer: Viewer) -> Vec<(TenantId, Arc<str>, Usage)> {
        let mut totals = Vec::new();
        let tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        for (tenant, state) in tenants.iter().filter(|(tenant, _)| viewer.can_see(**tenant)) {
            let adapters = state.totals.iter();
            totals.extend(adapters.map(|(adapter, usage)| (*tenant, adapter.clone(), *usage)));
        }
        totals
    }

    /// Records work, of whose tokens `num_reserved` had been reserved.
    fn record(&self, account: &Account, usage: Usage, num_reserved: u64) {
        self.storage.log.add(Day::today(), account, usage);
        self.with_tenant(account.tenant, |TenantUsage { rate_limits, totals }| {
            rate_limits.release_tokens(num_reserved);
            rate_limits.spend_tokens(usage.total_tokens(), Instant::now());
            let has_series =
                totals.len() < MAX_ADAPTERS_WITH_SERIES || totals.contains_key(&account.adapter);
            let adapter = if has_series { account.adapter.clone() } else { OTHER_ADAPTERS.into() };
            *totals.entry(adapter).or_default() += usage;
        });
    }

    fn with_tenant<T>(&self, tenant: TenantId, change: impl FnOnce(&mut TenantUsage) -> T) -> T {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        change(tenants.entry(tenant).or_default())
    }
}
