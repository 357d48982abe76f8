//! Defines the flags that set defaults for sampling, logprobs, embeddings and speculative decoding.

use anyhow::{Result, bail, ensure};
use clap::Args;
use lorabay_types::proto::logprobs_params::Mode;
use std::path::Path;

#[derive(Args, Clone)]
pub struct GenerationFlags {
    /// Where /v1 routes get their sampling defaults. auto uses the generation configs of the model
    /// and the adapter, vllm uses none, and a directory supplies its own
    #[arg(long, value_name = "auto|vllm|DIR", default_value = "auto", value_parser = generation_config)]
    pub generation_config: String,
    /// Makes requests without a seed get the same seeds after each start [default: random]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Whether logprobs on /v1 routes are raw, or taken after temperature and filters. auto gives
    /// processed ones to requests that ask for token ids, as trainers do
    #[arg(long, value_name = "auto|raw_logprobs|processed_logprobs", default_value = "auto", value_parser = logprobs_mode)]
    pub logprobs_mode: LogprobsMode,
    /// The size of embeddings for requests without `dimensions` [default: all]
    #[arg(long, env, value_name = "N")]
    embedding_dim: Option<usize>,
    /// The most draft tokens for a request in one step. 0 turns speculative decoding off
    #[arg(long, env, value_name = "auto|N", default_value = "auto", value_parser = speculative_tokens)]
    pub speculative_tokens: usize,
}

impl GenerationFlags {
    /// Returns the size of embeddings for requests without `dimensions`. 0 means all, as in LoRAX.
    pub fn embedding_dim(&self) -> Option<usize> {
        self.embedding_dim.filter(|dim| *dim > 0)
    }
}

/// Says whether logprobs are taken before or after temperature and filters (`--logprobs-mode`).
#[derive(Clone, Copy, PartialEq)]
pub enum LogprobsMode {
    /// Requests for token ids, which trainers send, get processed logprobs. Others get raw ones.
    Auto,
    Raw,
    Processed,
}

impl LogprobsMode {
    /// Returns the mode for a request's sampled tokens.
    pub fn output(self, wants_ids: bool) -> Mode {
        match (self, wants_ids) {
            (Self::Raw, _) | (Self::Auto, false) => Mode::Raw,
            (Self::Processed, _) | (Self::Auto, true) => Mode::Processed,
        }
    }
}

/// Checks only that a directory has the file. The shard reads it, as it reads a model's.
fn generation_config(text: &str) -> Result<String> {
    let has_file = Path::new(text).join("generation_config.json").is_file();
    ensure!(
        ["auto", "vllm"].contains(&text) || has_file,
        "it is not auto, vllm or a directory with a generation_config.json"
    );
    Ok(text.into())
}

fn logprobs_mode(text: &str) -> Result<LogprobsMode> {
    Ok(match text {
        "auto" => LogprobsMode::Auto,
        "raw_logprobs" => LogprobsMode::Raw,
        "processed_logprobs" => LogprobsMode::Processed,
        _ => bail!("it must be auto, raw_logprobs or processed_logprobs"),
    })
}

fn speculative_tokens(text: &str) -> Result<usize> {
    let count = match text.to_lowercase().as_str() {
        "auto" => 16,
        "" | "false" => 0,
        number => number.parse()?,
    };
    ensure!(count <= 256, "it must be auto, or from 0 to 256");
    Ok(count)
}
