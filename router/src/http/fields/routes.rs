//! Which routes are other projects', and what kind of answer each gives.

use axum::extract::{MatchedPath, Request};
use axum::http::Method;

/// Decides which undeclared fields a route refuses: `temperature` changes a completion, for
/// example, but not an embedding.
#[derive(Clone, Copy, PartialEq)]
pub enum RouteKind {
    /// One of lorabay's own, which refuses them all.
    Lorabay,
    Generation,
    Pooling,
    Tokenizer,
    /// Loads, unloads and pauses.
    Management,
    /// Probes, descriptions of the server, and pages, whose answers no field changes.
    Status,
}

impl RouteKind {
    /// A route that is not listed is lorabay's own, so a new one ignores nothing by mistake.
    pub fn of(request: &Request) -> Self {
        let Some(path) = request.extensions().get::<MatchedPath>() else { return Self::Status };
        match path.as_str() {
            "/" if request.method() != Method::POST => Self::Status,
            "/" | "/generate" | "/generate_stream" | "/invocations" => Self::Generation,
            "/v1/completions" | "/v1/chat/completions" | "/v1/responses" => Self::Generation,
            "/inference/v1/generate" => Self::Generation,
            "/v1/embeddings" | "/embed" | "/classify" | "/classify_batch" => Self::Pooling,
            "/rerank" | "/v1/rerank" | "/v2/rerank" | "/score" | "/v1/score" => Self::Pooling,
            "/tokenize" | "/detokenize" => Self::Tokenizer,
            "/v1/load_lora_adapter" | "/v1/unload_lora_adapter" => Self::Management,
            "/pause" | "/resume" => Self::Management,
            "/health" | "/ping" | "/startup" | "/info" | "/metrics" => Self::Status,
            "/is_paused" | "/server_info" | "/version" => Self::Status,
            "/v1/models" | "/v1/models/{*model}" | "/v1/responses/{*id}" => Self::Status,
            "/dashboard" | "/openapi.json" | "/api-doc/openapi.json" => Self::Status,
            path if path.starts_with("/docs") => Self::Status,
            _ => Self::Lorabay,
        }
    }
}
