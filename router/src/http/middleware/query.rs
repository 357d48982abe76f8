//! Checks what no handler reads: query parameters, and the body of a route that takes none.

use crate::http::fields::{DeclaredFields, FieldCheck, RouteKind};
use axum::body::{Body, to_bytes};
use axum::extract::{MatchedPath, Query, Request};
use axum::http::Method;
use lorabay_engine::config::EngineConfig;
use lorabay_types::{ErrorKind, Result};
use serde_json::{Map, Value, json};
use std::collections::HashMap;
use utoipa::openapi::OpenApi;

/// Some clients send this where they have no body.
const EMPTY_BODY: &[u8] = b"{}";

/// The inputs that the OpenAPI document declares for each path and method.
pub struct Operations(HashMap<(String, Method), Operation>);

struct Operation {
    query: DeclaredFields,
    has_body: bool,
}

impl Operations {
    pub fn from_document(document: &OpenApi) -> Self {
        let mut operations = HashMap::new();
        for (path, item) in &document.paths.paths {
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
                let query = DeclaredFields::from_names(
                    in_query.filter_map(|parameter| parameter["name"].as_str()),
                );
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

/// Refuses unsupported query parameters, and a body that the route would silently ignore.
pub async fn check(
    config: &EngineConfig,
    route: RouteKind,
    operations: &Operations,
    request: &mut Request,
) -> Result<()> {
    if route != RouteKind::Status && request.uri().query().is_some() {
        let declared = operations.get(request).map(|operation| &operation.query);
        let check = FieldCheck { route, config, declared: &[] };
        check.check_query(&parameters(request)?, declared)?;
    }
    let takes_no_body = operations.get(request).is_some_and(|operation| !operation.has_body);
    // `DELETE /adapters/NAME` with a version in its body would otherwise delete all versions.
    if route == RouteKind::Lorabay && takes_no_body {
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
    let parse = |text: String| serde_json::from_str(&text).unwrap_or(Value::String(text));
    Ok(pairs.into_iter().map(|(name, text)| (name, parse(text))).collect())
}
