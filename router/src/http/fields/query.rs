//! Checks what no handler reads: query parameters, and the body of a route that takes none.

use super::{Declared, FieldCheck, Path, RouteKind};
use crate::http::errors::in_dialect_of;
use axum::body::{Body, to_bytes};
use axum::extract::{MatchedPath, Query, Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use lorabay_engine::Engine;
use lorabay_types::{ErrorKind, Result};
use serde_json::{Map, Value, json};
use std::collections::HashMap;
use std::sync::Arc;
use utoipa::openapi::OpenApi;

/// Some clients send this where they have no body.
const EMPTY_BODY: &[u8] = b"{}";

/// What the OpenAPI document says of each path and method.
pub struct Operations(HashMap<(String, Method), Operation>);

struct Operation {
    query: Declared,
    has_body: bool,
}

impl Operations {
    pub fn of(api: &OpenApi) -> Self {
        let mut operations = HashMap::new();
        for (path, item) in &api.paths.paths {
            let methods = [
                (Method::GET, &item.get),
                (Method::HEAD, &item.get),
                (Method::POST, &item.post),
                (Method::PUT, &item.put),
                (Method::DELETE, &item.delete),
            ];
            for (method, operation) in methods {
                let Some(operation) = operation else { continue };
                let parameters = json!(operation.parameters);
                let parameters = parameters.as_array().into_iter().flatten();
                let in_query = parameters.filter(|parameter| parameter["in"] == "query");
                let query = Declared::named(in_query.filter_map(|each| each["name"].as_str()));
                let has_body = operation.request_body.is_some();
                operations.insert((path.clone(), method), Operation { query, has_body });
            }
        }
        Self(operations)
    }

    fn get(&self, request: &Request) -> Option<&Operation> {
        let path = request.extensions().get::<MatchedPath>()?;
        self.0.get(&(path.as_str().to_owned(), request.method().clone()))
    }
}

pub async fn check_query(
    State((engine, operations)): State<(Arc<Engine>, Arc<Operations>)>,
    mut request: Request,
    next: Next,
) -> Response {
    match check(&engine, &operations, &mut request).await {
        Ok(()) => next.run(request).await,
        Err(error) => in_dialect_of(request.uri(), error),
    }
}

async fn check(engine: &Engine, operations: &Operations, request: &mut Request) -> Result<()> {
    let route = RouteKind::of(request);
    if route != RouteKind::Status && request.uri().query().is_some() {
        let declared = operations.get(request).map(|operation| &operation.query);
        let check = FieldCheck { route, config: &engine.config, declared: &[] };
        check.check_object(&parameters(request)?, declared.as_slice(), Path::Query)?;
    }
    // `DELETE /adapters/NAME` with a version in its body would otherwise delete all versions.
    if route == RouteKind::Lorabay && operations.get(request).is_some_and(|each| !each.has_body) {
        let body = std::mem::replace(request.body_mut(), Body::empty());
        let bytes = to_bytes(body, EMPTY_BODY.len()).await;
        if !bytes.is_ok_and(|bytes| bytes.is_empty() || bytes == EMPTY_BODY) {
            return Err(ErrorKind::InvalidRequest.error("this route takes no body"));
        }
    }
    Ok(())
}

/// Reads the query as an object, in which `false` and `0` have their JSON meanings.
fn parameters(request: &Request) -> Result<Map<String, Value>> {
    let pairs = Query::<Vec<(String, String)>>::try_from_uri(request.uri());
    let Query(pairs) = pairs.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
    let typed = |text: String| serde_json::from_str(&text).unwrap_or(Value::String(text));
    Ok(pairs.into_iter().map(|(name, text)| (name, typed(text))).collect())
}
