//! Uploaded names: new versions, rollbacks and removals.

use super::names::damaged;
use super::{AdapterResolver, ResolvedAdapter, check_id};
use lorabay_registry::{
    AdapterName, AdapterRecord, IncomingUpload, StoredRecord, UploadedVersion, VersionHistory,
};
use lorabay_scheduler::{AdapterSpec, AdapterStatus, DownloadQueue};
use lorabay_types::proto::download_request::Origin;
use lorabay_types::proto::{AdapterSource, Fingerprint};
use lorabay_types::{Error, ErrorKind, Result, TenantId, require, unix_time};
use std::collections::HashSet;
use tracing::info;

impl AdapterResolver {
    /// What it returns goes to [`Self::finish_upload`].
    pub async fn begin_upload(&self, name: AdapterName) -> Result<IncomingUpload> {
        check_id(&name.text)?;
        require!(!name.text.contains('@'), "an upload's name cannot have an @");
        self.record(&name).await?;
        self.uploads.receive(name.clone(), self.room(&name)).await
    }

    /// Makes it the current version if it has arrived and can be served, and removes it otherwise.
    pub async fn finish_upload(
        &self,
        mut files: IncomingUpload,
        arrival: Result<()>,
    ) -> Result<UploadedVersion> {
        let name = files.name.clone();
        let mut version =
            UploadedVersion { id: files.id, size: files.size(), ..UploadedVersion::default() };
        let mut spec = self.spec_of_version(&name, &version, true);
        if let Origin::Adapter(source) = &mut spec.origin {
            source.is_stored = false;
            source.skipped_files = std::mem::take(&mut files.skipped_files);
        }
        let checked = async {
            arrival?;
            // Other uploads may have ended meanwhile.
            files.finish(self.room(&name)).await?;
            self.driver.acquire(spec.clone()).await.map_err(|error| match error.kind {
                ErrorKind::AdapterNotFound | ErrorKind::HalfWritten => {
                    ErrorKind::AdapterUnusable.error(error)
                }
                _ => error,
            })
        };
        let lease = match checked.await {
            Ok(lease) => lease,
            Err(error) => {
                self.driver.invalidate(spec);
                files.discard().await;
                return Err(error);
            }
        };
        version.digest = lease.digest.to_string();
        version.sha256 = lease.info.fingerprint.clone().unwrap_or_default().sha256;
        version.created = unix_time().as_secs();
        let push = |stored: &StoredRecord| {
            let latest = stored.record().and_then(AdapterRecord::latest_version).unwrap_or(0);
            let mut history =
                history(&name, stored)?.cloned().unwrap_or(VersionHistory::starting_after(latest));
            history.push(version.clone(), self.uploads.limits.max_versions);
            Ok(AdapterRecord::uploaded(&name, history))
        };
        let committed = async {
            files.mark_permanent().await?;
            self.revise(&name, push).await
        };
        let (old, new) = match committed.await {
            Ok(revised) => revised,
            Err(error) => {
                self.driver.invalidate(spec);
                // Otherwise the files stay, as a record may list them.
                if self.surely_lacks(&name, version.id).await {
                    files.discard().await;
                }
                return Err(error);
            }
        };
        drop(files);
        self.discard_dropped(&old, &new).await;
        version.version = new.history.as_ref().map_or(0, |history| history.current);
        info!(tenant = name.tenant.0, "Stored version {} of {:?}", version.version, name.text);
        Ok(version)
    }

    pub async fn versions(&self, name: &AdapterName) -> Result<VersionHistory> {
        check_id(&name.text)?;
        uploaded(name, &self.current(name).await)
    }

    /// Fills in the version number of each uploaded adapter, which only its name's record has.
    pub fn fill_version_numbers(&self, adapters: &mut [AdapterStatus]) {
        let table = self.table();
        for adapter in adapters {
            let Some(upload_id) = adapter.upload_id else { continue };
            let record = table.get(&AdapterName::new(TenantId(adapter.tenant), &adapter.id));
            let histories = record.iter().flat_map(|record| &record.history);
            let mut versions = histories.flat_map(|history| &history.versions);
            adapter.version = versions.rfind(|each| each.id == upload_id).map(|each| each.version);
        }
    }

    /// Only once it has been read.
    pub async fn activate(&self, name: &AdapterName, number: u32) -> Result<VersionHistory> {
        let history = self.versions(name).await?;
        let version = history.get(number).map_err(|error| error.about_adapter(&name.text))?.clone();
        let _read = self
            .lease_version(name.tenant, &AdapterRecord::uploaded(name, history), &version)
            .await?;
        let history = self.edit(name, |history| history.activate(number)).await?;
        if self.is_pinned(name) {
            self.pin(&name.text).await;
        }
        info!(tenant = name.tenant.0, "Activated version {number} of {:?}", name.text);
        Ok(history)
    }

    /// One version, or the name with all of them.
    pub async fn delete(&self, name: &AdapterName, number: Option<u32>) -> Result<()> {
        match number {
            Some(number) => self.edit(name, |history| history.remove(number)).await.map(drop),
            None => self.remove(name, |_| Ok(())).await,
        }
    }

    /// Removes what a crash has left of uploads, and puts the registry's files in order.
    pub async fn sweep(&self) {
        self.registry.maintain().await;
        let mut listed = HashSet::new();
        for record in self.table().records_from(TenantId::OPERATOR) {
            let versions = record.history.iter().flat_map(|history| &history.versions);
            listed.extend(versions.map(|each| self.uploads.path(&record.name, each.id)));
        }
        self.uploads.sweep(listed).await;
    }

    pub(super) async fn lease_version(
        &self,
        caller: TenantId,
        record: &AdapterRecord,
        version: &UploadedVersion,
    ) -> Result<ResolvedAdapter> {
        let is_current = record.history.as_ref().is_some_and(|all| all.current == version.version);
        let folder = self.uploads.version_dir(&record.name, version.id);
        let spec = self.spec_of_version(&record.name, version, is_current);
        let mut lease = self.driver.acquire_for(caller, spec).await?;
        lease.source = "upload".into();
        Ok(ResolvedAdapter { lease, versions: vec![Some(version.version)], _folders: vec![folder] })
    }

    pub(super) fn spec_of_version(
        &self,
        name: &AdapterName,
        version: &UploadedVersion,
        is_current: bool,
    ) -> AdapterSpec {
        let adapter = AdapterSource {
            id: self.uploads.path(name, version.id).to_string_lossy().into(),
            source: Some("local".into()),
            is_unconfined: true,
            is_stored: true,
            ..AdapterSource::default()
        };
        AdapterSpec {
            tenant: name.tenant,
            id: name.text.clone(),
            origin: Origin::Adapter(adapter),
            download_queue: DownloadQueue::Uploads,
            version: version.id,
            fingerprint: Some(Fingerprint { sha256: version.sha256.clone(), commit: None }),
            pinned: is_current && self.is_pinned(name),
        }
    }

    pub(super) async fn discard_dropped(&self, old: &StoredRecord, new: &AdapterRecord) {
        let Some(old) = old.record().and_then(|old| old.history.as_ref()) else { return };
        let kept = new.history.iter().flat_map(|history| &history.versions);
        let kept = HashSet::<u64>::from_iter(kept.map(|version| version.id));
        for UploadedVersion { id, .. } in &old.versions {
            if !kept.contains(id) {
                self.uploads.version_dir(&new.name, *id).discard().await;
            }
        }
    }

    async fn edit(
        &self,
        name: &AdapterName,
        edit: impl Fn(&mut VersionHistory) -> Result<()>,
    ) -> Result<VersionHistory> {
        check_id(&name.text)?;
        let edited = |stored: &StoredRecord| {
            let mut history = uploaded(name, stored)?;
            edit(&mut history).map_err(|error| about(name, error))?;
            Ok(AdapterRecord::uploaded(name, history))
        };
        let (old, new) = self.revise(name, edited).await?;
        self.discard_dropped(&old, &new).await;
        Ok(new.history.clone().unwrap_or_default())
    }

    /// The bytes that its tenant's quota leaves, once the name has made room for a new version.
    fn room(&self, name: &AdapterName) -> u64 {
        let quota = self.tenants.get(name.tenant).and_then(|tenant| tenant.max_stored_size);
        let Some(quota) = quota else { return u64::MAX };
        let size = |record: &AdapterRecord| {
            let mut history = record.history.clone().unwrap_or_default();
            if record.name == *name {
                history.make_room(self.uploads.limits.max_versions);
            }
            history.size()
        };
        quota.saturating_sub(self.table().records_of(name.tenant).map(|record| size(record)).sum())
    }
}

fn history<'a>(name: &AdapterName, stored: &'a StoredRecord) -> Result<Option<&'a VersionHistory>> {
    match stored {
        StoredRecord::Damaged(reason) => Err(damaged(name, reason)),
        StoredRecord::Unreadable(reason) => Err(ErrorKind::Unavailable.error(reason)),
        _ => Ok(stored.record().and_then(|record| record.history.as_ref())),
    }
}

fn uploaded(name: &AdapterName, stored: &StoredRecord) -> Result<VersionHistory> {
    let none = || {
        about(name, ErrorKind::AdapterNotFound.error("nothing has been uploaded under that name"))
    };
    history(name, stored)?.cloned().ok_or_else(none)
}

fn about(name: &AdapterName, error: Error) -> Error {
    error.with_message(format!("Adapter '{}': {error}", name.text))
}
