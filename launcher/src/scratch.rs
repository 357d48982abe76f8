//! Manages the server's one private directory under `TMPDIR`.
//!
//! It holds the shards' sockets, downloads and disk cache, and the uploads of `lorabay.LLM`. The
//! launcher removes it at exit. A killed launcher cannot, so each launcher holds a lock on a file
//! in its directory, and sweeps away the directories whose lock is free.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::{NamedTempFile, TempDir};

const PREFIX: &str = "lorabay-";
const LOCK_FILE: &str = "scratch.lock";
const DATA_DIR: &str = "data";
const PRIVATE_MODE: u32 = 0o700;

/// Removes the directory when it is dropped.
pub struct ScratchDir {
    dir: TempDir,
    owner: u32,
    _lock: File,
}

impl ScratchDir {
    /// Creates the directory, and starts a sweep in the background.
    pub fn create() -> io::Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(PRIVATE_MODE))
            .tempdir()?;
        let lock = lock(dir.path())?;
        let owner = dir.path().metadata()?.uid();
        tokio::task::spawn_blocking(move || sweep(owner));
        Ok(Self { dir, owner, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Returns the directory for files that survive a restart of the shards.
    pub fn data_dir(&self) -> PathBuf {
        self.path().join(DATA_DIR)
    }

    /// Removes the files of earlier shards, and restores the directory if a cleaner of `TMPDIR` has
    /// removed it.
    pub fn reset(&mut self) -> io::Result<()> {
        let path = self.dir.path();
        DirBuilder::new().recursive(true).mode(PRIVATE_MODE).create(path)?;
        // Another user could have taken the name meanwhile.
        if path.symlink_metadata()?.uid() != self.owner {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        fs::set_permissions(path, Permissions::from_mode(PRIVATE_MODE))?;
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            if entry.file_name() == LOCK_FILE || entry.file_name() == DATA_DIR {
                continue;
            }
            // A file that cannot be removed, such as one that is still open on NFS, stops no
            // restart.
            _ = match entry.file_type()?.is_dir() {
                true => fs::remove_dir_all(entry.path()),
                false => fs::remove_file(entry.path()),
            };
        }
        if !path.join(LOCK_FILE).exists() {
            self._lock = lock(path)?;
        }
        Ok(())
    }
}

/// Creates the lock file. It gets its name only once it is locked, or another server's sweep might
/// find it free. On a file system without locks, the directory is thus never swept.
fn lock(dir: &Path) -> io::Result<File> {
    let file = NamedTempFile::new_in(dir)?;
    match file.as_file().try_lock() {
        Ok(()) => Ok(file.persist(dir.join(LOCK_FILE))?),
        Err(_) => Ok(file.into_file()),
    }
}

/// Removes the directories that this user's killed servers have left.
fn sweep(owner: u32) -> io::Result<()> {
    for entry in fs::read_dir(std::env::temp_dir())?.flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == owner)
            && let Ok(lock) = File::options().write(true).open(entry.path().join(LOCK_FILE))
            && lock.try_lock().is_ok()
        {
            _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_reset_keeps_only_the_data_and_restores_a_removed_directory() {
    let mut scratch = ScratchDir::create().unwrap();
    let socket = scratch.path().join("shard-0.sock");
    let downloads = scratch.path().join("0");
    fs::write(&socket, "").unwrap();
    fs::create_dir(&downloads).unwrap();
    fs::create_dir(scratch.data_dir()).unwrap();
    scratch.reset().unwrap();
    assert!(scratch.data_dir().exists() && !socket.exists() && !downloads.exists());

    fs::remove_dir_all(scratch.path()).unwrap();
    scratch.reset().unwrap();
    assert_eq!(scratch.path().metadata().unwrap().mode() & 0o777, PRIVATE_MODE);
    assert!(File::open(scratch.path().join(LOCK_FILE)).unwrap().try_lock().is_err());
}
