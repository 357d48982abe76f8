//! The routes that list, load and unload adapters.

use super::body::Body;
use super::errors::{NativeError, OpenAiError};
use crate::App;
use crate::error::{Error, Kind, require};
use crate::scheduler::Status;
use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::Arc;
use tracing::Instrument;
use utoipa::ToSchema;

/// The tiers, and each adapter in them.
#[utoipa::path(get, path = "/adapters", tag = "Adapters", responses((status = 200, body = Status)))]
pub async fn adapters(State(app): State<Arc<App>>) -> Result<Json<Status>, NativeError> {
    Ok(Json(app.driver.status().await?))
}

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Serialize, ToSchema)]
struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    root: String,
    parent: Option<String>,
    max_model_len: Option<u32>,
    permission: Vec<Value>,
}

/// The base model, then the named adapters.
#[utoipa::path(get, path = "/v1/models", tag = "Adapters", responses((status = 200, body = ModelList), (status = 503, body = OpenAiError)))]
pub async fn models(State(app): State<Arc<App>>) -> Result<Json<ModelList>, OpenAiError> {
    let base = &app.config.served_model_name;
    let card = |id, root, parent: Option<String>| ModelCard {
        id,
        object: "model",
        created: app.started,
        owned_by: "lorabay",
        root,
        max_model_len: parent.is_none().then_some(app.shard.max_total_tokens),
        parent,
        permission: Vec::new(),
    };
    let mut data = vec![card(base.clone(), app.config.model_id.clone(), None)];
    let named = app.names.list().await?;
    data.extend(
        named.into_iter().map(|adapter| card(adapter.name, adapter.path, Some(base.clone()))),
    );
    Ok(Json(ModelList { object: "list", data }))
}

#[derive(Deserialize, ToSchema)]
struct LoadRequest {
    lora_name: String,
    /// A folder, a Hub id or an S3 address.
    lora_path: String,
    /// Allows a name that is in use, and replaces its adapter.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct UnloadRequest {
    lora_name: String,
}

/// Reads an adapter and gives it a name.
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "Adapters", request_body = LoadRequest,
    responses((status = 200, body = String), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn load(State(app): State<Arc<App>>, body: Body) -> Result<String, OpenAiError> {
    let LoadRequest { lora_name: name, lora_path: path, load_inplace } = body.parse()?;
    manage(app, async move |app| {
        require!(
            name.is_empty() || !app.config.is_base_model(&name),
            "'{name}' is the base model's name"
        );
        app.names.load(&name, &path, load_inplace == Some(true)).await?;
        Ok(format!("Success: LoRA adapter '{name}' added successfully."))
    })
    .await
}

/// Removes a name, and frees its adapter once its requests end.
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Adapters", request_body = UnloadRequest,
    responses((status = 200, body = String), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn unload(State(app): State<Arc<App>>, body: Body) -> Result<String, OpenAiError> {
    let UnloadRequest { lora_name: name } = body.parse()?;
    manage(app, async move |app| {
        app.names.unload(&name).await?;
        Ok(format!("Success: LoRA adapter '{name}' removed successfully."))
    })
    .await
}

/// Runs a change to its end, even if the client leaves half-way.
async fn manage<F>(app: Arc<App>, change: impl FnOnce(Arc<App>) -> F) -> Result<String, OpenAiError>
where
    F: Future<Output = Result<String, Error>> + Send + 'static,
{
    let outcome = tokio::spawn(change(app).in_current_span()).await;
    outcome.map_err(|_| Error::stopping())?.map_err(|error| {
        let mut reply = OpenAiError::from(error);
        reply.error.param = None;
        if reply.cause.kind == Kind::Invalid {
            reply.error.r#type = "InvalidUserInput";
        }
        reply
    })
}
