//! Builds a shard's settings and environment from the flags.

use super::Flags;
use clap::ValueEnum;
use lorabay_engine::config::Storage;
use lorabay_types::proto::ShardSettings;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

impl Flags {
    /// Builds the settings of the shard with this rank.
    pub fn shard_settings(&self, rank: usize, scratch: &Path, storage: &Storage) -> ShardSettings {
        let Self { model, device, generation, adapters, limits, images, .. } = self;
        // The flags' parsers keep each count within the range of its field.
        ShardSettings {
            rank: rank as u32,
            num_shard: device.num_shard as u32,
            scratch: scratch.display().to_string(),
            socket_path: scratch.join(format!("shard-{rank}.sock")).display().to_string(),

            model_id: model.id().into(),
            revision: model.revision().map(Into::into),
            is_on_s3: model.is_on_s3(),
            download_only: model.download_only,
            dtype: value_name(model.dtype),
            model_impl: value_name(model.model_impl),
            quantize: model.quantize.method().map(value_name),
            generation_config: generation.generation_config.clone(),
            skip_checks: model.skip_check.iter().copied().map(value_name).collect(),
            weight_cache_dir: model.weight_cache.directory().map(|path| path.display().to_string()),
            weight_cache_size: model.weight_cache.weight_cache_size.as_u64(),

            device: value_name(device.device),
            threads: device.threads.map(|count| count as u32),
            device_memory: device.device_memory.map(|size| size.as_u64()),
            gpu_memory_utilization: device.gpu_memory_utilization,

            adapter_dirs: to_strings(&storage.adapter_dirs),
            adapter_buckets: storage.adapter_buckets.clone().unwrap_or_default(),
            allows_any_bucket: storage.adapter_buckets.is_none(),
            private_dirs: to_strings(&storage.private_dirs),
            adapter_memory_fraction: adapters.adapter_memory_fraction,
            adapter_host_memory: adapters.adapter_host_memory.map(|size| size.as_u64()),
            max_active_adapters: adapters.max_active_adapters as u32,
            max_adapter_size: limits.max_adapter_size.as_u64(),
            max_adapter_config_size: limits.max_adapter_config_size.as_u64(),

            max_total_tokens: limits.max_total_tokens().map(|count| count as u32),
            max_batch_prefill_tokens: limits.max_batch_prefill_tokens.map(|count| count as u32),
            max_batch_total_tokens: limits.max_batch_total_tokens.map(|count| count as u64),

            max_images: images.max_images.into(),
            max_image_size: images.max_image_size.as_u64(),
            max_image_pixels: images.max_image_pixels as u32,
            allowed_media_domains: images.allowed_media_domains.clone(),
            mm_processor_kwargs: images.mm_processor_kwargs.clone(),
        }
    }

    /// Returns LoRAX's settings for the Hub as the environment variables that huggingface_hub
    /// reads.
    pub fn shard_environment(&self) -> Vec<(&'static str, OsString)> {
        let mut environment = Vec::new();
        let tokens = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"].map(std::env::var_os);
        if let Some(token) = tokens.into_iter().flatten().find(|token| !token.is_empty()) {
            environment.push(("HF_TOKEN", token));
        }
        if let Some(cache_dir) = &self.model.huggingface_hub_cache {
            environment.push(("HF_HUB_CACHE", cache_dir.into()));
        }
        environment
    }
}

/// Returns the canonical name that a value has on the command line, which the shard uses too.
fn value_name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no variant is skipped").get_name().into()
}

fn to_strings(paths: &[PathBuf]) -> Vec<String> {
    paths.iter().map(|path| path.display().to_string()).collect()
}
