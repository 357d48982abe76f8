//! Registered names. Each points to one version of one source.

use super::check_id;
use super::registry::{Record, Registry};
use crate::Config;
use crate::driver::{Driver, Lease};
use crate::error::{Kind, Result, require};
use crate::proto::{AdapterSource, download_request::Origin};
use crate::scheduler::Order;
use futures_util::future::join_all;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;
use tokio::sync::{Mutex, MutexGuard};
use tracing::{error, info, warn};

const LOADS_AT_START: usize = 4;
const REGISTRY_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct NamedAdapter {
    pub name: String,
    pub path: String,
}

type Table = BTreeMap<String, Record>;

pub struct Names {
    pub(super) driver: Driver,
    /// Whether requests without a Hub token may use the server's.
    pub(super) lends_token: bool,
    pub(super) default_source: Option<String>,
    /// The pinned names, and the source that a flag gives for each.
    pub(super) pinned_sources: BTreeMap<String, Option<String>>,
    /// Named by the operator at start, and so allowed outside the adapter dirs.
    trusted_paths: HashSet<String>,
    registry: Option<Registry>,
    /// Held across reads and writes of the registry, so that an old record never replaces a new.
    table: Mutex<Table>,
}

impl Names {
    pub fn new(driver: Driver, config: &Config) -> anyhow::Result<Self> {
        // A pinned id that is no other's name names itself.
        let pinned = config.preloaded.keys().map(|id| (id, id));
        let named = config
            .catalog
            .iter()
            .chain(&config.lora_modules)
            .map(|adapter| (&adapter.name, &adapter.path));
        let table: Table = pinned
            .chain(named)
            .map(|(name, path)| (name.clone(), Record::new(name, Some(path))))
            .collect();
        Ok(Self {
            driver,
            lends_token: config.lends_token,
            default_source: config.default_source.clone(),
            pinned_sources: config.preloaded.clone(),
            trusted_paths: table.values().filter_map(|record| record.path.clone()).collect(),
            registry: config.registry.clone().map(Registry::open).transpose()?,
            table: Mutex::new(table),
        })
    }

    /// Reads the adapters named at start. A bad one stops the start only if a flag names it.
    pub async fn preload(&self, config: &Config, host_bytes: u64) -> Result<()> {
        let flagged =
            config.preloaded.keys().chain(config.lora_modules.iter().map(|adapter| &adapter.name));
        let (mut read, mut used) = (HashSet::new(), 0);
        for name in flagged.filter(|name| read.insert(*name)) {
            match self.lease_named(name).await? {
                Some(lease) if !self.pinned_sources.contains_key(name) => used += lease.bytes,
                Some(_) => {}
                None => warn!("Adapter {name:?} stays unloaded, as --adapter-registry records"),
            }
        }
        // Kept until the end, so that one which does not fit pushes out none that did.
        let mut leases = Vec::new();
        let others: Vec<_> = self
            .list()
            .await?
            .into_iter()
            .filter(|adapter| !read.contains(&adapter.name))
            .collect();
        for group in others.chunks(LOADS_AT_START) {
            if used >= host_bytes {
                break;
            }
            let outcomes =
                join_all(group.iter().map(|adapter| self.lease_named(&adapter.name))).await;
            for (adapter, outcome) in group.iter().zip(outcomes) {
                let Ok(Some(lease)) = outcome.inspect_err(|error| error!("{:?}", error.message))
                else {
                    continue;
                };
                used += lease.bytes;
                if used <= host_bytes {
                    leases.push(lease);
                } else if let Some(order) = self.order(&self.table.lock().await[&adapter.name]) {
                    self.driver.forget(order);
                }
            }
        }
        Ok(())
    }

    pub(super) async fn lease_named(&self, name: &str) -> Result<Option<Lease>> {
        let table = self.current(name).await?;
        let Some(order) = table.get(name).and_then(|record| self.order(record)) else {
            return Ok(None);
        };
        // Begun under the lock, so before any update can forget this version.
        let lease = self.driver.acquire(order);
        drop(table);
        lease.await.map(Some)
    }

    pub async fn list(&self) -> Result<Vec<NamedAdapter>> {
        let mut table = self.table.lock().await;
        for record in self.with_registry(|registry| registry.read_all()).await? {
            self.apply(&mut table, record);
        }
        Ok(table
            .values()
            .filter_map(|record| {
                Some(NamedAdapter { name: record.name.clone(), path: record.path.clone()? })
            })
            .collect())
    }

    /// Reads the source afresh. The name changes only once that has succeeded.
    pub async fn load(&self, name: &str, path: &str, replace: bool) -> Result<()> {
        check_id(name).and(check_id(path))?;
        let claim = async || {
            let table = self.current(name).await?;
            require!(
                replace || !table.contains_key(name),
                "The adapter '{name}' has already been loaded; set `load_inplace` to replace it"
            );
            Result::Ok(table)
        };
        drop(claim().await?);
        let record = Record::new(name, Some(path));
        let order = self.order(&record).expect("the record has a path");
        let loaded = async {
            let _lease = self.driver.acquire(order.clone()).await?;
            self.commit(&mut *claim().await?, record).await
        };
        loaded.await.inspect_err(|_| self.driver.forget(order))?;
        info!("Loaded adapter {name:?} from {path:?}");
        Ok(())
    }

    pub async fn unload(&self, name: &str) -> Result<()> {
        check_id(name)?;
        let mut table = self.current(name).await?;
        if !table.contains_key(name) {
            return Err(
                Kind::AdapterNotFound.error(format!("The adapter '{name}' cannot be found"))
            );
        }
        self.commit(&mut table, Record::new(name, None)).await?;
        info!("Unloaded adapter {name:?}");
        Ok(())
    }

    /// Frees what other replicas unload, and pins what they update. Requests do not rely on this.
    pub async fn follow_registry(&self) {
        let mut seen = None;
        while self.registry.is_some() {
            tokio::time::sleep(REGISTRY_POLL).await;
            let changed = self
                .with_registry(|registry| registry.last_change().map(Some))
                .await
                .ok()
                .flatten();
            if changed != seen && self.list().await.is_ok() {
                seen = changed;
                for name in self.pinned_sources.keys() {
                    _ = self
                        .lease_named(name)
                        .await
                        .inspect_err(|error| error!("{:?}", error.message));
                }
            }
        }
    }

    /// The table, with one name as the registry has it now.
    async fn current(&self, name: &str) -> Result<MutexGuard<'_, Table>> {
        let (mut table, name) = (self.table.lock().await, name.to_owned());
        if let Some(record) = self.with_registry(move |registry| registry.read(&name)).await? {
            self.apply(&mut table, record);
        }
        Ok(table)
    }

    async fn commit(&self, table: &mut Table, record: Record) -> Result<()> {
        let stored = record.clone();
        self.with_registry(move |registry| registry.write(&stored)).await?;
        self.apply(table, record);
        Ok(())
    }

    fn apply(&self, table: &mut Table, record: Record) {
        let version = record.version;
        let old = match record.path {
            Some(_) => table.insert(record.name.clone(), record),
            None => table.remove(&record.name),
        };
        if let Some(order) =
            old.filter(|old| old.version != version).and_then(|old| self.order(&old))
        {
            self.driver.forget(order);
        }
    }

    fn order(&self, record: &Record) -> Option<Order> {
        let id = record.path.clone()?;
        let adapter = AdapterSource {
            anywhere: self.trusted_paths.contains(&id),
            source: self.pinned_sources.get(&id).cloned().flatten(),
            id,
            token: None,
            use_server_token: true,
        };
        let pinned = self.pinned_sources.contains_key(&record.name);
        Some(Order {
            id: record.name.clone(),
            origin: Origin::Adapter(adapter),
            version: record.version,
            pinned,
        })
    }

    async fn with_registry<T: Default + Send + 'static>(
        &self,
        job: impl FnOnce(Registry) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let Some(registry) = self.registry.clone() else { return Ok(T::default()) };
        let done = tokio::task::spawn_blocking(|| job(registry))
            .await
            .unwrap_or_else(|panic| Err(panic.into()));
        done.map_err(|error| {
            Kind::Unavailable.error(format!("--adapter-registry failed: {error:#}"))
        })
    }
}
