//! Gives each request an id and a span, counts it, and logs its failure.

use crate::http::anthropic::is_anthropic_client;
use crate::http::errors::OpenAiError;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use lorabay_engine::Engine;
use lorabay_types::Error;
use opentelemetry::propagation::Extractor;
use opentelemetry::trace::Status;
use std::sync::Arc;
use tracing::{Instrument, field, info_span, warn};
use tracing_opentelemetry::OpenTelemetrySpanExt;

const REQUEST_ID: &str = "x-request-id";
/// Where Anthropic's SDKs look for it.
const ANTHROPIC_REQUEST_ID: &str = "request-id";

/// The caller's `X-Request-Id` if it is safe for logs and headers, and otherwise a random id.
#[derive(Clone)]
pub struct RequestId(pub String);

impl RequestId {
    fn from_headers(headers: &HeaderMap) -> Self {
        let is_safe = |id: &&str| {
            (1..=128).contains(&id.len())
                && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
        };
        let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_safe);
        Self(given.map_or_else(|| format!("{:032x}", fastrand::u128(..)), str::to_owned))
    }
}

pub async fn trace(
    State(engine): State<Arc<Engine>>,
    mut request: Request,
    next: Next,
) -> Response {
    let id = RequestId::from_headers(request.headers());
    request.extensions_mut().insert(id.clone());
    let is_anthropic = is_anthropic_client(request.headers());
    let route = request.extensions().get::<MatchedPath>().cloned();
    // GET requests are not traced: probes and scrapes come many times a second.
    let is_traced = [Method::POST, Method::PUT, Method::DELETE].contains(request.method());
    let mut response = match route.filter(|_| is_traced) {
        Some(route) => run_traced(&engine, route.as_str(), &id.0, request, next).await,
        None => next.run(request).await,
    };
    if let Ok(id) = HeaderValue::from_str(&id.0) {
        if is_anthropic {
            response.headers_mut().insert(ANTHROPIC_REQUEST_ID, id.clone());
        }
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

async fn run_traced(
    engine: &Engine,
    route: &str,
    id: &str,
    request: Request,
    next: Next,
) -> Response {
    let span =
        info_span!("request", request_id = id, route, status = field::Empty, otel.kind = "server");
    let parent_context = opentelemetry::global::get_text_map_propagator(|propagator| {
        propagator.extract(&HeaderExtractor(request.headers()))
    });
    // This fails if trace export is off.
    _ = span.set_parent(parent_context);
    span.set_attribute("http.request.method", request.method().to_string());
    span.set_attribute("http.route", route.to_owned());
    span.set_attribute("url.path", request.uri().path().to_owned());
    span.set_attribute("url.scheme", "http");
    if let Some(agent) = HeaderExtractor(request.headers()).get("user-agent") {
        span.set_attribute("user_agent.original", agent.to_owned());
    }
    let response = next.run(request).instrument(span.clone()).await;
    let cause = response.extensions().get::<Error>();
    // A failed gRPC call has HTTP status 200, so its error decides the recorded status.
    let status = match cause {
        Some(cause) if response.status().is_success() => OpenAiError::from(cause.clone()).status(),
        _ => response.status(),
    };
    span.record("status", status.as_u16());
    span.set_attribute("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        span.set_attribute("error.type", status.as_str().to_owned());
        span.set_status(Status::error(""));
    }
    engine.count_request(route, status.as_str());
    if let Some(error) = cause {
        span.in_scope(|| warn!(cause = error.for_log(), "Request failed"));
    }
    response
}

struct HeaderExtractor<'a>(&'a HeaderMap);

impl Extractor for HeaderExtractor<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|key| key.as_str()).collect()
    }
}
