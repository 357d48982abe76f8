//! The routes that report the server's state: probes, metrics and the adapter tiers.

use super::versions::Traffic;
use crate::http::errors::LoraxError;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use lorabay_engine::Engine;
use lorabay_registry::AdapterRecord;
use lorabay_scheduler::TierStatus;
use lorabay_types::{Caller, Work};
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
struct AdaptersResponse {
    #[serde(flatten)]
    tiers: TierStatus,
    /// The caller's uploaded names, whether or not a tier has any of their versions.
    uploads: Vec<UploadedName>,
}

#[derive(Serialize, ToSchema)]
struct UploadedName {
    name: String,
    /// It is absent for the operator's names.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<&'static str>,
    #[serde(flatten)]
    traffic: Traffic,
    num_versions: usize,
}

impl UploadedName {
    fn new(record: &AdapterRecord) -> Option<Self> {
        Some(Self {
            name: record.name.text.clone(),
            tenant: record.name.tenant.0,
            traffic: Traffic::new(record.history.as_ref()?),
            num_versions: record.versions().len(),
        })
    }
}

/// Fails while the shards are stuck or restarting, and once the server is stopping.
#[utoipa::path(get, path = "/health", tag = "Status", responses((status = 200), (status = 503, body = LoraxError)))]
pub async fn health(State(engine): State<Arc<Engine>>) -> Result<(), LoraxError> {
    engine.health().await.map_err(|cause| LoraxError {
        error: "unhealthy".into(),
        error_type: "healthcheck",
        status: StatusCode::SERVICE_UNAVAILABLE,
        cause,
    })
}

/// An alias of /health.
#[utoipa::path(get, path = "/", operation_id = "root_health", tag = "Status", responses((status = 200), (status = 503, body = LoraxError)))]
pub async fn root(engine: State<Arc<Engine>>) -> Result<(), LoraxError> {
    health(engine).await
}

/// An alias of /health.
#[utoipa::path(get, path = "/ping", tag = "Status", responses((status = 200), (status = 503, body = LoraxError)))]
pub async fn ping(engine: State<Arc<Engine>>) -> Result<(), LoraxError> {
    health(engine).await
}

/// Succeeds while the router runs, even if its shards are restarting. Use it as a liveness probe.
#[utoipa::path(get, path = "/live", tag = "Status", responses((status = 200)))]
pub async fn live() {}

/// Returns the metrics in Prometheus's text format. If the server has keys, a request without one
/// gets only totals.
#[utoipa::path(get, path = "/metrics", tag = "Status", responses((status = 200, body = String)))]
pub async fn metrics(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
) -> Result<impl IntoResponse, LoraxError> {
    let text = engine.metrics(&caller).await?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

/// Reports the usage of the adapter pool, host memory and disk, and the state of each adapter.
#[utoipa::path(get, path = "/adapters", tag = "Adapters", responses((status = 200, body = AdaptersResponse)))]
pub async fn adapters(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
) -> Result<Response, LoraxError> {
    let mut tiers = engine.status(caller.viewer()).await?;
    let records = engine.adapters().uploaded_names(caller.viewer());
    let serialize = move || {
        engine.adapters().fill_version_numbers(&mut tiers.adapters);
        let uploads = records.iter().filter_map(|record| UploadedName::new(record)).collect();
        Ok(Json(AdaptersResponse { tiers, uploads }).into_response())
    };
    Ok(Work::Listing.run((&*caller.tenant).into(), serialize).await?)
}
