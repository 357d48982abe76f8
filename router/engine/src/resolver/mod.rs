//! Turns the adapter id of a request into a lease on that adapter.
//!
//! An id is a name in the registry, or else a location: a directory, an S3 address or a Hub
//! repository. A request may also merge several ids. The resolver builds the adapter's spec, and
//! acquires that from the driver.
//!
//! A new version is a new adapter to the scheduler. A name's version changes with each load. A
//! directory's changes with its files' sizes and times, which are looked up for each request. When
//! a version is replaced, the resolver tells the driver to invalidate it.

mod local_dirs;
mod merge;
mod name_quota;
mod names;
mod preload;
mod specs;
mod unnamed;
mod versions;

pub use merge::MergeRecipe;
pub use preload::DeferredLoads;

use crate::config::EngineConfig;
use crate::driver::{Driver, Lease};
use crate::metrics::{VersionCounters, VersionMetrics};
use crate::policy::Tenants;
use futures_util::future::try_join_all;
use lorabay_registry::{
    ChangeListener, Documents, Registry, Routing, Store, Uploads, UsageLog, VersionHold,
};
use lorabay_text::TextProcessor;
use lorabay_types::{ErrorKind, Priority, Result, Tenant, require};
use name_quota::PendingNames;
use specs::SpecBuilder;
use std::sync::Arc;
use std::time::Duration;

pub const ADAPTER_SOURCES: [&str; 3] = ["local", "s3", "hub"];
const MAX_ID_BYTES: usize = 1024;

/// What the engine needs to admit a request, and to select its adapter.
#[derive(Default)]
pub struct AdapterSelector {
    /// The tenant that sends the request.
    pub tenant: Arc<Tenant>,
    pub choice: AdapterChoice,
    /// `local`, `s3` or `hub`. Without it, registered names come first.
    pub source: Option<String>,
    pub hub_token: Option<String>,
    /// Chooses the version of a name whose traffic is split.
    pub routing: Routing,
    pub priority: Priority,
    /// The memory of the parsed body, which counts against `--max-concurrent-requests`.
    pub parsed_bytes: usize,
}

#[derive(Default)]
pub enum AdapterChoice {
    #[default]
    Base,
    One(String),
    Merge(MergeRecipe),
}

impl AdapterChoice {
    pub fn id(&self) -> Option<String> {
        match self {
            AdapterChoice::Base => None,
            AdapterChoice::One(id) => Some(id.clone()),
            AdapterChoice::Merge(recipe) => Some(recipe.id()),
        }
    }

    pub fn members(&self) -> Vec<String> {
        match self {
            AdapterChoice::Merge(recipe) => recipe.ids.clone(),
            single => single.id().into_iter().collect(),
        }
    }
}

pub struct ResolvedAdapter {
    pub lease: Lease,
    /// The version number of the adapter, or of each member of a merge. Only uploads have one.
    pub versions: Vec<Option<u32>>,
    /// Keeps those versions' files, so that a restarted shard can read them again.
    version_holds: Vec<VersionHold>,
    /// The metrics of the version, if the adapter is a single upload.
    pub counters: Option<Arc<VersionCounters>>,
}

impl From<Lease> for ResolvedAdapter {
    fn from(lease: Lease) -> Self {
        Self { lease, versions: vec![None], version_holds: Vec::new(), counters: None }
    }
}

pub struct AdapterResolver {
    driver: Driver,
    registry: Registry,
    specs: Arc<SpecBuilder>,
    tenants: Tenants,
    pending_names: PendingNames,
    version_metrics: Arc<VersionMetrics>,
    default_source: Option<String>,
    shares_server_hub_token: bool,
    revalidation_interval: Duration,
    hub_token_ttl: Duration,
}

impl AdapterResolver {
    /// `adapter_files` are the files that the shard may read of an adapter's directory.
    pub fn new(
        driver: Driver,
        config: &EngineConfig,
        store: Arc<dyn Store>,
        tenants: Tenants,
        adapter_files: &[String],
        version_metrics: Arc<VersionMetrics>,
    ) -> anyhow::Result<Self> {
        driver.set_tenants(tenants.clone());
        let specs = Arc::new(SpecBuilder::new(config, tenants.clone(), adapter_files)?);
        let registry = Registry::new(
            store,
            &config.storage.registry,
            Uploads::new(config.upload_limits(), adapter_files),
            invalidate_on_change(driver.clone(), specs.clone()),
        );
        for (name, path) in config.paths_by_name() {
            registry.add_from_flag(&name, &path);
        }
        Ok(Self {
            driver,
            registry,
            specs,
            tenants,
            pending_names: PendingNames::default(),
            version_metrics,
            default_source: config.adapters.default_source(),
            shares_server_hub_token: config.adapters.shares_server_hub_token(),
            revalidation_interval: config.adapters.adapter_revalidation_s,
            hub_token_ttl: config.adapters.hub_token_ttl_s,
        })
    }

    /// Opens a log of usage in the registry.
    pub(crate) fn usage_log(&self) -> UsageLog {
        self.registry.usage_log()
    }

    /// Returns the registry's documents, if `--adapter-registry` makes this server a replica.
    pub(crate) fn shared_documents(&self) -> Option<Documents> {
        self.registry.stores_loads().then(|| self.registry.documents())
    }

    pub(crate) fn is_registry_up(&self) -> bool {
        self.registry.is_up()
    }

    /// Leases the selected adapter, and waits for its download if no tier has it. Returns `None`
    /// for the base model.
    pub async fn resolve(&self, mut selector: AdapterSelector) -> Result<Option<ResolvedAdapter>> {
        selector.source = selector.source.map(|source| source.to_lowercase());
        match std::mem::take(&mut selector.choice) {
            AdapterChoice::Base => Ok(None),
            AdapterChoice::One(id) => self.lease(&id, &selector).await.map(Some),
            AdapterChoice::Merge(recipe) => self.lease_merge(recipe, &selector).await.map(Some),
        }
    }

    async fn lease(&self, id: &str, selector: &AdapterSelector) -> Result<ResolvedAdapter> {
        let AdapterSelector { tenant, source, hub_token, routing, priority, .. } = selector;
        check_id(id)?;
        if let Some(source) = source.as_deref()
            && !ADAPTER_SOURCES.contains(&source)
        {
            let message = format!("`adapter_source` is {source:?}, but must be local, s3 or hub");
            return Err(ErrorKind::AdapterUnusable.error(message));
        }
        // LoRAX's clients send the source along with the id of a preloaded adapter.
        let may_be_name = source.is_none() || self.specs.pinned_sources.get(id) == Some(source);
        if may_be_name
            && let Some(adapter) = self.lease_named(tenant.id, *priority, id, *routing).await?
        {
            return Ok(adapter);
        }
        let default_source = self.default_source.clone().filter(|_| tenant.id.is_operator());
        let source = source.clone().or(default_source);
        let lease =
            self.lease_unnamed(tenant.id, *priority, id.into(), source, hub_token.clone()).await;
        lease.map(Into::into).map_err(|error| {
            if error.kind == ErrorKind::AdapterNotFound
                && may_be_name
                && let Err(outage) = self.registry.check_knows_all_names(id)
            {
                return outage;
            }
            self.mention_staged_versions(tenant.id, id, error)
        })
    }

    async fn lease_merge(
        &self,
        recipe: MergeRecipe,
        selector: &AdapterSelector,
    ) -> Result<ResolvedAdapter> {
        // Leasing the members authorises the caller, and finds their current versions.
        let members = try_join_all(recipe.ids.iter().map(|id| self.lease(id, selector))).await?;
        let spec = recipe.spec(selector.tenant.id, &members);
        let text_processors = members.iter().map(|member| &member.lease.text_processor);
        let Some(text_processor) = TextProcessor::for_merge(text_processors) else {
            let error =
                ErrorKind::AdapterUnusable.error("its members differ in their vocabularies");
            return Err(error.about_adapter(&spec.id));
        };
        let mut lease = self.driver.acquire_for(spec.tenant, selector.priority, spec).await?;
        lease.text_processor = text_processor;
        lease.is_private = members.iter().any(|member| member.lease.is_private);
        lease.source = members[0].lease.source.clone();
        let versions = members.iter().flat_map(|member| member.versions.clone()).collect();
        let version_holds = members.into_iter().flat_map(|member| member.version_holds).collect();
        Ok(ResolvedAdapter { lease, versions, version_holds, counters: None })
    }
}

/// Returns the registry's listener, which invalidates a name's old adapters when the name changes.
fn invalidate_on_change(driver: Driver, specs: Arc<SpecBuilder>) -> ChangeListener {
    Box::new(move |old, new| {
        for spec in specs.outdated(old, new) {
            driver.invalidate(spec);
        }
    })
}

fn check_id(id: &str) -> Result<()> {
    require!(
        (1..=MAX_ID_BYTES).contains(&id.len()),
        "an adapter's name or path must have 1 to {MAX_ID_BYTES} bytes"
    );
    require!(
        !id.contains(char::is_control),
        "an adapter's name or path cannot have control characters"
    );
    Ok(())
}
