//! Writes an upload's files as they arrive, within the limits.

use super::version_dir::{self, VersionDir};
use super::{AdapterName, TIMEOUT, UploadLimits, UploadStore};
use crate::permissions;
use crate::record::random_id;
use lorabay_types::{BlockingPool, Error, ErrorKind, Result, is_gguf, require};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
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

impl Drop for UploadBytes {
    fn drop(&mut self) {
        self.tenant_bytes.0.fetch_sub(*self.bytes.get_mut(), Relaxed);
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
    dir: Arc<VersionDir>,
    /// This lock keeps other replicas' sweeps away.
    lock: Option<File>,
    limits: UploadLimits,
    known_files: Arc<[String]>,
    files: Vec<String>,
    /// The last of `files`, while it is being written.
    open: Option<Arc<File>>,
    buffer: Vec<u8>,
    file_size: u64,
    /// The parts that are not stored. The shard decides whether the adapter can do without them.
    pub skipped_files: Vec<String>,
    skipped_size: u64,
    usage: Arc<UploadBytes>,
    /// The bytes that all open uploads of the tenant may take together.
    remaining_quota: u64,
}

impl UploadStore {
    pub(crate) async fn receive(
        &self,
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
        let mut incoming = IncomingUpload {
            dir: self.version_dir(&name, id),
            name,
            id,
            is_staged: false,
            lock: None,
            limits: self.limits,
            known_files: self.files.clone(),
            files: Vec::new(),
            open: None,
            buffer: Vec::new(),
            file_size: 0,
            skipped_files: Vec::new(),
            skipped_size: 0,
            usage: Arc::new(UploadBytes { tenant_bytes, bytes: 0.into() }),
            remaining_quota,
        };
        incoming.lock = Some(incoming.run_file_call(version_dir::create).await?);
        Ok(incoming)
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
        self.files.push(name.clone());
        let create = move |dir: &Path| {
            let path = dir.join(name);
            if let Some(inner) = path.parent().filter(|parent| *parent != dir) {
                permissions::directory().recursive(true).create(inner)?;
            }
            permissions::file().write(true).create_new(true).open(path)
        };
        self.open = Some(self.run_file_call(create).await?.into());
        self.file_size = 0;
        Ok(())
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let length = bytes.len() as u64;
        let Some(name) = self.files.last().filter(|_| self.open.is_some()) else {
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
        if self.buffer.len() >= BUFFER_BYTES { self.flush(|_| Ok(())).await } else { Ok(()) }
    }

    /// Checks that the upload is complete, and syncs its files so that they survive a crash.
    pub(crate) async fn finish(&mut self, remaining_quota: u64) -> Result<()> {
        self.remaining_quota = remaining_quota;
        self.check_quota()?;
        self.close_file().await?;
        let config = &self.known_files[0];
        require!(
            self.files.iter().any(|name| name == config || is_gguf(name)),
            "the upload has no part named {config} or adapter_model.gguf"
        );
        let files = self.files.clone();
        let sync = move |dir: &Path| {
            let subdirs = files.iter().filter_map(|name| Some(dir.join(name.rsplit_once('/')?.0)));
            // The version's directory, `uploads` and the registry may each have a new entry.
            let parents = dir.ancestors().take(3).map(Into::into);
            subdirs.chain(parents).try_for_each(|dir| File::open(dir)?.sync_all())
        };
        self.run_file_call(sync).await
    }

    /// Call this before a record lists the version, so that no sweep can remove one that is listed.
    pub(crate) async fn mark_permanent(&self) -> Result<()> {
        self.run_file_call(version_dir::mark_permanent).await
    }

    pub async fn discard(self) {
        // NFS cannot remove a directory with open files.
        drop((self.open, self.lock));
        self.dir.discard().await;
    }

    fn check_quota(&self) -> Result<()> {
        let quota = SizeLimit {
            bytes: self.remaining_quota,
            name: "what the stored versions leave of the tenant's `max_stored_size`",
        };
        quota.check("the open uploads have", self.usage.tenant_bytes.0.load(Relaxed))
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
        self.flush(File::sync_all).await?;
        self.open = None;
        Ok(())
    }

    async fn flush(&mut self, then: fn(&File) -> io::Result<()>) -> Result<()> {
        let Some(file) = self.open.clone() else { return Ok(()) };
        let bytes = std::mem::take(&mut self.buffer);
        self.run_file_call(move |_| (&*file).write_all(&bytes).and_then(|()| then(&file))).await
    }

    async fn run_file_call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let dir = self.dir.path.clone();
        let usage = self.usage.clone();
        let job = move || {
            // A call that hangs keeps the upload counted against its tenant's limits.
            let _usage = usage;
            job(&dir)
        };
        let done = BlockingPool::new(TIMEOUT).run(job).await;
        done.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into())).map_err(storage_failed)
    }
}

fn storage_failed(error: io::Error) -> Error {
    ErrorKind::Unavailable.error(format!("storing the upload failed: {error}"))
}
