//! The HTTP routes. Each API only translates, and the engine does the work.

pub(crate) mod access;
mod body;
mod cors;
mod dashboard;
mod docs;
mod drain;
mod errors;
mod fields;
mod form;
mod format;
mod lorax;
pub(crate) mod management;
mod models;
mod openai;
mod pause;
mod pooling;
pub(crate) mod read_ahead;
mod response;
pub(crate) mod selection;
pub(crate) mod status;
mod tokenize;
pub(crate) mod trace;
mod uploads;
mod vllm_info;
mod web_page;

pub use cors::CorsConfig;

use axum::http::Uri;
use axum::middleware::{from_fn_with_state, map_request};
use axum::response::Response;
use axum::routing::{any, get, post};
use lorabay_engine::Engine;
use lorabay_types::ErrorKind;
use std::sync::Arc;
use tower_http::cors::CorsLayer;
use utoipa::OpenApi;
use utoipa_axum::{router::OpenApiRouter, routes};

pub fn routes(engine: Arc<Engine>, cors: Option<CorsLayer>) -> axum::Router {
    let (mut router, mut api) = OpenApiRouter::with_openapi(docs::Api::openapi())
        .routes(routes!(lorax::generate))
        .routes(routes!(lorax::generate_stream))
        .routes(routes!(lorax::root, status::root))
        .routes(routes!(lorax::invocations))
        .routes(routes!(openai::completions::completions))
        .routes(routes!(openai::chat::chat))
        .routes(routes!(openai::responses::responses))
        .routes(routes!(openai::tokens::generate))
        .routes(routes!(pooling::embeddings::embeddings))
        .routes(routes!(pooling::classify::classify))
        .routes(routes!(pooling::ranking::rerank))
        .routes(routes!(pooling::ranking::score))
        .routes(routes!(pooling::lorax::embed))
        .routes(routes!(pooling::lorax::classify_batch))
        .routes(routes!(tokenize::tokenize))
        .routes(routes!(tokenize::detokenize))
        .routes(routes!(models::models))
        .routes(routes!(management::load))
        .routes(routes!(management::unload))
        .routes(routes!(management::adapters))
        .routes(routes!(uploads::upload, uploads::versions, uploads::delete))
        .routes(routes!(uploads::activate))
        .routes(routes!(pause::pause))
        .routes(routes!(pause::resume))
        .routes(routes!(pause::is_paused))
        .routes(routes!(vllm_info::server_info))
        .routes(routes!(vllm_info::version))
        .routes(routes!(status::health))
        .routes(routes!(status::ping))
        .routes(routes!(status::startup))
        .routes(routes!(status::info))
        .routes(routes!(status::metrics))
        .split_for_parts();
    // A model's id may have slashes, which OpenAPI's paths cannot say.
    let (_, documented, retrieve) = routes!(models::model);
    api.paths.merge(documented);
    router = router.route("/v1/models/{*model}", retrieve);
    access::describe(&mut api, &engine.config.policy.access);
    let operations = Arc::new(fields::Operations::of(&api));
    router = router
        .route("/v1/responses/{*id}", any(openai::responses::stored))
        .route("/rerank", post(pooling::ranking::rerank))
        .route("/v2/rerank", post(pooling::ranking::rerank))
        .route("/v1/score", post(pooling::ranking::score))
        .route("/dashboard", get(dashboard::page))
        .merge(docs::page(api))
        .fallback(no_route)
        .layer(from_fn_with_state((engine.clone(), operations), fields::check_query))
        .layer(from_fn_with_state(engine.clone(), access::guard));
    // Outside the guard: a browser asks first without the key, and must be able to read a refusal.
    if let Some(cors) = cors {
        router = router.layer(cors);
    }
    router
        .layer(from_fn_with_state(engine.clone(), trace::trace))
        .layer(map_request(drain::drain_on_drop))
        .with_state(engine)
}

async fn no_route(uri: Uri) -> Response {
    errors::in_dialect_of(&uri, ErrorKind::RouteNotFound.error("there is no such route; see /docs"))
}
