//! Who may call, and how much one request may ask for.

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
    /// What a stream may have ready that its client has not taken.
    pub max_unread_size: usize,
    /// What all requests together may hold for tokenising and for replies that are not streamed.
    pub max_response_memory: usize,
    /// On LoRAX's routes.
    pub max_best_of: usize,
    pub max_stop_sequences: usize,
    /// Their counterparts under `/v1`.
    pub max_n: usize,
    pub max_openai_stop_sequences: usize,
}
