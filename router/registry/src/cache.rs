//! The records as this replica last saw them, including those that the store does not hold.
//!
//! No lock is held while the store is read, so reads can finish out of order. The cache therefore
//! numbers its changes, and rejects a record whose read began before the entry last changed.

use crate::record::{AdapterName, AdapterRecord};
use lorabay_types::TenantId;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Pass this as `changes_seen` for a record that cannot be stale, as it was not read from the
/// store.
pub const UP_TO_DATE: u64 = u64::MAX;

struct Entry {
    record: Arc<AdapterRecord>,
    /// The number of the change that wrote this entry.
    changed_at: u64,
}

pub enum CacheUpdate {
    /// The cache agrees with the record, and the name means the same files as before, if any.
    Accepted,
    /// The record replaced this one, which meant other files.
    Replaced(Arc<AdapterRecord>),
    /// The entry changed while the record was being read, so the record may be the older one.
    Stale,
}

pub struct RecordCache {
    /// Stored unloads and deletions keep their entries.
    entries: BTreeMap<AdapterName, Entry>,
    num_changes: u64,
    stores_loads: bool,
}

impl RecordCache {
    pub fn new(stores_loads: bool) -> Self {
        Self { entries: BTreeMap::new(), num_changes: 0, stores_loads }
    }

    pub fn num_changes(&self) -> u64 {
        self.num_changes
    }

    pub fn get(&self, name: &AdapterName) -> Option<&Arc<AdapterRecord>> {
        self.entries.get(name).map(|entry| &entry.record)
    }

    /// Returns the records of all loaded names, the operator's first.
    pub fn loaded(&self) -> impl Iterator<Item = &Arc<AdapterRecord>> {
        self.entries.values().map(|entry| &entry.record).filter(|record| record.is_loaded())
    }

    /// Returns the records of one tenant's loaded names.
    pub fn loaded_of(&self, tenant: TenantId) -> impl Iterator<Item = &Arc<AdapterRecord>> {
        self.entries
            .range(AdapterName::new(tenant, "")..)
            .take_while(move |(name, _)| name.tenant == tenant)
            .map(|(_, entry)| &entry.record)
            .filter(|record| record.is_loaded())
    }

    /// Takes in a record. `changes_seen` is [`Self::num_changes`] from before it was read.
    pub fn update(&mut self, record: &Arc<AdapterRecord>, changes_seen: u64) -> CacheUpdate {
        if let Some(entry) = self.entries.get_mut(&record.name) {
            let cached = &mut entry.record;
            // The default registry does not know of loads, so a deletion there does not undo one.
            let is_stored_deletion = record.is_stored() && !record.is_loaded();
            if is_stored_deletion && !cached.is_stored() && !self.stores_loads {
                if cached.deleted_through < record.latest_version() {
                    Arc::make_mut(cached).deleted_through = record.latest_version();
                }
                return CacheUpdate::Accepted;
            }
            let adds_fingerprint = cached.sha256.is_none() && record.sha256.is_some();
            if cached.has_same_files(record) && !adds_fingerprint {
                return CacheUpdate::Accepted;
            }
            if entry.changed_at > changes_seen {
                return CacheUpdate::Stale;
            }
        }
        let needs_entry =
            record.is_stored() || record.is_loaded() || record.deleted_through.is_some();
        let old = if needs_entry {
            self.num_changes += 1;
            let entry = Entry { record: record.clone(), changed_at: self.num_changes };
            self.entries.insert(record.name.clone(), entry)
        } else {
            self.entries.remove(&record.name)
        };
        match old {
            Some(old) if !old.record.has_same_files(record) => CacheUpdate::Replaced(old.record),
            _ => CacheUpdate::Accepted,
        }
    }
}
