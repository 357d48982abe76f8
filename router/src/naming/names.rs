//! Registered names. Each means the files that it was loaded from, until it is loaded again.

use super::check_id;
use super::folders::Folders;
use super::record::Record;
use super::registry::{Registry, Stored};
use super::table::{Shared, Table};
use crate::Config;
use crate::driver::{Driver, Lease};
use crate::error::{Kind, Result, require};
use crate::proto::{AdapterSource, download_request::Origin};
use crate::scheduler::{Lane, Order};
use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;
use tracing::{info, warn};

#[derive(Clone, Debug, PartialEq)]
pub struct NamedAdapter {
    pub name: String,
    pub path: String,
}

pub struct Names {
    pub(super) driver: Driver,
    pub(super) folders: Folders,
    /// Whether requests without a Hub token may use the server's.
    pub(super) lends_token: bool,
    pub(super) hub_token_ttl: Duration,
    pub(super) default_source: Option<String>,
    /// The pinned names, and the source that a flag gives for each.
    pub(super) pinned_sources: BTreeMap<String, Option<String>>,
    /// Named by the operator at start, and so allowed outside the adapter dirs.
    trusted_paths: HashSet<String>,
    pub(super) registry: Option<Shared>,
    pub(super) table: Mutex<Table>,
}

impl Names {
    /// `adapter_files` are those that the shard may read of a folder.
    pub fn new(driver: Driver, config: &Config, adapter_files: &[String]) -> anyhow::Result<Self> {
        // A pinned id that is no other's name names itself.
        let pinned = config.preloaded.keys().map(|id| (id, id));
        let named = config.catalog.iter().chain(&config.lora_modules);
        let given: BTreeMap<_, _> =
            pinned.chain(named.map(|adapter| (&adapter.name, &adapter.path))).collect();
        let mut table = Table::default();
        given.iter().for_each(|(name, path)| _ = table.insert(Record::given_at_start(name, path)));
        Ok(Self {
            driver,
            folders: Folders::new(&config.adapter_dirs, adapter_files)?,
            lends_token: config.lends_token,
            hub_token_ttl: config.hub_token_ttl,
            default_source: config.default_source.clone(),
            pinned_sources: config.preloaded.clone(),
            trusted_paths: given.into_values().cloned().collect(),
            registry: config.registry.clone().map(Registry::open).transpose()?.map(Shared::new),
            table: Mutex::new(table),
        })
    }

    /// `None` unless the name is loaded.
    pub async fn find(&self, name: &str) -> Result<Option<Record>> {
        match self.current(name).await? {
            Stored::Nothing => Ok(None),
            Stored::Record(record) => Ok(record.path.is_some().then_some(record)),
            Stored::Damaged(reason) => Err(Kind::Unavailable
                .error(format!("{reason}; a load or an unload of the name mends it"))
                .about_adapter(name)),
        }
    }

    pub(super) async fn lease_named(&self, name: &str) -> Result<Option<Lease>> {
        loop {
            let Some(record) = self.find(name).await? else { return Ok(None) };
            let Some(order) = self.located_order(&record).await? else { return Ok(None) };
            // An update may have forgotten this version meanwhile, and would not do so again.
            if self.table().get(name).is_none_or(|known| known.version != record.version) {
                continue;
            }
            let lease = self.driver.acquire(order).await?;
            let read = record.with(lease.info.fingerprint.clone());
            if !read.agrees_with(&record) {
                // It was cached before another replica bound the name to other files.
                self.forget(&record);
            } else if record.sha256.is_some() || self.settle(read).await {
                return Ok(Some(lease));
            }
        }
    }

    /// A relative path does not show its lane, which matters only for a download.
    async fn located_order(&self, record: &Record) -> Result<Option<Order>> {
        let Some((path, mut order)) = record.path.as_ref().zip(self.order(record)) else {
            return Ok(None);
        };
        if !path.starts_with('/')
            && order.lane != Lane::S3
            && self.driver.held_version(order.clone()).await? != Some(order.version)
        {
            order.lane = self.folders.look_up(path).await.0.unwrap_or(order.lane);
        }
        Ok(Some(order))
    }

    /// Binds a name to the files that were just read, unless another replica has read others first.
    async fn settle(&self, read: Record) -> bool {
        let known = self.table().get(&read.name);
        if known.is_some_and(|known| known.agrees_with(&read)) {
            self.apply(&read, u64::MAX);
        }
        if !read.is_given_at_start {
            let version = read.version;
            let is_open = move |stored: &Stored| matches!(stored, Stored::Record(old) if old.version == version && old.sha256.is_none());
            if let Err(error) = self.replace(read.clone(), is_open).await {
                warn!(
                    "The files of adapter {:?} are known to this replica only: {error}",
                    read.name
                );
            }
        }
        let known = self.table().get(&read.name);
        known.is_none_or(|known| known.version != read.version || known.agrees_with(&read))
    }

    /// Reads the source afresh. The name changes only once that has succeeded.
    pub async fn load(&self, name: &str, path: &str, replace: bool) -> Result<()> {
        check_id(name).and(check_id(path))?;
        let is_free = move |stored: &Stored| replace || !is_loaded(stored);
        let check = |is_free| {
            require!(
                is_free,
                "The adapter '{name}' has already been loaded; set `load_inplace` to replace it"
            );
            Result::Ok(())
        };
        check(is_free(&self.current(name).await?))?;
        let record = Record::new(name, Some(path));
        let order = self.located_order(&record).await?.expect("the record has a path");
        let loaded = async {
            let lease = self.driver.acquire(order).await?;
            check(self.replace(record.with(lease.info.fingerprint.clone()), is_free).await?)
        };
        let outcome = loaded.await;
        // It has failed, or a later load or unload has overtaken it.
        if self.table().get(name).is_none_or(|known| known.version != record.version) {
            self.forget(&record);
        }
        outcome.inspect(|()| info!("Loaded adapter {name:?} from {path:?}"))
    }

    pub async fn unload(&self, name: &str) -> Result<()> {
        check_id(name)?;
        let exists = |stored: &Stored| matches!(stored, Stored::Damaged(_)) || is_loaded(stored);
        if !(exists(&self.current(name).await?)
            && self.replace(Record::new(name, None), exists).await?)
        {
            return Err(
                Kind::AdapterNotFound.error(format!("The adapter '{name}' cannot be found"))
            );
        }
        info!("Unloaded adapter {name:?}");
        Ok(())
    }

    pub(super) fn forget(&self, record: &Record) {
        if let Some(order) = self.order(record) {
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
        Some(Order {
            id: record.name.clone(),
            lane: self.folders.lane(&adapter),
            origin: Origin::Adapter(adapter),
            version: record.version,
            fingerprint: Some(record.fingerprint()),
            pinned: self.pinned_sources.contains_key(&record.name),
        })
    }
}

fn is_loaded(stored: &Stored) -> bool {
    matches!(stored, Stored::Record(record) if record.path.is_some())
}
