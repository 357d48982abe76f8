//! Decides who may call the server, and how much a request may ask for.

mod access;
mod concurrency;
mod key;
mod tenants;

pub use access::{AccessControl, Credentials, Role};
pub use concurrency::{ConcurrencyLimiter, ConcurrencyPermit};
pub use tenants::Tenants;

/// Most of these are flags of `lorabay serve`.
#[derive(Default)]
pub struct Policy {
    pub access: AccessControl,
    pub max_body_size: usize,
    pub max_json_depth: usize,
    pub max_merged_adapters: usize,
    /// The most bytes that a stream may buffer for a client that does not read them.
    pub max_unread_size: usize,
    /// The memory that all requests together may hold for tokenization and buffered responses.
    pub max_response_memory: usize,
    /// This and `max_stop_sequences` apply on LoRAX's routes.
    pub max_best_of: usize,
    pub max_stop_sequences: usize,
    /// This and `max_openai_stop_sequences` apply on OpenAI's routes.
    pub max_n: usize,
    pub max_openai_stop_sequences: usize,
}
