//! Blocking access to the directories of uploaded versions.
//!
//! Whoever writes a version or runs requests on it holds a shared lock on a file in it, and its
//! removal needs the exclusive lock. A crash frees a lock, so no replica waits for a dead one.

use crate::permissions;
use crate::store::VersionFile;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;
use tracing::{info, warn};
use walkdir::WalkDir;

const LOCK_FILE: &str = ".lock";
/// Only a directory with this file is ever swept: an unfinished upload, or a deleted version.
const DISPOSABLE_MARKER: &str = ".disposable";

/// A shared lock on a version.
pub struct VersionLock(Option<File>);

impl Drop for VersionLock {
    /// Unlocks on another thread, since that hangs on a dead mount.
    fn drop(&mut self) {
        let file = self.0.take();
        _ = std::thread::Builder::new().spawn(move || drop(file));
    }
}

/// Creates the directory of a new upload, and returns the lock that keeps sweeps away.
pub fn create(dir: &Path) -> io::Result<File> {
    // Create `uploads` but not the registry itself, which may be a volume that has been unmounted.
    match permissions::directory().create(dir.parent().expect("it lies in the registry")) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    permissions::directory().create(dir)?;
    let lock = permissions::lock_file(&dir.join(LOCK_FILE))
        .and_then(|lock| lock.lock_shared().map(|()| lock))
        .map_err(|error| io::Error::other(format!("cannot lock its directory: {error}")));
    let created = lock.and_then(|lock| mark_disposable(dir).map(|()| lock));
    created.inspect_err(|_| remove(dir))
}

/// Locks a version against its removal. Returns `None` if that has begun.
pub fn hold(dir: &Path) -> io::Result<Option<VersionLock>> {
    let path = dir.join(LOCK_FILE);
    // A replica may have no right to write, and a backup may have left the file out.
    let lock = match File::open(&path).or_else(|_| permissions::lock_file(&path)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        lock => lock?,
    };
    match lock.try_lock_shared() {
        Ok(()) => Ok(path.exists().then(|| VersionLock(Some(lock)))),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

pub fn list_files(dir: &Path) -> io::Result<Vec<VersionFile>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(dir) {
        // walkdir's own errors would show the path to the caller.
        let entry = entry.map_err(|error| io::Error::from(error).kind())?;
        let name = entry.path().strip_prefix(dir).expect("it lies within").to_string_lossy();
        if entry.file_type().is_file() && !name.starts_with('.') {
            files.push(VersionFile { name: name.into(), size: entry.path().metadata()?.len() });
        }
    }
    Ok(files)
}

pub fn mark_disposable(dir: &Path) -> io::Result<()> {
    permissions::file().create(true).append(true).open(dir.join(DISPOSABLE_MARKER)).map(drop)
}

/// Removes the marker, so that no sweep removes the directory.
pub fn mark_permanent(dir: &Path) -> io::Result<()> {
    fs::remove_file(dir.join(DISPOSABLE_MARKER))?;
    File::open(dir)?.sync_all()
}

/// Removes the directory if it is marked disposable. Returns false if a replica holds it.
pub fn sweep(dir: &Path) -> bool {
    let is_disposable = || dir.join(DISPOSABLE_MARKER).exists();
    // The marker is checked again under the lock, as the upload may have ended in between.
    !is_disposable()
        || remove_unless_held(dir, || {
            is_disposable().then(|| info!("Removing {dir:?}, which is no stored version")).is_some()
        })
}

/// Removes the directory if `should_remove` says so under its lock. Returns false if a replica
/// holds it.
pub fn remove_unless_held(dir: &Path, should_remove: impl FnOnce() -> bool) -> bool {
    let lock = permissions::lock_file(&dir.join(LOCK_FILE));
    // Where it cannot be locked, no replica can have locked it.
    if lock.as_ref().is_ok_and(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock))) {
        return false;
    }
    if should_remove() && fs::remove_dir_all(dir).is_err() {
        // NFS cannot remove a directory with open files.
        drop(lock);
        remove(dir);
    }
    true
}

pub fn remove(dir: &Path) {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            warn!("Cannot remove {dir:?}: {error}")
        }
        _ => {}
    }
}
