//! vLLM's routes with which a trainer pauses generation while it swaps adapters.

use crate::http::errors::OpenAiError;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::{Extension, Json};
use lorabay_engine::Engine;
use lorabay_scheduler::PauseMode;
use lorabay_types::{Caller, ErrorKind};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use tracing::info;
use utoipa::{IntoParams, ToSchema};

type JsonResult<T> = Result<Json<T>, OpenAiError>;

/// vLLM's `clear_cache` has no effect, as adapter versions never share KV cache.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PauseQuery {
    #[param(inline)]
    mode: Option<PauseMode>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Changed)]
pub struct PauseResponse {
    /// `paused` or `resumed`.
    status: &'static str,
}

#[derive(Serialize, ToSchema)]
#[schema(as = IsPaused)]
pub struct IsPausedResponse {
    is_paused: bool,
}

/// Pauses the calling tenant's requests, or all requests if the admin calls it. It returns once
/// they generate no more tokens. With `--adapter-registry`, it applies to all replicas.
#[utoipa::path(post, path = "/pause", tag = "Training", params(PauseQuery),
    responses((status = 200, body = PauseResponse), (status = "4XX", body = OpenAiError), (status = 503, body = OpenAiError)))]
pub async fn pause(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
    query: Result<Query<PauseQuery>, QueryRejection>,
) -> JsonResult<PauseResponse> {
    let Query(PauseQuery { mode }) =
        query.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
    engine.pause(tenant.id, mode.unwrap_or_default()).await?;
    Ok(Json(PauseResponse { status: "paused" }))
}

/// Ends the pause that the caller started, through any replica.
#[utoipa::path(post, path = "/resume", tag = "Training",
    responses((status = 200, body = PauseResponse), (status = "4XX", body = OpenAiError), (status = 503, body = OpenAiError)))]
pub async fn resume(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
) -> JsonResult<PauseResponse> {
    info!(tenant = tenant.id.0, "Resuming");
    engine.resume(tenant.id).await?;
    Ok(Json(PauseResponse { status: "resumed" }))
}

/// Returns whether the caller's requests are paused.
#[utoipa::path(get, path = "/is_paused", tag = "Training",
    responses((status = 200, body = IsPausedResponse), (status = "4XX", body = OpenAiError), (status = 503, body = OpenAiError)))]
pub async fn is_paused(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
) -> JsonResult<IsPausedResponse> {
    Ok(Json(IsPausedResponse { is_paused: engine.is_paused(tenant.id).await? }))
}
