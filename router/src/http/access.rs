//! Which routes need which key. It is checked before the body is read.

use super::errors::in_dialect_of;
use crate::http::web_page::WebPage;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use lorabay_engine::{AccessControl, Credentials, Engine, Role};
use lorabay_types::{ErrorKind, Result, require};
use percent_encoding::percent_decode;
use std::sync::Arc;
use utoipa::openapi::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};

const TENANT_HEADER: &str = "x-lorabay-tenant";

/// Probes, scrapes, and pages that hold no data.
const OPEN: [&str; 8] = [
    "/",
    "/health",
    "/ping",
    "/metrics",
    "/dashboard",
    "/docs",
    "/api-doc/openapi.json",
    "/openapi.json",
];

/// A route that is not listed needs the API key, so a new one is never open by mistake.
fn role(method: &Method, path: &str) -> Role {
    let reads = [Method::GET, Method::HEAD].contains(method);
    match path {
        "/v1/load_lora_adapter" | "/v1/unload_lora_adapter" | "/pause" | "/resume" => Role::Admin,
        _ if path.starts_with("/adapters/") => Role::Admin,
        _ if reads && (OPEN.contains(&path) || path.starts_with("/docs/")) => Role::Anyone,
        _ => Role::User,
    }
}

/// Handlers find the `Caller` among the request's extensions.
pub async fn guard(
    State(engine): State<Arc<Engine>>,
    mut request: Request,
    next: Next,
) -> Response {
    let role = role(request.method(), request.uri().path());
    let access = &engine.config.policy.access;
    match credentials_of(&request, access).and_then(|credentials| access.check(role, &credentials))
    {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(error) => in_dialect_of(request.uri(), error),
    }
}

/// Marks the routes that need a key, so that /docs asks for one.
pub fn describe(api: &mut OpenApi, access: &AccessControl) {
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("key", scheme);
    for (path, item) in &mut api.paths.paths {
        let methods = [Method::GET, Method::POST, Method::PUT, Method::DELETE];
        let operations = [&mut item.get, &mut item.post, &mut item.put, &mut item.delete];
        for (method, operation) in methods.into_iter().zip(operations) {
            if let Some(operation) = operation
                && access.check(role(&method, path), &Credentials::default()).is_err()
            {
                operation.security = Some(vec![SecurityRequirement::new("key", [""; 0])]);
            }
        }
    }
}

fn credentials_of(request: &Request, access: &AccessControl) -> Result<Credentials> {
    Ok(Credentials {
        key: key(request.headers()),
        tenant: tenant_name(request.headers())?,
        web_page_error: WebPage::from_request(request)
            .and_then(|page| page.check(access.allowed_origins()).err()),
    })
}

/// The name is percent-encoded, since a browser can send no other UTF-8 in a header.
fn tenant_name(headers: &HeaderMap) -> Result<Option<String>> {
    let mut values = headers.get_all(TENANT_HEADER).iter();
    let Some(value) = values.next() else { return Ok(None) };
    require!(values.next().is_none(), "a request can have only one X-Lorabay-Tenant");
    match percent_decode(value.as_bytes()).decode_utf8() {
        Ok(name) => Ok(Some(name.into())),
        Err(_) => {
            Err(ErrorKind::InvalidRequest.error("X-Lorabay-Tenant must be percent-encoded UTF-8"))
        }
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    authorization(headers, "bearer")
}

/// A client that can set only a URL has the key as the password in it.
fn key(headers: &HeaderMap) -> Option<String> {
    bearer(headers).map(Into::into).or_else(|| {
        let pair = BASE64_STANDARD.decode(authorization(headers, "basic")?).ok()?;
        Some(String::from_utf8_lossy(&pair).split_once(':')?.1.into())
    })
}

fn authorization<'a>(headers: &'a HeaderMap, wanted: &str) -> Option<&'a str> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case(wanted).then(|| value.trim())
}
