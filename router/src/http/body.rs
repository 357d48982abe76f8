//! Reads JSON request bodies, with errors that name the offending field.

use super::fields::{DeclaredFields, FieldCheck, RouteKind};
use super::middleware::access::tokens;
use super::middleware::trace::RequestId;
use super::priority::header_priority;
use axum::extract::{FromRequest, Request};
use axum::http::header;
use futures_util::StreamExt;
use lorabay_engine::Engine;
use lorabay_text::parse_json;
use lorabay_types::{
    Caller, Error, ErrorKind, Priority, Requester, Result, Tenant, Work, require, without_bom,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::convert::Infallible;
use std::sync::Arc;
use utoipa::ToSchema;

/// A larger body is parsed on a blocking thread, as the serving thread also runs the scheduler.
/// For a smaller one, switching threads would cost about as much as parsing.
const MAX_INLINE_BYTES: usize = 4 << 10;
/// An `f64` represents every integer up to this one exactly.
const MAX_EXACT_INTEGER: f64 = (1_u64 << 53) as f64;
/// Roughly what a key of a parsed object takes, with its share of the object's spare capacity.
const BYTES_PER_KEY: usize = 200;

/// Extracts a request's body without parsing it. It never makes axum reject a request, so that each
/// API reports a bad body in its own error format.
pub struct RawBody {
    bytes: Result<Vec<u8>>,
    route: RouteKind,
    engine: Arc<Engine>,
    hub_token: Option<String>,
    request_id: String,
    tenant: Arc<Tenant>,
    header_priority: Result<Option<Priority>>,
}

/// A request's JSON object, with what the headers say about its sender.
pub struct JsonBody {
    pub json: Value,
    /// Roughly how much memory `json` takes beyond its text.
    pub parsed_bytes: usize,
    route: RouteKind,
    engine: Arc<Engine>,
    /// A token in the headers that looks like a Hub token. `selection` still rules out the server's keys.
    pub hub_token: Option<String>,
    pub request_id: String,
    pub tenant: Arc<Tenant>,
    header_priority: Option<Priority>,
}

impl FromRequest<Arc<Engine>> for RawBody {
    type Rejection = Infallible;

    async fn from_request(
        request: Request,
        engine: &Arc<Engine>,
    ) -> std::result::Result<Self, Infallible> {
        let extensions = request.extensions();
        let hub_token = tokens(request.headers())
            .find(|token| token.starts_with("hf_") && !engine.config().access.is_key(token));
        let caller = extensions.get::<Caller>().expect("the route's group has set the caller");
        Ok(Self {
            route: *extensions.get().expect("the route's group has set its kind"),
            engine: engine.clone(),
            hub_token: hub_token.map(str::to_owned),
            request_id: extensions.get().map(|RequestId(id)| id.clone()).unwrap_or_default(),
            tenant: caller.tenant.clone(),
            header_priority: header_priority(request.headers()),
            bytes: read_bytes(request, engine.config().limits.max_body_size).await,
        })
    }
}

impl RawBody {
    /// Parses the JSON, and passes it to `translate`, which builds what the handler needs. The
    /// parsed JSON is freed when that returns, but what it builds may keep parts, such as messages.
    pub async fn parse<T, E, F>(self, translate: F) -> std::result::Result<T, E>
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
        F: FnOnce(&Engine, JsonBody) -> std::result::Result<T, E> + Send + 'static,
    {
        let Self { bytes, route, engine, hub_token, request_id, tenant, header_priority } = self;
        let header_priority = header_priority?;
        let requester =
            Requester { share: (&*tenant).into(), priority: header_priority.unwrap_or_default() };
        let bytes = bytes?;
        let num_bytes = bytes.len();
        let parse = move || {
            let json = parse_object(bytes, engine.config().limits.max_json_depth)?;
            let body = JsonBody {
                parsed_bytes: parsed_bytes(&json),
                json,
                route,
                engine: engine.clone(),
                hub_token,
                request_id,
                tenant,
                header_priority,
            };
            translate(&engine, body)
        };
        if num_bytes <= MAX_INLINE_BYTES {
            return parse();
        }
        Work::for_input(num_bytes).run(requester, || Ok(parse())).await?
    }

    /// Deserializes the body, for a handler that needs nothing but its fields.
    pub async fn deserialize<T>(self) -> Result<T>
    where
        T: DeserializeOwned + ToSchema + Send + 'static,
    {
        self.parse(|_, body| body.deserialize()).await
    }
}

impl JsonBody {
    /// Deserializes the request, and refuses undeclared fields by the rules in `fields`.
    pub fn deserialize<T: DeserializeOwned + ToSchema + 'static>(&self) -> Result<T> {
        self.deserialize_with_parts(&[])
    }

    /// Does the same for a route that reads the fields of `parts` with [`Self::deserialize_part`].
    pub fn deserialize_with_parts<T>(&self, parts: &[&DeclaredFields]) -> Result<T>
    where
        T: DeserializeOwned + ToSchema + 'static,
    {
        let declared = [&[DeclaredFields::for_type::<T>()], parts].concat();
        self.field_check(&declared).check_body(&self.json)?;
        self.deserialize_part()
    }

    /// Deserializes some of the request's fields, and ignores the others.
    pub fn deserialize_part<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.json)
            .map_err(|error| ErrorKind::InvalidRequest.error(error))
    }

    /// Returns the error of deserializing `Part` alone, if there is one.
    ///
    /// serde's error names no field within a flattened struct. So once a request has failed to
    /// deserialize, its handler asks each flattened part for a better error.
    pub fn error_in<Part: DeserializeOwned>(&self) -> Option<Error> {
        self.deserialize_part::<Part>().err()
    }

    /// Refuses these fields if they are switched on, although the request's type declares them.
    pub fn refuse(&self, names: &[&str]) -> Result<()> {
        self.field_check(&[]).refuse(&self.json, names)
    }

    /// Returns the request's priority, given its body's `priority`.
    pub fn priority(&self, field: Option<i64>) -> Priority {
        self.header_priority.or(field.map(Priority)).unwrap_or_default()
    }

    /// Moves the fields of the nested object `name` to the top level.
    pub fn flatten(&mut self, name: &str) -> Result<()> {
        let Value::Object(fields) = &mut self.json else { return Ok(()) };
        let mut nested = fields.remove(name).unwrap_or_default();
        require!(nested.is_object() || nested.is_null(), "`{name}` must be an object");
        convert_whole_floats(&mut nested);
        if let Value::Object(nested) = nested {
            fields.extend(nested);
        }
        Ok(())
    }

    /// Sets top-level fields, replacing any of the same name.
    pub fn set(&mut self, fields: impl Iterator<Item = (&'static str, Value)>) {
        for (name, value) in fields {
            self.json[name] = value;
        }
    }

    fn field_check<'a>(&'a self, declared: &'a [&'a DeclaredFields]) -> FieldCheck<'a> {
        FieldCheck { route: self.route, config: self.engine.config(), declared }
    }
}

/// Deserializes the item at `index` of a list that the request keeps as JSON.
pub fn deserialize_item<'a, T: serde::Deserialize<'a>>(
    json: impl serde::Deserializer<'a>,
    list: &str,
    index: usize,
) -> Result<T> {
    serde_path_to_error::deserialize(json)
        .map_err(|error| ErrorKind::InvalidRequest.error(format!("{list}[{index}]: {error}")))
}

async fn read_bytes(request: Request, limit: usize) -> Result<Vec<u8>> {
    let headers = request.headers();
    let header = |name| headers.get(name)?.to_str().ok();
    // A web page can post other content types to loopback without a CORS preflight request.
    let is_json = header(header::CONTENT_TYPE)
        .is_some_and(|value| value.to_lowercase().starts_with("application/json"));
    require!(is_json, "the request needs the header Content-Type: application/json");

    let content_length = header(header::CONTENT_LENGTH).and_then(|text| text.parse::<usize>().ok());
    let mut is_too_long = content_length > Some(limit);
    let mut bytes = Vec::new();
    let mut chunks = request.into_body().into_data_stream();
    while !is_too_long {
        let Some(chunk) = chunks.next().await else { return Ok(bytes) };
        bytes.extend_from_slice(&chunk.map_err(|error| ErrorKind::InvalidRequest.error(error))?);
        is_too_long = bytes.len() > limit;
    }
    Err(ErrorKind::PayloadTooLarge
        .error(format!("the body exceeds the limit of {limit} bytes (--max-body-size)")))
}

fn parse_object(bytes: Vec<u8>, max_depth: usize) -> Result<Value> {
    let mut json = parse_json("the body", without_bom(&bytes), max_depth)?;
    require!(json.is_object(), "the body must be a JSON object");
    // Deeper objects, such as schemas and messages, reach the prompt as they were written.
    if let Some(parameters) = json.get_mut("parameters") {
        convert_whole_floats(parameters);
    }
    convert_whole_floats(&mut json);
    Ok(json)
}

fn parsed_bytes(value: &Value) -> usize {
    let children = match value {
        Value::Array(items) => items.iter().map(parsed_bytes).sum(),
        Value::Object(fields) => {
            fields.values().map(|field| BYTES_PER_KEY + parsed_bytes(field)).sum()
        }
        _ => 0,
    };
    size_of::<Value>() + children
}

/// Reads 4.0 as 4 in an object's fields. pandas writes integers as floats if their column has
/// missing values.
fn convert_whole_floats(object: &mut Value) {
    fn convert(value: &mut Value) {
        if let Value::Array(items) = value {
            items.iter_mut().for_each(convert);
        } else if value.is_f64()
            && let Some(number) = value.as_f64()
            && number.fract() == 0.0
            && number.abs() <= MAX_EXACT_INTEGER
        {
            *value = (number as i64).into();
        }
    }
    if let Value::Object(fields) = object {
        fields.values_mut().for_each(convert);
    }
}
