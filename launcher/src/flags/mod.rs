//! The flags of `lorabay serve`, and what the router and the shard each get of them.

mod chat;
mod images;
mod operation;
mod policy;
mod quantize;
mod storage;
mod values;

use crate::catalog;
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Parser, ValueEnum};
use lorabay_engine::{
    ADAPTER_SOURCES, EngineConfig, LogprobsMode, NamedAdapter, ResolverConfig, RestartSettings,
};
use lorabay_registry::UploadLimits;
use lorabay_router::ServerConfig;
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
pub use storage::Storage;
use values::{
    Tokens, count, fraction, generation_config, logprobs_mode, seconds, share, speculative_tokens,
    tokens,
};

/// Serves a base model, and any LoRA adapter that a request names.
#[derive(Parser)]
#[command(name = "lorabay serve", version, allow_negative_numbers = true)]
pub struct Flags {
    /// A Hub id, which may end in @REVISION, a directory, or s3://bucket/prefix
    #[arg(long, env, visible_alias = "model", required_unless_present = "vllm_model")]
    model_id: Option<String>,
    /// As in `vllm serve MODEL`
    #[arg(value_name = "MODEL", conflicts_with = "model_id", hide = true)]
    vllm_model: Option<String>,
    /// Where the model is. Needed only for an S3 address without s3://
    #[arg(long, env, value_parser = ADAPTER_SOURCES)]
    source: Option<String>,
    /// The model's branch, tag or commit on the Hub
    #[arg(long, env)]
    revision: Option<String>,
    /// What /v1 routes call the base model [default: the model id]
    #[arg(long)]
    served_model_name: Option<String>,
    #[arg(long, visible_alias = "host", default_value = "127.0.0.1")]
    pub hostname: String,
    /// 0 picks a free port
    #[arg(long, short, env, default_value_t = 3000)]
    pub port: u16,
    /// Serves JetStream's gRPC services on this port too
    #[arg(long, value_name = "PORT")]
    pub grpc_port: Option<u16>,
    /// auto is cuda where the machine has an NVIDIA card
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    device: Device,
    /// The threads that run the model [default: one for each core that the process may use]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    threads: Option<usize>,
    /// auto is the model's own where that is 16 bits and safe on the device; else float32 on a CPU
    /// and bfloat16 on a GPU or with quantised weights
    #[arg(long, env, value_enum, default_value_t = Dtype::Auto)]
    dtype: Dtype,
    /// What runs the model. auto is native where there is such an implementation
    #[arg(long, value_enum, default_value_t = ModelImpl::Auto)]
    model_impl: ModelImpl,
    #[command(flatten)]
    quantize: quantize::QuantizeFlags,
    /// The limit for weights, adapter pool and KV cache together, such as 2GiB [default: all]
    #[arg(long, value_name = "SIZE")]
    device_memory: Option<ByteSize>,
    /// The same limit as a share of a GPU's memory
    #[arg(long, env = "CUDA_MEMORY_FRACTION", alias = "cuda-memory-fraction", value_name = "SHARE", value_parser = share)]
    gpu_memory_utilization: Option<f64>,
    /// Splits the model over this many devices, by tensor parallelism
    #[arg(long, env, visible_alias = "tensor-parallel-size", value_name = "N", default_value_t = 1, value_parser = count(64))]
    pub num_shard: usize,
    /// Where models from the Hub are kept
    #[arg(long, env, value_name = "DIR", alias = "download-dir")]
    huggingface_hub_cache: Option<PathBuf>,
    /// Where /v1 routes get their defaults for sampling: auto for the generation configs of the model
    /// and the adapter, vllm for none, or a directory with another
    #[arg(long, value_name = "auto|vllm|DIR", default_value = "auto", value_parser = generation_config)]
    generation_config: String,
    /// Makes the seeds of requests that send none the same at each start [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Whether log-probabilities under /v1 are the model's own, or those after temperature and
    /// filters. auto gives the latter to requests that want tokens as ids, as trainers do
    #[arg(long, value_name = "auto|raw_logprobs|processed_logprobs", default_value = "auto", value_parser = logprobs_mode)]
    logprobs_mode: LogprobsMode,
    /// The `dimensions` of embeddings whose requests name none [default: all]
    #[arg(long, env, value_name = "N")]
    embedding_dim: Option<usize>,
    /// The most tokens that are guessed ahead for a request in one step. 0 switches that off
    #[arg(long, env, value_name = "auto|N", default_value = "auto", value_parser = speculative_tokens)]
    speculative_tokens: usize,
    /// Serves what this check would refuse. Repeats
    #[arg(long, value_name = "NAME", value_enum)]
    skip_check: Vec<Check>,
    /// Fetches the model from the Hub, and exits
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub download_only: bool,
    /// Logs one JSON object per line
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub json_output: bool,
    /// Sends traces to this OpenTelemetry collector, over gRPC
    #[arg(long, env, value_name = "URL", alias = "otlp-traces-endpoint")]
    pub otlp_endpoint: Option<String>,

    /// The share of device memory that is the adapter pool. 0 sizes the pool for
    /// --max-active-adapters adapters of rank 16, within half of the free memory
    #[arg(long, env, value_name = "SHARE", default_value_t = 0.1, value_parser = fraction, help_heading = "Adapters")]
    adapter_memory_fraction: f64,
    /// The most adapters in the pool at once
    #[arg(long, env, value_name = "N", default_value_t = 1024, value_parser = count(1 << 16), help_heading = "Adapters")]
    max_active_adapters: usize,
    /// How long an adapter waits before busy ones are drained for it
    #[arg(long, env, value_name = "SECONDS", default_value = "2", value_parser = seconds, help_heading = "Adapters")]
    adapter_cycle_time_s: Duration,
    /// For adapters outside the pool [default: a tenth of device memory; with GPUs, a quarter of RAM]
    #[arg(long, value_name = "SIZE", help_heading = "Adapters")]
    adapter_host_memory: Option<ByteSize>,
    /// For adapters that host memory has no room for. It lies in TMPDIR
    #[arg(long, value_name = "SIZE", default_value = "10GiB", help_heading = "Adapters")]
    adapter_disk_cache: ByteSize,
    /// Adapters to name and read at start
    #[arg(long, value_name = "NAME=PATH", num_args = 1.., value_parser = catalog::entry, help_heading = "Adapters")]
    lora_modules: Vec<NamedAdapter>,
    /// A JSON file of names and paths, or a directory of adapter directories
    #[arg(long, value_name = "PATH", help_heading = "Adapters")]
    adapter_catalog: Option<PathBuf>,
    /// Adapters to keep in the pool always
    #[arg(long, env, value_name = "ID", num_args = 1.., help_heading = "Adapters")]
    preloaded_adapter_ids: Vec<String>,
    /// Where those are [default: --adapter-source]
    #[arg(long, env, value_name = "SOURCE", value_parser = ADAPTER_SOURCES, help_heading = "Adapters")]
    preloaded_adapter_source: Option<String>,
    /// The adapter of requests that name none. It is kept in the pool always
    #[arg(long, env, value_name = "ID", help_heading = "Adapters")]
    adapter_id: Option<String>,
    /// Where --adapter-id is [default: a directory, else S3 or the Hub by its form]
    #[arg(long, env, value_name = "SOURCE", value_parser = ADAPTER_SOURCES, help_heading = "Adapters")]
    adapter_source: Option<String>,
    /// For requests without `adapter_source` [default: --adapter-source]
    #[arg(long, env, value_name = "SOURCE", value_parser = ADAPTER_SOURCES, help_heading = "Adapters")]
    default_adapter_source: Option<String>,
    /// How long a cached adapter that requests name by its Hub id, S3 address or directory is served
    /// before its source must be checked again
    #[arg(long, env, value_name = "SECONDS", default_value = "60", value_parser = seconds, help_heading = "Adapters")]
    adapter_revalidation_s: Duration,
    /// How long a caller's token may use a cached private adapter while the Hub is down, if that
    /// is longer than --adapter-revalidation-s. A shorter time has the Hub asked that often
    #[arg(long, env, value_name = "SECONDS", default_value = "300", value_parser = seconds, help_heading = "Adapters")]
    hub_token_ttl_s: Duration,
    #[command(flatten)]
    storage: storage::StorageFlags,

    /// Prompt and output of one request [default: the model's context, or what the KV cache holds
    /// if that is less]
    #[arg(long, env, visible_alias = "max-model-len", value_name = "N", value_parser = tokens, help_heading = "Limits")]
    max_total_tokens: Option<Tokens>,
    /// The prompt of one request [default: one less than --max-total-tokens]
    #[arg(long, env, value_name = "N", value_parser = count(1 << 30), help_heading = "Limits")]
    max_input_length: Option<usize>,
    /// The tokens in one step. Longer prompts are computed in chunks [default: 256 on a CPU, 4096
    /// on a GPU]
    #[arg(long, env, value_name = "N", value_parser = count(1 << 20), help_heading = "Limits")]
    max_batch_prefill_tokens: Option<usize>,
    /// The size of the KV cache [default: a quarter of a CPU's memory, all that is left of a GPU's]
    #[arg(long, env, value_name = "N", value_parser = count(1 << 36), help_heading = "Limits")]
    max_batch_total_tokens: Option<usize>,
    /// Outputs that are queued or running. More are refused with status 429
    #[arg(long, env, value_name = "N", default_value_t = 1024, value_parser = count(1 << 20), help_heading = "Limits")]
    max_concurrent_requests: usize,
    /// An adapter's weights file, before conversion
    #[arg(long, value_name = "SIZE", default_value = "8GiB", help_heading = "Limits")]
    max_adapter_size: ByteSize,
    /// Each other file of an adapter: config, tokenizer and chat template
    #[arg(long, value_name = "SIZE", default_value = "64MiB", help_heading = "Limits")]
    max_adapter_config_size: ByteSize,
    #[command(flatten)]
    chat: chat::ChatFlags,
    #[command(flatten)]
    images: images::ImageFlags,
    #[command(flatten)]
    policy: policy::PolicyFlags,
    #[command(flatten)]
    operation: operation::OperationFlags,
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Dtype {
    Auto,
    #[value(alias = "float")]
    Float32,
    Bfloat16,
    #[value(alias = "half")]
    Float16,
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum ModelImpl {
    Auto,
    #[value(alias = "vllm")]
    Native,
    Transformers,
}

/// As in `lorabay/utils/checks.py`.
#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Check {
    BaseModel,
    UnusedWeights,
    CustomCode,
    UnknownSettings,
}

impl Flags {
    /// Resolves the defaults that depend on the model and on who can reach the server.
    pub fn storage(&self, is_loopback: bool) -> Result<Storage> {
        self.storage.resolve(self.model().0, is_loopback, self.policy.has_tenants())
    }

    /// Checks what can be checked before the model loads.
    pub fn router_config(&self, is_loopback: bool, storage: &Storage) -> Result<ServerConfig> {
        let (model_id, revision) = self.model();
        ensure!(
            revision.is_none() || self.revision.is_none(),
            "give the revision in --model-id or in --revision, not both"
        );
        ensure!(
            !(self.download_only && self.is_on_s3()),
            "--download-only keeps only models from the Hub"
        );
        ensure!(self.max_total_tokens() != Some(1), "--max-total-tokens must be at least 2");
        let or_usual = |source: &Option<String>| source.clone().or(self.adapter_source.clone());
        let default_adapter = self.adapter_id.clone().filter(|id| !id.is_empty());
        let preloaded = self
            .preloaded_adapter_ids
            .iter()
            .map(|id| (id.clone(), or_usual(&self.preloaded_adapter_source)));
        let naming = ResolverConfig {
            lora_modules: self.lora_modules.clone(),
            catalog: self
                .adapter_catalog
                .as_deref()
                .map(catalog::read)
                .transpose()?
                .unwrap_or_default(),
            preloaded: preloaded
                .chain(default_adapter.clone().map(|id| (id, or_usual(&None))))
                .collect(),
            default_source: or_usual(&self.default_adapter_source),
            registry: storage.registry.clone(),
            upload_limits: UploadLimits {
                max_versions: self.storage.max_adapter_versions,
                max_adapter_size: self.max_adapter_size.as_u64(),
                max_adapter_config_size: self.max_adapter_config_size.as_u64(),
            },
            revalidation_interval: self.adapter_revalidation_s,
            hub_token_ttl: self.hub_token_ttl_s,
            adapter_dirs: storage.adapter_dirs.clone(),
            shares_server_hub_token: std::env::var("LORAX_USE_GLOBAL_HF_TOKEN")
                .is_ok_and(|value| value == "1"),
        };
        let config = EngineConfig {
            model_id: model_id.into(),
            served_model_name: self.served_model_name.as_deref().unwrap_or(model_id).into(),
            chat_template: self.chat.chat_template.clone(),
            separates_reasoning: self.chat.separates_reasoning(),
            policy: self.policy.policy(is_loopback)?,
            max_concurrent_requests: self.max_concurrent_requests,
            queue_limits: self.operation.queue_limits(),
            timeouts: self.operation.timeouts(),
            max_restarts: self.operation.max_restarts,
            shutdown_timeout: self.operation.shutdown_timeout_s,
            max_input_length: self.max_input_length,
            max_active_adapters: self.max_active_adapters,
            adapter_cycle_time: self.adapter_cycle_time_s,
            adapter_disk_cache: self.adapter_disk_cache.as_u64(),
            resolver: naming,
            default_adapter,
            logprobs_mode: self.logprobs_mode,
            embedding_dim: self.embedding_dim.filter(|count| *count > 0),
            max_images: self.images.max_images.into(),
            num_speculative_tokens: self.speculative_tokens,
            seed: self.seed,
        };
        let mut names = HashSet::new();
        for NamedAdapter { name, path } in
            config.resolver.lora_modules.iter().chain(&config.resolver.catalog)
        {
            ensure!(
                !name.is_empty() && !path.is_empty(),
                "adapter {name:?} at {path:?} needs both a name and a path"
            );
            ensure!(!config.is_base_model(name), "adapter {name:?} has the base model's name");
            ensure!(names.insert(name), "adapter {name:?} is named twice");
        }
        Ok(ServerConfig { engine: config, cors: self.policy.cors().layer()? })
    }

    /// As `lorabay/shard/settings.py` reads them.
    pub fn shard_settings(
        &self,
        scratch: &Path,
        storage: &Storage,
        rank: usize,
        kept: Option<RestartSettings>,
    ) -> Value {
        let (model_id, revision) = self.model();
        let as_text =
            |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(|path| path.display().to_string()));
        json!({
            "scratch": scratch.to_string_lossy(),
            "model_id": model_id,
            "revision": kept.and_then(|kept| kept.commit).or(revision).or(self.revision.as_deref()),
            "is_on_s3": self.is_on_s3(),
            "download_only": self.download_only,
            "rank": rank,
            "num_shard": self.num_shard,
            "device": self.device,
            "threads": self.threads,
            "dtype": self.dtype,
            "model_impl": self.model_impl,
            "quantize": self.quantize.chosen(),
            "device_memory": self.device_memory.map(|size| size.as_u64()),
            "gpu_memory_utilization": self.gpu_memory_utilization,
            "generation_config": self.generation_config,
            "skip_checks": self.skip_check,
            "adapter_dirs": as_text(&storage.adapter_dirs),
            "adapter_buckets": storage.adapter_buckets,
            "private_dirs": as_text(&storage.private_dirs),
            "adapter_memory_fraction": self.adapter_memory_fraction,
            "adapter_host_memory": self.adapter_host_memory.map(|size| size.as_u64()),
            "max_active_adapters": self.max_active_adapters,
            "max_adapter_size": self.max_adapter_size.as_u64(),
            "max_adapter_config_size": self.max_adapter_config_size.as_u64(),
            "max_total_tokens": kept.map(|kept| kept.max_total_tokens as usize).or(self.max_total_tokens()),
            "max_batch_prefill_tokens": self.max_batch_prefill_tokens,
            "max_batch_total_tokens": self.max_batch_total_tokens,
            "max_images": self.images.max_images,
            "max_image_size": self.images.max_image_size.as_u64(),
            "max_image_pixels": self.images.max_image_pixels,
            "allowed_media_domains": self.images.allowed_media_domains,
        })
    }

    /// LoRAX's settings for the Hub, by the names that huggingface_hub reads.
    pub fn shard_variables(&self) -> Vec<(&'static str, OsString)> {
        let tokens = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"].map(std::env::var_os);
        let token = tokens.into_iter().flatten().find(|token| !token.is_empty());
        let cache = self.huggingface_hub_cache.clone().map(PathBuf::into_os_string);
        let variables = [("HF_TOKEN", token), ("HF_HUB_CACHE", cache)];
        variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// The id, and the revision if the id ends in one.
    fn model(&self) -> (&str, Option<&str>) {
        let id = self.vllm_model.as_deref().or(self.model_id.as_deref()).unwrap_or_default();
        let is_hub_id = !Path::new(id).is_dir() && !id.starts_with("s3://");
        id.split_once('@')
            .filter(|_| is_hub_id)
            .map_or((id, None), |(id, revision)| (id, Some(revision)))
    }

    fn max_total_tokens(&self) -> Option<usize> {
        self.max_total_tokens?.0
    }

    fn is_on_s3(&self) -> bool {
        self.source.as_deref() == Some("s3") || self.model().0.starts_with("s3://")
    }
}
