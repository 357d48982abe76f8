//! Calls the registry from the serving thread, which a dead disk must not block.

use crate::config::RegistryConfig;
use crate::permissions;
use crate::record::{AdapterName, AdapterRecord};
use crate::store::{ChangeStamp, DirectoryStore, StoredRecord};
use anyhow::Context;
use lorabay_types::{BlockingPool, ErrorKind, Result};
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;
use tracing::{info, warn};

pub const REGISTRY_READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Each kind of call has threads of its own, so that none waits for another.
pub struct RegistryClient {
    pub stores_loads: bool,
    registry: Arc<DirectoryStore>,
    reads: BlockingPool,
    writes: BlockingPool,
    scans: BlockingPool,
}

impl RegistryClient {
    /// Creates the directory. The server starts without the default one, and refuses only uploads.
    pub fn open(RegistryConfig { path, stores_loads }: RegistryConfig) -> anyhow::Result<Self> {
        if stores_loads {
            let created = permissions::directory().recursive(true).create(&path);
            created.with_context(|| format!("cannot create --adapter-registry {path:?}"))?;
        } else if let Err(error) = DirBuilder::new().mode(0o700).recursive(true).create(&path) {
            warn!("Uploads will be refused, since {path:?} cannot be created: {error}");
        }
        info!("The adapter registry is {path:?}");
        Ok(Self {
            stores_loads,
            registry: Arc::new(DirectoryStore::new(path)),
            reads: BlockingPool::new(REGISTRY_READ_TIMEOUT),
            writes: BlockingPool::new(Duration::from_secs(60)),
            scans: BlockingPool::new(Duration::from_secs(300)),
        })
    }

    pub async fn read(&self, name: &AdapterName) -> Result<StoredRecord> {
        let name = name.clone();
        self.call(&self.reads, move |registry| registry.read(&name)).await
    }

    /// Returns the registry's stamp, and all its records unless that stamp is `known`.
    pub async fn read_all(
        &self,
        known: Option<ChangeStamp>,
    ) -> Result<(Option<ChangeStamp>, Vec<Arc<AdapterRecord>>)> {
        let read = move |registry: &DirectoryStore| {
            let stamp = registry.stamp()?;
            let is_unchanged = stamp.is_some() && stamp == known;
            Ok((stamp, if is_unchanged { Vec::new() } else { registry.read_all()? }))
        };
        self.call(&self.scans, read).await
    }

    /// As [`DirectoryStore::write_if`].
    pub async fn write_if(
        &self,
        record: Arc<AdapterRecord>,
        allows: impl FnOnce(&StoredRecord) -> bool + Send + 'static,
    ) -> Result<bool> {
        self.call(&self.writes, move |registry| registry.write_if(&record, allows)).await
    }

    /// A write that has timed out may still take effect.
    pub fn is_writing(&self) -> bool {
        !self.writes.is_idle()
    }

    /// As [`DirectoryStore::maintain`]. A replica may have no right to write, so it is no error to fail.
    pub async fn maintain(&self) {
        _ = self.call(&self.scans, DirectoryStore::maintain).await;
    }

    async fn call<T: Send + 'static>(
        &self,
        mount: &BlockingPool,
        job: impl FnOnce(&DirectoryStore) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let registry = self.registry.clone();
        let done = mount.run(move || job(&registry)).await;
        let done = done.unwrap_or_else(|| Err(anyhow::anyhow!("it does not answer")));
        done.map_err(|error| {
            ErrorKind::Unavailable.error(format!("the adapter registry failed: {error:#}"))
        })
    }
}
