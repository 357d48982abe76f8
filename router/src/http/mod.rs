//! The routes. Each dialect only translates: [`crate::generation`] does the work.

mod admin;
mod body;
mod errors;
mod native;
mod openai;
mod selection;

use crate::App;
use crate::generation::Running;
use axum::extract::DefaultBodyLimit;
use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use std::sync::Arc;

pub fn routes(app: Arc<App>) -> axum::Router {
    axum::Router::new()
        .route("/generate", post(native::generate))
        .route("/generate_stream", post(native::generate_stream))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/models", get(admin::models))
        .route("/v1/load_lora_adapter", post(admin::load))
        .route("/v1/unload_lora_adapter", post(admin::unload))
        .route("/adapters", get(admin::adapters))
        .route("/health", get(admin::health))
        .route("/info", get(admin::info))
        .layer(DefaultBodyLimit::max(body::MAX_BYTES))
        .with_state(app)
}

/// Marks a reply with the weights that produced it.
fn digest_header(running: &Running) -> impl FnOnce(Response) -> Response + use<> {
    let digest = running.digest.as_deref().and_then(|digest| HeaderValue::from_str(digest).ok());
    |mut response| {
        response.headers_mut().extend(
            digest.map(|digest| (axum::http::HeaderName::from_static("x-adapter-digest"), digest)),
        );
        response
    }
}

/// Server-sent events, each one line of data.
fn events(lines: impl futures_util::Stream<Item = String> + Send + 'static) -> Response {
    use axum::response::sse::{Event, KeepAlive, Sse};
    let events = futures_util::StreamExt::map(lines, |line| {
        Ok::<_, std::convert::Infallible>(Event::default().data(line))
    });
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default()))
        .into_response()
}
