//! Reads JSON bodies, with errors that name the field.

use super::access::bearer;
use super::fields::{Declared, FieldCheck, RouteKind};
use super::trace::RequestId;
use axum::extract::{FromRequest, Request};
use axum::http::header;
use futures_util::StreamExt;
use lorabay_engine::{Engine, Policy};
use lorabay_text::parse_json;
use lorabay_types::{Caller, ErrorKind, Result, Tenant, require, without_bom};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::convert::Infallible;
use std::sync::Arc;
use utoipa::ToSchema;

/// Beyond this, a float may not be the integer that was meant.
const LARGEST_EXACT: f64 = (1_u64 << 53) as f64;

/// Never rejected by axum, so that each dialect words the error in its own way. Parsed JSON
/// takes many times its text, so a handler drops this before it waits.
pub struct Body {
    json: Result<Value>,
    route: RouteKind,
    engine: Arc<Engine>,
    /// A bearer value that looks like one. `selection` still rules out the server's keys.
    pub hub_token: Option<String>,
    pub request_id: String,
    pub tenant: Arc<Tenant>,
}

impl FromRequest<Arc<Engine>> for Body {
    type Rejection = Infallible;

    async fn from_request(
        request: Request,
        engine: &Arc<Engine>,
    ) -> std::result::Result<Self, Infallible> {
        let hub_token =
            bearer(request.headers()).filter(|token| token.starts_with("hf_")).map(str::to_owned);
        let request_id =
            request.extensions().get().map(|RequestId(id)| id.clone()).unwrap_or_default();
        let caller = request.extensions().get::<Caller>().expect("the guard has let it in");
        let tenant = caller.tenant.clone();
        let route = RouteKind::of(&request);
        let json = read(request, &engine.config.policy).await;
        Ok(Self { json, route, engine: engine.clone(), hub_token, request_id, tenant })
    }
}

async fn read(request: Request, policy: &Policy) -> Result<Value> {
    // A web page can post other types to a server on loopback without the browser asking first.
    let content_type =
        request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let is_json =
        content_type.is_some_and(|value| value.to_lowercase().starts_with("application/json"));
    require!(is_json, "the request needs the header Content-Type: application/json");
    let bytes = bytes_within(request, policy.max_body_size).await?;
    let mut json = parse_json("the body", without_bom(&bytes), policy.max_json_depth)?;
    require!(json.is_object(), "the body must be a JSON object");
    // Deeper objects, such as schemas and messages, reach the prompt as they were written.
    json.get_mut("parameters").into_iter().for_each(whole_fields);
    whole_fields(&mut json);
    Ok(json)
}

fn whole_fields(object: &mut Value) {
    object.as_object_mut().into_iter().flatten().for_each(|(_, value)| whole_numbers(value));
}

/// Reads 4.0 as 4. pandas writes that for a column of integers in which some are missing.
fn whole_numbers(value: &mut Value) {
    match (value.as_f64().filter(|_| value.is_f64()), value) {
        (Some(number), value) if number.fract() == 0.0 && number.abs() <= LARGEST_EXACT => {
            *value = (number as i64).into();
        }
        (_, Value::Array(items)) => items.iter_mut().for_each(whole_numbers),
        _ => {}
    }
}

async fn bytes_within(request: Request, limit: usize) -> Result<Vec<u8>> {
    let announced = request.headers().get(header::CONTENT_LENGTH);
    let announced = announced.and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    let mut is_too_long = announced > Some(limit);
    let (mut bytes, mut chunks) = (Vec::new(), request.into_body().into_data_stream());
    while !is_too_long {
        let Some(chunk) = chunks.next().await else { return Ok(bytes) };
        bytes.extend_from_slice(&chunk.map_err(|error| ErrorKind::InvalidRequest.error(error))?);
        is_too_long = bytes.len() > limit;
    }
    Err(ErrorKind::PayloadTooLarge
        .error(format!("the body exceeds the limit of {limit} bytes (--max-body-size)")))
}

impl Body {
    pub fn json(&self) -> Result<&Value> {
        self.json.as_ref().map_err(Clone::clone)
    }

    /// Reads the request, and gives each field that `T` does not declare its verdict.
    pub fn parse<T: DeserializeOwned + ToSchema + 'static>(&self) -> Result<T> {
        self.parse_beside(&[])
    }

    /// As `parse`, for a route that reads further fields with `parse_part`.
    pub fn parse_beside<T>(&self, parts: &[&Declared]) -> Result<T>
    where
        T: DeserializeOwned + ToSchema + 'static,
    {
        let declared = [&[Declared::by::<T>()], parts].concat();
        self.field_check(&declared).check_body(self.json()?)?;
        self.parse_part()
    }

    /// Refuses these fields if they are switched on, although the request's type declares them.
    pub fn refuse(&self, names: &[&str]) -> Result<()> {
        self.field_check(&[]).refuse(self.json()?, names)
    }

    fn field_check<'a>(&'a self, declared: &'a [&'a Declared]) -> FieldCheck<'a> {
        FieldCheck { route: self.route, config: &self.engine.config, declared }
    }

    /// Reads some of the request's fields, and leaves the verdict on the others to `parse_beside`.
    pub fn parse_part<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(self.json()?)
            .map_err(|error| ErrorKind::InvalidRequest.error(error))
    }

    /// Moves the fields of an object in the body up to its top.
    pub fn lift(&mut self, name: &str) -> Result<()> {
        let fields = self.json.as_mut().map_err(|error| error.clone())?.as_object_mut();
        let Some(fields) = fields else { return Ok(()) };
        let mut inner = fields.remove(name).unwrap_or_default();
        require!(inner.is_object() || inner.is_null(), "`{name}` must be an object");
        whole_fields(&mut inner);
        fields.extend(inner.as_object_mut().map(std::mem::take).into_iter().flatten());
        Ok(())
    }

    /// Puts these fields in place of its own.
    pub fn set(&mut self, fields: impl Iterator<Item = (&'static str, Value)>) {
        if let Ok(Value::Object(own)) = &mut self.json {
            own.extend(fields.map(|(name, value)| (name.into(), value)));
        }
    }

    /// serde names no field within a flattened part, so call this for each part first.
    pub fn check<Part: DeserializeOwned>(&self) -> Result<()> {
        self.parse_part::<Part>().map(drop)
    }
}

/// For an entry of a list that stays JSON.
pub fn parse_item<'a, T: serde::Deserialize<'a>>(
    json: impl serde::Deserializer<'a>,
    list: &str,
    index: usize,
) -> Result<T> {
    serde_path_to_error::deserialize(json)
        .map_err(|error| ErrorKind::InvalidRequest.error(format!("{list}[{index}]: {error}")))
}
