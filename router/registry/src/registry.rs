//! Reads and updates records, and keeps this replica's cache in step with the store.

use crate::cache::{CacheUpdate, RecordCache, UP_TO_DATE};
use crate::config::RegistryConfig;
use crate::documents::Documents;
use crate::recent_reads::RecentReads;
use crate::record::{AdapterName, AdapterRecord, Persistence};
use crate::store::{Store, StoredRecord};
use crate::uploads::Uploads;
use crate::usage::UsageLog;
use futures_util::FutureExt;
use lorabay_types::proto::Fingerprint;
use lorabay_types::{Error, ErrorKind, Result};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use tracing::warn;

/// A scan yields to the serving thread's other tasks after caching this many records.
const RECORDS_PER_YIELD: usize = 256;

/// Is called with the old and the new record whenever a name comes to mean other files, whichever
/// replica has changed it.
pub type ChangeListener = Box<dyn Fn(&AdapterRecord, &AdapterRecord) + Send + Sync>;

pub struct Registry {
    pub(crate) store: Arc<dyn Store>,
    stores_loads: bool,
    pub(crate) uploads: Uploads,
    recent_reads: RecentReads,
    cache: Mutex<RecordCache>,
    last_scan: tokio::sync::Mutex<Scan>,
    has_scan_failed: AtomicBool,
    on_change: ChangeListener,
}

/// The last time that all records were read.
#[derive(Default)]
struct Scan {
    began_at: Option<Instant>,
    etag: Option<String>,
}

impl Registry {
    pub fn new(
        store: Arc<dyn Store>,
        config: &RegistryConfig,
        uploads: Uploads,
        on_change: ChangeListener,
    ) -> Self {
        Self {
            recent_reads: RecentReads::new(store.max_staleness()),
            store,
            stores_loads: config.stores_loads,
            uploads,
            cache: Mutex::new(RecordCache::new(config.stores_loads)),
            last_scan: Default::default(),
            has_scan_failed: false.into(),
            on_change,
        }
    }

    /// Adds a name that a flag or a catalog gives. Call this before the first read, since a stored
    /// record of the same name overrides it.
    pub fn add_from_flag(&self, name: &str, path: &str) {
        self.update_cache(&AdapterRecord::from_flag(name, path).into(), UP_TO_DATE);
    }

    /// Returns whether loads and unloads are stored, as well as uploads.
    pub fn stores_loads(&self) -> bool {
        self.stores_loads
    }

    /// Returns whether the store has answered lately.
    pub fn is_up(&self) -> bool {
        !self.has_scan_failed.load(Relaxed) && self.store.outage().now_or_never().is_none()
    }

    pub fn documents(&self) -> Documents {
        Documents { store: self.store.clone() }
    }

    /// Opens a log of usage. A process needs only one.
    pub fn usage_log(&self) -> UsageLog {
        UsageLog::new(self.store.clone())
    }

    /// Reads a name's record. While the store is down, this returns the cached one.
    pub async fn get(&self, name: &AdapterName) -> StoredRecord {
        let read = self.recent_reads.get_or_read(name, self.refresh(name));
        let in_store = unless_down(&*self.store, read).await;
        self.effective_record(name, &in_store)
    }

    /// Returns a name's record as this replica last saw it, without any I/O.
    pub fn cached(&self, name: &AdapterName) -> Option<Arc<AdapterRecord>> {
        self.cache().get(name).cloned()
    }

    /// Returns the cached records of all tenants' loaded names, the operator's first.
    pub fn cached_records(&self) -> Vec<Arc<AdapterRecord>> {
        self.cache().loaded().cloned().collect()
    }

    /// Returns whether the cache still has this revision of the name.
    pub fn is_current(&self, record: &AdapterRecord) -> bool {
        self.cache().get(&record.name).is_some_and(|cached| cached.revision == record.revision)
    }

    /// Returns a number that grows whenever a record enters the cache.
    pub fn num_changes(&self) -> u64 {
        self.cache().num_changes()
    }

    /// Replaces a name's record by what `change` makes of it, and deletes the files of any version
    /// that it drops. `change` runs again if another writer gets in between.
    pub async fn update(
        &self,
        name: &AdapterName,
        change: impl Fn(&StoredRecord) -> Result<AdapterRecord>,
    ) -> Result<Arc<AdapterRecord>> {
        loop {
            let in_store = self.refresh(name).await;
            let old = self.effective_record(name, &in_store);
            if let StoredRecord::Unreadable(reason) = &old {
                return Err(ErrorKind::Unavailable.error(reason));
            }
            // While the store is down, the cache may lack a name that another replica has stored.
            let mut new = change(&old).map_err(|error| match &in_store {
                Err(failure) if self.stores_loads => failure.clone(),
                _ => error,
            })?;
            if new.history.is_none() {
                // A damaged record's version numbers are known from its last good read.
                let cached = self.cached(name);
                let last_good = old.record().or(cached.as_deref());
                new.deleted_through = last_good.and_then(AdapterRecord::latest_version);
            }
            if !self.must_store(&old, &new) {
                new.persistence = Persistence::Memory;
                let new = Arc::new(new);
                self.update_cache(&new, UP_TO_DATE);
                return Ok(new);
            }
            let new = Arc::new(new);
            let swapped = self.compare_and_swap(in_store?, &new).await;
            if swapped.inspect_err(|_| self.doubt_dropped_versions(&old, &new))? {
                // This comes first, since a crash before it would leave the files for ever.
                self.discard_dropped_versions(&old, &new).await;
                self.outlast_recent_reads().await;
                return Ok(new);
            }
        }
    }

    /// Binds a record that has no fingerprint to the files that were just read for it. Returns
    /// false if another replica has bound it to other files first.
    pub async fn set_fingerprint(
        &self,
        record: &Arc<AdapterRecord>,
        fingerprint: Option<Fingerprint>,
    ) -> bool {
        let name = &record.name;
        let bound = Arc::new(record.with_fingerprint(fingerprint));
        if self.cached(name).is_some_and(|cached| cached.has_same_files(&bound)) {
            self.update_cache(&bound, UP_TO_DATE);
        }
        let expected = StoredRecord::Record(record.clone());
        if bound.is_stored()
            && let Err(error) =
                unless_down(&*self.store, self.compare_and_swap(expected, &bound)).await
        {
            warn!("The files of adapter {:?} are known to this replica only: {error}", name.text);
        }
        self.cached(name)
            .is_none_or(|cached| cached.revision != bound.revision || cached.has_same_files(&bound))
    }

    /// Reads all records into the cache. Callers that arrive during a scan share the next one.
    pub async fn refresh_all(&self) -> Result<()> {
        let arrived_at = Instant::now();
        let mut last_scan = self.last_scan.lock().await;
        if last_scan.began_at > Some(arrived_at) {
            return Ok(());
        }
        let began_at = Instant::now();
        let changes_seen = self.num_changes();
        self.recent_reads.prune();
        let listing = self.store.list(last_scan.etag.clone()).await;
        self.has_scan_failed.store(listing.is_err(), Relaxed);
        if let Some(listing) = listing.map_err(store_failed)? {
            for (index, record) in listing.records.iter().enumerate() {
                self.update_cache(record, changes_seen);
                if index % RECORDS_PER_YIELD == 0 {
                    tokio::task::yield_now().await;
                }
            }
            last_scan.etag = listing.etag;
        }
        last_scan.began_at = Some(began_at);
        Ok(())
    }

    /// Waits until no replica reuses a read from before a change.
    async fn outlast_recent_reads(&self) {
        let max_staleness = self.store.max_staleness();
        if !max_staleness.is_zero() {
            tokio::time::sleep(max_staleness).await;
        }
    }

    pub(crate) fn cache(&self) -> MutexGuard<'_, RecordCache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads a name's record from the store into the cache. A read that has raced with a change
    /// of the cache is repeated, as it is unknown which of the two is newer.
    pub(crate) async fn refresh(&self, name: &AdapterName) -> Result<StoredRecord> {
        loop {
            let changes_seen = self.num_changes();
            match self.store.get(name).await.map_err(store_failed)? {
                StoredRecord::Record(record) if !self.update_cache(&record, changes_seen) => {}
                stored => return Ok(stored),
            }
        }
    }

    /// Returns what a name means after a read. Unless the stored record is bad, that is the
    /// cache's entry, since the cache also has the names that are not stored.
    fn effective_record(
        &self,
        name: &AdapterName,
        in_store: &Result<StoredRecord>,
    ) -> StoredRecord {
        match in_store {
            Ok(bad @ (StoredRecord::Damaged(_) | StoredRecord::Unreadable(_))) => bad.clone(),
            _ => self.cached(name).map_or(StoredRecord::Missing, StoredRecord::Record),
        }
    }

    /// Decides whether a change goes to the store, or only to the cache. The default registry
    /// stores uploads, and whatever replaces a name that it holds.
    fn must_store(&self, old: &StoredRecord, new: &AdapterRecord) -> bool {
        let replaces_stored = match old {
            StoredRecord::Missing => false,
            StoredRecord::Record(old) => old.is_stored() && old.is_loaded(),
            StoredRecord::Damaged(_) | StoredRecord::Unreadable(_) => true,
        };
        self.stores_loads() || new.history.is_some() || replaces_stored
    }

    /// Tries one write. Whether it wins or not, the cache then has the stored record.
    async fn compare_and_swap(
        &self,
        expected: StoredRecord,
        new: &Arc<AdapterRecord>,
    ) -> Result<bool> {
        let changes_seen = self.num_changes();
        let is_written =
            self.store.compare_and_swap(expected, new.clone()).await.map_err(store_failed)?;
        if !(is_written && self.update_cache(new, changes_seen)) {
            // If this read fails, the next request repeats it.
            _ = self.refresh(&new.name).await;
        }
        Ok(is_written)
    }

    /// Caches a record and tells the listener. Returns false if the record may be stale.
    fn update_cache(&self, record: &Arc<AdapterRecord>, changes_seen: u64) -> bool {
        let update = self.cache().update(record, changes_seen);
        if let CacheUpdate::Replaced(old) = &update {
            (self.on_change)(old, record);
        }
        !matches!(update, CacheUpdate::Stale)
    }
}

/// Runs a call for a request, but gives up as soon as the store is known to be down.
pub(crate) async fn unless_down<T>(
    store: &dyn Store,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        () = store.outage() => Err(store_failed(anyhow::anyhow!("it is down"))),
        result = call => result,
    }
}

pub(crate) fn store_failed(error: anyhow::Error) -> Error {
    ErrorKind::Unavailable.error(format!("the adapter registry failed: {error:#}"))
}
