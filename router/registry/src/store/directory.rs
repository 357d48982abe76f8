//! The [`Store`] that keeps records in a directory. File calls run on threads of their own, so
//! that a dead disk cannot block the serving thread.

use super::document_files::DocumentFiles;
use super::record_files::RecordFiles;
use super::{
    Document, DocumentKey, DocumentStore, Listing, Precondition, READ_TIMEOUT, Store, StoredRecord,
};
use crate::config::RegistryConfig;
use crate::permissions;
use crate::record::{AdapterName, AdapterRecord};
use anyhow::{Context, Result};
use async_trait::async_trait;
use lorabay_types::BlockingPool;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;
use tracing::{info, warn};

const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
const SCAN_TIMEOUT: Duration = Duration::from_secs(300);

/// Reads, writes and scans each have their own threads, so that no kind waits for another.
pub struct DirectoryStore {
    files: Arc<RecordFiles>,
    documents: Arc<DocumentFiles>,
    reads: BlockingPool,
    writes: BlockingPool,
    scans: BlockingPool,
    document_reads: BlockingPool,
    document_writes: BlockingPool,
}

impl DirectoryStore {
    /// Creates the directory. If that fails for the default registry, the server still starts,
    /// and refuses only uploads.
    pub fn open(config: &RegistryConfig) -> Result<Self> {
        let path = &config.path;
        if config.stores_loads {
            let created = permissions::directory().recursive(true).create(path);
            created.with_context(|| format!("cannot create --adapter-registry {path:?}"))?;
        } else if let Err(error) = DirBuilder::new().mode(0o700).recursive(true).create(path) {
            warn!("Uploads will be refused, since {path:?} cannot be created: {error}");
        }
        info!("The adapter registry is {path:?}");
        Ok(Self {
            files: Arc::new(RecordFiles::new(path.clone())),
            documents: Arc::new(DocumentFiles::new(path.clone())),
            document_reads: BlockingPool::new(READ_TIMEOUT),
            document_writes: BlockingPool::new(WRITE_TIMEOUT),
            reads: BlockingPool::new(READ_TIMEOUT),
            writes: BlockingPool::new(WRITE_TIMEOUT),
            scans: BlockingPool::new(SCAN_TIMEOUT),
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

    async fn maintain(&self) -> Result<()> {
        run(&self.scans, &self.files, RecordFiles::maintain).await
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

    async fn delete_document(&self, key: &DocumentKey) -> Result<()> {
        let key = key.clone();
        run(&self.document_writes, &self.documents, move |files| files.delete(&key)).await
    }
}
