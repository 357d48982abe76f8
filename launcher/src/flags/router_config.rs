//! Builds the router's configuration from the flags.

use super::{Flags, Storage};
use anyhow::{Result, ensure};
use lorabay_engine::{EngineConfig, NamedAdapter, Policy, ResolverConfig, ShardTimeouts};
use lorabay_registry::UploadLimits;
use lorabay_router::ServerConfig;
use std::collections::HashSet;

impl Flags {
    /// Builds the router's configuration, and checks what can be checked before the model loads.
    pub fn router_config(&self, is_loopback: bool, storage: &Storage) -> Result<ServerConfig> {
        self.model.validate()?;
        ensure!(self.limits.max_total_tokens() != Some(1), "--max-total-tokens must be at least 2");
        let engine = EngineConfig {
            model_id: self.model.id().into(),
            served_model_name: self.model.served_name().into(),
            chat_template: self.chat.chat_template.clone(),
            separates_reasoning: self.chat.separates_reasoning(),
            resolver: self.resolver_config(storage)?,
            policy: self.policy(is_loopback)?,
            max_concurrent_requests: self.limits.max_concurrent_requests,
            max_input_length: self.limits.max_input_length,
            queue_limits: self.limits.queue_limits(),
            timeouts: ShardTimeouts {
                silence: self.faults.shard_timeout_s,
                step: self.faults.step_timeout_s,
                download: self.limits.download_timeout_s,
            },
            max_restarts: self.faults.max_restarts,
            shutdown_timeout: self.faults.shutdown_timeout_s,
            max_active_adapters: self.adapters.max_active_adapters,
            adapter_cycle_time: self.adapters.adapter_cycle_time_s,
            adapter_disk_cache: self.adapters.adapter_disk_cache.as_u64(),
            default_adapter: self.adapters.default_adapter(),
            seed: self.generation.seed,
            logprobs_mode: self.generation.logprobs_mode,
            embedding_dim: self.generation.embedding_dim.filter(|dim| *dim > 0),
            num_speculative_tokens: self.generation.speculative_tokens,
            max_images: self.images.max_images.into(),
        };
        validate_adapter_names(&engine)?;
        Ok(ServerConfig { engine, cors: self.access.cors().layer()? })
    }

    fn resolver_config(&self, storage: &Storage) -> Result<ResolverConfig> {
        let use_global_token = std::env::var("LORAX_USE_GLOBAL_HF_TOKEN");
        Ok(ResolverConfig {
            lora_modules: self.adapters.lora_modules.clone(),
            catalog: self.adapters.read_catalog()?,
            preloaded: self.adapters.preloaded(),
            default_source: self.adapters.default_source(),
            registry: storage.registry.clone(),
            upload_limits: UploadLimits {
                max_versions: self.storage.max_adapter_versions,
                max_adapter_size: self.limits.max_adapter_size.as_u64(),
                max_adapter_config_size: self.limits.max_adapter_config_size.as_u64(),
            },
            revalidation_interval: self.adapters.adapter_revalidation_s,
            hub_token_ttl: self.adapters.hub_token_ttl_s,
            adapter_dirs: storage.adapter_dirs.clone(),
            shares_server_hub_token: use_global_token.is_ok_and(|value| value == "1"),
        })
    }

    fn policy(&self, is_loopback: bool) -> Result<Policy> {
        let limits = &self.limits;
        Ok(Policy {
            access: self.access.access_control(is_loopback)?,
            max_body_size: limits.max_body_size.as_u64().try_into()?,
            max_json_depth: limits.max_json_depth,
            max_merged_adapters: limits.max_merged_adapters,
            max_unread_size: limits.max_unread_size.as_u64().try_into()?,
            max_response_memory: limits.max_reply_memory.as_u64().try_into()?,
            max_best_of: limits.max_best_of,
            max_stop_sequences: limits.max_stop_sequences.unwrap_or(4),
            max_n: limits.max_n,
            max_openai_stop_sequences: limits.max_stop_sequences.unwrap_or(256),
        })
    }
}

/// Checks the names that `--lora-modules` and `--adapter-catalog` give.
fn validate_adapter_names(config: &EngineConfig) -> Result<()> {
    let adapters = config.resolver.lora_modules.iter().chain(&config.resolver.catalog);
    let mut names = HashSet::new();
    for NamedAdapter { name, path } in adapters {
        ensure!(
            !name.is_empty() && !path.is_empty(),
            "adapter {name:?} at {path:?} needs both a name and a path"
        );
        ensure!(!config.is_base_model(name), "adapter {name:?} has the base model's name");
        ensure!(names.insert(name), "adapter {name:?} is named twice");
    }
    Ok(())
}
