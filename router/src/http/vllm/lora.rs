//! vLLM's routes that load and unload adapters.

use crate::http::body::RawBody;
use crate::http::errors::OpenAiError;
use crate::http::management::{load_adapter, unload_adapter};
use axum::Extension;
use axum::extract::State;
use lorabay_engine::Engine;
use lorabay_registry::AdapterName;
use lorabay_types::Caller;
use serde::Deserialize;
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
struct LoadRequest {
    lora_name: String,
    /// A directory, a Hub id or an S3 address.
    lora_path: String,
    /// Allows a name that is in use, and replaces its adapter.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct UnloadRequest {
    lora_name: String,
}

/// Loads an adapter under a name.
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "Adapters", request_body = LoadRequest,
    responses((status = 200, body = String), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn load(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
    body: RawBody,
) -> Result<String, OpenAiError> {
    let LoadRequest { lora_name: name, lora_path, load_inplace } = body.deserialize().await?;
    let replace = load_inplace == Some(true);
    load_adapter(engine, AdapterName::new(caller.tenant.id, &name), lora_path, replace).await?;
    Ok(format!("Success: LoRA adapter '{name}' added successfully."))
}

/// Removes a name, and frees its adapter once its requests end.
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Adapters", request_body = UnloadRequest,
    responses((status = 200, body = String), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn unload(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
    body: RawBody,
) -> Result<String, OpenAiError> {
    let UnloadRequest { lora_name: name } = body.deserialize().await?;
    unload_adapter(engine, AdapterName::new(caller.tenant.id, &name)).await?;
    Ok(format!("Success: LoRA adapter '{name}' removed successfully."))
}
