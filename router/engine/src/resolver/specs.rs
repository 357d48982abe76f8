//! Builds the [`AdapterSpec`]s by which the scheduler identifies adapters.

use super::local_dirs::LocalDirs;
use crate::config::EngineConfig;
use crate::policy::Tenants;
use lorabay_registry::{
    AdapterName, AdapterRecord, Persistence, RegistryLocation, UploadedVersion,
};
use lorabay_scheduler::{AdapterSpec, DownloadQueue};
use lorabay_types::TenantId;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::proto::{AdapterSource, Fingerprint};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

pub struct SpecBuilder {
    tenants: Tenants,
    registry: RegistryLocation,
    operator_dirs: Arc<LocalDirs>,
    /// The tenants' directories, by their `tenant_dir`.
    tenant_dirs: Mutex<HashMap<String, Arc<LocalDirs>>>,
    /// The pinned names, each with its source if a flag gives one.
    pub pinned_sources: BTreeMap<String, Option<String>>,
    /// The paths that flags give, which may therefore lie outside every `--adapter-dir`.
    trusted_paths: HashSet<String>,
}

impl SpecBuilder {
    pub fn new(
        config: &EngineConfig,
        tenants: Tenants,
        adapter_files: &[String],
    ) -> std::io::Result<Self> {
        Ok(Self {
            tenants,
            registry: config.storage.registry.location.clone(),
            operator_dirs: LocalDirs::new(&config.storage.adapter_dirs, adapter_files)?.into(),
            tenant_dirs: Mutex::default(),
            pinned_sources: config.adapters.preloaded(),
            trusted_paths: config.paths_by_name().into_values().collect(),
        })
    }

    /// Returns the spec of a name that is loaded from a path, or `None` for any other record.
    pub fn for_path(&self, record: &AdapterRecord) -> Option<AdapterSpec> {
        let path = record.path.clone()?;
        let tenant = record.name.tenant;
        let is_operator = tenant.is_operator();
        let source = AdapterSource {
            is_unconfined: is_operator && self.trusted_paths.contains(&path),
            source: self.pinned_sources.get(&path).filter(|_| is_operator).cloned().flatten(),
            id: path,
            use_server_token: is_operator,
            is_stored: record.persistence != Persistence::Flag,
            tenant_dir: self.tenant_dir(tenant),
            ..AdapterSource::default()
        };
        Some(AdapterSpec {
            tenant,
            id: record.name.text.clone(),
            download_queue: self.local_dirs(&source.tenant_dir).download_queue(&source),
            origin: Origin::Adapter(source),
            version: record.revision,
            fingerprint: Some(record.fingerprint()),
            pinned: self.is_pinned(&record.name),
        })
    }

    /// Returns the spec of an uploaded version. Only the current version takes the name's pin.
    pub fn for_version(
        &self,
        name: &AdapterName,
        version: &UploadedVersion,
        is_current: bool,
    ) -> AdapterSpec {
        let source = AdapterSource {
            id: self.registry.version_address(name, version.id),
            source: Some(self.registry.adapter_source().into()),
            is_unconfined: true,
            is_stored: true,
            ..AdapterSource::default()
        };
        AdapterSpec {
            tenant: name.tenant,
            id: name.text.clone(),
            origin: Origin::Adapter(source),
            download_queue: DownloadQueue::Uploads,
            version: version.id,
            fingerprint: Some(Fingerprint { sha256: version.sha256.clone(), commit: None }),
            pinned: is_current && self.is_pinned(name),
        }
    }

    /// Returns the spec of an adapter that a request gives by its location. The caller sets the
    /// version.
    pub fn for_unnamed(&self, tenant: TenantId, source: &AdapterSource) -> AdapterSpec {
        AdapterSpec {
            tenant,
            id: source.id.clone(),
            download_queue: self.local_dirs(&source.tenant_dir).download_queue(source),
            origin: Origin::Adapter(source.clone()),
            version: 0,
            fingerprint: None,
            pinned: false,
        }
    }

    /// Returns the spec of a record's path, or those of all its versions.
    pub fn for_record(&self, record: &AdapterRecord) -> Vec<AdapterSpec> {
        let mut specs = Vec::new();
        for version in record.versions() {
            specs.push(self.for_version(&record.name, version, record.is_current(version)));
        }
        specs.extend(self.for_path(record));
        specs
    }

    /// Returns the specs that no request can reach once `new` has replaced `old`. Versions that
    /// both list stay in their tiers, unless they gain or lose the pin.
    pub fn outdated(&self, old: &AdapterRecord, new: &AdapterRecord) -> Vec<AdapterSpec> {
        let mut specs = self.for_record(old);
        if old.history.is_some() {
            let key = |spec: &AdapterSpec| (spec.version, spec.pinned);
            let kept: HashSet<_> = self.for_record(new).iter().map(key).collect();
            specs.retain(|spec| !kept.contains(&key(spec)));
        }
        specs
    }

    pub fn is_pinned(&self, name: &AdapterName) -> bool {
        name.tenant.is_operator() && self.pinned_sources.contains_key(&name.text)
    }

    /// Returns the value of `AdapterSource::tenant_dir`: `None` for the operator, and an empty
    /// string for a tenant without a directory.
    pub fn tenant_dir(&self, tenant: TenantId) -> Option<String> {
        if tenant.is_operator() {
            return None;
        }
        let dir = self.tenants.get(tenant).and_then(|tenant| tenant.adapter_dir.clone());
        Some(dir.unwrap_or_default().to_string_lossy().into())
    }

    pub fn local_dirs(&self, tenant_dir: &Option<String>) -> Arc<LocalDirs> {
        let Some(dir) = tenant_dir else { return self.operator_dirs.clone() };
        let mut tenant_dirs = self.tenant_dirs.lock().unwrap_or_else(PoisonError::into_inner);
        tenant_dirs
            .entry(dir.clone())
            .or_insert_with(|| self.operator_dirs.with_root(dir.into()).into())
            .clone()
    }
}
