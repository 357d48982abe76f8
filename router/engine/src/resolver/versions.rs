//! Uploads, rollbacks and deletions. The registry stores them, and the resolver has the shard read
//! a version before it becomes current.

use super::{AdapterResolver, ResolvedAdapter, check_id};
use crate::driver::Lease;
use lorabay_registry::{AdapterName, IncomingUpload, UploadedVersion, VersionHistory};
use lorabay_scheduler::{AdapterSpec, AdapterStatus};
use lorabay_types::proto::download_request::Origin;
use lorabay_types::{ErrorKind, Result, TenantId, unix_time};
use tracing::info;

impl AdapterResolver {
    /// Starts an upload. The caller writes its files, and then calls [`Self::finish_upload`].
    pub async fn begin_upload(&self, name: AdapterName) -> Result<IncomingUpload> {
        check_id(&name.text)?;
        let quota = self.storage_quota(name.tenant);
        self.registry.begin_upload(name, quota).await
    }

    /// Makes an upload the current version if it was `received` and can be served. Otherwise it
    /// removes the files.
    pub async fn finish_upload(
        &self,
        mut upload: IncomingUpload,
        received: Result<()>,
    ) -> Result<UploadedVersion> {
        let name = upload.name.clone();
        let mut version =
            UploadedVersion { id: upload.id, size: upload.size(), ..UploadedVersion::default() };
        let mut spec = self.specs.for_version(&name, &version, true);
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
        let committed = self.registry.commit_upload(upload, &version).await;
        version.version = committed.inspect_err(|_| self.driver.invalidate(spec))?;
        info!(tenant = name.tenant.0, "Stored version {} of {:?}", version.version, name.text);
        Ok(version)
    }

    pub async fn versions(&self, name: &AdapterName) -> Result<VersionHistory> {
        check_id(&name.text)?;
        self.registry.versions(name).await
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

    /// Makes a stored version current, once the shard has read it.
    pub async fn activate(&self, name: &AdapterName, number: u32) -> Result<VersionHistory> {
        let history = self.versions(name).await?;
        let version = history.get(number).map_err(|error| error.about_adapter(&name.text))?;
        let _lease =
            self.lease_version(name.tenant, name, version, history.current == number).await?;
        let history =
            self.registry.update_versions(name, |history| history.activate(number)).await?;
        if self.specs.is_pinned(name) {
            self.pin(&name.text).await;
        }
        info!(tenant = name.tenant.0, "Activated version {number} of {:?}", name.text);
        Ok(history)
    }

    /// Deletes one version or, without a number, the name with all its versions.
    pub async fn delete(&self, name: &AdapterName, number: Option<u32>) -> Result<()> {
        let Some(number) = number else { return self.remove(name, |_| Ok(())).await };
        check_id(&name.text)?;
        self.registry.update_versions(name, |history| history.remove(number)).await?;
        Ok(())
    }

    /// Removes what a crash has left of uploads, and does the registry's housekeeping.
    pub async fn sweep(&self) {
        self.registry.sweep().await;
    }

    pub(super) async fn lease_version(
        &self,
        caller: TenantId,
        name: &AdapterName,
        version: &UploadedVersion,
        is_current: bool,
    ) -> Result<ResolvedAdapter> {
        let dir = self.registry.version_dir(name, version.id);
        let spec = self.specs.for_version(name, version, is_current);
        let mut lease = self.driver.acquire_for(caller, spec).await?;
        lease.source = "upload".into();
        Ok(ResolvedAdapter {
            lease,
            versions: vec![Some(version.version)],
            version_dirs: vec![dir],
        })
    }

    /// Syncs an upload's files, and has the shard read them like those of any adapter.
    async fn validate_upload(
        &self,
        upload: &mut IncomingUpload,
        spec: AdapterSpec,
    ) -> Result<Lease> {
        self.registry.sync_upload(upload, self.storage_quota(spec.tenant)).await?;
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
