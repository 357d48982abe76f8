//! vLLM's routes by which a trainer holds requests while it swaps adapters.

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

/// vLLM's `clear_cache` has no effect, as no version reads another's cache.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PauseQuery {
    #[param(inline)]
    mode: Option<PauseMode>,
}

#[derive(Serialize, ToSchema)]
pub struct Changed {
    /// `paused` or `resumed`.
    status: &'static str,
}

#[derive(Serialize, ToSchema)]
pub struct IsPaused {
    is_paused: bool,
}

/// Holds a tenant's own requests, or for the admin all. It answers once no further token is made.
#[utoipa::path(post, path = "/pause", tag = "Training", params(PauseQuery),
    responses((status = 200, body = Changed), (status = "4XX", body = OpenAiError), (status = 503, body = OpenAiError)))]
pub async fn pause(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
    query: Result<Query<PauseQuery>, QueryRejection>,
) -> JsonResult<Changed> {
    let Query(PauseQuery { mode }) =
        query.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
    info!(tenant = tenant.id.0, "Pausing");
    engine.pause(tenant.id, mode.unwrap_or_default()).await?;
    Ok(Json(Changed { status: "paused" }))
}

/// Ends the caller's own pause.
#[utoipa::path(post, path = "/resume", tag = "Training",
    responses((status = 200, body = Changed), (status = "4XX", body = OpenAiError), (status = 503, body = OpenAiError)))]
pub async fn resume(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
) -> JsonResult<Changed> {
    info!(tenant = tenant.id.0, "Resuming");
    engine.resume(tenant.id);
    Ok(Json(Changed { status: "resumed" }))
}

/// Whether a pause holds the caller's requests.
#[utoipa::path(get, path = "/is_paused", tag = "Training",
    responses((status = 200, body = IsPaused), (status = "4XX", body = OpenAiError), (status = 503, body = OpenAiError)))]
pub async fn is_paused(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
) -> JsonResult<IsPaused> {
    Ok(Json(IsPaused { is_paused: engine.is_paused(tenant.id).await? }))
}
