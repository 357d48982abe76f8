//! One version's directory, which outlasts the requests that run on it.

use super::TIMEOUT;
use crate::permissions;
use lorabay_types::BlockingPool;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tracing::{info, warn};

/// An upload's writer holds the lock on this file.
const LOCK: &str = ".lock";
/// Only a directory with this file is ever swept: an unfinished upload, or a deleted version.
const DISPOSABLE: &str = ".disposable";

pub struct VersionDir {
    pub(super) path: PathBuf,
    is_discarded: AtomicBool,
}

impl VersionDir {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, is_discarded: false.into() }
    }

    /// Removes it now, or else when its last holder lets go.
    pub async fn discard(self: Arc<Self>) {
        // Marked first, so that the next start finishes a removal that a crash has cut short.
        let path = self.path.clone();
        BlockingPool::new(TIMEOUT).run(move || mark_disposable(&path)).await;
        match Arc::try_unwrap(self) {
            Ok(own) => _ = BlockingPool::new(TIMEOUT).run(move || remove(&own.path)).await,
            Err(shared) => shared.is_discarded.store(true, Relaxed),
        }
    }
}

impl Drop for VersionDir {
    fn drop(&mut self) {
        if *self.is_discarded.get_mut() {
            let path = self.path.clone();
            _ = std::thread::Builder::new().spawn(move || remove(&path));
        }
    }
}

/// Creates the directory of a new upload. The lock keeps other replicas' sweeps away.
pub(super) fn create(folder: &Path) -> io::Result<File> {
    // Not the registry itself, which may be a volume that is no longer mounted.
    match permissions::directory().create(folder.parent().expect("it lies in the registry")) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    permissions::directory().create(folder)?;
    let lock = permissions::lock(&folder.join(LOCK))
        .map_err(|error| io::Error::other(format!("cannot lock its directory: {error}")));
    let created = lock.and_then(|lock| mark_disposable(folder).map(|()| lock));
    created.inspect_err(|_| remove(folder))
}

/// After this, no sweep removes it.
pub(super) fn keep(folder: &Path) -> io::Result<()> {
    fs::remove_file(folder.join(DISPOSABLE))?;
    File::open(folder)?.sync_all()
}

/// Removes it if it is disposable and no server is writing it.
pub(super) fn sweep(folder: &Path) {
    let is_disposable = || folder.join(DISPOSABLE).exists();
    // Asked again under the lock, as its upload may have ended in between.
    if is_disposable()
        && let Ok(lock) = permissions::lock_file(&folder.join(LOCK))
        && lock.try_lock().is_ok()
        && is_disposable()
    {
        info!("Removing {folder:?}, which is no stored version");
        remove(folder);
    }
}

fn mark_disposable(folder: &Path) -> io::Result<()> {
    permissions::file().create(true).append(true).open(folder.join(DISPOSABLE)).map(drop)
}

fn remove(folder: &Path) {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            warn!("Cannot remove {folder:?}: {error}")
        }
        _ => {}
    }
}
