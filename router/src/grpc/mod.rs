//! JetStream's gRPC services, behind the same guard and trace as the other dialects.

mod adapters;
mod decode;

mod proto {
    #![allow(clippy::all, non_camel_case_types)]
    tonic::include_proto!("jetstream_proto");
    // The file without a package.
    tonic::include_proto!("_");
}

use crate::http::{access, trace};
use axum::extract;
use axum::http::{StatusCode, header};
use axum::middleware::{from_fn_with_state, map_request, map_response};
use axum::response::Response;
use lorabay_engine::Engine;
use lorabay_types::{Caller, Error};
use proto::{orchestrator_server::OrchestratorServer, v1_server::V1Server};
use std::error::Error as _;
use std::sync::Arc;
use tonic::{Request, Status};

#[derive(Clone)]
struct JetStream(Arc<Engine>);

pub fn routes(engine: Arc<Engine>) -> axum::Router {
    let (service, limit) = (JetStream(engine.clone()), engine.config.policy.max_body_size);
    let orchestrator = OrchestratorServer::new(service.clone()).max_decoding_message_size(limit);
    let adapters = V1Server::new(service).max_decoding_message_size(limit);
    axum::Router::new()
        .route_service("/jetstream_proto.Orchestrator/Decode", orchestrator.clone())
        .route_service("/v1/models", adapters.clone())
        .route_service("/v1/load_lora_adapter", adapters.clone())
        .route_service("/v1/unload_lora_adapter", adapters)
        .layer(from_fn_with_state(engine.clone(), access::guard))
        .layer(map_response(with_cause))
        .layer(map_request(only_grpc))
        .layer(from_fn_with_state(engine, trace::trace))
        .route_service("/jetstream_proto.Orchestrator/HealthCheck", orchestrator)
}

/// tonic takes any type, even those that a web page can post without the browser asking first.
async fn only_grpc(request: extract::Request) -> Result<extract::Request, StatusCode> {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let is_grpc = content_type.is_some_and(|own| own.as_bytes().starts_with(b"application/grpc"));
    is_grpc.then_some(request).ok_or(StatusCode::UNSUPPORTED_MEDIA_TYPE)
}

fn caller<T>(request: &Request<T>) -> Caller {
    request.extensions().get::<Caller>().expect("the guard has let it in").clone()
}

/// Words the guard's refusal as gRPC does, and leaves any failure's cause for the trace.
async fn with_cause(mut response: Response) -> Response {
    if let Some(refusal) = response.extensions().get::<Error>()
        && !response.status().is_success()
    {
        response = Status::from(refusal.clone()).into_http();
    }
    let source = response.extensions().get::<Status>().and_then(Status::source);
    if let Some(cause) = source.and_then(|source| source.downcast_ref::<Error>()).cloned() {
        response.extensions_mut().insert(cause);
    }
    response
}
