//! Decides when a version's files go. The store then removes them once no replica holds them.

use crate::record::{AdapterName, AdapterRecord};
use crate::registry::Registry;
use crate::store::{Guard, StoredRecord, VersionKey};
use std::collections::HashSet;
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;

const CLEANUP_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps a version's files on every replica, even if the version is deleted.
#[derive(Clone)]
pub struct VersionHold {
    _guard: Option<Guard>,
}

/// A version that a failed write has added or dropped. That write may still have taken effect.
pub(crate) struct DoubtfulVersion {
    pub name: AdapterName,
    pub id: u64,
    /// If so, only a record that can be read proves that it has been deleted.
    pub was_acknowledged: bool,
}

impl Registry {
    /// Holds a version, if the store works. If the version is being removed, this reads the name
    /// again, so that [`Self::is_current`] fails for the record that listed it.
    pub async fn hold_version(&self, name: &AdapterName, version_id: u64) -> VersionHold {
        let held = self.store.hold_version(&VersionKey::new(name, version_id)).await;
        if let Ok(None) = held {
            self.get(name).await;
        }
        VersionHold { _guard: held.ok().flatten() }
    }

    /// Removes what a crash has left of uploads, and from then on the files that have become
    /// unused. It never returns.
    pub async fn clean_up(&self) {
        let records = self.cached_records();
        let listed = records.iter().flat_map(|record| {
            record.versions().iter().map(|version| VersionKey::new(&record.name, version.id))
        });
        let listed = HashSet::from_iter(listed);
        drop(records);
        self.store.sweep(listed).await;
        loop {
            self.store.collect_garbage().await;
            tokio::time::sleep(CLEANUP_INTERVAL).await;
            let doubtful = std::mem::take(&mut *self.doubtful_versions());
            for version in doubtful {
                self.discard_if_unlisted(version).await;
            }
        }
    }

    pub(crate) async fn discard_dropped_versions(&self, old: &StoredRecord, new: &AdapterRecord) {
        for version in dropped_versions(old, new) {
            self.discard(version).await;
        }
    }

    /// Notes that replacing `old` by `new` has failed, and may yet have dropped versions.
    pub(crate) fn doubt_dropped_versions(&self, old: &StoredRecord, new: &AdapterRecord) {
        self.doubtful_versions().extend(dropped_versions(old, new));
    }

    /// Discards a version if it is certainly in no record. While the store cannot tell, it is
    /// kept for a later try.
    pub(crate) async fn discard_if_unlisted(&self, version: DoubtfulVersion) {
        let is_settled = self.is_up() && !self.store.has_pending_writes();
        let stored = if is_settled { self.refresh(&version.name).await.ok() } else { None };
        let Some(stored) = stored else { return self.doubtful_versions().push(version) };
        let must_stay = match stored.record() {
            Some(record) => record.versions().iter().any(|listed| listed.id == version.id),
            None => version.was_acknowledged,
        };
        if !must_stay {
            self.discard(version).await;
        }
    }

    async fn discard(&self, version: DoubtfulVersion) {
        if self.store.discard_version(&VersionKey::new(&version.name, version.id)).await.is_err() {
            self.doubtful_versions().push(version);
        }
    }

    fn doubtful_versions(&self) -> MutexGuard<'_, Vec<DoubtfulVersion>> {
        self.uploads.doubtful_versions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn dropped_versions(old: &StoredRecord, new: &AdapterRecord) -> Vec<DoubtfulVersion> {
    let kept_ids: HashSet<u64> = new.versions().iter().map(|version| version.id).collect();
    let old_ids = old.record().into_iter().flat_map(AdapterRecord::versions).map(|old| old.id);
    let dropped_ids = old_ids.filter(|id| !kept_ids.contains(id));
    dropped_ids
        .map(|id| DoubtfulVersion { name: new.name.clone(), id, was_acknowledged: true })
        .collect()
}
