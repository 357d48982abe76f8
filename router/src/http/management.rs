//! The routes that show, load and unload adapters.

use super::body::Body;
use super::errors::{NativeError, OpenAiError};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use lorabay_engine::Engine;
use lorabay_registry::AdapterName;
use lorabay_scheduler::TierStatus;
use lorabay_types::{Caller, Error, ErrorKind, require, run_blocking};
use serde::Deserialize;
use std::sync::Arc;
use tracing::Instrument;
use utoipa::ToSchema;

/// The tiers, and each adapter in them.
#[utoipa::path(get, path = "/adapters", tag = "Adapters", responses((status = 200, body = TierStatus)))]
pub async fn adapters(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
) -> Result<Response, NativeError> {
    let mut status = engine.driver.status(caller.viewer()).await?;
    engine.resolver.fill_version_numbers(&mut status.adapters);
    Ok(run_blocking(|| Ok(Json(status).into_response())).await?)
}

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

/// Reads an adapter and gives it a name.
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "Adapters", request_body = LoadRequest,
    responses((status = 200, body = String), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn load(State(engine): State<Arc<Engine>>, body: Body) -> Result<String, OpenAiError> {
    let LoadRequest { lora_name: name, lora_path: path, load_inplace } = body.parse()?;
    load_name(engine, AdapterName::new(body.tenant.id, &name), path, load_inplace == Some(true))
        .await?;
    Ok(format!("Success: LoRA adapter '{name}' added successfully."))
}

/// Removes a name, and frees its adapter once its requests end.
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Adapters", request_body = UnloadRequest,
    responses((status = 200, body = String), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn unload(State(engine): State<Arc<Engine>>, body: Body) -> Result<String, OpenAiError> {
    let UnloadRequest { lora_name: name } = body.parse()?;
    unload_name(engine, AdapterName::new(body.tenant.id, &name)).await?;
    Ok(format!("Success: LoRA adapter '{name}' removed successfully."))
}

pub async fn load_name(
    engine: Arc<Engine>,
    name: AdapterName,
    path: String,
    replace: bool,
) -> Result<(), OpenAiError> {
    manage(engine, async move |engine| {
        refuse_base_model(&engine, &name.text)?;
        engine.resolver.load(&name, &path, replace).await
    })
    .await
}

pub async fn unload_name(engine: Arc<Engine>, name: AdapterName) -> Result<(), OpenAiError> {
    manage(engine, async move |engine| engine.resolver.unload(&name).await).await
}

pub fn refuse_base_model(engine: &Engine, name: &str) -> Result<(), Error> {
    require!(
        name.is_empty() || !engine.config.is_base_model(name),
        "'{name}' is the base model's name"
    );
    Ok(())
}

/// Runs a change to its end, even if the client leaves half-way.
pub async fn manage<T, F>(
    engine: Arc<Engine>,
    change: impl FnOnce(Arc<Engine>) -> F,
) -> Result<T, OpenAiError>
where
    T: Send + 'static,
    F: Future<Output = Result<T, Error>> + Send + 'static,
{
    let outcome = tokio::spawn(change(engine).in_current_span()).await;
    outcome.map_err(Error::from)?.map_err(|error| {
        let mut reply = OpenAiError::from(error);
        reply.error.param = None;
        if reply.cause.kind == ErrorKind::InvalidRequest {
            reply.error.r#type = "InvalidUserInput";
        }
        reply
    })
}
