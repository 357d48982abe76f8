//! The engine behind every API. It validates a request, resolves its adapter, tokenizes it and
//! submits it to the scheduler, whose steps the driver sends to the shards.

mod config;
mod driver;
mod engine;
mod generation;
mod memory;
mod metrics;
mod policy;
mod pooling;
mod resolver;
mod shard;

pub use config::{BASE_MODEL, EngineConfig, LogprobsMode};
pub use driver::{RestartSettings, ShardLauncher};
pub use engine::Engine;
pub use generation::{
    ContextLimits, DecodedToken, Delta, FinishReason, GenerateRequest, GenerationStream, LogitBias,
    Prompt, RenderedPrompt, RequestContext, RequestTimings, Sequence, ServedAdapter,
    StoppingCriteria, TokenizeOptions, TokenizedPrompt, UnsetSamplingParams, rank_by_mean_logprob,
};
pub use memory::{MemoryBudget, MemoryReservation};
pub use metrics::{DROPPED_LOG_LINES, MAX_ADAPTERS_IN_METRICS};
pub use policy::{AccessControl, Credentials, Policy, Role};
pub use pooling::postprocess::{activate, argmax, finish_embedding, l2_normalize, similarity};
pub use pooling::{
    Entity, PoolingInput, PoolingOptions, PoolingOutput, PoolingRequest, PoolingResponse,
    TokenizedInput, Truncation, TruncationSide,
};
pub use resolver::{
    ADAPTER_SOURCES, AdapterChoice, AdapterSelector, MergeRecipe, NamedAdapter, ResolverConfig,
};
pub use shard::ShardTimeouts;
