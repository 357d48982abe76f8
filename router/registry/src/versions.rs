//! Adds, lists and removes the versions of an uploaded name.

use crate::history::{UploadedVersion, VersionHistory};
use crate::lookup::damaged_record_error;
use crate::record::{AdapterName, AdapterRecord};
use crate::registry::Registry;
use crate::store::StoredRecord;
use crate::uploads::{DoubtfulVersion, IncomingUpload};
use lorabay_types::{ErrorKind, Result, Viewer, require};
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
        let remaining_quota = self.remaining_quota(&name, is_staged, quota).await?;
        let mut upload = self.uploads.receive(&*self.store, name, remaining_quota).await?;
        upload.is_staged = is_staged;
        Ok(upload)
    }

    /// Adds a finished upload to the name's versions, and returns its number. It checks the quota
    /// again, since other uploads may have ended meanwhile.
    pub async fn commit_upload(
        &self,
        mut upload: IncomingUpload,
        version: &UploadedVersion,
        quota: Option<u64>,
    ) -> Result<u32> {
        let tenant = upload.name.tenant;
        let prepare = async {
            if let Some(quota) = quota {
                self.reserve_quota(&upload, quota).await?;
            }
            upload.prepare_commit().await
        };
        let committed = match prepare.await {
            Ok(()) => self.add_version(upload, version).await,
            Err(error) => {
                upload.discard().await;
                Err(error)
            }
        };
        if quota.is_some() {
            self.release_quota(tenant, version.id).await;
        }
        committed
    }

    pub async fn versions(&self, name: &AdapterName) -> Result<VersionHistory> {
        let stored = self.get(name).await;
        if matches!(stored, StoredRecord::Missing) {
            self.check_knows_all_names(&name.text)?;
        }
        require_history(name, &stored)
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

    /// Lists a prepared upload in its name's record.
    async fn add_version(&self, upload: IncomingUpload, version: &UploadedVersion) -> Result<u32> {
        let name = upload.name.clone();
        let add_version = |stored: &StoredRecord| {
            check_can_stage(version.is_staged, stored.record())?;
            let latest = stored.record().and_then(AdapterRecord::latest_version).unwrap_or(0);
            let history = history_of(&name, stored)?.cloned();
            let mut history = history.unwrap_or(VersionHistory::starting_after(latest));
            history.push(version.clone(), self.uploads.limits.max_versions);
            Ok(AdapterRecord::uploaded(&name, stored.record(), history))
        };
        let record = match self.update(&name, add_version).await {
            Ok(record) => record,
            Err(error) => {
                drop(upload);
                let doubtful = DoubtfulVersion { name, id: version.id, was_acknowledged: false };
                self.discard_if_unlisted(doubtful).await;
                return Err(error);
            }
        };
        upload.confirm_commit().await?;
        Ok(record.history.as_ref().map_or(0, |history| history.latest))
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
