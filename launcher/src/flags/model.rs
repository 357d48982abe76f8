//! Defines the flags that choose the base model and how it is loaded.

use super::quantize::QuantizeFlags;
use super::weight_cache::WeightCacheFlags;
use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use lorabay_engine::ADAPTER_SOURCES;
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct ModelFlags {
    /// The base model: a Hub id, which may end in @REVISION, a directory, s3://bucket/prefix, or a
    /// .gguf file in any of those
    #[arg(long, env, visible_alias = "model", required_unless_present = "vllm_model")]
    model_id: Option<String>,
    /// The base model as a positional argument, as in `vllm serve MODEL`
    #[arg(value_name = "MODEL", conflicts_with = "model_id", hide = true)]
    vllm_model: Option<String>,
    /// Where the model is stored. Needed only for an S3 address without s3://
    #[arg(long, env, value_parser = ADAPTER_SOURCES)]
    source: Option<String>,
    /// The model's branch, tag or commit on the Hub
    #[arg(long, env)]
    revision: Option<String>,
    /// The base model's name on /v1 routes [default: the model id]
    #[arg(long)]
    served_model_name: Option<String>,
    /// The dtype of the weights. auto keeps the model's dtype if it has 16 bits and is safe on the
    /// device. Otherwise it is float32 on a CPU, and bfloat16 on a GPU or with quantised weights
    #[arg(long, env, value_enum, default_value_t = Dtype::Auto)]
    pub dtype: Dtype,
    /// The implementation that runs the model. auto uses the native one if there is one
    #[arg(long, value_enum, default_value_t = ModelImpl::Auto)]
    pub model_impl: ModelImpl,
    #[command(flatten)]
    pub quantize: QuantizeFlags,
    #[command(flatten)]
    pub weight_cache: WeightCacheFlags,
    /// The cache directory for models from the Hub
    #[arg(long, env, value_name = "DIR", alias = "download-dir")]
    pub huggingface_hub_cache: Option<PathBuf>,
    /// Skips a check, and serves what it would refuse. Can be repeated
    #[arg(long, value_name = "NAME", value_enum)]
    pub skip_check: Vec<Check>,
    /// Downloads the model from the Hub, and exits
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub download_only: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dtype {
    Auto,
    #[value(alias = "float")]
    Float32,
    Bfloat16,
    #[value(alias = "half")]
    Float16,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ModelImpl {
    Auto,
    #[value(alias = "vllm")]
    Native,
    Transformers,
}

/// Mirrors `Check` in `lorabay/utils/checks.py`.
#[derive(Clone, Copy, ValueEnum)]
pub enum Check {
    BaseModel,
    UnusedWeights,
    CustomCode,
    UnknownSettings,
}

impl ModelFlags {
    /// Returns the model id without an `@REVISION` suffix.
    pub fn id(&self) -> &str {
        self.split_revision().0
    }

    pub fn revision(&self) -> Option<&str> {
        self.split_revision().1.or(self.revision.as_deref())
    }

    pub fn served_name(&self) -> &str {
        self.served_model_name.as_deref().unwrap_or(self.id())
    }

    pub fn is_on_s3(&self) -> bool {
        self.source.as_deref() == Some("s3") || self.id().starts_with("s3://")
    }

    /// Refuses flags that contradict each other.
    pub fn validate(&self) -> Result<()> {
        let (_, revision_in_id) = self.split_revision();
        ensure!(
            revision_in_id.is_none() || self.revision.is_none(),
            "give the revision in --model-id or in --revision, not both"
        );
        ensure!(
            !(self.download_only && self.is_on_s3()),
            "--download-only keeps only models from the Hub"
        );
        Ok(())
    }

    /// Splits `ID@REVISION`. An `@` in a local path or an S3 address is part of the id.
    fn split_revision(&self) -> (&str, Option<&str>) {
        let id = self.vllm_model.as_deref().or(self.model_id.as_deref()).unwrap_or_default();
        let is_hub_id = !Path::new(id).exists() && !id.starts_with("s3://");
        match id.split_once('@') {
            Some((id, revision)) if is_hub_id => (id, Some(revision)),
            _ => (id, None),
        }
    }
}
