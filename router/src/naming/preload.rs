//! Reads named adapters before any request asks for them.

use super::Names;
use super::registry::Stored;
use crate::Config;
use crate::error::Result;
use crate::scheduler::MAX_ADAPTERS_PER_TIER;
use futures_util::future::join_all;
use std::collections::HashSet;
use std::time::{Duration, Instant};
use tracing::{error, warn};

const LOADS_AT_START: usize = 4;
const REGISTRY_POLL: Duration = Duration::from_secs(1);

impl Names {
    /// A bad adapter stops the start only if its path comes from a flag. One that comes from the
    /// registry could not be mended without a server.
    pub async fn preload(&self, config: &Config, host_bytes: u64) -> Result<()> {
        let flagged =
            config.preloaded.keys().chain(config.lora_modules.iter().map(|adapter| &adapter.name));
        let (mut read, mut used) = (HashSet::new(), 0);
        for name in flagged.filter(|name| read.insert(*name)) {
            let stored = self.current(name).await?;
            match self.lease_named(name).await {
                Ok(Some(lease)) if !self.pinned_sources.contains_key(name) => {
                    used += lease.info.bytes
                }
                Ok(Some(_)) => {}
                Ok(None) => warn!("Adapter {name:?} stays unloaded, as --adapter-registry records"),
                Err(error) if matches!(stored, Stored::Record(own) if own.is_given_at_start) => {
                    return Err(error);
                }
                Err(error) => error!("{:?}", error.message),
            }
        }
        let mut others = self.list().await?;
        others.retain(|record| !read.contains(&record.name));
        others.truncate(MAX_ADAPTERS_PER_TIER.saturating_sub(read.len()));
        // Kept until the end, so that one which does not fit pushes out none that did.
        let mut leases = Vec::new();
        for group in others.chunks(LOADS_AT_START) {
            if used >= host_bytes {
                break;
            }
            let outcomes =
                join_all(group.iter().map(|record| self.lease_named(&record.name))).await;
            for (record, outcome) in group.iter().zip(outcomes) {
                let Ok(Some(lease)) = outcome.inspect_err(|error| error!("{:?}", error.message))
                else {
                    continue;
                };
                used += lease.info.bytes;
                if used <= host_bytes {
                    leases.push(lease);
                } else {
                    self.forget(record);
                }
            }
        }
        Ok(())
    }

    /// Frees what other replicas unload, and pins what they update. Requests do not rely on this.
    pub async fn follow_registry(&self) {
        let (mut seen, mut pause) = (self.table().changes, REGISTRY_POLL);
        while self.registry.is_some() {
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            _ = self.scan().await;
            // A large registry that keeps changing gets a tenth of a core.
            pause = (10 * began.elapsed()).clamp(REGISTRY_POLL, 60 * REGISTRY_POLL);
            let changes = self.table().changes;
            if std::mem::replace(&mut seen, changes) != changes {
                for name in self.pinned_sources.keys() {
                    _ = self
                        .lease_named(name)
                        .await
                        .inspect_err(|error| error!("{:?}", error.message));
                }
            }
        }
    }
}
