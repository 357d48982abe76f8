//! Leases, loads and unloads names. A name means the files that it was loaded from, until it is
//! loaded again.

use super::{AdapterResolver, ResolvedAdapter, check_id};
use lorabay_registry::{AdapterName, AdapterRecord, Routing, StoredRecord, UploadedVersion};
use lorabay_scheduler::{AdapterSpec, DownloadQueue};
use lorabay_types::proto::download_request::Origin;
use lorabay_types::{ErrorKind, Priority, Result, TenantId, require};
use std::sync::Arc;
use tracing::info;

impl AdapterResolver {
    /// Looks up a name without leasing it. See [`lorabay_registry::Registry::find`].
    pub async fn find(
        &self,
        tenant: TenantId,
        id: &str,
    ) -> Result<Option<(Arc<AdapterRecord>, Option<UploadedVersion>)>> {
        self.registry.find(tenant, id, Routing::Current).await
    }

    /// Returns the names that a tenant can use: its own, and then the operator's.
    pub async fn list(&self, tenant: TenantId) -> Result<Vec<Arc<AdapterRecord>>> {
        Ok(self.registry.list(tenant).await)
    }

    /// Reads the adapter at `path` afresh, and only if that succeeds gives it the name.
    pub async fn load(&self, name: &AdapterName, path: &str, replace: bool) -> Result<()> {
        let AdapterName { tenant, text } = name;
        check_id(text)?;
        check_id(path)?;
        let check_replaceable = |stored: &StoredRecord| -> Result<()> {
            check_not_uploaded(stored)?;
            require!(
                replace || !stored.is_loaded(),
                "The adapter '{text}' has already been loaded; set `load_inplace` to replace it"
            );
            Ok(())
        };
        check_replaceable(&self.registry.get(name).await)?;
        let _reservation = self.reserve_name(name)?;

        let record = AdapterRecord::new(name, Some(path));
        let mut spec = self.locate(&record).await?.expect("the record has a path");
        if let Origin::Adapter(source) = &mut spec.origin {
            source.is_stored = false;
        }
        let read_and_register = async {
            let lease = self.driver.acquire(spec).await?;
            let loaded = record.with_fingerprint(lease.info.fingerprint.clone());
            let change = |stored: &StoredRecord| check_replaceable(stored).map(|()| loaded.clone());
            self.registry.update(name, change).await
        };
        let result = read_and_register.await;
        if !self.registry.is_current(&record) {
            // The load has failed, or a later load or unload has overtaken it.
            self.invalidate(&record);
        }
        result?;
        info!(tenant = tenant.0, "Loaded adapter {text:?} from {path:?}");
        Ok(())
    }

    pub async fn unload(&self, name: &AdapterName) -> Result<()> {
        self.remove(name, check_not_uploaded).await
    }

    /// Removes a name with all its versions, unless `check` refuses.
    pub(super) async fn remove(
        &self,
        name: &AdapterName,
        check: fn(&StoredRecord) -> Result<()>,
    ) -> Result<()> {
        let AdapterName { tenant, text } = name;
        check_id(text)?;
        let mark_removed = |stored: &StoredRecord| {
            check(stored)?;
            if !stored.is_loaded() && !matches!(stored, StoredRecord::Damaged(_)) {
                let message = format!("The adapter '{text}' cannot be found");
                return Err(ErrorKind::AdapterNotFound.error(message));
            }
            Ok(AdapterRecord::removed(name, stored.record()))
        };
        self.registry.update(name, mark_removed).await?;
        info!(tenant = tenant.0, "Unloaded adapter {text:?}");
        Ok(())
    }

    /// Leases the adapter that a name means, or returns `None` if the id is no name. It starts
    /// over if the name changes meanwhile.
    pub(super) async fn lease_named(
        &self,
        tenant: TenantId,
        priority: Priority,
        id: &str,
        routing: Routing,
    ) -> Result<Option<ResolvedAdapter>> {
        loop {
            let found = self.registry.find(tenant, id, routing).await?;
            let Some((record, version)) = found else { return Ok(None) };
            let spec = self.locate(&record).await?;
            let hold = match &version {
                Some(version) => Some(self.registry.hold_version(&record.name, version.id).await),
                None => None,
            };
            // An update may have invalidated this revision meanwhile, and would not do so again.
            if !self.registry.is_current(&record) {
                continue;
            }
            if let Some((version, hold)) = version.zip(hold) {
                let is_current = record.is_current(&version);
                let leased = self
                    .lease_version(tenant, priority, &record.name, &version, is_current, hold)
                    .await;
                // The server's own lookups are no requests.
                if routing == Routing::Current {
                    return leased.map(Some);
                }
                return self.attach_counters(&record.name, version.version, leased).map(Some);
            }
            let Some(spec) = spec else { return Ok(None) };
            let lease = self.driver.acquire_for(tenant, priority, spec).await?;
            let fingerprint = lease.info.fingerprint.clone();
            if !record.with_fingerprint(fingerprint.clone()).has_same_files(&record) {
                // The adapter was cached before another replica bound the name to other files.
                self.invalidate(&record);
                continue;
            }
            if record.sha256.is_some() || self.registry.set_fingerprint(&record, fingerprint).await
            {
                return Ok(Some(lease.into()));
            }
        }
    }

    /// Tells the driver to drop a record's adapters once nothing uses them.
    pub(super) fn invalidate(&self, record: &AdapterRecord) {
        for spec in self.specs.for_record(record) {
            self.driver.invalidate(spec);
        }
    }

    /// Returns the spec of a record's path. A relative path does not show which download queue it
    /// belongs to, so its directory is looked up, unless no download is needed.
    async fn locate(&self, record: &AdapterRecord) -> Result<Option<AdapterSpec>> {
        let (Some(path), Some(mut spec)) = (&record.path, self.specs.for_path(record)) else {
            return Ok(None);
        };
        if !path.starts_with('/')
            && spec.download_queue != DownloadQueue::S3
            && self.driver.cached_version(spec.clone()).await? != Some(spec.version)
        {
            let dirs = self.specs.local_dirs(&self.specs.tenant_dir(spec.tenant));
            if let Some(queue) = dirs.look_up(path).await.download_queue {
                spec.download_queue = queue;
            }
        }
        Ok(Some(spec))
    }
}

/// Refuses to load over an uploaded name or to unload it, since its versions exist nowhere else.
fn check_not_uploaded(stored: &StoredRecord) -> Result<()> {
    require!(
        stored.record().is_none_or(|record| record.versions().is_empty()),
        "The name has uploaded versions, which only `DELETE /adapters/NAME` removes"
    );
    Ok(())
}
