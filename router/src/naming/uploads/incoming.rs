//! Writes an upload's files as they arrive, within the limits.

use super::folder::{Folder, lock_file};
use super::{Mount, Name, TIMEOUT, UploadLimits, Uploads};
use crate::error::{Error, Kind, Result, require};
use crate::naming::record::random_id;
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

/// For each tenant.
const MAX_AT_ONCE: usize = 16;
const BUFFER_BYTES: usize = 1 << 20;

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

pub struct Incoming {
    pub name: Name,
    pub id: u64,
    folder: Arc<Folder>,
    /// Keeps other replicas' sweeps away.
    lock: Option<File>,
    limits: UploadLimits,
    known_files: Arc<[String]>,
    files: Vec<String>,
    /// Of the last of those.
    open: Option<Arc<File>>,
    buffer: Vec<u8>,
    file_size: u64,
    /// Of the parts that are no files of an adapter.
    skipped_size: u64,
    share: Arc<Share>,
    /// For all open uploads of the tenant.
    room: u64,
}

impl Uploads {
    pub async fn receive(&self, name: Name, room: u64) -> Result<Incoming> {
        let traffic = {
            let mut all = self.traffic.lock().unwrap_or_else(PoisonError::into_inner);
            all.entry(name.tenant).or_default().clone()
        };
        if Arc::strong_count(&traffic) > MAX_AT_ONCE + 1 {
            return Err(
                Kind::Overloaded.error(format!("at most {MAX_AT_ONCE} uploads run at once"))
            );
        }
        if let Some(scratch) = &self.scratch {
            _ = self.root.set(scratch.path().map_err(failed)?);
        }
        let id = random_id();
        let mut incoming = Incoming {
            folder: self.folder(&name, id),
            name,
            id,
            lock: None,
            limits: self.limits,
            known_files: self.files.clone(),
            files: Vec::new(),
            open: None,
            buffer: Vec::new(),
            file_size: 0,
            skipped_size: 0,
            share: Arc::new(Share { traffic, bytes: 0.into() }),
            room,
        };
        // In a registry the umask decides, as replicas may run as other users.
        let mode = if self.scratch.is_some() { 0o700 } else { 0o777 };
        let create = move |folder: &Path| {
            DirBuilder::new().recursive(true).mode(mode).create(folder)?;
            // A file system that has no locks is not swept either.
            lock_file(folder).inspect(|lock| _ = lock.lock())
        };
        incoming.lock = Some(incoming.call(create).await?);
        Ok(incoming)
    }
}

impl Incoming {
    pub fn size(&self) -> u64 {
        self.share.bytes.load(Relaxed)
    }

    /// No upload within the limits is longer.
    pub fn max_size(&self) -> u64 {
        let sizes = self.known_files.iter().map(|name| self.limit(name).0);
        sizes.fold(self.limits.max_adapter_size, u64::saturating_add)
    }

    /// The file is the first of these names that an adapter can have. Without one it is skipped,
    /// like a README or an optimiser's state.
    pub async fn begin_file(&mut self, names: &[&str]) -> Result<()> {
        self.close_file().await?;
        require!(
            !names.first().is_some_and(
                |name| name.starts_with('/') || name.split('/').any(|part| part == "..")
            ),
            "a part's name must be that of a file within the adapter's folder"
        );
        let known = names.iter().find_map(|name| self.known_files.iter().find(|each| each == name));
        let Some(name) = known.cloned() else { return Ok(()) };
        require!(!self.files.contains(&name), "the upload has {name} twice");
        self.files.push(name.clone());
        let create = move |folder: &Path| {
            let path = folder.join(name);
            if let Some(inner) = path.parent().filter(|parent| *parent != folder) {
                std::fs::create_dir_all(inner)?;
            }
            File::create_new(path)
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
    pub(in crate::naming) async fn finish(&mut self, room: u64) -> Result<()> {
        self.room = room;
        self.check_room()?;
        self.close_file().await?;
        let config = &self.known_files[0];
        require!(self.files.contains(config), "the upload has no part named {config}");
        let files = self.files.clone();
        let sync = move |folder: &Path| {
            let inner = files.iter().filter_map(|name| Some(folder.join(name.rsplit_once('/')?.0)));
            let mut folders = inner.chain(folder.ancestors().take(2).map(Into::into));
            folders.try_for_each(|folder| File::open(folder)?.sync_all())
        };
        self.call(sync).await
    }

    pub(in crate::naming) async fn discard(self) {
        // NFS cannot remove a folder with open files.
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
        let done = Mount::new(TIMEOUT).run(job).await;
        done.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into())).map_err(failed)
    }
}

fn within(what: &str, size: u64, (limit, name): (u64, &str)) -> Result<()> {
    let large = || Kind::TooLong.error(format!("{what} more than {limit} bytes ({name})"));
    if size <= limit { Ok(()) } else { Err(large()) }
}

fn failed(error: io::Error) -> Error {
    Kind::Unavailable.error(format!("storing the upload failed: {error}"))
}
