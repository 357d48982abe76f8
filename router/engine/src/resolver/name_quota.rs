//! Enforces a tenant's `max_adapter_names`.

use super::AdapterResolver;
use lorabay_registry::AdapterName;
use lorabay_types::{ErrorKind, Result};
use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

const DEFAULT_MAX_NAMES: usize = 10_000;

/// The names that loads and uploads are about to store, once for each of those.
#[derive(Default)]
pub(super) struct PendingNames(Mutex<Vec<AdapterName>>);

impl PendingNames {
    fn lock(&self) -> MutexGuard<'_, Vec<AdapterName>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Counts a name against its tenant's limit until it is dropped, by when the registry has the name.
pub struct NameReservation<'a> {
    pending: &'a PendingNames,
    name: AdapterName,
}

impl AdapterResolver {
    /// Fails if a name is new, and its tenant has as many as it may. The operator has no limit.
    pub fn reserve_name(&self, name: &AdapterName) -> Result<NameReservation<'_>> {
        let is_new = |name: &AdapterName| {
            self.registry.cached(name).is_none_or(|record| !record.is_loaded())
        };
        let mut pending = self.pending_names.lock();
        if let Some(tenant) = self.tenants.get(name.tenant)
            && is_new(name)
        {
            let limit = tenant.max_adapter_names.unwrap_or(DEFAULT_MAX_NAMES);
            let new_names: HashSet<_> = (pending.iter().chain([name]))
                .filter(|other| other.tenant == tenant.id && is_new(other))
                .map(|other| &other.text)
                .collect();
            if self.registry.num_names(tenant.id) + new_names.len() > limit {
                return Err(ErrorKind::PayloadTooLarge.error(format!(
                    "the tenant's `max_adapter_names` is {limit}; delete or unload a name first"
                )));
            }
        }
        pending.push(name.clone());
        Ok(NameReservation { pending: &self.pending_names, name: name.clone() })
    }
}

impl Drop for NameReservation<'_> {
    fn drop(&mut self) {
        let mut pending = self.pending.lock();
        if let Some(index) = pending.iter().position(|name| *name == self.name) {
            pending.swap_remove(index);
        }
    }
}
