//! Gives each request an id, a span and a count.

use super::errors::{OpenAiError, in_dialect_of};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::FutureExt;
use lorabay_engine::Engine;
use lorabay_types::Error;
use opentelemetry::propagation::Extractor;
use opentelemetry::trace::Status;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use tracing::{Instrument, field, info_span, warn};
use tracing_opentelemetry::OpenTelemetrySpanExt;

const REQUEST_ID: &str = "x-request-id";

/// The caller's own if it is plain enough for logs and headers, and otherwise a new one.
#[derive(Clone)]
pub struct RequestId(pub String);

impl RequestId {
    fn of(headers: &HeaderMap) -> Self {
        let is_plain = |id: &&str| {
            (1..=128).contains(&id.len())
                && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
        };
        let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
        Self(given.map_or_else(|| format!("{:032x}", fastrand::u128(..)), str::to_owned))
    }
}

pub async fn trace(
    State(engine): State<Arc<Engine>>,
    mut request: Request,
    next: Next,
) -> Response {
    let id = RequestId::of(request.headers());
    request.extensions_mut().insert(id.clone());
    let route = request.extensions().get::<MatchedPath>().cloned();
    // Probes and scrapes come many times a second, and would drown the rest.
    let mut response = match route
        .filter(|_| [Method::POST, Method::PUT, Method::DELETE].contains(request.method()))
    {
        Some(route) => observed(&engine, route.as_str(), &id.0, request, next).await,
        None => handle(request, next).await,
    };
    if let Ok(id) = HeaderValue::from_str(&id.0) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

async fn observed(
    engine: &Engine,
    route: &str,
    id: &str,
    request: Request,
    next: Next,
) -> Response {
    let span =
        info_span!("request", request_id = id, route, status = field::Empty, otel.kind = "server");
    let caller = opentelemetry::global::get_text_map_propagator(|propagator| {
        propagator.extract(&Headers(request.headers()))
    });
    // This fails where traces are off.
    _ = span.set_parent(caller);
    span.set_attribute("http.request.method", request.method().to_string());
    span.set_attribute("http.route", route.to_owned());
    span.set_attribute("url.path", request.uri().path().to_owned());
    span.set_attribute("url.scheme", "http");
    if let Some(agent) = Headers(request.headers()).get("user-agent") {
        span.set_attribute("user_agent.original", agent.to_owned());
    }
    let response = handle(request, next).instrument(span.clone()).await;
    let cause = response.extensions().get::<Error>();
    // gRPC answers 200 even when it fails.
    let hidden = cause.filter(|_| response.status().is_success());
    let status =
        hidden.map_or(response.status(), |cause| OpenAiError::from(cause.clone()).status());
    span.record("status", status.as_u16());
    span.set_attribute("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        span.set_attribute("error.type", status.as_str().to_owned());
        span.set_status(Status::error(""));
    }
    engine.metrics.requests.with_label_values(&[route, status.as_str()]).inc();
    if let Some(error) = cause {
        span.in_scope(|| warn!(cause = error.for_log(), "Request failed"));
    }
    response
}

/// Runs the route's handler, and answers 500 if it panics.
async fn handle(request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let response = AssertUnwindSafe(next.run(request)).catch_unwind().await;
    response.unwrap_or_else(|_| in_dialect_of(&uri, Error::panicked()))
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|key| key.as_str()).collect()
    }
}
