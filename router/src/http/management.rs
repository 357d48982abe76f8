//! The routes that show, load and unload adapters.

use super::body::Body;
use super::errors::{NativeError, OpenAiError};
use crate::error::{Error, Kind, require};
use crate::naming::Name;
use crate::scheduler::Status;
use crate::tenant::Caller;
use crate::{App, off_thread};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use std::sync::Arc;
use tracing::Instrument;
use utoipa::ToSchema;

/// The tiers, and each adapter in them.
#[utoipa::path(get, path = "/adapters", tag = "Adapters", responses((status = 200, body = Status)))]
pub async fn adapters(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
) -> Result<Response, NativeError> {
    let mut status = app.driver.status(caller.viewer()).await?;
    app.names.number_versions(&mut status.adapters);
    Ok(off_thread(|| Ok(Json(status).into_response())).await?)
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
    load_name(app, Name::new(body.tenant.id, &name), path, load_inplace == Some(true)).await?;
    Ok(format!("Success: LoRA adapter '{name}' added successfully."))
}

/// Removes a name, and frees its adapter once its requests end.
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Adapters", request_body = UnloadRequest,
    responses((status = 200, body = String), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn unload(State(app): State<Arc<App>>, body: Body) -> Result<String, OpenAiError> {
    let UnloadRequest { lora_name: name } = body.parse()?;
    unload_name(app, Name::new(body.tenant.id, &name)).await?;
    Ok(format!("Success: LoRA adapter '{name}' removed successfully."))
}

pub async fn load_name(
    app: Arc<App>,
    name: Name,
    path: String,
    replace: bool,
) -> Result<(), OpenAiError> {
    manage(app, async move |app| {
        refuse_base_model(&app, &name.text)?;
        app.names.load(&name, &path, replace).await
    })
    .await
}

pub async fn unload_name(app: Arc<App>, name: Name) -> Result<(), OpenAiError> {
    manage(app, async move |app| app.names.unload(&name).await).await
}

pub fn refuse_base_model(app: &App, name: &str) -> Result<(), Error> {
    require!(
        name.is_empty() || !app.config.is_base_model(name),
        "'{name}' is the base model's name"
    );
    Ok(())
}

/// Runs a change to its end, even if the client leaves half-way.
pub async fn manage<T, F>(
    app: Arc<App>,
    change: impl FnOnce(Arc<App>) -> F,
) -> Result<T, OpenAiError>
where
    T: Send + 'static,
    F: Future<Output = Result<T, Error>> + Send + 'static,
{
    let outcome = tokio::spawn(change(app).in_current_span()).await;
    outcome.map_err(Error::from)?.map_err(|error| {
        let mut reply = OpenAiError::from(error);
        reply.error.param = None;
        if reply.cause.kind == Kind::Invalid {
            reply.error.r#type = "InvalidUserInput";
        }
        reply
    })
}
