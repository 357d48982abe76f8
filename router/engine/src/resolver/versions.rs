//! Uploads, activations and deletions. The registry stores them, and the resolver has the shard read
//! a version before it takes traffic.

use super::{AdapterResolver, ResolvedAdapter, check_id};
use crate::driver::Lease;
use crate::metrics::{RequestOutcome, VersionSummary};
use futures_util::future::try_join_all;
use futures_util::stream::BoxStream;
use lorabay_registry::{
    Activation, AdapterName, AdapterRecord, IncomingUpload, UploadedVersion, VersionFile,
    VersionHistory, VersionHold,
};
use lorabay_scheduler::{AdapterSpec, AdapterStatus};
use lorabay_types::proto::download_request::Origin;
use lorabay_types::{Error, ErrorKind, Priority, Result, TenantId, Viewer, unix_time};
use std::sync::Arc;
use tracing::info;

impl AdapterResolver {
    /// Starts an upload. The caller writes its files, and then calls [`Self::finish_upload`].
    pub async fn begin_upload(&self, name: AdapterName, is_staged: bool) -> Result<IncomingUpload> {
        check_id(&name.text)?;
        let quota = self.storage_quota(name.tenant);
        self.registry.begin_upload(name, is_staged, quota).await
    }

    /// Stores an upload as a version if it was `received` and can be served. Otherwise it removes
    /// the files.
    pub async fn finish_upload(
        &self,
        mut upload: IncomingUpload,
        received: Result<()>,
    ) -> Result<UploadedVersion> {
        let name = upload.name.clone();
        let mut version = UploadedVersion {
            id: upload.id,
            size: upload.size(),
            is_staged: upload.is_staged,
            ..UploadedVersion::default()
        };
        let mut spec = self.specs.for_version(&name, &version, !version.is_staged);
        if let Origin::Adapter(source) = &mut spec.origin {
            source.is_stored = false;
            source.skipped_files = std::mem::take(&mut upload.skipped_files);
        }
        let validated = match received {
            Ok(()) => self.validate_upload(&mut upload, spec.clone()).await,
            Err(error) => Err(error),
        };
        let lease = match validated {
            Ok(lease) => lease,
            Err(error) => {
                self.driver.invalidate(spec);
                upload.discard().await;
                return Err(error);
            }
        };
        version.digest = lease.digest.to_string();
        version.sha256 = lease.info.fingerprint.clone().unwrap_or_default().sha256;
        version.created = unix_time().as_secs();
        let committed =
            self.registry.commit_upload(upload, &version, self.storage_quota(name.tenant)).await;
        version.version = committed.inspect_err(|_| self.driver.invalidate(spec))?;
        let action = if version.is_staged { "Staged" } else { "Stored" };
        info!(tenant = name.tenant.0, "{action} version {} of {:?}", version.version, name.text);
        Ok(version)
    }

    pub async fn versions(&self, name: &AdapterName) -> Result<VersionHistory> {
        check_id(&name.text)?;
        self.registry.versions(name).await
    }

    /// Returns the uploaded names that `viewer` may see, as this replica last read them.
    pub fn uploaded_names(&self, viewer: Viewer) -> Vec<Arc<AdapterRecord>> {
        self.registry.uploaded_names(viewer)
    }

    pub fn version_summary(&self, name: &AdapterName, number: u32) -> VersionSummary {
        self.version_metrics.summary(name, number)
    }

    /// Returns a stored version, by default the current one, and the list of its files.
    pub async fn version_files(
        &self,
        name: &AdapterName,
        number: Option<u32>,
    ) -> Result<(UploadedVersion, Vec<VersionFile>)> {
        let history = self.versions(name).await?;
        let version = match number.or(history.current) {
            Some(number) => history.get(number),
            None => Err(history.only_staged_error(&name.text)),
        };
        let version = version.map_err(|error| error.about_adapter(&name.text))?;
        Ok((version.clone(), self.registry.version_files(name, version.id).await?))
    }

    /// Streams one of [`Self::version_files`].
    pub async fn read_version_file(
        &self,
        name: &AdapterName,
        version: &UploadedVersion,
        file: &VersionFile,
    ) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        self.registry.read_version_file(name, version.id, file).await
    }

    /// Fills in the version number of each uploaded adapter, which only its name's record has.
    pub fn fill_version_numbers(&self, adapters: &mut [AdapterStatus]) {
        for adapter in adapters {
            let Some(upload_id) = adapter.upload_id else { continue };
            let name = AdapterName::new(TenantId(adapter.tenant), &adapter.id);
            let Some(record) = self.registry.cached(&name) else { continue };
            let version = record.versions().iter().rfind(|version| version.id == upload_id);
            adapter.version = version.map(|version| version.version);
        }
    }

    /// Changes which versions take a name's traffic, once the shard has read them.
    pub async fn activate(
        &self,
        name: &AdapterName,
        activation: Activation,
    ) -> Result<VersionHistory> {
        let old = self.versions(name).await?;
        let mut new = old.clone();
        new.activate(&activation).map_err(|error| name.annotate(error))?;
        let serving = new.versions.iter().filter(|version| new.share_of(version.version) > 0.0);
        let _leases = try_join_all(serving.map(|version| {
            let is_current = old.current == Some(version.version);
            async move {
                let hold = self.registry.hold_version(name, version.id).await;
                self.lease_version(
                    name.tenant,
                    Priority::default(),
                    name,
                    version,
                    is_current,
                    hold,
                )
                .await
            }
        }))
        .await?;
        // It is applied again, since another change may have come in between.
        let history =
            self.registry.update_versions(name, |history| history.activate(&activation)).await?;
        if self.specs.is_pinned(name) {
            self.pin(&name.text).await;
        }
        let tenant = name.tenant.0;
        match (&history.split, history.current) {
            (Some(split), _) => {
                info!(tenant, "Split the traffic of {:?} as {:?}", name.text, split.shares())
            }
            (None, current) => {
                info!(tenant, "Activated version {} of {:?}", current.unwrap_or(0), name.text)
            }
        }
        Ok(history)
    }

    /// Deletes one version or, without a number, the name with all its versions.
    pub async fn delete(&self, name: &AdapterName, number: Option<u32>) -> Result<()> {
        let Some(number) = number else { return self.remove(name, |_| Ok(())).await };
        check_id(&name.text)?;
        self.registry.update_versions(name, |history| history.remove(number)).await?;
        Ok(())
    }

    /// Keeps removing the files of failed uploads and deleted versions.
    pub async fn clean_up(&self) {
        self.registry.clean_up().await;
    }

    pub(super) async fn lease_version(
        &self,
        caller: TenantId,
        priority: Priority,
        name: &AdapterName,
        version: &UploadedVersion,
        is_current: bool,
        hold: VersionHold,
    ) -> Result<ResolvedAdapter> {
        let spec = self.specs.for_version(name, version, is_current);
        let mut lease = self.driver.acquire_for(caller, priority, spec).await.map_err(|error| {
            error.with_message(format!("{error} (version {})", version.version))
        })?;
        lease.source = "upload".into();
        Ok(ResolvedAdapter {
            lease,
            versions: vec![Some(version.version)],
            version_holds: vec![hold],
            counters: None,
        })
    }

    /// Gives a request's adapter the metrics of its version. If the version could not be leased, the
    /// request ends here, and is counted as failed.
    pub(super) fn attach_counters(
        &self,
        name: &AdapterName,
        number: u32,
        leased: Result<ResolvedAdapter>,
    ) -> Result<ResolvedAdapter> {
        let counters = self.version_metrics.counters(name, number);
        let adapter = leased.inspect_err(|_| counters.count(RequestOutcome::Failed))?;
        Ok(ResolvedAdapter { counters: Some(counters), ..adapter })
    }

    /// Improves the error for an id that was not found, if it is a name with only staged versions.
    pub(super) fn mention_staged_versions(
        &self,
        tenant: TenantId,
        id: &str,
        error: Error,
    ) -> Error {
        let record = self.registry.cached(&AdapterName::new(tenant, id));
        let record = record.filter(|record| record.is_loaded() && !record.takes_traffic());
        match record.as_ref().and_then(|record| record.history.as_ref()) {
            Some(history) if error.kind == ErrorKind::AdapterNotFound => {
                history.only_staged_error(id).about_adapter(id)
            }
            _ => error,
        }
    }

    /// Syncs an upload's files, and has the shard read them like those of any adapter.
    async fn validate_upload(
        &self,
        upload: &mut IncomingUpload,
        spec: AdapterSpec,
    ) -> Result<Lease> {
        upload.finish().await?;
        self.driver.acquire(spec).await.map_err(|error| match error.kind {
            ErrorKind::AdapterNotFound | ErrorKind::HalfWritten => {
                ErrorKind::AdapterUnusable.error(error)
            }
            _ => error,
        })
    }

    fn storage_quota(&self, tenant: TenantId) -> Option<u64> {
        self.tenants.get(tenant)?.max_stored_size
    }
}
