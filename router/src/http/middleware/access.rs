//! Reads a request's credentials from its headers, and checks them against a route's role.

use super::web_page::WebPage;
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use lorabay_engine::{AccessControl, Credentials, Role};
use lorabay_types::{ErrorKind, Result, require};
use percent_encoding::percent_decode;

/// Where Anthropic's clients send their key.
pub const API_KEY_HEADER: &str = "x-api-key";
const TENANT_HEADER: &str = "x-lorabay-tenant";

/// Checks that the request has `role`, and adds its `Caller` to the request's extensions.
pub fn authorize(access: &AccessControl, role: Role, request: &mut Request) -> Result<()> {
    let web_page = WebPage::from_request(request);
    let credentials = Credentials {
        key: api_key(access, request.headers()),
        tenant: tenant_name(request.headers())?,
        web_page_error: web_page.and_then(|page| page.check(access.allowed_origins()).err()),
    };
    let caller = access.check(role, &credentials)?;
    request.extensions_mut().insert(caller);
    Ok(())
}

/// Returns the request's bearer token, and then its `x-api-key`.
pub fn tokens(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let header_key = headers.get(API_KEY_HEADER).and_then(|value| value.to_str().ok());
    authorization(headers, "bearer").into_iter().chain(header_key)
}

/// Returns the first of the request's credentials that is a key of this server. A request may have
/// others, which are meant for a gateway or for the Hub.
fn api_key(access: &AccessControl, headers: &HeaderMap) -> Option<String> {
    let mut offered = basic_password(headers).into_iter().chain(tokens(headers).map(String::from));
    offered.find(|key| access.is_key(key))
}

/// Reads the password of basic authentication, which serves clients that can set only a URL.
fn basic_password(headers: &HeaderMap) -> Option<String> {
    let decoded = BASE64_STANDARD.decode(authorization(headers, "basic")?).ok()?;
    let decoded = String::from_utf8_lossy(&decoded);
    let (_user, password) = decoded.split_once(':')?;
    Some(password.into())
}

/// Reads the tenant's name, which is percent-encoded as a browser can send no raw UTF-8 in a
/// header.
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

fn authorization<'a>(headers: &'a HeaderMap, expected_scheme: &str) -> Option<&'a str> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case(expected_scheme).then(|| value.trim())
}
