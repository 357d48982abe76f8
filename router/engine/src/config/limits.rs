//! Defines the flags that limit a request, a step, the queues and an adapter's files.

use super::values::{TokenCount, byte_count, count, timeout, token_count};
use bytesize::ByteSize;
use clap::Args;
use lorabay_scheduler::QueueLimits;
use std::time::Duration;

#[derive(Args, Clone)]
pub struct LimitFlags {
    /// The most tokens in one request's prompt and output [default: the model's context length, or
    /// what the KV cache holds if that is less]
    #[arg(long, env, visible_alias = "max-model-len", value_name = "N", value_parser = token_count)]
    max_total_tokens: Option<TokenCount>,
    /// The most tokens in one request's prompt [default: one less than --max-total-tokens]
    #[arg(long, env, value_name = "N", value_parser = count(1 << 30))]
    pub max_input_length: Option<usize>,
    /// The largest token budget of one step. A step gets less if it would stall streams for more
    /// than a second [default: 256 on a CPU, 4096 on a GPU]
    #[arg(long, env, value_name = "N", value_parser = count(1 << 20))]
    pub max_batch_prefill_tokens: Option<usize>,
    /// The size of the KV cache in tokens [default: a quarter of a CPU's memory, all that is left
    /// of a GPU's]
    #[arg(long, env, value_name = "N", value_parser = count(1 << 36))]
    pub max_batch_total_tokens: Option<usize>,

    /// The most sequences that are queued or running. More are refused with status 429
    #[arg(long, env, value_name = "N", default_value_t = 1024, value_parser = count(1 << 20))]
    pub max_concurrent_requests: usize,
    /// The most sequences that wait for one adapter, or for the base model. More are refused with
    /// status 429 [default: --max-concurrent-requests]
    #[arg(long, env, value_name = "N", value_parser = count(1 << 20))]
    max_queued_per_adapter: Option<usize>,
    /// The most adapter downloads that are queued or running. A request for one more is refused
    /// with status 429
    #[arg(long, env, value_name = "N", default_value_t = 1024, value_parser = count(1 << 20))]
    max_concurrent_downloads: usize,
    /// How long a request may wait in the queue before it is refused with status 429
    #[arg(long, env, value_name = "SECONDS", default_value = "600", value_parser = timeout)]
    queue_timeout_s: Duration,
    /// How long it may take to download and pack an adapter, or to merge adapters
    #[arg(long, env, value_name = "SECONDS", default_value = "1800", value_parser = timeout)]
    pub download_timeout_s: Duration,

    /// The largest size of an adapter's weights file, before conversion
    #[arg(long, value_name = "SIZE", default_value = "8GiB")]
    pub max_adapter_size: ByteSize,
    /// The largest size of each other file of an adapter: config, tokenizer and chat template
    #[arg(long, value_name = "SIZE", default_value = "64MiB")]
    pub max_adapter_config_size: ByteSize,

    /// The largest request body
    #[arg(long, value_name = "SIZE", default_value = "2MiB", value_parser = byte_count)]
    pub max_body_size: usize,
    /// The deepest nesting of a request body, and of a schema that is sent as text
    // serde_json stops at 128, and a schema gains a few levels on its way to llguidance.
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(120))]
    pub max_json_depth: usize,
    /// The largest `n` and `best_of` on /v1 routes
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(1 << 16))]
    pub max_n: usize,
    /// The largest `best_of` on LoRAX's routes
    #[arg(long, env, value_name = "N", default_value_t = 2, value_parser = count(128))]
    pub max_best_of: usize,
    /// The most strings in `stop` [default: 4 on LoRAX's routes, 256 on /v1 routes]
    #[arg(long, env, value_name = "N")]
    max_stop_sequences: Option<usize>,
    /// The most adapters in one merge
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count(1024))]
    pub max_merged_adapters: usize,
    /// How much of a stream a client may leave unread before the stream ends with an error
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = byte_count)]
    pub max_unread_size: usize,
    /// The memory that all requests together may hold for tokenising and for logprobs
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = byte_count)]
    pub max_reply_memory: usize,
    /// The memory that cached adapters' own tokenizers and chat templates may take together
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = byte_count)]
    pub max_tokenizer_memory: usize,
}

impl LimitFlags {
    /// Returns `None` if the shards are to choose the limit.
    pub fn max_total_tokens(&self) -> Option<usize> {
        match self.max_total_tokens? {
            TokenCount::Auto => None,
            TokenCount::Fixed(count) => Some(count),
        }
    }

    pub fn max_lorax_stop_sequences(&self) -> usize {
        self.max_stop_sequences.unwrap_or(4)
    }

    pub fn max_openai_stop_sequences(&self) -> usize {
        self.max_stop_sequences.unwrap_or(256)
    }

    pub fn queue_limits(&self) -> QueueLimits {
        QueueLimits {
            max_concurrent_downloads: self.max_concurrent_downloads,
            max_queued_per_adapter: self.max_queued_per_adapter.unwrap_or(usize::MAX),
            queue_timeout: self.queue_timeout_s,
        }
    }
}
