//! The routes. Each dialect only translates: [`crate::generation`] and [`crate::pooling`] do the
//! work.

mod access;
mod body;
mod dashboard;
mod docs;
mod drain;
mod errors;
mod fields;
mod form;
mod format;
mod jetstream;
mod management;
mod models;
mod native;
mod openai;
mod pause;
mod pooling;
mod read_ahead;
mod reply;
mod selection;
mod status;
mod tokenize;
mod trace;
mod uploads;
mod vllm_info;

pub use jetstream::routes as grpc_routes;
pub use openai::LogprobsMode;

use crate::App;
use crate::error::Kind;
use axum::http::Uri;
use axum::middleware::{from_fn_with_state, map_request};
use axum::response::Response;
use axum::routing::{any, get, post};
use std::sync::Arc;
use utoipa::OpenApi;
use utoipa_axum::{router::OpenApiRouter, routes};

pub fn routes(app: Arc<App>) -> axum::Router {
    let (mut router, mut api) = OpenApiRouter::with_openapi(docs::Api::openapi())
        .routes(routes!(native::generate))
        .routes(routes!(native::generate_stream))
        .routes(routes!(native::root, status::root))
        .routes(routes!(native::invocations))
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
    access::describe(&mut api, &app.config.policy.access);
    let operations = Arc::new(fields::Operations::of(&api));
    router = router
        .route("/v1/responses/{*id}", any(openai::responses::stored))
        .route("/rerank", post(pooling::ranking::rerank))
        .route("/v2/rerank", post(pooling::ranking::rerank))
        .route("/v1/score", post(pooling::ranking::score))
        .route("/dashboard", get(dashboard::page))
        .merge(docs::page(api))
        .fallback(no_route)
        .layer(from_fn_with_state((app.clone(), operations), fields::check_query))
        .layer(from_fn_with_state(app.clone(), access::guard));
    // Outside the guard: a browser asks first without the key, and must be able to read a refusal.
    if let Some(cors) = app.config.policy.cors.clone() {
        router = router.layer(cors);
    }
    router
        .layer(from_fn_with_state(app.clone(), trace::trace))
        .layer(map_request(drain::drain_on_drop))
        .with_state(app)
}

async fn no_route(uri: Uri) -> Response {
    errors::in_dialect_of(&uri, Kind::NoSuchRoute.error("there is no such route; see /docs"))
}
