//! One version's folder, which outlasts the requests that run on it.

use super::{Mount, TIMEOUT};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tracing::warn;

pub struct Folder {
    pub(super) path: PathBuf,
    is_discarded: AtomicBool,
}

impl Folder {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, is_discarded: false.into() }
    }

    /// Removes it now, or else when its last holder lets go.
    pub async fn discard(self: Arc<Self>) {
        match Arc::try_unwrap(self) {
            Ok(own) => _ = Mount::new(TIMEOUT).run(move || remove(&own.path)).await,
            Err(shared) => shared.is_discarded.store(true, Relaxed),
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if *self.is_discarded.get_mut() {
            let path = self.path.clone();
            _ = std::thread::Builder::new().spawn(move || remove(&path));
        }
    }
}

/// Its writer locks this. NFS locks only what is open for writing.
pub fn lock_file(folder: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(folder.join(".lock"))
}

pub fn remove(folder: &Path) {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            warn!("Cannot remove {folder:?}: {error}")
        }
        _ => {}
    }
}
