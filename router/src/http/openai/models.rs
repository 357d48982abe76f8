//! `/v1/models`.

use crate::http::errors::OpenAiError;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use jiff::Timestamp;
use lorabay_engine::Engine;
use lorabay_registry::AdapterRecord;
use lorabay_types::{Caller, ErrorKind, TenantId, Work};
use serde::Serialize;
use serde_json::Value;
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Serialize, ToSchema)]
pub struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    root: String,
    parent: Option<String>,
    max_model_len: Option<u32>,
    permission: Vec<Value>,
    /// For an upload: its current version, or the one that the id names.
    #[serde(skip_serializing_if = "Option::is_none")]
    adapter_version: Option<u32>,
    /// The tenant that owns the name. It is absent for the operator's names.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<&'static str>,
    /// This and the next two fields are for Anthropic's clients, which use the same route.
    r#type: &'static str,
    display_name: String,
    /// `created`, in the format of RFC 3339.
    created_at: String,
}

impl ModelCard {
    /// Describes an adapter, or the base model if there is none. Only its owner sees its path.
    fn new(engine: &Engine, adapter: Option<&AdapterRecord>, viewer: TenantId) -> Self {
        let base = &engine.config().served_model_name;
        let root = &engine.config().model_id;
        let root = adapter.map_or(root, |AdapterRecord { name, path, .. }| {
            path.as_ref().filter(|_| name.tenant == viewer).unwrap_or(&name.text)
        });
        let id = adapter.map_or(base, |adapter| &adapter.name.text);
        let created = engine.info().started_at;
        let created_at = Timestamp::from_second(created.cast_signed()).unwrap_or_default();
        Self {
            id: id.clone(),
            object: "model",
            created,
            owned_by: "lorabay",
            root: root.clone(),
            parent: adapter.map(|_| base.clone()),
            max_model_len: adapter.is_none().then_some(engine.info().shard.max_total_tokens),
            permission: Vec::new(),
            adapter_version: adapter.and_then(|adapter| adapter.history.as_ref()?.current),
            tenant: adapter.and_then(|adapter| adapter.name.tenant.0),
            r#type: "model",
            display_name: id.clone(),
            created_at: created_at.to_string(),
        }
    }
}

/// Lists the base model, and then the named adapters.
#[utoipa::path(get, path = "/v1/models", tag = "Adapters", responses((status = 200, body = ModelList), (status = 503, body = OpenAiError)))]
pub async fn models(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
) -> Result<Response, OpenAiError> {
    let named = engine.adapters().list(tenant.id).await?;
    let requester = (&*tenant).into();
    let serialize = move || {
        let mut data = vec![ModelCard::new(&engine, None, tenant.id)];
        data.extend(named.iter().map(|record| ModelCard::new(&engine, Some(record), tenant.id)));
        Ok(Json(ModelList { object: "list", data }).into_response())
    };
    Ok(Work::Listing.run(requester, serialize).await?)
}

/// Describes the base model, or one named adapter.
#[utoipa::path(get, path = "/v1/models/{model}", tag = "Adapters", params(("model" = String, Path)),
    responses((status = 200, body = ModelCard), (status = "4XX", body = OpenAiError), (status = 503, body = OpenAiError)))]
pub async fn model(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
    id: Result<Path<String>, axum::extract::rejection::PathRejection>,
) -> Result<Json<ModelCard>, OpenAiError> {
    let Path(id) = id.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
    let unknown = || ErrorKind::AdapterNotFound.error(format!("The model '{id}' does not exist"));
    if engine.config().is_base_model(&id) {
        return Ok(Json(ModelCard::new(&engine, None, tenant.id)));
    }
    let (record, version) = engine.adapters().find(tenant.id, &id).await?.ok_or_else(unknown)?;
    let card = ModelCard::new(&engine, Some(&record), tenant.id);
    // The requested id may name a version.
    Ok(Json(ModelCard { id, adapter_version: version.map(|version| version.version), ..card }))
}
