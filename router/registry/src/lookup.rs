//! Which names a tenant can use. Its own names hide the operator's, which all tenants share.

use crate::history::{UploadedVersion, split_version};
use crate::record::{AdapterName, AdapterRecord};
use crate::registry::{Registry, unless_down};
use crate::store::{READ_TIMEOUT, StoredRecord};
use crate::traffic::Routing;
use lorabay_types::{Error, ErrorKind, Result, TenantId};
use std::sync::Arc;

impl Registry {
    /// Returns the names that a tenant can use: its own, and then the operator's. While the store
    /// is down, they come from the cache.
    pub async fn list(&self, tenant: TenantId) -> Vec<Arc<AdapterRecord>> {
        _ = tokio::time::timeout(READ_TIMEOUT, unless_down(&*self.store, self.refresh_all())).await;
        let cache = self.cache();
        let is_hidden = |shared: &AdapterRecord| {
            let tenant_record = cache.get(&AdapterName::new(tenant, &shared.name.text));
            tenant_record
                .is_some_and(|record| record.takes_traffic() || record.deleted_through.is_some())
        };
        let shared = cache.loaded_of(TenantId::OPERATOR).filter(|record| !is_hidden(record));
        let records = cache.loaded_of(tenant).chain(shared);
        records.filter(|record| record.takes_traffic()).cloned().collect()
    }

    /// Counts a tenant's loaded and uploaded names, as this replica last saw them.
    pub fn num_names(&self, tenant: TenantId) -> usize {
        self.cache().loaded_of(tenant).count()
    }

    /// Looks up an id of the form `NAME` or `NAME@VERSION` for a tenant. Returns the name's record
    /// and, for an upload, the version that the id selects. Returns `None` if the id is no name.
    /// A bare name with only staged versions means what it would without them.
    pub async fn find(
        &self,
        tenant: TenantId,
        id: &str,
        routing: Routing,
    ) -> Result<Option<(Arc<AdapterRecord>, Option<UploadedVersion>)>> {
        for (name, number) in candidate_names(tenant, id) {
            let Some(record) = self.get_record(&name).await? else { continue };
            if let Some(history) = &record.history
                && let Some(number) = number.or_else(|| history.route(&name.text, routing))
            {
                let version = history.get(number);
                let version = version.map_err(|error| error.about_adapter(&name.text))?.clone();
                return Ok(Some((record, Some(version))));
            }
            if record.path.is_some() && number.is_none() {
                return Ok(Some((record, None)));
            }
            // Falling back to a directory or Hub repository of that name would serve other weights.
            if record.deleted_through.is_some() {
                let error = match &record.history {
                    Some(history) if record.is_loaded() => history.only_staged_error(&name.text),
                    _ => ErrorKind::AdapterNotFound.error("that upload has been deleted"),
                };
                return Err(error.about_adapter(&name.text));
            }
            if record.path.is_some() {
                return Ok(None);
            }
        }
        Ok(None)
    }

    /// Fails while the store is down, since another replica may then have stored an unknown `id`.
    pub fn check_knows_all_names(&self, id: &str) -> Result<()> {
        if self.stores_loads() && !self.is_up() {
            let cause = "this replica knows no such name, and the adapter registry is down";
            return Err(ErrorKind::Unavailable.error(cause).about_adapter(id));
        }
        Ok(())
    }

    /// Reads a name's record, which may be that of an unload. A bad record is an error.
    pub(crate) async fn get_record(
        &self,
        name: &AdapterName,
    ) -> Result<Option<Arc<AdapterRecord>>> {
        match self.get(name).await {
            StoredRecord::Missing => Ok(None),
            StoredRecord::Record(record) => Ok(Some(record)),
            StoredRecord::Damaged(reason) => Err(damaged_record_error(name, &reason)),
            StoredRecord::Unreadable(reason) => {
                Err(ErrorKind::Unavailable.error(reason).about_adapter(&name.text))
            }
        }
    }
}

/// Returns the names that an id may mean, each with its version number, in order of precedence.
fn candidate_names(tenant: TenantId, id: &str) -> Vec<(AdapterName, Option<u32>)> {
    let owners = if tenant.is_operator() { &[tenant][..] } else { &[tenant, TenantId::OPERATOR] };
    let mut candidates = Vec::new();
    for &owner in owners {
        candidates.push((AdapterName::new(owner, id), None));
        if let Some((text, number)) = split_version(id) {
            candidates.push((AdapterName::new(owner, text), Some(number)));
        }
    }
    candidates
}

pub(crate) fn damaged_record_error(name: &AdapterName, reason: &str) -> Error {
    let advice = "restore that file, or replace it by a load or an unload of the name";
    ErrorKind::Unavailable.error(format!("{reason}; {advice}")).about_adapter(&name.text)
}
