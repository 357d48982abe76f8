//! The engine's configuration, which consists of the flag groups of `lorabay serve`.
//!
//! To add a flag, add a field to its group. The launcher parses these groups beside its own.

mod adapters;
mod catalog;
mod chat;
mod faults;
mod generation;
mod images;
mod limits;
mod storage;
pub mod values;

pub use adapters::AdapterFlags;
pub use catalog::NamedAdapter;
pub use chat::ChatFlags;
pub use faults::FaultFlags;
pub use generation::{GenerationFlags, LogprobsMode};
pub use images::ImageFlags;
pub use limits::LimitFlags;
pub use storage::{Storage, StorageFlags};

use crate::policy::AccessControl;
use crate::shard::ShardTimeouts;
use anyhow::{Result, ensure};
use lorabay_registry::UploadLimits;
use std::collections::{BTreeMap, HashSet};

/// Names the base model, even where `--adapter-id` sets a default.
pub const BASE_MODEL: &str = "__base_model__";

pub struct EngineConfig {
    pub model_id: String,
    pub served_model_name: String,
    pub generation: GenerationFlags,
    pub adapters: AdapterFlags,
    /// The entries of `--adapter-catalog`.
    pub catalog: Vec<NamedAdapter>,
    pub storage: Storage,
    pub limits: LimitFlags,
    pub chat: ChatFlags,
    pub images: ImageFlags,
    pub access: AccessControl,
    pub faults: FaultFlags,
}

impl EngineConfig {
    /// Checks what can be checked before the model loads.
    pub fn validate(&self) -> Result<()> {
        ensure!(self.limits.max_total_tokens() != Some(1), "--max-total-tokens must be at least 2");
        let mut names = HashSet::new();
        for NamedAdapter { name, path } in self.adapters.lora_modules.iter().chain(&self.catalog) {
            ensure!(
                !name.is_empty() && !path.is_empty(),
                "adapter {name:?} at {path:?} needs both a name and a path"
            );
            ensure!(!self.is_base_model(name), "adapter {name:?} has the base model's name");
            ensure!(names.insert(name), "adapter {name:?} is named twice");
        }
        Ok(())
    }

    pub fn is_base_model(&self, id: &str) -> bool {
        ["", BASE_MODEL, &self.served_model_name, &self.model_id].contains(&id)
    }

    /// Returns the path of each name that flags give. A pinned id is a name for itself, unless the
    /// catalog or `--lora-modules` has that name.
    pub(crate) fn paths_by_name(&self) -> BTreeMap<String, String> {
        let mut paths = BTreeMap::new();
        for id in self.adapters.preloaded().into_keys() {
            paths.insert(id.clone(), id);
        }
        for adapter in self.catalog.iter().chain(&self.adapters.lora_modules) {
            paths.insert(adapter.name.clone(), adapter.path.clone());
        }
        paths
    }

    pub(crate) fn upload_limits(&self) -> UploadLimits {
        UploadLimits {
            max_versions: self.storage.max_adapter_versions,
            max_adapter_size: self.limits.max_adapter_size.as_u64(),
            max_adapter_config_size: self.limits.max_adapter_config_size.as_u64(),
        }
    }

    pub(crate) fn shard_timeouts(&self) -> ShardTimeouts {
        ShardTimeouts {
            silence: self.faults.shard_timeout_s,
            step: self.faults.step_timeout_s,
            download: self.limits.download_timeout_s,
        }
    }
}
