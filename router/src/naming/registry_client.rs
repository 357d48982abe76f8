//! Calls the registry from the serving thread, which a dead disk must not block.

use super::config::RegistryConfig;
use super::permissions;
use super::record::{Name, Record};
use super::registry::{Registry, Stamp, Stored};
use crate::error::{Kind, Result};
use crate::mount::Mount;
use anyhow::Context;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;
use tracing::{info, warn};

pub const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Each kind of call has threads of its own, so that none waits for another.
pub struct RegistryClient {
    pub stores_loads: bool,
    registry: Arc<Registry>,
    reads: Mount,
    writes: Mount,
    scans: Mount,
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
            registry: Arc::new(Registry::new(path)),
            reads: Mount::new(READ_TIMEOUT),
            writes: Mount::new(Duration::from_secs(60)),
            scans: Mount::new(Duration::from_secs(300)),
        })
    }

    pub async fn read(&self, name: &Name) -> Result<Stored> {
        let name = name.clone();
        self.call(&self.reads, move |registry| registry.read(&name)).await
    }

    /// Returns the registry's stamp, and all its records unless that stamp is `known`.
    pub async fn read_all(
        &self,
        known: Option<Stamp>,
    ) -> Result<(Option<Stamp>, Vec<Arc<Record>>)> {
        let read = move |registry: &Registry| {
            let stamp = registry.stamp()?;
            let is_unchanged = stamp.is_some() && stamp == known;
            Ok((stamp, if is_unchanged { Vec::new() } else { registry.read_all()? }))
        };
        self.call(&self.scans, read).await
    }

    /// As [`Registry::write_if`].
    pub async fn write_if(
        &self,
        record: Arc<Record>,
        allows: impl FnOnce(&Stored) -> bool + Send + 'static,
    ) -> Result<bool> {
        self.call(&self.writes, move |registry| registry.write_if(&record, allows)).await
    }

    /// A write that has timed out may still take effect.
    pub fn is_writing(&self) -> bool {
        !self.writes.is_idle()
    }

    /// As [`Registry::maintain`]. A replica may have no right to write, so it is no error to fail.
    pub async fn maintain(&self) {
        _ = self.call(&self.scans, Registry::maintain).await;
    }

    async fn call<T: Send + 'static>(
        &self,
        mount: &Mount,
        job: impl FnOnce(&Registry) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let registry = self.registry.clone();
        let done = mount.run(move || job(&registry)).await;
        let done = done.unwrap_or_else(|| Err(anyhow::anyhow!("it does not answer")));
        done.map_err(|error| {
            Kind::Unavailable.error(format!("the adapter registry failed: {error:#}"))
        })
    }
}
