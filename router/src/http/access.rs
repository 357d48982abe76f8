//! Which routes need which key. It is checked before the body is read.

use super::errors::in_dialect_of;
use crate::App;
use crate::policy::{Access, Role};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::Response;
use std::sync::Arc;
use utoipa::openapi::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};

/// Probes, scrapes, and pages that hold no data.
const OPEN: [&str; 7] =
    ["/", "/health", "/ping", "/metrics", "/dashboard", "/docs", "/api-doc/openapi.json"];

/// A route that is not listed needs the API key, so a new one is never open by mistake.
fn role(method: &Method, path: &str) -> Role {
    let reads = [Method::GET, Method::HEAD].contains(method);
    match path {
        "/v1/load_lora_adapter" | "/v1/unload_lora_adapter" => Role::Admin,
        _ if reads && (OPEN.contains(&path) || path.starts_with("/docs/")) => Role::Anyone,
        _ => Role::User,
    }
}

pub async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let role = role(request.method(), request.uri().path());
    let origin = request.headers().get(header::ORIGIN).map(|origin| origin.to_str().unwrap_or(""));
    match app.config.policy.access.check(role, bearer(request.headers()), origin) {
        Ok(()) => next.run(request).await,
        Err(error) => in_dialect_of(request.uri(), error),
    }
}

/// Marks the routes that need a key, so that /docs asks for one.
pub fn describe(api: &mut OpenApi, access: &Access) {
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("key", scheme);
    for (path, item) in &mut api.paths.paths {
        for (method, operation) in [(Method::GET, &mut item.get), (Method::POST, &mut item.post)] {
            if let Some(operation) = operation
                && access.check(role(&method, path), None, None).is_err()
            {
                operation.security = Some(vec![SecurityRequirement::new("key", [""; 0])]);
            }
        }
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| value.trim())
}
