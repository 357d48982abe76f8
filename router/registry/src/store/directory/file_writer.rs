//! Replaces whole files in the registry's directory by renaming, under a lock that all replicas
//! share. Every method blocks.

use crate::permissions;
use anyhow::{Context, Result};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

pub const LOCK_FILE: &str = ".lock";
/// This file holds space that is given up when the disk is full, so that a deletion can still be
/// recorded.
const RESERVE_FILE: &str = ".reserve";
const MIN_RESERVE_BYTES: usize = 64 << 10;

pub struct FileWriter {
    root: PathBuf,
}

/// A write that holds the lock, so that its caller can check what it would replace.
pub struct PendingWrite<'a> {
    writer: &'a FileWriter,
    dir: &'a Path,
    bytes: &'a [u8],
    staged: io::Result<NamedTempFile>,
    lock: File,
}

impl FileWriter {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    /// Writes `bytes` under a temporary name in `dir`, and takes the lock.
    pub fn begin<'a>(&'a self, dir: &'a Path, bytes: &'a [u8]) -> Result<PendingWrite<'a>> {
        let staged = stage(dir, bytes);
        let lock = self.lock().context("cannot lock it")?;
        Ok(PendingWrite { writer: self, dir, bytes, staged, lock })
    }

    /// Takes the write lock. Without it, one of two simultaneous changes could be acknowledged and
    /// then lost.
    pub fn lock(&self) -> io::Result<File> {
        permissions::lock(&self.root.join(LOCK_FILE))
    }

    /// Sets aside the space to replace a file of this size. The caller holds the lock.
    pub fn fill_reserve(&self, file_bytes: usize) -> io::Result<()> {
        let mut reserve =
            permissions::file().create(true).append(true).open(self.root.join(RESERVE_FILE))?;
        let reserved_bytes = reserve.metadata()?.len() as usize;
        let wanted_bytes = (2 * file_bytes).max(MIN_RESERVE_BYTES);
        // The bytes are random, since a file system that compresses would set nothing aside for
        // zeros.
        let mut padding = vec![0; wanted_bytes.saturating_sub(reserved_bytes)];
        fastrand::fill(&mut padding);
        reserve.write_all(&padding)
    }
}

impl PendingWrite<'_> {
    /// Gives the file its name. Readers see the old file until then. A write may use the reserve
    /// only if it frees the space of the file that it replaces.
    pub fn commit(self, path: &Path, may_use_reserve: bool) -> io::Result<()> {
        let staged = match self.staged {
            Err(error) if is_disk_full(&error) && may_use_reserve => {
                _ = fs::remove_file(self.writer.root.join(RESERVE_FILE));
                stage(self.dir, self.bytes)
            }
            staged => staged,
        }?;
        staged.persist(path).map_err(|error| error.error)?;
        _ = self.writer.fill_reserve(self.bytes.len());
        drop(self.lock);
        File::open(self.dir)?.sync_all()
    }
}

fn stage(dir: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let create = |path: &Path| permissions::file().write(true).create_new(true).open(path);
    // tempfile's own errors would show the path to the caller.
    let mut staged = tempfile::Builder::new().make_in(dir, create)?;
    staged.as_file_mut().write_all(bytes)?;
    staged.as_file().sync_all()?;
    Ok(staged)
}

fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
