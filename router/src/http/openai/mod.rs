//! OpenAI's API, with vLLM's and LoRAX's extensions to its requests.

mod chat;
mod completions;
pub mod embeddings;
pub mod logprobs;
mod messages;
mod models;
pub mod options;
pub mod response;
mod responses;
mod structured;
mod tools;

pub use messages::ChatFields;
pub use options::AdapterFields;

use super::errors::ErrorFormat;
use super::fields::RouteKind;
use super::group::RouteGroup;
use axum::routing::any;
use utoipa_axum::routes;

pub fn routes() -> [RouteGroup; 3] {
    let generation = RouteGroup::new(ErrorFormat::OpenAi)
        .kind(RouteKind::Generation)
        .prefixes(&["/v1/"])
        .route(routes!(completions::completions))
        .route(routes!(chat::chat))
        .route(routes!(responses::responses));
    let pooling = RouteGroup::new(ErrorFormat::OpenAi)
        .kind(RouteKind::Pooling)
        .route(routes!(embeddings::embeddings));
    let status = RouteGroup::new(ErrorFormat::OpenAi)
        .kind(RouteKind::Status)
        .route(routes!(models::models))
        .wildcard_route("/v1/models/{*model}", routes!(models::model))
        .undocumented_route("/v1/responses/{*id}", any(responses::not_stored));
    [generation, pooling, status]
}
