//! Creates the registry's files for their owner and group alone. The umask decides about the group,
//! as replicas may run as several users.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

const FILE_MODE: u32 = 0o660;
const DIRECTORY_MODE: u32 = 0o770;
const OTHER_USERS: u32 = 0o007;

pub fn file() -> OpenOptions {
    let mut options = File::options();
    options.mode(FILE_MODE);
    options
}

pub fn directory() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.mode(DIRECTORY_MODE);
    builder
}

/// Opens a lock file. NFS locks only what is open for writing, so the group may always write.
pub fn lock_file(path: &Path) -> io::Result<File> {
    let file = file().create(true).append(true).open(path)?;
    _ = file.set_permissions(Permissions::from_mode(FILE_MODE));
    Ok(file)
}

/// Waits for the lock on a file, which lasts until the file is closed.
pub fn lock(path: &Path) -> io::Result<File> {
    let file = lock_file(path)?;
    file.lock()?;
    Ok(file)
}

/// Takes other users' access away, if this user owns the file.
pub fn make_private(path: &Path) {
    if let Ok(metadata) = path.metadata()
        && let mode = metadata.permissions().mode()
        && mode & OTHER_USERS != 0
    {
        _ = fs::set_permissions(path, Permissions::from_mode(mode & !OTHER_USERS));
    }
}
