//! The engine behind every API. It validates a request, resolves its adapter, tokenizes it and
//! submits it to the scheduler, whose steps the driver sends to the shards.
//!
//! Start reading at [`Engine::generate`].

pub mod config;
mod driver;
mod engine;
mod generation;
mod info;
mod inputs;
mod memory;
mod metrics;
mod pauses;
mod policy;
mod pooling;
mod request_context;
mod resolver;
mod shard;
mod submission;
mod tokenize;
mod usage;

pub use driver::{RestartSettings, ShardLauncher};
pub use engine::Engine;
pub use generation::{
    DecodedToken, Delta, FinishReason, GenerateRequest, GenerationStream, LogitBias, Sequence,
    StoppingCriteria, UnsetSamplingParams, rank_by_mean_logprob,
};
pub use info::EngineInfo;
pub use inputs::{Prompt, TokenizeOptions, TokenizedPrompt, is_context_length_error};
pub use memory::{MemoryBudget, MemoryReservation};
pub use metrics::{DROPPED_LOG_LINES, VersionSummary};
pub use policy::{AccessControl, Credentials, Role};
pub use pooling::postprocess::{activate, argmax, finish_embedding, l2_normalize, similarity};
pub use pooling::{
    Entity, PoolingInput, PoolingOptions, PoolingOutput, PoolingRequest, PoolingResponse,
    TokenizedInput, Truncation, TruncationSide,
};
pub use request_context::ServedAdapter;
pub use resolver::{ADAPTER_SOURCES, AdapterChoice, AdapterSelector, MergeRecipe};
pub use submission::RequestTimings;
pub use tokenize::{DetokenizeResponse, TokenizeRequest, TokenizeResponse};
