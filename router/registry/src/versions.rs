//! Adds, lists and removes the versions of an uploaded name.

use crate::history::{UploadedVersion, VersionHistory};
use crate::lookup::damaged_record_error;
use crate::record::{AdapterName, AdapterRecord};
use crate::registry::{Change, Registry};
use crate::store::StoredRecord;
use crate::uploads::{IncomingUpload, VersionDir};
use lorabay_types::{Error, ErrorKind, Result, require};
use std::collections::HashSet;
use std::sync::Arc;

impl Registry {
    /// Creates the directory for a new version. `quota` is the tenant's `max_stored_size`.
    pub async fn begin_upload(
        &self,
        name: AdapterName,
        quota: Option<u64>,
    ) -> Result<IncomingUpload> {
        require!(!name.text.contains('@'), "an upload's name cannot have an @");
        // A bad record would refuse the commit, so fail before any file is sent.
        self.get_record(&name).await?;
        let remaining_quota = self.remaining_quota(&name, quota);
        self.uploads.receive(name, remaining_quota).await
    }

    /// Checks a fully received upload against the quota again, since other uploads may have ended
    /// meanwhile, and syncs its files to disk.
    pub async fn sync_upload(&self, upload: &mut IncomingUpload, quota: Option<u64>) -> Result<()> {
        upload.finish(self.remaining_quota(&upload.name, quota)).await
    }

    /// Makes a synced upload the name's current version, and returns its number.
    pub async fn commit_upload(
        &self,
        upload: IncomingUpload,
        version: &UploadedVersion,
    ) -> Result<u32> {
        let name = upload.name.clone();
        let add_version = |stored: &StoredRecord| {
            let latest = stored.record().and_then(AdapterRecord::latest_version).unwrap_or(0);
            let history = history_of(&name, stored)?.cloned();
            let mut history = history.unwrap_or(VersionHistory::starting_after(latest));
            history.push(version.clone(), self.uploads.limits.max_versions);
            Ok(AdapterRecord::uploaded(&name, history))
        };
        let commit = async {
            upload.mark_permanent().await?;
            self.update_record(&name, add_version).await
        };
        let change = match commit.await {
            Ok(change) => change,
            Err(error) => {
                // The files must stay if a record may list them.
                if self.is_version_unlisted(&name, version.id).await {
                    upload.discard().await;
                }
                return Err(error);
            }
        };
        // From here on, its bytes count as stored and not as an open upload's.
        drop(upload);
        self.discard_dropped_versions(&change).await;
        Ok(change.new.history.as_ref().map_or(0, |history| history.current))
    }

    pub async fn versions(&self, name: &AdapterName) -> Result<VersionHistory> {
        require_history(name, &self.get(name).await)
    }

    /// Applies `edit` to an uploaded name's history, as [`Self::update`] does to a record.
    pub async fn update_versions(
        &self,
        name: &AdapterName,
        edit: impl Fn(&mut VersionHistory) -> Result<()>,
    ) -> Result<VersionHistory> {
        let edit_record = |stored: &StoredRecord| {
            let mut history = require_history(name, stored)?;
            edit(&mut history).map_err(|error| with_adapter_name(name, error))?;
            Ok(AdapterRecord::uploaded(name, history))
        };
        let record = self.update(name, edit_record).await?;
        Ok(record.history.clone().unwrap_or_default())
    }

    /// Returns a handle that keeps a version's files on disk, even if the version is deleted.
    pub fn version_dir(&self, name: &AdapterName, version_id: u64) -> Arc<VersionDir> {
        self.uploads.version_dir(name, version_id)
    }

    pub(crate) async fn discard_dropped_versions(&self, Change { old, new }: &Change) {
        let Some(old) = old.record() else { return };
        let kept_ids: HashSet<u64> = new.versions().iter().map(|version| version.id).collect();
        for version in old.versions() {
            if !kept_ids.contains(&version.id) {
                self.version_dir(&new.name, version.id).discard().await;
            }
        }
    }

    /// Returns the bytes that a tenant may still store, once `name` has made room for a version.
    fn remaining_quota(&self, name: &AdapterName, quota: Option<u64>) -> u64 {
        let Some(quota) = quota else { return u64::MAX };
        let mut stored_bytes = 0;
        for record in self.cache().loaded_of(name.tenant) {
            let mut history = record.history.clone().unwrap_or_default();
            if record.name == *name {
                history.make_room(self.uploads.limits.max_versions);
            }
            stored_bytes += history.size();
        }
        quota.saturating_sub(stored_bytes)
    }
}

fn history_of<'a>(
    name: &AdapterName,
    stored: &'a StoredRecord,
) -> Result<Option<&'a VersionHistory>> {
    match stored {
        StoredRecord::Missing => Ok(None),
        StoredRecord::Record(record) => Ok(record.history.as_ref()),
        StoredRecord::Damaged(reason) => Err(damaged_record_error(name, reason)),
        StoredRecord::Unreadable(reason) => Err(ErrorKind::Unavailable.error(reason)),
    }
}

fn require_history(name: &AdapterName, stored: &StoredRecord) -> Result<VersionHistory> {
    history_of(name, stored)?.cloned().ok_or_else(|| {
        with_adapter_name(
            name,
            ErrorKind::AdapterNotFound.error("nothing has been uploaded under that name"),
        )
    })
}

fn with_adapter_name(name: &AdapterName, error: Error) -> Error {
    error.with_message(format!("Adapter '{}': {error}", name.text))
}
