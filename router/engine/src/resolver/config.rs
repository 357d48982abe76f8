//! The flags that say which names exist at the start, and where adapters may come from.

use lorabay_registry::{RegistryConfig, UploadLimits};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub struct NamedAdapter {
    pub name: String,
    pub path: String,
}

pub struct ResolverConfig {
    pub lora_modules: Vec<NamedAdapter>,
    pub catalog: Vec<NamedAdapter>,
    /// The ids to pin, each with its source if a flag gives one.
    pub preloaded: BTreeMap<String, Option<String>>,
    /// The source of requests that give none.
    pub default_source: Option<String>,
    pub registry: RegistryConfig,
    pub upload_limits: UploadLimits,
    /// Whether requests without a Hub token may use the server's.
    pub shares_server_hub_token: bool,
    pub revalidation_interval: Duration,
    pub hub_token_ttl: Duration,
    pub adapter_dirs: Vec<PathBuf>,
}

impl ResolverConfig {
    /// Returns the path of each name that flags give. A pinned id is a name for itself, unless the
    /// catalog or `--lora-modules` has that name.
    pub(super) fn paths_by_name(&self) -> BTreeMap<&str, &str> {
        let mut paths = BTreeMap::new();
        for id in self.preloaded.keys() {
            paths.insert(id.as_str(), id.as_str());
        }
        for adapter in self.catalog.iter().chain(&self.lora_modules) {
            paths.insert(adapter.name.as_str(), adapter.path.as_str());
        }
        paths
    }
}
