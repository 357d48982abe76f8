//! The names as this replica knows them, kept in step with the registry. No lock is held while a
//! file is read. Instead, a record that was read before an entry's last change is not applied.

use super::AdapterResolver;
use lorabay_registry::{
    AdapterName, AdapterRecord, ChangeStamp, Persistence, REGISTRY_READ_TIMEOUT, StoredRecord,
};
use lorabay_scheduler::AdapterSpec;
use lorabay_types::{ErrorKind, Result, TenantId};
use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Instant;

/// Between two turns of the serving thread.
const APPLIED_AT_ONCE: usize = 256;

#[derive(Default)]
pub struct Table {
    /// Each with the number of its last change. Stored unloads and deletions stay in it.
    entries: BTreeMap<AdapterName, (Arc<AdapterRecord>, u64)>,
    pub changes: u64,
}

impl Table {
    pub fn insert(&mut self, record: Arc<AdapterRecord>) -> Option<Arc<AdapterRecord>> {
        self.changes += 1;
        let old = self.entries.insert(record.name.clone(), (record, self.changes));
        old.map(|(record, _)| record)
    }

    pub fn get(&self, name: &AdapterName) -> Option<Arc<AdapterRecord>> {
        self.entries.get(name).map(|(record, _)| record.clone())
    }

    /// The loaded ones, from a tenant's first on. The operator's are the first of all.
    pub fn records_from(&self, tenant: TenantId) -> impl Iterator<Item = &Arc<AdapterRecord>> {
        let entries = self.entries.range(AdapterName::new(tenant, "")..);
        entries.map(|(_, (record, _))| record).filter(|record| record.is_loaded())
    }

    pub fn records_of(&self, tenant: TenantId) -> impl Iterator<Item = &Arc<AdapterRecord>> {
        self.records_from(tenant).take_while(move |record| record.name.tenant == tenant)
    }
}

/// The last time that all records were read.
#[derive(Default)]
pub struct Scan {
    began: Option<Instant>,
    stamp: Option<ChangeStamp>,
}

impl AdapterResolver {
    pub(super) fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A name as it is now. While the registry is down, it is as this replica last saw it.
    pub(super) async fn current(&self, name: &AdapterName) -> StoredRecord {
        let in_registry = self.refresh(name).await;
        self.effective(name, &in_registry)
    }

    /// Reads the registry's own record of a name, and brings the table up to date with it.
    async fn refresh(&self, name: &AdapterName) -> Result<StoredRecord> {
        loop {
            let seen = self.table().changes;
            match self.registry.read(name).await? {
                StoredRecord::Record(record) if !self.apply(&record, seen) => {}
                stored => return Ok(stored),
            }
        }
    }

    /// The table also has the names that the registry does not store.
    fn effective(&self, name: &AdapterName, in_registry: &Result<StoredRecord>) -> StoredRecord {
        match in_registry {
            Ok(bad @ (StoredRecord::Damaged(_) | StoredRecord::Unreadable(_))) => bad.clone(),
            _ => self.table().get(name).map_or(StoredRecord::Nothing, StoredRecord::Record),
        }
    }

    /// Whether an upload is certainly in no record, after a write that failed and so may have
    /// happened or may yet.
    pub(super) async fn surely_lacks(&self, name: &AdapterName, id: u64) -> bool {
        let has_it =
            |record: &AdapterRecord| record.history.as_ref().is_some_and(|all| all.contains_id(id));
        !self.registry.is_writing()
            && self.refresh(name).await.is_ok_and(|stored| !stored.record().is_some_and(has_it))
    }

    /// Replaces a record by what `change` makes of it, and returns the old one and the new.
    pub(super) async fn revise(
        &self,
        name: &AdapterName,
        change: impl Fn(&StoredRecord) -> Result<AdapterRecord>,
    ) -> Result<(StoredRecord, Arc<AdapterRecord>)> {
        let version = |stored: &StoredRecord| stored.record().map(|record| record.revision);
        loop {
            let in_registry = self.refresh(name).await;
            let old = self.effective(name, &in_registry);
            if let StoredRecord::Unreadable(reason) = &old {
                return Err(ErrorKind::Unavailable.error(reason));
            }
            let mut new = change(&old)?;
            if new.history.is_none() {
                // A damaged record's numbers are known from the last good reading of it.
                let known = self.table().get(name);
                new.deleted_through =
                    old.record().or(known.as_deref()).and_then(AdapterRecord::latest_version);
            }
            if !self.must_store(&old, &new) {
                new.persistence = Persistence::Memory;
                let new = Arc::new(new);
                self.apply(&new, u64::MAX);
                return Ok((old, new));
            }
            let (new, expected) = (Arc::new(new), version(&in_registry?));
            if self.store(new.clone(), move |stored| version(stored) == expected).await? {
                return Ok((old, new));
            }
        }
    }

    /// The default registry takes uploads, and whatever replaces a name that it holds.
    fn must_store(&self, old: &StoredRecord, new: &AdapterRecord) -> bool {
        let replaces_stored = match old {
            StoredRecord::Nothing => false,
            StoredRecord::Record(old) => old.is_in_registry() && old.is_loaded(),
            StoredRecord::Damaged(_) | StoredRecord::Unreadable(_) => true,
        };
        self.registry.stores_loads || new.history.is_some() || replaces_stored
    }

    /// Returns false, and changes nothing, unless `allows` what the registry has at that moment.
    pub(super) async fn store(
        &self,
        record: Arc<AdapterRecord>,
        allows: impl FnOnce(&StoredRecord) -> bool + Send + 'static,
    ) -> Result<bool> {
        let seen = self.table().changes;
        let is_written = self.registry.write_if(record.clone(), allows).await?;
        if !(is_written && self.apply(&record, seen)) {
            // Should this fail, the next request reads it.
            _ = self.refresh(&record.name).await;
        }
        Ok(is_written)
    }

    /// The names that a tenant can use: its own, and then the operator's. While the registry is
    /// down, they are those that this replica last saw.
    pub async fn list(&self, tenant: TenantId) -> Result<Vec<Arc<AdapterRecord>>> {
        _ = tokio::time::timeout(REGISTRY_READ_TIMEOUT, self.scan()).await;
        let table = self.table();
        let is_hidden = |record: &AdapterRecord| {
            let tenants = table.get(&AdapterName::new(tenant, &record.name.text));
            tenants.is_some_and(|record| record.is_loaded() || record.deleted_through.is_some())
        };
        let shared = table.records_of(TenantId::OPERATOR).filter(|record| !is_hidden(record));
        Ok(table.records_of(tenant).chain(shared).cloned().collect())
    }

    /// Reads all records. Callers that come during a scan share the next.
    pub(super) async fn scan(&self) -> Result<()> {
        let arrived = Instant::now();
        let mut last_scan = self.last_scan.lock().await;
        if last_scan.began > Some(arrived) {
            return Ok(());
        }
        let (began, seen) = (Instant::now(), self.table().changes);
        let (stamp, records) = self.registry.read_all(last_scan.stamp).await?;
        for (index, record) in records.iter().enumerate() {
            self.apply(record, seen);
            if index % APPLIED_AT_ONCE == 0 {
                tokio::task::yield_now().await;
            }
        }
        *last_scan = Scan { began: Some(began), stamp };
        Ok(())
    }

    /// Returns false if the entry has changed since change number `seen`, so this may be older.
    pub(super) fn apply(&self, record: &Arc<AdapterRecord>, seen: u64) -> bool {
        let mut table = self.table();
        if let Some((old, change)) = table.entries.get_mut(&record.name) {
            // The default registry does not know of loads, so a deletion there does not undo one.
            let is_deletion = record.is_in_registry() && !record.is_loaded();
            if is_deletion && !old.is_in_registry() && !self.registry.stores_loads {
                if old.deleted_through < record.deleted_through {
                    Arc::make_mut(old).deleted_through = record.deleted_through;
                }
                return true;
            }
            if old.has_same_files(record) && (old.sha256.is_some() || record.sha256.is_none()) {
                return true;
            } else if *change > seen {
                return false;
            }
        }
        let leaves_no_trace =
            !record.is_in_registry() && !record.is_loaded() && record.deleted_through.is_none();
        let old = match leaves_no_trace {
            true => table.entries.remove(&record.name).map(|(old, _)| old),
            false => table.insert(record.clone()),
        };
        if let Some(old) = old.filter(|old| !old.has_same_files(record)) {
            // Versions that stay keep their places in the tiers, unless a pin comes or goes.
            let kept = HashSet::<_>::from_iter(self.specs(record).map(|o| (o.version, o.pinned)));
            let is_kept = |spec: &AdapterSpec| {
                old.history.is_some() && kept.contains(&(spec.version, spec.pinned))
            };
            self.specs(&old).filter(|spec| !is_kept(spec)).for_each(|o| self.driver.invalidate(o));
        }
        true
    }
}
