//! Writes an upload's files as they arrive, within the limits.

use super::{UploadLimits, Uploads};
use crate::record::{AdapterName, random_id};
use crate::store::{Store, VersionKey, VersionWriter};
use lorabay_types::{Error, ErrorKind, Result, is_gguf, require};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

/// The most uploads that one tenant may have open.
const MAX_CONCURRENT_UPLOADS: usize = 16;
const BUFFER_BYTES: usize = 1 << 20;
const MAX_PART_NAME_BYTES: usize = 1024;

/// The bytes of a tenant's open uploads. Each of those uploads holds one reference to this.
#[derive(Default)]
pub struct OpenUploadBytes(AtomicU64);

/// One upload's part of [`OpenUploadBytes`], which it gives back when it is dropped.
struct UploadBytes {
    tenant_bytes: Arc<OpenUploadBytes>,
    bytes: AtomicU64,
}

impl UploadBytes {
    fn give_back(&self) {
        self.tenant_bytes.0.fetch_sub(self.bytes.swap(0, Relaxed), Relaxed);
    }
}

impl Drop for UploadBytes {
    fn drop(&mut self) {
        self.give_back();
    }
}

/// A limit in bytes, and what an error calls it.
struct SizeLimit {
    bytes: u64,
    name: &'static str,
}

impl SizeLimit {
    fn check(&self, subject: &str, size: u64) -> Result<()> {
        if size > self.bytes {
            let message = format!("{subject} more than {} bytes ({})", self.bytes, self.name);
            return Err(ErrorKind::PayloadTooLarge.error(message));
        }
        Ok(())
    }
}

/// An upload that is being received, and is not yet a version.
pub struct IncomingUpload {
    pub name: AdapterName,
    pub id: u64,
    /// Whether the version is only stored, and takes no traffic.
    pub is_staged: bool,
    writer: Box<dyn VersionWriter>,
    limits: UploadLimits,
    known_files: Arc<[String]>,
    files: Vec<String>,
    /// Whether the last of `files` is being written.
    is_file_open: bool,
    buffer: Vec<u8>,
    file_size: u64,
    /// The parts that are not stored. The shard decides whether the adapter can do without them.
    pub skipped_files: Vec<String>,
    skipped_size: u64,
    usage: Arc<UploadBytes>,
    /// The bytes that all open uploads of the tenant may take together.
    remaining_quota: u64,
}

impl Uploads {
    pub(crate) async fn receive(
        &self,
        store: &dyn Store,
        name: AdapterName,
        remaining_quota: u64,
    ) -> Result<IncomingUpload> {
        let tenant_bytes = {
            let mut by_tenant = self.open_uploads.lock().unwrap_or_else(PoisonError::into_inner);
            by_tenant.entry(name.tenant).or_default().clone()
        };
        // The map holds one reference, and each upload, this one included, holds another.
        if Arc::strong_count(&tenant_bytes) > MAX_CONCURRENT_UPLOADS + 1 {
            return Err(ErrorKind::Overloaded
                .error(format!("at most {MAX_CONCURRENT_UPLOADS} uploads run at once")));
        }
        let id = random_id();
        let usage = Arc::new(UploadBytes { tenant_bytes, bytes: 0.into() });
        // A call that hangs keeps the upload counted against its tenant's limits.
        let writer = store.create_version(&VersionKey::new(&name, id), usage.clone()).await;
        Ok(IncomingUpload {
            writer: writer.map_err(storage_failed)?,
            name,
            id,
            is_staged: false,
            limits: self.limits,
            known_files: self.files.clone(),
            files: Vec::new(),
            is_file_open: false,
            buffer: Vec::new(),
            file_size: 0,
            skipped_files: Vec::new(),
            skipped_size: 0,
            usage,
            remaining_quota,
        })
    }
}

impl IncomingUpload {
    pub fn size(&self) -> u64 {
        self.usage.bytes.load(Relaxed)
    }

    /// Returns the size of the largest upload that the limits allow.
    pub fn max_size(&self) -> u64 {
        let sizes = self.known_files.iter().map(|name| self.limit_for(name).bytes);
        sizes.fold(self.limits.max_adapter_size, u64::saturating_add)
    }

    /// Starts the next part. A file that the shard would not read, such as a README, is skipped.
    pub async fn begin_file(&mut self, name: &str) -> Result<()> {
        self.close_file().await?;
        require!(
            name.len() <= MAX_PART_NAME_BYTES,
            "a part's name may have at most {MAX_PART_NAME_BYTES} bytes"
        );
        require!(
            !name.starts_with('/') && name.split('/').all(|part| part != ".."),
            "a part's name must be that of a file within the adapter's directory"
        );
        let name = name.trim_start_matches("./").to_owned();
        if !self.known_files.contains(&name) {
            self.skipped_files.push(name);
            return Ok(());
        }
        require!(!self.files.contains(&name), "the upload has {name} twice");
        self.writer.begin_file(&name).await.map_err(storage_failed)?;
        self.files.push(name);
        self.is_file_open = true;
        self.file_size = 0;
        Ok(())
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let length = bytes.len() as u64;
        let Some(name) = self.files.last().filter(|_| self.is_file_open) else {
            self.skipped_size += length;
            let subject = "the parts that are no files of an adapter have";
            return self.weights_limit().check(subject, self.skipped_size);
        };
        self.file_size += length;
        self.limit_for(name).check(&format!("{name} has"), self.file_size)?;
        self.usage.bytes.fetch_add(length, Relaxed);
        self.usage.tenant_bytes.0.fetch_add(length, Relaxed);
        self.check_quota()?;
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= BUFFER_BYTES { self.flush().await } else { Ok(()) }
    }

    /// Checks that the upload is complete, and syncs its files so that they survive a crash.
    pub async fn finish(&mut self) -> Result<()> {
        self.close_file().await?;
        let config = &self.known_files[0];
        require!(
            self.files.iter().any(|name| name == config || is_gguf(name)),
            "the upload has no part named {config} or adapter_model.gguf"
        );
        self.writer.sync().await.map_err(storage_failed)
    }

    /// Call this before a record lists the version, so that no clean-up removes one that is listed.
    /// Its bytes then count as reserved or stored, and no longer as an open upload's.
    pub(crate) async fn prepare_commit(&mut self) -> Result<()> {
        self.usage.give_back();
        self.writer.prepare_commit().await.map_err(storage_failed)
    }

    /// Call this once a record lists the version.
    pub(crate) async fn confirm_commit(self) -> Result<()> {
        self.writer.confirm_commit().await.map_err(storage_failed)
    }

    /// Removes the files of an upload that was never offered to a record.
    pub async fn discard(self) {
        self.writer.abort().await;
    }

    pub(super) fn check_fits(&self, remaining_quota: u64) -> Result<()> {
        quota_limit(remaining_quota).check("the upload has", self.size())
    }

    fn check_quota(&self) -> Result<()> {
        let open_bytes = self.usage.tenant_bytes.0.load(Relaxed);
        quota_limit(self.remaining_quota).check("the open uploads have", open_bytes)
    }

    fn weights_limit(&self) -> SizeLimit {
        SizeLimit { bytes: self.limits.max_adapter_size, name: "--max-adapter-size" }
    }

    fn limit_for(&self, file_name: &str) -> SizeLimit {
        // The second is MLX-LM's name for the weights.
        if file_name.starts_with("adapter_model.") || file_name == "adapters.safetensors" {
            return self.weights_limit();
        }
        SizeLimit { bytes: self.limits.max_adapter_config_size, name: "--max-adapter-config-size" }
    }

    async fn close_file(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_file_open) {
            return Ok(());
        }
        self.flush().await?;
        self.writer.end_file().await.map_err(storage_failed)
    }

    async fn flush(&mut self) -> Result<()> {
        self.writer.write(std::mem::take(&mut self.buffer)).await.map_err(storage_failed)
    }
}

fn quota_limit(bytes: u64) -> SizeLimit {
    SizeLimit { bytes, name: "what the stored versions leave of the tenant's `max_stored_size`" }
}

fn storage_failed(error: anyhow::Error) -> Error {
    ErrorKind::Unavailable.error(format!("storing the upload failed: {error:#}"))
}
