//! `/adapters/NAME`, which uploads and deletes adapters.

use super::form;
use crate::http::errors::OpenAiError;
use crate::http::management::{refuse_base_model, run_to_completion};
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{FromRequestParts, Path, Query, Request, State};
use axum::http::request::Parts;
use lorabay_engine::Engine;
use lorabay_registry::{AdapterName, split_version};
use lorabay_types::{Caller, ErrorKind};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};

pub type JsonResult<T> = Result<Json<T>, OpenAiError>;

/// Extracts the adapter name in the route's path, which belongs to the caller's tenant.
pub struct NameInPath(pub AdapterName);

impl NameInPath {
    /// Reads the path as `NAME` or `NAME@VERSION`.
    pub fn split(&self) -> (AdapterName, Option<u32>) {
        let Self(AdapterName { tenant, text }) = self;
        let (bare_name, version) = split_version(text).unzip();
        (AdapterName::new(*tenant, bare_name.unwrap_or(text)), version)
    }
}

impl FromRequestParts<Arc<Engine>> for NameInPath {
    type Rejection = OpenAiError;

    async fn from_request_parts(
        parts: &mut Parts,
        engine: &Arc<Engine>,
    ) -> Result<Self, OpenAiError> {
        let path = Path::<HashMap<String, String>>::from_request_parts(parts, engine).await;
        let Path(mut path) = path.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
        let text = path.remove("name").expect("the route has a name");
        let caller =
            parts.extensions.get::<Caller>().expect("the route's group has set the caller");
        Ok(Self(AdapterName { tenant: caller.tenant.id, text }))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct UploadQuery {
    /// With `false`, the version is staged: only `NAME@VERSION` reaches it.
    activate: Option<bool>,
}

/// The form has one part for each file. It may also include tokenizer files and a chat template.
/// MLX-LM's weights are named `adapters.safetensors`. A GGUF file needs no config, and is named
/// `adapter_model.gguf`.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the form")]
#[schema(as = Files)]
struct UploadForm {
    #[schema(rename = "adapter_config.json", format = Binary)]
    config: String,
    #[schema(rename = "adapter_model.safetensors", format = Binary)]
    weights: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Uploaded)]
pub struct UploadResponse {
    name: String,
    version: u32,
    digest: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Deleted)]
pub struct DeleteResponse {
    name: String,
    deleted: bool,
}

/// Validates and stores a new version, and gives it all traffic unless it is staged.
#[utoipa::path(put, path = "/adapters/{name}", tag = "Adapters", params(("name" = String, Path), UploadQuery),
    request_body(content = UploadForm, content_type = "multipart/form-data"),
    responses((status = 200, body = UploadResponse), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn upload(
    State(engine): State<Arc<Engine>>,
    NameInPath(name): NameInPath,
    query: Result<Query<UploadQuery>, QueryRejection>,
    request: Request,
) -> JsonResult<UploadResponse> {
    run_to_completion(engine, async move |engine| {
        let query = query.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
        let is_staged = query.activate == Some(false);
        refuse_base_model(&engine, &name.text)?;
        engine.check_not_stopping()?;
        let _reservation = engine.adapters().reserve_name(&name)?;
        let mut files = engine.adapters().begin_upload(name.clone(), is_staged).await?;
        let read_result = form::read(request, &mut files).await;
        let stored = engine.adapters().finish_upload(files, read_result).await?;
        Ok(Json(UploadResponse { name: name.text, version: stored.version, digest: stored.digest }))
    })
    .await
}

/// Deletes an adapter with all its versions. `NAME@2` deletes only version 2, unless it is current
/// or has a share of the traffic.
#[utoipa::path(delete, path = "/adapters/{name}", tag = "Adapters", params(("name" = String, Path)),
    responses((status = 200, body = DeleteResponse), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn delete(
    State(engine): State<Arc<Engine>>,
    path: NameInPath,
) -> JsonResult<DeleteResponse> {
    run_to_completion(engine, async move |engine| {
        let (name, version) = path.split();
        engine.adapters().delete(&name, version).await?;
        Ok(Json(DeleteResponse { name: path.0.text, deleted: true }))
    })
    .await
}
