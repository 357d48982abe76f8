//! From what a request calls its adapter to a lease on it.

mod config;
mod local_dirs;
mod merge;
mod names;
mod preload;
mod table;
mod unnamed;
mod versions;

pub use config::{NamedAdapter, ResolverConfig};
pub use merge::MergeRecipe;
pub use names::AdapterResolver;

use crate::driver::Lease;
use futures_util::future::try_join_all;
use lorabay_registry::VersionDir;
use lorabay_text::TextProcessor;
use lorabay_types::{ErrorKind, Result, Tenant, require};
use std::sync::Arc;

pub const ADAPTER_SOURCES: [&str; 3] = ["local", "s3", "hub"];
const MAX_ID_BYTES: usize = 1024;

#[derive(Default)]
pub struct AdapterSelector {
    /// Who asks.
    pub tenant: Arc<Tenant>,
    pub choice: AdapterChoice,
    /// `local`, `s3` or `hub`. Without it, registered names come first.
    pub source: Option<String>,
    pub hub_token: Option<String>,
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
            other => other.id().into_iter().collect(),
        }
    }
}

pub struct ResolvedAdapter {
    pub lease: Lease,
    /// For the adapter, or for each member of a merge: its version, if it is an upload.
    pub versions: Vec<Option<u32>>,
    /// Their files, from which a restarted shard reads them again.
    _folders: Vec<Arc<VersionDir>>,
}

impl From<Lease> for ResolvedAdapter {
    fn from(lease: Lease) -> Self {
        Self { lease, versions: vec![None], _folders: Vec::new() }
    }
}

impl AdapterResolver {
    pub async fn resolve(&self, mut selector: AdapterSelector) -> Result<Option<ResolvedAdapter>> {
        selector.source = selector.source.map(|source| source.to_lowercase());
        let recipe = match std::mem::take(&mut selector.choice) {
            AdapterChoice::Base => return Ok(None),
            AdapterChoice::One(id) => return self.lease(&id, &selector).await.map(Some),
            AdapterChoice::Merge(recipe) => recipe,
        };
        // Leasing the members authorises the caller, and finds their current versions.
        let members = try_join_all(recipe.ids.iter().map(|id| self.lease(id, &selector))).await?;
        let spec = recipe.spec(selector.tenant.id, &members);
        let vocabulary =
            TextProcessor::for_merge(members.iter().map(|member| &member.lease.text_processor));
        let differ = || {
            ErrorKind::AdapterUnusable
                .error("its members differ in their vocabularies")
                .about_adapter(&spec.id)
        };
        let vocabulary = vocabulary.ok_or_else(differ)?;
        let mut lease = self.driver.acquire(spec).await?;
        (lease.text_processor, lease.source) = (vocabulary, members[0].lease.source.clone());
        let versions = members.iter().flat_map(|member| member.versions.clone()).collect();
        let _folders = members.into_iter().flat_map(|member| member._folders).collect();
        Ok(Some(ResolvedAdapter { lease, versions, _folders }))
    }

    async fn lease(
        &self,
        id: &str,
        AdapterSelector { tenant, source, hub_token: token, .. }: &AdapterSelector,
    ) -> Result<ResolvedAdapter> {
        check_id(id)?;
        if let Some(other) = source.as_deref().filter(|source| !ADAPTER_SOURCES.contains(source)) {
            return Err(ErrorKind::AdapterUnusable
                .error(format!("`adapter_source` is {other:?}, but must be local, s3 or hub")));
        }
        // LoRAX's clients send the source along with the id of a preloaded adapter.
        if (source.is_none() || self.pinned_sources.get(id) == Some(source))
            && let Some(leased) = self.lease_named(tenant.id, id).await?
        {
            return Ok(leased);
        }
        let usual = self.default_source.clone().filter(|_| tenant.id.is_operator());
        let source = source.clone().or(usual);
        self.lease_unnamed(tenant.id, id.into(), source, token.clone()).await.map(Into::into)
    }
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
