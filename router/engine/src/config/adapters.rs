//! Defines the flags that size the adapters' tiers, and that name the adapters to load at start.

use super::catalog::{self, NamedAdapter};
use super::values::{count, fraction_below_one, seconds};
use crate::resolver::ADAPTER_SOURCES;
use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Args, Clone)]
pub struct AdapterFlags {
    /// The fraction of device memory for the adapter pool. 0 sizes the pool for
    /// --max-active-adapters adapters of rank 16, within half of the free memory
    #[arg(long, env, value_name = "SHARE", default_value_t = 0.1, value_parser = fraction_below_one)]
    pub adapter_memory_fraction: f64,
    /// The most adapters in the pool at once
    #[arg(long, env, value_name = "N", default_value_t = 1024, value_parser = count(1 << 16))]
    pub max_active_adapters: usize,
    /// How long an adapter waits for the pool before busy ones are drained for it, and how long it
    /// then runs at least
    #[arg(long, env, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    pub adapter_cycle_time_s: Duration,
    /// The host memory for adapters outside the pool [default: a tenth of device memory; with GPUs,
    /// a quarter of RAM]
    #[arg(long, value_name = "SIZE")]
    pub adapter_host_memory: Option<ByteSize>,
    /// The disk space in TMPDIR for adapters that do not fit in host memory
    #[arg(long, value_name = "SIZE", default_value = "10GiB")]
    pub adapter_disk_cache: ByteSize,
    /// Adapters to name and load at start
    #[arg(long, value_name = "NAME=PATH", num_args = 1.., value_parser = catalog::parse_entry)]
    pub lora_modules: Vec<NamedAdapter>,
    /// Adapters to name at start: a JSON file of names and paths, or a directory of adapter
    /// directories and GGUF files
    #[arg(long, value_name = "PATH")]
    adapter_catalog: Option<PathBuf>,
    /// Adapters to pin in the pool
    #[arg(long, env, value_name = "ID", num_args = 1..)]
    preloaded_adapter_ids: Vec<String>,
    /// The source of --preloaded-adapter-ids [default: --adapter-source]
    #[arg(long, env, value_name = "SOURCE", value_parser = ADAPTER_SOURCES)]
    preloaded_adapter_source: Option<String>,
    /// The adapter for requests that name none. It is pinned in the pool
    #[arg(long, env, value_name = "ID")]
    adapter_id: Option<String>,
    /// The source of --adapter-id [default: a directory, else S3 or the Hub by its form]
    #[arg(long, env, value_name = "SOURCE", value_parser = ADAPTER_SOURCES)]
    adapter_source: Option<String>,
    /// The source for requests without `adapter_source` [default: --adapter-source]
    #[arg(long, env, value_name = "SOURCE", value_parser = ADAPTER_SOURCES)]
    default_adapter_source: Option<String>,
    /// How long a cached adapter is served before its source is checked again, if requests name it
    /// by its Hub id, S3 address or directory
    #[arg(long, env, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub adapter_revalidation_s: Duration,
    /// How long a caller's token may use a cached private adapter while the Hub is down. If this is
    /// shorter than --adapter-revalidation-s, the token is checked this often
    #[arg(long, env, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    pub hub_token_ttl_s: Duration,
}

impl AdapterFlags {
    /// Returns the adapter for requests that name none.
    pub fn default_adapter(&self) -> Option<String> {
        self.adapter_id.clone().filter(|id| !id.is_empty())
    }

    /// Returns whether requests without a Hub token may use the server's, as in LoRAX.
    pub fn shares_server_hub_token(&self) -> bool {
        std::env::var("LORAX_USE_GLOBAL_HF_TOKEN").is_ok_and(|value| value == "1")
    }

    /// Returns the source for requests that give none.
    pub fn default_source(&self) -> Option<String> {
        self.default_adapter_source.clone().or(self.adapter_source.clone())
    }

    /// Maps the id of each adapter that is pinned in the pool to its source.
    pub fn preloaded(&self) -> BTreeMap<String, Option<String>> {
        let source = self.preloaded_adapter_source.clone().or(self.adapter_source.clone());
        let mut preloaded = BTreeMap::new();
        for id in &self.preloaded_adapter_ids {
            preloaded.insert(id.clone(), source.clone());
        }
        if let Some(id) = self.default_adapter() {
            preloaded.insert(id, self.adapter_source.clone());
        }
        preloaded
    }

    pub fn read_catalog(&self) -> Result<Vec<NamedAdapter>> {
        match &self.adapter_catalog {
            Some(path) => catalog::read(path),
            None => Ok(Vec::new()),
        }
    }
}
