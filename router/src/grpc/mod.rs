//! JetStream's gRPC services, with the same access checks and tracing as the HTTP APIs.

mod adapters;
mod decode;

mod proto {
    #![allow(clippy::all, non_camel_case_types)]
    tonic::include_proto!("jetstream_proto");
    // This is the proto file that declares no package.
    tonic::include_proto!("_");
}

use crate::http::errors::ErrorFormat;
use crate::http::middleware::{access, panic, trace};
use axum::extract::{self, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state, map_request, map_response};
use axum::response::Response;
use axum::routing::any_service;
use lorabay_engine::{Engine, Role};
use lorabay_types::{Caller, Error};
use proto::{orchestrator_server::OrchestratorServer, v1_server::V1Server};
use std::error::Error as _;
use std::sync::Arc;
use tonic::{Request, Status};

#[derive(Clone)]
struct JetStream {
    engine: Arc<Engine>,
}

pub fn routes(engine: Arc<Engine>) -> axum::Router {
    let service = JetStream { engine: engine.clone() };
    let max_size = engine.config().limits.max_body_size;
    let orchestrator = OrchestratorServer::new(service.clone()).max_decoding_message_size(max_size);
    let adapters = V1Server::new(service).max_decoding_message_size(max_size);
    let require_role = |role: Role| from_fn_with_state((engine.clone(), role), guard);
    let adapters_for_admin = any_service(adapters.clone()).layer(require_role(Role::Admin));
    // A layer applies only to the routes above it.
    axum::Router::new()
        .route_service("/jetstream_proto.Orchestrator/Decode", orchestrator.clone())
        .route_service("/v1/models", adapters)
        .layer(require_role(Role::User))
        .route("/v1/load_lora_adapter", adapters_for_admin.clone())
        .route("/v1/unload_lora_adapter", adapters_for_admin)
        .layer(map_response(expose_cause))
        .layer(map_request(require_grpc))
        .layer(from_fn_with_state(engine.clone(), trace::trace))
        .route_service("/jetstream_proto.Orchestrator/HealthCheck", orchestrator)
}

/// Checks the caller's key, and answers 500 if the service panics.
async fn guard(
    State((engine, role)): State<(Arc<Engine>, Role)>,
    mut request: extract::Request,
    next: Next,
) -> Response {
    if let Err(refusal) = access::authorize(&engine.config().access, role, &mut request) {
        return Status::from(refusal).into_http();
    }
    let response = panic::catch(next.run(request)).await;
    response.unwrap_or_else(|error| ErrorFormat::Lorax.respond(error))
}

/// Refuses any content type but gRPC's. tonic accepts them all, even one that a web page can post
/// without a preflight request.
async fn require_grpc(request: extract::Request) -> Result<extract::Request, StatusCode> {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let is_grpc =
        content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"));
    is_grpc.then_some(request).ok_or(StatusCode::UNSUPPORTED_MEDIA_TYPE)
}

/// Copies the cause of a gRPC error into the response's extensions, where the trace looks for it.
async fn expose_cause(mut response: Response) -> Response {
    let source = response.extensions().get::<Status>().and_then(Status::source);
    if let Some(cause) = source.and_then(|source| source.downcast_ref::<Error>()).cloned() {
        response.extensions_mut().insert(cause);
    }
    response
}

fn caller<T>(request: &Request<T>) -> Caller {
    request.extensions().get::<Caller>().expect("the guard has set the caller").clone()
}
