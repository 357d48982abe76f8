//! Reads JSON bodies, with errors that name the field.

use super::trace::RequestId;
use crate::error::{Kind, Result, require};
use crate::text::without_bom;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::convert::Infallible;

pub const MAX_BYTES: usize = 2 << 20;

/// Never rejected by axum, so that each dialect words the error in its own way.
pub struct Body {
    json: Result<Value>,
    /// Only a Hub token: other bearer values are keys that must not reach the Hub.
    pub hub_token: Option<String>,
    pub request_id: String,
}

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = Infallible;

    async fn from_request(request: Request, _: &S) -> std::result::Result<Self, Infallible> {
        let authorization =
            request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let bearer = authorization
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let hub_token = bearer
            .map(|(_, token)| token.trim().to_owned())
            .filter(|token| token.starts_with("hf_"));
        let request_id =
            request.extensions().get().map(|RequestId(id)| id.clone()).unwrap_or_default();
        Ok(Self { hub_token, request_id, json: read(request).await })
    }
}

async fn read(request: Request) -> Result<Value> {
    // A web page can post other types to a server on loopback without the browser asking first.
    let content_type =
        request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let is_json =
        content_type.is_some_and(|value| value.to_lowercase().starts_with("application/json"));
    require!(is_json, "the request needs the header Content-Type: application/json");
    let bytes =
        Bytes::from_request(request, &()).await.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                Kind::TooLong.error(format!("the body exceeds the limit of {MAX_BYTES} bytes"))
            }
            _ => Kind::Invalid.error(rejection),
        })?;
    let json = serde_json::from_slice(without_bom(&bytes));
    let json: Value =
        json.map_err(|error| Kind::Invalid.error(format!("the body is not valid JSON: {error}")))?;
    require!(json.is_object(), "the body must be a JSON object");
    Ok(json)
}

impl Body {
    pub fn json(&self) -> Result<&Value> {
        self.json.as_ref().map_err(Clone::clone)
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(self.json()?).map_err(|error| Kind::Invalid.error(error))
    }

    /// serde names no field within a flattened part, so call this for each part first.
    pub fn check<Part: DeserializeOwned>(&self) -> Result<()> {
        self.parse::<Part>().map(drop)
    }
}

/// Refuses known parameters that are not implemented, unless they are switched off.
pub fn refuse_unimplemented(object: &Value, names: &[&str]) -> Result<()> {
    for name in names {
        let is_off = match &object[name] {
            Value::Null | Value::Bool(false) => true,
            Value::Bool(true) => false,
            Value::Number(number) => number.as_f64() == Some(0.0),
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
        };
        require!(is_off, "`{name}` is not supported");
    }
    Ok(())
}
