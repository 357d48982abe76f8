//! Writes an upload's files as they arrive, within the limits.

use super::version_dir;
use super::version_dir::VersionDir;
use super::{AdapterName, TIMEOUT, UploadLimits, UploadStore};
use crate::permissions;
use crate::record::random_id;
use lorabay_types::{BlockingPool, Error, ErrorKind, Result, require};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

/// For each tenant.
const MAX_AT_ONCE: usize = 16;
const BUFFER_BYTES: usize = 1 << 20;
const MAX_PART_NAME_BYTES: usize = 1024;

/// The bytes of a tenant's open uploads. Each of them holds this once.
#[derive(Default)]
pub struct Traffic(AtomicU64);

/// One upload's part of it. A file call that hangs keeps this, and so counts as an upload.
struct Share {
    traffic: Arc<Traffic>,
    bytes: AtomicU64,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.traffic.0.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

pub struct IncomingUpload {
    pub name: AdapterName,
    pub id: u64,
    folder: Arc<VersionDir>,
    /// Keeps other replicas' sweeps away.
    lock: Option<File>,
    limits: UploadLimits,
    known_files: Arc<[String]>,
    files: Vec<String>,
    /// Of the last of those.
    open: Option<Arc<File>>,
    buffer: Vec<u8>,
    file_size: u64,
    /// The parts that are not stored. The shard decides whether the adapter can do without them.
    pub skipped_files: Vec<String>,
    skipped_size: u64,
    share: Arc<Share>,
    /// For all open uploads of the tenant.
    room: u64,
}

impl UploadStore {
    pub async fn receive(&self, name: AdapterName, room: u64) -> Result<IncomingUpload> {
        let traffic = {
            let mut all = self.traffic.lock().unwrap_or_else(PoisonError::into_inner);
            all.entry(name.tenant).or_default().clone()
        };
        if Arc::strong_count(&traffic) > MAX_AT_ONCE + 1 {
            return Err(
                ErrorKind::Overloaded.error(format!("at most {MAX_AT_ONCE} uploads run at once"))
            );
        }
        let id = random_id();
        let mut incoming = IncomingUpload {
            folder: self.version_dir(&name, id),
            name,
            id,
            lock: None,
            limits: self.limits,
            known_files: self.files.clone(),
            files: Vec::new(),
            open: None,
            buffer: Vec::new(),
            file_size: 0,
            skipped_files: Vec::new(),
            skipped_size: 0,
            share: Arc::new(Share { traffic, bytes: 0.into() }),
            room,
        };
        incoming.lock = Some(incoming.call(version_dir::create).await?);
        Ok(incoming)
    }
}

impl IncomingUpload {
    pub fn size(&self) -> u64 {
        self.share.bytes.load(Relaxed)
    }

    /// No upload within the limits is longer.
    pub fn max_size(&self) -> u64 {
        let sizes = self.known_files.iter().map(|name| self.limit(name).0);
        sizes.fold(self.limits.max_adapter_size, u64::saturating_add)
    }

    /// A file that the shard would not read, such as a README, is skipped.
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
        let create = move |folder: &Path| {
            let path = folder.join(name);
            if let Some(inner) = path.parent().filter(|parent| *parent != folder) {
                permissions::directory().recursive(true).create(inner)?;
            }
            permissions::file().write(true).create_new(true).open(path)
        };
        (self.open, self.file_size) = (Some(self.call(create).await?.into()), 0);
        Ok(())
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let length = bytes.len() as u64;
        let Some(name) = self.files.last().filter(|_| self.open.is_some()) else {
            self.skipped_size += length;
            let limit = (self.limits.max_adapter_size, "--max-adapter-size");
            return within(
                "the parts that are no files of an adapter have",
                self.skipped_size,
                limit,
            );
        };
        self.file_size += length;
        within(&format!("{name} has"), self.file_size, self.limit(name))?;
        self.share.bytes.fetch_add(length, Relaxed);
        self.share.traffic.0.fetch_add(length, Relaxed);
        self.check_room()?;
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= BUFFER_BYTES { self.flush(|_| Ok(())).await } else { Ok(()) }
    }

    /// The files then survive a crash.
    pub async fn finish(&mut self, room: u64) -> Result<()> {
        self.room = room;
        self.check_room()?;
        self.close_file().await?;
        let config = &self.known_files[0];
        require!(self.files.contains(config), "the upload has no part named {config}");
        let files = self.files.clone();
        let sync = move |folder: &Path| {
            let inner = files.iter().filter_map(|name| Some(folder.join(name.rsplit_once('/')?.0)));
            let mut folders = inner.chain(folder.ancestors().take(3).map(Into::into));
            folders.try_for_each(|folder| File::open(folder)?.sync_all())
        };
        self.call(sync).await
    }

    /// Call this before a record lists the version, so that no sweep can remove one that is listed.
    pub async fn mark_permanent(&self) -> Result<()> {
        self.call(version_dir::keep).await
    }

    pub async fn discard(self) {
        // NFS cannot remove a directory with open files.
        drop((self.open, self.lock));
        self.folder.discard().await;
    }

    fn check_room(&self) -> Result<()> {
        let room = (self.room, "what the stored versions leave of the tenant's `max_stored_size`");
        within("the open uploads have", self.share.traffic.0.load(Relaxed), room)
    }

    fn limit(&self, name: &str) -> (u64, &'static str) {
        match name.starts_with("adapter_model.") {
            true => (self.limits.max_adapter_size, "--max-adapter-size"),
            false => (self.limits.max_adapter_config_size, "--max-adapter-config-size"),
        }
    }

    async fn close_file(&mut self) -> Result<()> {
        self.flush(File::sync_all).await.map(|()| self.open = None)
    }

    async fn flush(&mut self, then: fn(&File) -> io::Result<()>) -> Result<()> {
        let Some(file) = self.open.clone() else { return Ok(()) };
        let bytes = std::mem::take(&mut self.buffer);
        self.call(move |_| (&*file).write_all(&bytes).and_then(|()| then(&file))).await
    }

    async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (folder, share) = (self.folder.path.clone(), self.share.clone());
        let job = move || (job(&folder), share).0;
        let done = BlockingPool::new(TIMEOUT).run(job).await;
        done.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into())).map_err(failed)
    }
}

fn within(what: &str, size: u64, (limit, name): (u64, &str)) -> Result<()> {
    let large =
        || ErrorKind::PayloadTooLarge.error(format!("{what} more than {limit} bytes ({name})"));
    if size <= limit { Ok(()) } else { Err(large()) }
}

fn failed(error: io::Error) -> Error {
    ErrorKind::Unavailable.error(format!("storing the upload failed: {error}"))
}
