//! Keeps each uploaded version in a directory, which the shard reads like any other.

use super::record_files::RecordFiles;
use super::{DirectoryStore, run, version_dirs};
use crate::permissions;
use crate::store::{Guard, UPLOADS_DIR, VersionFile, VersionKey, VersionStore, VersionWriter};
use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, StreamExt};
use lorabay_types::BlockingPool;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;

/// The timeout of one file call. Syncing a large file takes long.
pub const TIMEOUT: Duration = Duration::from_secs(600);
const CHUNK_BYTES: u64 = 1 << 20;

impl DirectoryStore {
    fn path_of(&self, key: &VersionKey) -> PathBuf {
        self.root.join(key.path())
    }

    fn held_garbage(&self) -> MutexGuard<'_, HashSet<PathBuf>> {
        self.held_garbage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl VersionStore for DirectoryStore {
    async fn create_version(
        &self,
        key: &VersionKey,
        guard: Guard,
    ) -> Result<Box<dyn VersionWriter>> {
        let dir = self.path_of(key);
        let mut writer =
            DirectoryWriter { dir, guard, lock: None, subdirs: Vec::new(), open: None };
        writer.lock = Some(writer.run(version_dirs::create).await?);
        Ok(Box::new(writer))
    }

    async fn list_files(&self, key: &VersionKey) -> Result<Vec<VersionFile>> {
        let dir = self.path_of(key);
        run_file_call(move || version_dirs::list_files(&dir)).await
    }

    async fn read_file(
        &self,
        key: &VersionKey,
        name: &str,
    ) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        let path = self.path_of(key).join(name);
        let file = run_file_call(move || File::open(path)).await?;
        let read_chunk = |file: File| {
            run_file_call(move || {
                let mut chunk = Vec::new();
                (&file).take(CHUNK_BYTES).read_to_end(&mut chunk)?;
                Ok((!chunk.is_empty()).then_some((chunk, file)))
            })
        };
        Ok(stream::try_unfold(file, read_chunk).boxed())
    }

    async fn hold_version(&self, key: &VersionKey) -> Result<Option<Guard>> {
        if let Some(guard) = self.holds.get(key) {
            return Ok(Some(guard));
        }
        let dir = Arc::new(self.path_of(key));
        let lock = run(&self.reads, &dir, |dir| Ok(version_dirs::hold(dir)?)).await?;
        Ok(lock.map(|lock| self.holds.get_or_insert(key, Arc::new(lock))))
    }

    async fn discard_version(&self, key: &VersionKey) -> Result<()> {
        let dir = self.path_of(key);
        let discard = move || {
            // It is marked first, so that the next start finishes what a crash has cut short.
            let marked = version_dirs::mark_disposable(&dir);
            let is_removed = version_dirs::remove_unless_held(&dir, || true);
            if is_removed { Ok(None) } else { marked.map(|()| Some(dir)) }
        };
        let held = run_file_call(discard).await?;
        self.held_garbage().extend(held);
        Ok(())
    }

    async fn collect_garbage(&self) {
        self.holds.prune();
        let dirs = self.held_garbage().clone();
        for dir in dirs {
            let job_dir = dir.clone();
            if self.sweeps.run(move || version_dirs::sweep(&job_dir)).await == Some(true) {
                self.held_garbage().remove(&dir);
            }
        }
    }

    /// Only directories with a marker go: one that merely has no record may belong to a record that
    /// is damaged or not yet restored. One that is listed stays, even if a backup has brought back
    /// its marker.
    async fn sweep(&self, listed: HashSet<VersionKey>) {
        // A replica may have no right to write, so a failure is no error.
        _ = run(&self.scans, &self.files, RecordFiles::maintain).await;
        let listed: HashSet<PathBuf> = listed.iter().map(|key| self.path_of(key)).collect();
        let uploads = self.root.join(UPLOADS_DIR);
        let sweep = move || {
            permissions::make_private(&uploads);
            let entries = fs::read_dir(uploads).into_iter().flatten().flatten();
            let unlisted = entries.map(|entry| entry.path()).filter(|dir| !listed.contains(dir));
            Vec::from_iter(unlisted.filter(|dir| !version_dirs::sweep(dir)))
        };
        let held = self.sweeps.run(sweep).await.unwrap_or_default();
        self.held_garbage().extend(held);
    }
}

struct DirectoryWriter {
    dir: PathBuf,
    guard: Guard,
    /// This lock keeps other replicas' sweeps away.
    lock: Option<File>,
    subdirs: Vec<PathBuf>,
    open: Option<Arc<File>>,
}

impl DirectoryWriter {
    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let dir = self.dir.clone();
        let guard = self.guard.clone();
        run_file_call(move || {
            let _guard = guard;
            job(&dir)
        })
        .await
    }
}

#[async_trait]
impl VersionWriter for DirectoryWriter {
    async fn begin_file(&mut self, name: &str) -> Result<()> {
        let path = self.dir.join(name);
        let subdir = name.rsplit_once('/').map(|(subdir, _)| self.dir.join(subdir));
        self.subdirs.extend(subdir.clone());
        let create = move |_: &Path| {
            if let Some(subdir) = subdir {
                permissions::directory().recursive(true).create(subdir)?;
            }
            permissions::file().write(true).create_new(true).open(path)
        };
        self.open = Some(self.run(create).await?.into());
        Ok(())
    }

    async fn write(&mut self, bytes: Vec<u8>) -> Result<()> {
        let file = self.open.clone().context("no file is open")?;
        self.run(move |_| (&*file).write_all(&bytes)).await
    }

    async fn end_file(&mut self) -> Result<()> {
        let file = self.open.take().context("no file is open")?;
        self.run(move |_| file.sync_all()).await
    }

    async fn sync(&mut self) -> Result<()> {
        let subdirs = self.subdirs.clone();
        let sync = move |dir: &Path| {
            // The version's directory, `uploads` and the registry may each have a new entry.
            let parents = dir.ancestors().take(3).map(Into::into);
            subdirs.into_iter().chain(parents).try_for_each(|dir| File::open(dir)?.sync_all())
        };
        self.run(sync).await
    }

    async fn prepare_commit(&mut self) -> Result<()> {
        self.run(version_dirs::mark_permanent).await
    }

    async fn confirm_commit(self: Box<Self>) -> Result<()> {
        Ok(())
    }

    async fn abort(self: Box<Self>) {
        let Self { dir, lock, open, .. } = *self;
        let remove = move || {
            // NFS cannot remove a directory with open files.
            drop((open, lock));
            version_dirs::remove(&dir);
        };
        BlockingPool::new(TIMEOUT).run(remove).await;
    }
}

/// Runs a call on a thread of its own, so that no upload or download waits for another.
async fn run_file_call<T: Send + 'static>(
    job: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    Ok(BlockingPool::new(TIMEOUT).run(job).await.context("it does not answer")??)
}
