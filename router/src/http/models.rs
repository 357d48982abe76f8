//! `/v1/models`.

use super::errors::OpenAiError;
use crate::error::Kind;
use crate::naming::Record;
use crate::tenant::{Caller, TenantId};
use crate::{App, off_thread};
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use serde_json::Value;
use std::sync::Arc;
use tokio::sync::Semaphore;
use utoipa::ToSchema;

/// A list may have 100,000 names. It must leave the threads to tokenising.
static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);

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
}

impl ModelCard {
    /// Of the base model, unless there is a record. Only a name's owner sees its path.
    fn new(app: &App, adapter: Option<&Record>, viewer: TenantId) -> Self {
        let (base, root) = (&app.config.served_model_name, &app.config.model_id);
        let root = adapter.map_or(root, |Record { name, path, .. }| {
            path.as_ref().filter(|_| name.tenant == viewer).unwrap_or(&name.text)
        });
        Self {
            id: adapter.map_or(base, |adapter| &adapter.name.text).clone(),
            object: "model",
            created: app.started,
            owned_by: "lorabay",
            root: root.clone(),
            parent: adapter.map(|_| base.clone()),
            max_model_len: adapter.is_none().then_some(app.shard.max_total_tokens),
            permission: Vec::new(),
        }
    }
}

/// The base model, then the named adapters.
#[utoipa::path(get, path = "/v1/models", tag = "Adapters", responses((status = 200, body = ModelList), (status = 503, body = OpenAiError)))]
pub async fn models(
    State(app): State<Arc<App>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
) -> Result<Response, OpenAiError> {
    let named = app.names.list(tenant.id).await?;
    let turn = ONE_AT_A_TIME.acquire().await;
    let write = move || {
        let (records, _turn) = (named.iter().map(|record| Some(&**record)), turn);
        let data =
            [None].into_iter().chain(records).map(|record| ModelCard::new(&app, record, tenant.id));
        Ok(Json(ModelList { object: "list", data: data.collect() }).into_response())
    };
    Ok(off_thread(write).await?)
}

/// The base model, or one named adapter.
#[utoipa::path(get, path = "/v1/models/{model}", tag = "Adapters", params(("model" = String, Path)),
    responses((status = 200, body = ModelCard), (status = "4XX", body = OpenAiError), (status = 503, body = OpenAiError)))]
pub async fn model(
    State(app): State<Arc<App>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
    id: Result<Path<String>, axum::extract::rejection::PathRejection>,
) -> Result<Json<ModelCard>, OpenAiError> {
    let Path(id) = id.map_err(|error| Kind::Invalid.error(error))?;
    let unknown = || Kind::AdapterNotFound.error(format!("The model '{id}' does not exist"));
    let record = match app.config.is_base_model(&id) {
        true => None,
        false => Some(app.names.find(tenant.id, &id).await?.ok_or_else(unknown)?.0),
    };
    let card = ModelCard::new(&app, record.as_deref(), tenant.id);
    // It may name a version.
    Ok(Json(if record.is_some() { ModelCard { id, ..card } } else { card }))
}
