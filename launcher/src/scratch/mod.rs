//! A private directory under `TMPDIR`. A lock on a file in it shows that its server lives.

mod janitor;

pub use janitor::Janitor;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use tempfile::{NamedTempFile, TempDir};

const PREFIX: &str = "lorabay-";
const LOCK: &str = "scratch.lock";

pub struct Scratch {
    folder: TempDir,
    _lock: File,
}

impl Scratch {
    /// Also removes those of servers that were killed with no janitor, as a container's first
    /// process is.
    pub fn new() -> io::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()?;
        // Named only once it is locked, or another server's sweep might find it free.
        let lock = NamedTempFile::new_in(folder.path())?;
        let _lock = match lock.as_file().try_lock() {
            Ok(()) => lock.persist(folder.path().join(LOCK))?,
            Err(_) => lock.into_file(),
        };
        let user = folder.path().metadata()?.uid();
        tokio::task::spawn_blocking(move || sweep(user));
        Ok(Self { folder, _lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

fn sweep(user: u32) -> io::Result<()> {
    for entry in fs::read_dir(std::env::temp_dir())?.flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|folder| folder.is_dir() && folder.uid() == user)
            && let Ok(lock) = File::options().write(true).open(entry.path().join(LOCK))
            && lock.try_lock().is_ok()
        {
            _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}
