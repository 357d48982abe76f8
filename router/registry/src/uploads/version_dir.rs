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
const LOCK_FILE: &str = ".lock";
/// Only a directory with this file is ever swept: an unfinished upload, or a deleted version.
const DISPOSABLE_MARKER: &str = ".disposable";

pub struct VersionDir {
    pub(super) path: PathBuf,
    is_discarded: AtomicBool,
}

impl VersionDir {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, is_discarded: false.into() }
    }

    /// Removes the directory now, or else when its last handle is dropped.
    pub async fn discard(self: Arc<Self>) {
        // It is marked first, so that the next start finishes a removal that a crash has cut short.
        let path = self.path.clone();
        BlockingPool::new(TIMEOUT).run(move || mark_disposable(&path)).await;
        match Arc::try_unwrap(self) {
            Ok(last) => _ = BlockingPool::new(TIMEOUT).run(move || remove(&last.path)).await,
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
pub(super) fn create(dir: &Path) -> io::Result<File> {
    // Create `uploads` but not the registry itself, which may be a volume that has been unmounted.
    match permissions::directory().create(dir.parent().expect("it lies in the registry")) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    permissions::directory().create(dir)?;
    let lock = permissions::lock(&dir.join(LOCK_FILE))
        .map_err(|error| io::Error::other(format!("cannot lock its directory: {error}")));
    let created = lock.and_then(|lock| mark_disposable(dir).map(|()| lock));
    created.inspect_err(|_| remove(dir))
}

/// Removes the marker, so that no sweep removes the directory.
pub(super) fn mark_permanent(dir: &Path) -> io::Result<()> {
    fs::remove_file(dir.join(DISPOSABLE_MARKER))?;
    File::open(dir)?.sync_all()
}

/// Removes the directory if it is marked disposable and no server is writing it.
pub(super) fn sweep(dir: &Path) {
    let is_disposable = || dir.join(DISPOSABLE_MARKER).exists();
    // The marker is checked again under the lock, as the upload may have ended in between.
    if is_disposable()
        && let Ok(lock) = permissions::lock_file(&dir.join(LOCK_FILE))
        && lock.try_lock().is_ok()
        && is_disposable()
    {
        info!("Removing {dir:?}, which is no stored version");
        remove(dir);
    }
}

fn mark_disposable(dir: &Path) -> io::Result<()> {
    permissions::file().create(true).append(true).open(dir.join(DISPOSABLE_MARKER)).map(drop)
}

fn remove(dir: &Path) {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            warn!("Cannot remove {dir:?}: {error}")
        }
        _ => {}
    }
}
