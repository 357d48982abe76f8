//! From what a request calls its adapter to a lease on it.

mod config;
mod folders;
mod history;
mod merge;
mod names;
mod permissions;
mod preload;
mod record;
mod registry;
mod registry_client;
mod table;
mod unnamed;
mod uploads;
mod versions;

pub use config::{NamedAdapter, NamingConfig, RegistryConfig};
pub use history::{History, split_version};
pub use merge::Recipe;
pub use names::Names;
pub use record::{Name, Record};
pub use uploads::{Incoming, UploadLimits};

use crate::driver::Lease;
use crate::error::{Kind, Result, require};
use crate::tenant::Tenant;
use crate::text::Vocabulary;
use futures_util::future::try_join_all;
use std::sync::Arc;
use uploads::Folder;

pub const SOURCES: [&str; 3] = ["local", "s3", "hub"];
const MAX_ID_BYTES: usize = 1024;

#[derive(Default)]
pub struct Selector {
    /// Who asks.
    pub tenant: Arc<Tenant>,
    pub choice: Choice,
    /// `local`, `s3` or `hub`. Without it, registered names come first.
    pub source: Option<String>,
    pub token: Option<String>,
}

#[derive(Default)]
pub enum Choice {
    #[default]
    Base,
    One(String),
    Merge(Recipe),
}

impl Choice {
    pub fn id(&self) -> Option<String> {
        match self {
            Choice::Base => None,
            Choice::One(id) => Some(id.clone()),
            Choice::Merge(recipe) => Some(recipe.id()),
        }
    }

    pub fn members(&self) -> Vec<String> {
        match self {
            Choice::Merge(recipe) => recipe.ids.clone(),
            other => other.id().into_iter().collect(),
        }
    }
}

pub struct Leased {
    pub lease: Lease,
    /// For the adapter, or for each member of a merge: its version, if it is an upload.
    pub versions: Vec<Option<u32>>,
    /// Their files, from which a restarted shard reads them again.
    _folders: Vec<Arc<Folder>>,
}

impl From<Lease> for Leased {
    fn from(lease: Lease) -> Self {
        Self { lease, versions: vec![None], _folders: Vec::new() }
    }
}

impl Names {
    pub async fn resolve(&self, mut selector: Selector) -> Result<Option<Leased>> {
        selector.source = selector.source.map(|source| source.to_lowercase());
        let recipe = match std::mem::take(&mut selector.choice) {
            Choice::Base => return Ok(None),
            Choice::One(id) => return self.lease(&id, &selector).await.map(Some),
            Choice::Merge(recipe) => recipe,
        };
        // Leasing the members authorises the caller, and finds their current versions.
        let members = try_join_all(recipe.ids.iter().map(|id| self.lease(id, &selector))).await?;
        let spec = recipe.spec(selector.tenant.id, &members);
        let vocabulary = Vocabulary::common(members.iter().map(|member| &member.lease.vocabulary));
        let differ = || {
            Kind::AdapterUnusable
                .error("its members differ in their vocabularies")
                .about_adapter(&spec.id)
        };
        let vocabulary = vocabulary.ok_or_else(differ)?;
        let mut lease = self.driver.acquire(spec).await?;
        (lease.vocabulary, lease.source) = (vocabulary, members[0].lease.source.clone());
        let versions = members.iter().flat_map(|member| member.versions.clone()).collect();
        let _folders = members.into_iter().flat_map(|member| member._folders).collect();
        Ok(Some(Leased { lease, versions, _folders }))
    }

    async fn lease(
        &self,
        id: &str,
        Selector { tenant, source, token, .. }: &Selector,
    ) -> Result<Leased> {
        check_id(id)?;
        if let Some(other) = source.as_deref().filter(|source| !SOURCES.contains(source)) {
            return Err(Kind::AdapterUnusable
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
