//! The HTTP server. Each API translates between its clients and the engine, which does the work.
//!
//! To add a route, write its handler in its API's directory, and add it to a group in that
//! directory's `mod.rs`.

mod admin;
mod anthropic;
mod lorax;
mod openai;
mod vllm;

mod body;
pub(crate) mod errors;
mod fields;
mod group;
pub(crate) mod management;
pub(crate) mod middleware;
mod over_chat;
mod pooling;
pub(crate) mod priority;
pub(crate) mod read_ahead;
mod response;
mod response_format;
pub(crate) mod selection;

pub use middleware::cors::CorsConfig;

use axum::Router;
use axum::middleware::{from_fn_with_state, map_request};
use group::RouterBuilder;
use lorabay_engine::Engine;
use middleware::{drain, trace};
use std::sync::Arc;
use tower_http::cors::CorsLayer;

pub fn routes(engine: Arc<Engine>, cors: Option<CorsLayer>) -> Router {
    let mut builder = RouterBuilder::new(engine.clone(), admin::docs::empty_document());
    builder.add(lorax::routes());
    builder.add(openai::routes());
    builder.add(anthropic::routes());
    builder.add(vllm::routes());
    builder.add(admin::routes());
    builder.add([admin::docs::routes(builder.document())]);
    let mut router = builder.build();
    // CORS comes before the access check: a browser sends its preflight request without the key,
    // and must be able to read a refusal.
    if let Some(cors) = cors {
        router = router.layer(cors);
    }
    router
        .layer(from_fn_with_state(engine.clone(), trace::trace))
        .layer(map_request(drain::drain_on_drop))
        .with_state(engine)
}
