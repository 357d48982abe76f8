//! The [`Store`] that keeps the registry in a directory. File calls run on threads of their own, so
//! that a dead disk cannot block the serving thread.

mod document_files;
mod file_writer;
mod record_files;
mod version_dirs;
mod versions;

use super::versions::Holds;
use super::{
    Document, DocumentKey, DocumentStore, Listing, Precondition, READ_TIMEOUT, Store, StoredRecord,
};
use crate::permissions;
use crate::record::{AdapterName, AdapterRecord};
use anyhow::{Context, Result};
use async_trait::async_trait;
use document_files::DocumentFiles;
use lorabay_types::BlockingPool;
use record_files::RecordFiles;
use std::collections::HashSet;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tracing::warn;

const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
const SCAN_TIMEOUT: Duration = Duration::from_secs(300);

/// Reads, writes and scans each have their own threads, so that no kind waits for another.
pub struct DirectoryStore {
    root: PathBuf,
    files: Arc<RecordFiles>,
    documents: Arc<DocumentFiles>,
    reads: BlockingPool,
    writes: BlockingPool,
    scans: BlockingPool,
    document_reads: BlockingPool,
    document_writes: BlockingPool,
    sweeps: BlockingPool,
    holds: Holds,
    /// The discarded versions that some replica still held.
    held_garbage: Mutex<HashSet<PathBuf>>,
}

impl DirectoryStore {
    /// Creates the directory. If that fails for the default registry, the server still starts,
    /// and refuses only uploads.
    pub fn open(path: &Path, is_default: bool) -> Result<Self> {
        if !is_default {
            let created = permissions::directory().recursive(true).create(path);
            created.with_context(|| format!("cannot create --adapter-registry {path:?}"))?;
        } else if let Err(error) = DirBuilder::new().mode(0o700).recursive(true).create(path) {
            warn!("Uploads will be refused, since {path:?} cannot be created: {error}");
        }
        Ok(Self {
            root: path.into(),
            files: Arc::new(RecordFiles::new(path.into())),
            documents: Arc::new(DocumentFiles::new(path.into())),
            document_reads: BlockingPool::new(READ_TIMEOUT),
            document_writes: BlockingPool::new(WRITE_TIMEOUT),
            reads: BlockingPool::new(READ_TIMEOUT),
            writes: BlockingPool::new(WRITE_TIMEOUT),
            scans: BlockingPool::new(SCAN_TIMEOUT),
            sweeps: BlockingPool::new(versions::TIMEOUT),
            holds: Holds::default(),
            held_garbage: Mutex::default(),
        })
    }
}

async fn run<F: Send + Sync + 'static, T: Send + 'static>(
    pool: &BlockingPool,
    files: &Arc<F>,
    job: impl FnOnce(&F) -> Result<T> + Send + 'static,
) -> Result<T> {
    let files = files.clone();
    pool.run(move || job(&files)).await.context("it does not answer")?
}

#[async_trait]
impl Store for DirectoryStore {
    async fn get(&self, name: &AdapterName) -> Result<StoredRecord> {
        let name = name.clone();
        run(&self.reads, &self.files, move |files| files.read(&name)).await
    }

    async fn list(&self, etag: Option<String>) -> Result<Option<Listing>> {
        let list = move |files: &RecordFiles| {
            let current_etag = files.etag()?;
            if current_etag.is_some() && current_etag == etag {
                return Ok(None);
            }
            Ok(Some(Listing { records: files.read_all()?, etag: current_etag }))
        };
        run(&self.scans, &self.files, list).await
    }

    async fn compare_and_swap(
        &self,
        expected: StoredRecord,
        new: Arc<AdapterRecord>,
    ) -> Result<bool> {
        run(&self.writes, &self.files, move |files| files.compare_and_swap(&expected, &new)).await
    }

    fn has_pending_writes(&self) -> bool {
        !self.writes.is_idle()
    }

    fn max_staleness(&self) -> Duration {
        Duration::ZERO
    }

    /// A failing disk answers at once, and so does a [`BlockingPool`] that has timed out.
    async fn outage(&self) {
        std::future::pending().await
    }
}

#[async_trait]
impl DocumentStore for DirectoryStore {
    async fn get_document(&self, key: &DocumentKey) -> Result<Option<Document>> {
        let key = key.clone();
        run(&self.document_reads, &self.documents, move |files| files.read(&key)).await
    }

    async fn put_document(
        &self,
        key: &DocumentKey,
        bytes: Vec<u8>,
        precondition: Precondition,
    ) -> Result<bool> {
        let key = key.clone();
        let write = move |files: &DocumentFiles| files.write(&key, &bytes, &precondition);
        run(&self.document_writes, &self.documents, write).await
    }

    async fn list_documents(&self, prefix: &DocumentKey) -> Result<Vec<DocumentKey>> {
        let prefix = prefix.clone();
        run(&self.scans, &self.documents, move |files| files.list(&prefix)).await
    }
}
