//! The routes that describe the server and manage its adapters.

use super::body::Body;
use super::errors::{NativeError, OpenAiError};
use crate::App;
use crate::error::{Error, Kind, require};
use crate::scheduler::Status;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;

pub async fn health(State(app): State<Arc<App>>) -> Result<(), NativeError> {
    let unhealthy = || {
        NativeError(
            StatusCode::SERVICE_UNAVAILABLE,
            json!({"error": "unhealthy", "error_type": "healthcheck"}),
        )
    };
    app.driver.is_alive().then_some(()).ok_or_else(unhealthy)
}

pub async fn info(State(app): State<Arc<App>>) -> Json<Value> {
    let (config, shard) = (&app.config, &app.shard);
    Json(json!({
        "model_id": config.model_id,
        "served_model_name": config.served_model_name,
        "model_sha": shard.model_sha,
        "model_dtype": format!("torch.{}", shard.dtype),
        "model_device_type": shard.device,
        "kernels": shard.kernels,
        "vocab_size": app.vocabulary.size,
        "max_concurrent_requests": config.max_concurrent_requests,
        "max_stop_sequences": config.max_stop_sequences,
        "max_input_length": app.max_input_length,
        "max_total_tokens": shard.max_total_tokens,
        "max_batch_prefill_tokens": config.max_batch_prefill_tokens,
        "max_batch_total_tokens": u64::from(shard.block_count) * u64::from(shard.block_size),
        "max_active_adapters": config.max_active_adapters,
        "version": env!("CARGO_PKG_VERSION"),
    }))
}

pub async fn adapters(State(app): State<Arc<App>>) -> Result<Json<Status>, NativeError> {
    Ok(Json(app.driver.status().await?))
}

pub async fn models(State(app): State<Arc<App>>) -> Result<Json<Value>, OpenAiError> {
    let base = &app.config.served_model_name;
    let card = |id: &str, root: &str, parent: Option<&str>| {
        let max_model_len = parent.is_none().then_some(app.shard.max_total_tokens);
        json!({
            "id": id, "object": "model", "created": app.started, "owned_by": "lorabay",
            "root": root, "parent": parent, "max_model_len": max_model_len, "permission": [],
        })
    };
    let mut cards = vec![card(base, &app.config.model_id, None)];
    cards.extend(
        app.names
            .list()
            .await?
            .iter()
            .map(|adapter| card(&adapter.name, &adapter.path, Some(base))),
    );
    Ok(Json(json!({"object": "list", "data": cards})))
}

#[derive(Deserialize)]
struct LoadRequest {
    lora_name: String,
    lora_path: String,
    load_inplace: Option<bool>,
}

#[derive(Deserialize)]
struct UnloadRequest {
    lora_name: String,
}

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
    if !app.config.is_loopback {
        return Err(Kind::Forbidden
            .error("adapters can be loaded and unloaded only while the server listens on loopback")
            .into());
    }
    tokio::spawn(change(app)).await.map_err(|_| Error::stopping())?.map_err(|error| {
        let (kind, mut reply) = (error.kind, OpenAiError::from(error));
        reply.1["error"]["param"] = Value::Null;
        if kind == Kind::Invalid {
            reply.1["error"]["type"] = "InvalidUserInput".into();
        }
        reply
    })
}
