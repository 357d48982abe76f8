//! The [`Store`] that keeps records in a directory. File calls run on threads of their own, so
//! that a dead disk cannot block the serving thread.

use super::record_files::RecordFiles;
use super::{Listing, READ_TIMEOUT, Store, StoredRecord};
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
    reads: BlockingPool,
    writes: BlockingPool,
    scans: BlockingPool,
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
            reads: BlockingPool::new(READ_TIMEOUT),
            writes: BlockingPool::new(WRITE_TIMEOUT),
            scans: BlockingPool::new(SCAN_TIMEOUT),
        })
    }

    async fn run<T: Send + 'static>(
        &self,
        pool: &BlockingPool,
        job: impl FnOnce(&RecordFiles) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let files = self.files.clone();
        pool.run(move || job(&files)).await.context("it does not answer")?
    }
}

#[async_trait]
impl Store for DirectoryStore {
    async fn get(&self, name: &AdapterName) -> Result<StoredRecord> {
        let name = name.clone();
        self.run(&self.reads, move |files| files.read(&name)).await
    }

    async fn list(&self, etag: Option<String>) -> Result<Option<Listing>> {
        let list = move |files: &RecordFiles| {
            let current_etag = files.etag()?;
            if current_etag.is_some() && current_etag == etag {
                return Ok(None);
            }
            Ok(Some(Listing { records: files.read_all()?, etag: current_etag }))
        };
        self.run(&self.scans, list).await
    }

    async fn compare_and_swap(
        &self,
        expected: StoredRecord,
        new: Arc<AdapterRecord>,
    ) -> Result<bool> {
        self.run(&self.writes, move |files| files.compare_and_swap(&expected, &new)).await
    }

    fn has_pending_writes(&self) -> bool {
        !self.writes.is_idle()
    }

    async fn maintain(&self) -> Result<()> {
        self.run(&self.scans, RecordFiles::maintain).await
    }
}
