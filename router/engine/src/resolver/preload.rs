//! Reads named adapters before any request asks for them.

use super::AdapterResolver;
use crate::config::EngineConfig;
use futures_util::future::join_all;
use lorabay_registry::{AdapterName, AdapterRecord, Persistence, Routing};
use lorabay_scheduler::MAX_ADAPTERS_PER_TIER;
use lorabay_types::{Priority, Result, TenantId};
use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tracing::{error, info, warn};

const CONCURRENT_PRELOADS: usize = 4;
const REGISTRY_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The names in the catalog and the registry, which are read once the server is ready.
pub struct DeferredLoads {
    records: Vec<Arc<AdapterRecord>>,
    /// The host memory that they may take.
    free_bytes: u64,
}

impl AdapterResolver {
    /// Reads the adapters that flags name, and returns the names that can wait.
    pub async fn preload(&self, config: &EngineConfig, host_bytes: u64) -> Result<DeferredLoads> {
        // Starting without the registry's loads could serve the wrong weights under a name.
        if let Err(error) = self.registry.refresh_all().await
            && self.registry.stores_loads()
        {
            return Err(error);
        }
        let module_names = config.adapters.lora_modules.iter().map(|adapter| &adapter.name);
        let mut flag_names = HashSet::new();
        let mut used_bytes = 0;
        for name in self.specs.pinned_sources.keys().chain(module_names) {
            if flag_names.insert(name) {
                used_bytes += self.preload_from_flag(name).await?;
            }
        }
        let mut records = self.registry.cached_records();
        records.retain(|record| match record.name.tenant {
            TenantId::OPERATOR => !flag_names.contains(&record.name.text),
            tenant => self.tenants.get(tenant).is_some(),
        });
        records.retain(|record| record.takes_traffic());
        records.truncate(MAX_ADAPTERS_PER_TIER.saturating_sub(flag_names.len()));
        Ok(DeferredLoads { records, free_bytes: host_bytes.saturating_sub(used_bytes) })
    }

    /// Reads a name that a flag gives, and returns the host memory that it takes.
    ///
    /// A bad adapter stops the start only if its path comes from the flag. One whose path comes
    /// from the registry could not be fixed without a running server.
    async fn preload_from_flag(&self, name: &str) -> Result<u64> {
        let stored = self.registry.get(&AdapterName::of_operator(name)).await;
        let record = stored.record();
        if record.is_some_and(|record| record.history.is_some() && record.takes_traffic()) {
            info!("Adapter {name:?} is served from its upload in the adapter registry");
        }
        let is_from_flag = record.is_some_and(|record| record.persistence == Persistence::Flag);
        let is_pinned = self.specs.pinned_sources.contains_key(name);
        match self
            .lease_named(TenantId::OPERATOR, Priority::default(), name, Routing::Current)
            .await
        {
            Ok(Some(_)) if is_pinned => {}
            Ok(Some(adapter)) => return Ok(adapter.lease.info.bytes),
            Ok(None) => warn!("Adapter {name:?} stays unloaded, as --adapter-registry records"),
            Err(error) if is_from_flag => return Err(error),
            Err(error) => error!("{:?}", error.message),
        }
        Ok(0)
    }

    /// Reads names until host memory is full, while requests are served.
    pub async fn fill_host_memory(&self, loads: DeferredLoads) {
        let DeferredLoads { records, free_bytes } = loads;
        if records.is_empty() {
            return;
        }
        // The leases are kept until the end, so that a later adapter cannot evict an earlier one.
        let mut leases = Vec::new();
        let mut used_bytes = 0;
        for chunk in records.chunks(CONCURRENT_PRELOADS) {
            if used_bytes >= free_bytes {
                break;
            }
            let names = chunk.iter().map(|record| &record.name);
            let loads = names.map(|name| {
                self.lease_named(name.tenant, Priority::default(), &name.text, Routing::Current)
            });
            let results = join_all(loads).await;
            for (record, result) in chunk.iter().zip(results) {
                match result {
                    Ok(Some(adapter)) => {
                        used_bytes += adapter.lease.info.bytes;
                        if used_bytes <= free_bytes {
                            leases.push(adapter);
                        } else {
                            self.invalidate(record);
                        }
                    }
                    Ok(None) => {}
                    Err(error) => error!("{:?}", error.message),
                }
            }
        }
        info!("Preloaded {} of {} named adapters", leases.len(), records.len());
    }

    /// Polls the registry, to free what other replicas unload and to pin what they update. Requests
    /// do not rely on this, as each reads its name's record.
    pub async fn watch_registry(&self) {
        let mut changes_seen = self.registry.num_changes();
        let mut poll_interval = REGISTRY_POLL_INTERVAL;
        let mut was_down = false;
        loop {
            tokio::time::sleep(poll_interval).await;
            let began = Instant::now();
            let scanned = self.registry.refresh_all().await;
            match &scanned {
                Err(error) if !was_down => error!("Names stay as they were last read, as {error}"),
                Ok(()) if was_down => info!("The adapter registry is back"),
                _ => {}
            }
            was_down = scanned.is_err();
            // This limits scans of a large registry that keeps changing to a tenth of a core.
            let busy_time = if was_down { Duration::ZERO } else { began.elapsed() };
            poll_interval =
                (10 * busy_time).clamp(REGISTRY_POLL_INTERVAL, 60 * REGISTRY_POLL_INTERVAL);
            let changes = self.registry.num_changes();
            if changes != changes_seen {
                changes_seen = changes;
                for name in self.specs.pinned_sources.keys() {
                    self.pin(name).await;
                }
            }
        }
    }

    /// Leases a pinned name once, so that its current version takes the pin.
    pub(super) async fn pin(&self, name: &str) {
        if let Err(error) =
            self.lease_named(TenantId::OPERATOR, Priority::default(), name, Routing::Current).await
        {
            error!("{:?}", error.message);
        }
    }
}
