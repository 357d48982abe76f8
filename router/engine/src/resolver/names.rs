//! Registered names. Each means the files that it was loaded from, until it is loaded again.

use super::ResolverConfig;
use super::local_dirs::LocalDirs;
use super::table::{Scan, Table};
use super::{ResolvedAdapter, check_id};
use crate::driver::Driver;
use crate::policy::Tenants;
use lorabay_registry::{
    AdapterName, AdapterRecord, Persistence, RegistryClient, StoredRecord, UploadStore,
    UploadedVersion, split_version,
};
use lorabay_scheduler::{AdapterSpec, DownloadQueue};
use lorabay_types::proto::AdapterSource;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::{Error, ErrorKind, Result, TenantId, require};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tracing::{info, warn};

pub struct AdapterResolver {
    pub(super) driver: Driver,
    /// The operator's, and those of tenants by their `tenant_dir`.
    folders: Arc<LocalDirs>,
    tenants_folders: Mutex<HashMap<String, Arc<LocalDirs>>>,
    pub(super) tenants: Tenants,
    pub(super) uploads: UploadStore,
    /// Whether requests without a Hub token may use the server's.
    pub(super) lends_token: bool,
    pub(super) revalidation_interval: Duration,
    pub(super) hub_token_ttl: Duration,
    pub(super) default_source: Option<String>,
    /// The pinned names, and the source that a flag gives for each.
    pub(super) pinned_sources: BTreeMap<String, Option<String>>,
    /// Named by the operator at start, and so allowed outside the adapter dirs.
    trusted_paths: HashSet<String>,
    pub(super) registry: RegistryClient,
    pub(super) last_scan: tokio::sync::Mutex<Scan>,
    pub(super) table: Mutex<Table>,
}

impl AdapterResolver {
    /// `adapter_files` are those that the shard may read of a directory.
    pub fn new(
        driver: Driver,
        config: &ResolverConfig,
        tenants: Tenants,
        adapter_files: &[String],
    ) -> anyhow::Result<Self> {
        driver.protect_dirs_of(tenants.clone());
        // A pinned id that is no other's name names itself.
        let pinned = config.preloaded.keys().map(|id| (id, id));
        let named = config.catalog.iter().chain(&config.lora_modules);
        let given: BTreeMap<_, _> =
            pinned.chain(named.map(|adapter| (&adapter.name, &adapter.path))).collect();
        let mut table = Table::default();
        for (name, path) in &given {
            table.insert(AdapterRecord::from_flag(name, path).into());
        }
        Ok(Self {
            driver,
            folders: LocalDirs::new(&config.adapter_dirs, adapter_files)?.into(),
            tenants_folders: Mutex::default(),
            tenants,
            lends_token: config.shares_server_hub_token,
            revalidation_interval: config.revalidation_interval,
            hub_token_ttl: config.hub_token_ttl,
            default_source: config.default_source.clone(),
            pinned_sources: config.preloaded.clone(),
            trusted_paths: given.into_values().cloned().collect(),
            registry: RegistryClient::open(config.registry.clone())?,
            last_scan: Default::default(),
            uploads: UploadStore::new(
                config.registry.uploads_path(),
                config.upload_limits,
                adapter_files,
            ),
            table: Mutex::new(table),
        })
    }

    /// What an id means to a tenant, if it is a name. For an upload, also which version.
    pub async fn find(
        &self,
        tenant: TenantId,
        id: &str,
    ) -> Result<Option<(Arc<AdapterRecord>, Option<UploadedVersion>)>> {
        let owners =
            [tenant].into_iter().chain((!tenant.is_operator()).then_some(TenantId::OPERATOR));
        for owner in owners {
            for (text, number) in
                [Some((id, None)), split_version(id).map(|(text, n)| (text, Some(n)))]
                    .into_iter()
                    .flatten()
            {
                let Some(record) = self.record(&AdapterName::new(owner, text)).await? else {
                    continue;
                };
                let version = match &record.history {
                    Some(history) => Some(history.get(number.unwrap_or(history.current)).cloned()),
                    None if record.path.is_some() && number.is_none() => None,
                    // A directory or a Hub repository of that name would have other weights.
                    None if record.deleted_through.is_some() => {
                        Some(Err(ErrorKind::AdapterNotFound.error("that upload has been deleted")))
                    }
                    None if record.path.is_some() => return Ok(None),
                    None => continue,
                };
                let version = version.transpose().map_err(|error| error.about_adapter(text))?;
                return Ok(Some((record, version)));
            }
        }
        Ok(None)
    }

    /// A name's current record, which may be that of an unload.
    pub(super) async fn record(&self, name: &AdapterName) -> Result<Option<Arc<AdapterRecord>>> {
        match self.current(name).await {
            StoredRecord::Nothing => Ok(None),
            StoredRecord::Record(record) => Ok(Some(record)),
            StoredRecord::Damaged(reason) => Err(damaged(name, &reason)),
            StoredRecord::Unreadable(reason) => {
                Err(ErrorKind::Unavailable.error(reason).about_adapter(&name.text))
            }
        }
    }

    pub(super) async fn lease_named(
        &self,
        tenant: TenantId,
        id: &str,
    ) -> Result<Option<ResolvedAdapter>> {
        loop {
            let Some((record, version)) = self.find(tenant, id).await? else { return Ok(None) };
            let spec = self.located_spec(&record).await?;
            // An update may have forgotten this version meanwhile, and would not do so again.
            if self.table().get(&record.name).is_none_or(|known| known.revision != record.revision)
            {
                continue;
            }
            if let Some(version) = version {
                return self.lease_version(tenant, &record, &version).await.map(Some);
            }
            let Some(spec) = spec else { return Ok(None) };
            let lease = self.driver.acquire_for(tenant, spec).await?;
            let read = record.with_fingerprint(lease.info.fingerprint.clone());
            if !read.has_same_files(&record) {
                // It was cached before another replica bound the name to other files.
                self.forget(&record);
            } else if record.sha256.is_some() || self.settle(read.into()).await {
                return Ok(Some(lease.into()));
            }
        }
    }

    /// A relative path does not show its lane, which matters only for a download.
    async fn located_spec(&self, record: &AdapterRecord) -> Result<Option<AdapterSpec>> {
        let Some((path, mut spec)) = record.path.as_ref().zip(self.spec(record)) else {
            return Ok(None);
        };
        if !path.starts_with('/')
            && spec.download_queue != DownloadQueue::S3
            && self.driver.cached_version(spec.clone()).await? != Some(spec.version)
        {
            let folders = self.folders(&self.tenant_dir(spec.tenant));
            spec.download_queue = folders.look_up(path).await.0.unwrap_or(spec.download_queue);
        }
        Ok(Some(spec))
    }

    /// Binds a name to the files that were just read, unless another replica has read others first.
    async fn settle(&self, read: Arc<AdapterRecord>) -> bool {
        let known = self.table().get(&read.name);
        if known.is_some_and(|known| known.has_same_files(&read)) {
            self.apply(&read, u64::MAX);
        }
        if read.is_in_registry() {
            let version = read.revision;
            let is_open = move |stored: &StoredRecord| matches!(stored, StoredRecord::Record(old) if old.revision == version && old.sha256.is_none());
            if let Err(error) = self.store(read.clone(), is_open).await {
                warn!(
                    "The files of adapter {:?} are known to this replica only: {error}",
                    read.name.text
                );
            }
        }
        let known = self.table().get(&read.name);
        known.is_none_or(|known| known.revision != read.revision || known.has_same_files(&read))
    }

    /// Reads the source afresh. The name changes only once that has succeeded.
    pub async fn load(&self, name: &AdapterName, path: &str, replace: bool) -> Result<()> {
        let AdapterName { tenant, text } = name;
        check_id(text).and(check_id(path))?;
        let check = |stored: &StoredRecord| {
            refuse_upload(stored)?;
            require!(
                replace || !stored.record().is_some_and(AdapterRecord::is_loaded),
                "The adapter '{text}' has already been loaded; set `load_inplace` to replace it"
            );
            Result::Ok(())
        };
        check(&self.current(name).await)?;
        let record = AdapterRecord::new(name, Some(path));
        let mut spec = self.located_spec(&record).await?.expect("the record has a path");
        if let Origin::Adapter(source) = &mut spec.origin {
            source.is_stored = false;
        }
        let loaded = async {
            let lease = self.driver.acquire(spec).await?;
            let read = record.with_fingerprint(lease.info.fingerprint.clone());
            self.revise(name, |stored| check(stored).map(|()| read.clone())).await
        };
        let outcome = loaded.await;
        // It has failed, or a later load or unload has overtaken it.
        if self.table().get(name).is_none_or(|known| known.revision != record.revision) {
            self.forget(&record);
        }
        outcome.map(|_| info!(tenant = tenant.0, "Loaded adapter {text:?} from {path:?}"))
    }

    pub async fn unload(&self, name: &AdapterName) -> Result<()> {
        self.remove(name, refuse_upload).await
    }

    /// With all its versions, unless `check` refuses.
    pub(super) async fn remove(
        &self,
        name: &AdapterName,
        check: fn(&StoredRecord) -> Result<()>,
    ) -> Result<()> {
        let AdapterName { tenant, text } = name;
        check_id(text)?;
        let removed = |stored: &StoredRecord| {
            let exists = matches!(stored, StoredRecord::Damaged(_))
                || stored.record().is_some_and(AdapterRecord::is_loaded);
            let unknown = || {
                ErrorKind::AdapterNotFound.error(format!("The adapter '{text}' cannot be found"))
            };
            check(stored).and(exists.then(|| AdapterRecord::new(name, None)).ok_or_else(unknown))
        };
        let (old, new) = self.revise(name, removed).await?;
        self.discard_dropped(&old, &new).await;
        info!(tenant = tenant.0, "Unloaded adapter {text:?}");
        Ok(())
    }

    pub(super) fn forget(&self, record: &AdapterRecord) {
        self.specs(record).for_each(|spec| self.driver.invalidate(spec));
    }

    /// Of its path, or of each of its versions.
    pub(super) fn specs(&self, record: &AdapterRecord) -> impl Iterator<Item = AdapterSpec> {
        let versions = record.history.iter().flat_map(|history| {
            let spec = |each: &UploadedVersion| {
                self.spec_of_version(&record.name, each, each.version == history.current)
            };
            history.versions.iter().map(spec)
        });
        versions.chain(self.spec(record))
    }

    fn spec(&self, record: &AdapterRecord) -> Option<AdapterSpec> {
        let (id, tenant) = (record.path.clone()?, record.name.tenant);
        let is_operators = tenant.is_operator();
        let adapter = AdapterSource {
            is_unconfined: is_operators && self.trusted_paths.contains(&id),
            source: self.pinned_sources.get(&id).filter(|_| is_operators).cloned().flatten(),
            id,
            use_server_token: is_operators,
            is_stored: record.persistence != Persistence::Flag,
            tenant_dir: self.tenant_dir(tenant),
            ..AdapterSource::default()
        };
        Some(AdapterSpec {
            tenant,
            id: record.name.text.clone(),
            download_queue: self.folders(&adapter.tenant_dir).lane(&adapter),
            origin: Origin::Adapter(adapter),
            version: record.revision,
            fingerprint: Some(record.fingerprint()),
            pinned: self.is_pinned(&record.name),
        })
    }

    pub(super) fn is_pinned(&self, name: &AdapterName) -> bool {
        name.tenant.is_operator() && self.pinned_sources.contains_key(&name.text)
    }

    /// As in `AdapterSource`.
    pub(super) fn tenant_dir(&self, tenant: TenantId) -> Option<String> {
        let dir = self.tenants.get(tenant).and_then(|tenant| tenant.adapter_dir.clone());
        (!tenant.is_operator()).then(|| dir.unwrap_or_default().to_string_lossy().into())
    }

    pub(super) fn folders(&self, tenant_dir: &Option<String>) -> Arc<LocalDirs> {
        let Some(dir) = tenant_dir else { return self.folders.clone() };
        let mut known = self.tenants_folders.lock().unwrap_or_else(PoisonError::into_inner);
        known
            .entry(dir.clone())
            .or_insert_with(|| self.folders.with_root(dir.into()).into())
            .clone()
    }
}

pub(super) fn damaged(name: &AdapterName, reason: &str) -> Error {
    ErrorKind::Unavailable
        .error(format!(
            "{reason}; restore that file, or replace it by a load or an unload of the name"
        ))
        .about_adapter(&name.text)
}

/// Its versions exist nowhere else.
fn refuse_upload(stored: &StoredRecord) -> Result<()> {
    require!(
        stored.record().is_none_or(|record| record.history.is_none()),
        "The name has uploaded versions, which only `DELETE /adapters/NAME` removes"
    );
    Ok(())
}
