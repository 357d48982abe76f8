//! Adds, lists and removes the versions of an uploaded name.

use crate::history::{UploadedVersion, VersionHistory};
use crate::lookup::damaged_record_error;
use crate::record::{AdapterName, AdapterRecord};
use crate::registry::{Change, Registry};
use crate::store::StoredRecord;
use crate::uploads::{IncomingUpload, VersionDir};
use lorabay_types::{ErrorKind, Result, Viewer, require};
use std::collections::HashSet;
use std::sync::Arc;

impl Registry {
    /// Creates the directory for a new version. `quota` is the tenant's `max_stored_size`.
    pub async fn begin_upload(
        &self,
        name: AdapterName,
        is_staged: bool,
        quota: Option<u64>,
    ) -> Result<IncomingUpload> {
        require!(!name.text.contains('@'), "an upload's name cannot have an @");
        // A bad record would refuse the commit, so fail before any file is sent.
        let record = self.get_record(&name).await?;
        check_can_stage(is_staged, record.as_deref())?;
        let remaining_quota = self.remaining_quota(&name, is_staged, quota);
        let mut upload = self.uploads.receive(name, remaining_quota).await?;
        upload.is_staged = is_staged;
        Ok(upload)
    }

    /// Checks a fully received upload against the quota again, since other uploads may have ended
    /// meanwhile, and syncs its files to disk.
    pub async fn sync_upload(&self, upload: &mut IncomingUpload, quota: Option<u64>) -> Result<()> {
        upload.finish(self.remaining_quota(&upload.name, upload.is_staged, quota)).await
    }

    /// Adds a synced upload to the name's versions, and returns its number.
    pub async fn commit_upload(
        &self,
        upload: IncomingUpload,
        version: &UploadedVersion,
    ) -> Result<u32> {
        let name = upload.name.clone();
        let add_version = |stored: &StoredRecord| {
            check_can_stage(version.is_staged, stored.record())?;
            let latest = stored.record().and_then(AdapterRecord::latest_version).unwrap_or(0);
            let history = history_of(&name, stored)?.cloned();
            let mut history = history.unwrap_or(VersionHistory::starting_after(latest));
            history.push(version.clone(), self.uploads.limits.max_versions);
            Ok(AdapterRecord::uploaded(&name, stored.record(), history))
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
        Ok(change.new.history.as_ref().map_or(0, |history| history.latest))
    }

    pub async fn versions(&self, name: &AdapterName) -> Result<VersionHistory> {
        require_history(name, &self.get(name).await)
    }

    /// Returns the cached records of the uploaded names that `viewer` may see.
    pub fn uploaded_names(&self, viewer: Viewer) -> Vec<Arc<AdapterRecord>> {
        let cache = self.cache();
        let is_upload = |record: &&Arc<AdapterRecord>| record.history.is_some();
        match viewer {
            Viewer::Admin => cache.loaded().filter(is_upload).cloned().collect(),
            Viewer::Tenant(tenant) => cache.loaded_of(tenant).filter(is_upload).cloned().collect(),
        }
    }

    /// Applies `edit` to an uploaded name's history, as [`Self::update`] does to a record.
    pub async fn update_versions(
        &self,
        name: &AdapterName,
        edit: impl Fn(&mut VersionHistory) -> Result<()>,
    ) -> Result<VersionHistory> {
        let edit_record = |stored: &StoredRecord| {
            let mut history = require_history(name, stored)?;
            edit(&mut history).map_err(|error| name.annotate(error))?;
            Ok(AdapterRecord::uploaded(name, stored.record(), history))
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
    fn remaining_quota(&self, name: &AdapterName, is_staged: bool, quota: Option<u64>) -> u64 {
        let Some(quota) = quota else { return u64::MAX };
        let mut stored_bytes = 0;
        for record in self.cache().loaded_of(name.tenant) {
            let mut history = record.history.clone().unwrap_or_default();
            if record.name == *name {
                let empty = UploadedVersion { is_staged, ..UploadedVersion::default() };
                history.push(empty, self.uploads.limits.max_versions);
            }
            stored_bytes += history.size();
        }
        quota.saturating_sub(stored_bytes)
    }
}

/// Refuses to stage under a name that is loaded from a path. A record has a path or versions, so
/// the name would lose the adapter that serves it.
fn check_can_stage(is_staged: bool, record: Option<&AdapterRecord>) -> Result<()> {
    require!(
        !is_staged || record.is_none_or(|record| record.path.is_none()),
        "The name is loaded from a path, and a version can be staged only beside uploads; upload \
         the files that it serves now first"
    );
    Ok(())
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
    let history = history_of(name, stored)?.filter(|history| !history.versions.is_empty());
    history.cloned().ok_or_else(|| {
        name.annotate(ErrorKind::AdapterNotFound.error("nothing has been uploaded under that name"))
    })
}
