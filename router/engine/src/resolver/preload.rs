//! Reads named adapters before any request asks for them.

use super::AdapterResolver;
use super::ResolverConfig;
use futures_util::future::join_all;
use lorabay_registry::{AdapterName, Persistence, StoredRecord};
use lorabay_scheduler::MAX_ADAPTERS_PER_TIER;
use lorabay_types::{Result, TenantId};
use std::collections::HashSet;
use std::time::{Duration, Instant};
use tracing::{error, info, warn};

const LOADS_AT_START: usize = 4;
const REGISTRY_POLL: Duration = Duration::from_secs(1);

impl AdapterResolver {
    /// A bad adapter stops the start only if its path comes from a flag. One that comes from the
    /// registry could not be mended without a server.
    pub async fn preload(&self, config: &ResolverConfig, host_bytes: u64) -> Result<()> {
        // Without its records, names would mean other weights.
        match self.scan().await {
            Err(error) if self.registry.stores_loads => return Err(error),
            _ => {}
        }
        let flagged =
            config.preloaded.keys().chain(config.lora_modules.iter().map(|adapter| &adapter.name));
        let (mut read, mut used) = (HashSet::new(), 0);
        for name in flagged.filter(|name| read.insert(*name)) {
            let stored = self.current(&AdapterName::of_operator(name)).await;
            if stored.record().is_some_and(|record| record.history.is_some()) {
                info!("Adapter {name:?} is served from its upload in the adapter registry");
            }
            match self.lease_named(TenantId::OPERATOR, name).await {
                Ok(Some(leased)) if !self.pinned_sources.contains_key(name) => {
                    used += leased.lease.info.bytes
                }
                Ok(Some(_)) => {}
                Ok(None) => warn!("Adapter {name:?} stays unloaded, as --adapter-registry records"),
                Err(error) if matches!(stored, StoredRecord::Record(record) if record.persistence == Persistence::Flag) =>
                {
                    return Err(error);
                }
                Err(error) => error!("{:?}", error.message),
            }
        }
        let mut others = Vec::from_iter(self.table().records_from(TenantId::OPERATOR).cloned());
        others.retain(|record| match record.name.tenant {
            TenantId::OPERATOR => !read.contains(&record.name.text),
            tenant => self.tenants.get(tenant).is_some(),
        });
        others.truncate(MAX_ADAPTERS_PER_TIER.saturating_sub(read.len()));
        // Kept until the end, so that one which does not fit pushes out none that did.
        let mut leases = Vec::new();
        for group in others.chunks(LOADS_AT_START) {
            if used >= host_bytes {
                break;
            }
            let names = group.iter().map(|record| &record.name);
            let outcomes =
                join_all(names.map(|name| self.lease_named(name.tenant, &name.text))).await;
            for (record, outcome) in group.iter().zip(outcomes) {
                let Ok(Some(leased)) = outcome.inspect_err(|error| error!("{:?}", error.message))
                else {
                    continue;
                };
                used += leased.lease.info.bytes;
                if used <= host_bytes {
                    leases.push(leased);
                } else {
                    self.forget(record);
                }
            }
        }
        Ok(())
    }

    /// Frees what other replicas unload, and pins what they update. Requests do not rely on this.
    pub async fn watch_registry(&self) {
        let (mut seen, mut pause) = (self.table().changes, REGISTRY_POLL);
        let mut was_down = false;
        loop {
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            let scanned = self.scan().await;
            match &scanned {
                Err(error) if !was_down => error!("Names stay as they were last read, as {error}"),
                Ok(()) if was_down => info!("The adapter registry is back"),
                _ => {}
            }
            was_down = scanned.is_err();
            // A large registry that keeps changing gets a tenth of a core.
            pause = (10 * began.elapsed()).clamp(REGISTRY_POLL, 60 * REGISTRY_POLL);
            let changes = self.table().changes;
            if std::mem::replace(&mut seen, changes) != changes {
                for name in self.pinned_sources.keys() {
                    self.pin(name).await;
                }
            }
        }
    }

    /// A pinned name's current version takes the pin when it is read.
    pub(super) async fn pin(&self, name: &str) {
        if let Err(error) = self.lease_named(TenantId::OPERATOR, name).await {
            error!("{:?}", error.message);
        }
    }
}
