//! `/adapters/NAME`, which uploads adapters and manages their versions.

use super::form;
use crate::http::body::RawBody;
use crate::http::errors::OpenAiError;
use crate::http::management::{refuse_base_model, run_to_completion};
use axum::Json;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use lorabay_engine::Engine;
use lorabay_registry::{AdapterName, VersionHistory, split_version};
use lorabay_types::{Caller, ErrorKind};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

type JsonResult<T> = Result<Json<T>, OpenAiError>;

/// Extracts the adapter name in the route's path, which belongs to the caller's tenant.
pub struct NameInPath(AdapterName);

impl FromRequestParts<Arc<Engine>> for NameInPath {
    type Rejection = OpenAiError;

    async fn from_request_parts(
        parts: &mut Parts,
        engine: &Arc<Engine>,
    ) -> Result<Self, OpenAiError> {
        let text = Path::from_request_parts(parts, engine).await;
        let Path(text) = text.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
        let caller =
            parts.extensions.get::<Caller>().expect("the route's group has set the caller");
        Ok(Self(AdapterName { tenant: caller.tenant.id, text }))
    }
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
#[schema(as = Versions)]
pub struct VersionsResponse {
    name: String,
    current: u32,
    /// Oldest first.
    versions: Vec<Version>,
}

#[derive(Serialize, ToSchema)]
struct Version {
    version: u32,
    digest: String,
    /// The time of the upload, as a Unix timestamp.
    created: u64,
    /// The total size of its files, in bytes.
    size: u64,
    /// The version that was current until this one was uploaded.
    replaced: Option<u32>,
}

impl VersionsResponse {
    fn new(name: AdapterName, VersionHistory { current, versions, .. }: VersionHistory) -> Self {
        let versions = versions.into_iter().map(|version| Version {
            version: version.version,
            digest: version.digest,
            created: version.created,
            size: version.size,
            replaced: version.replaced,
        });
        Self { name: name.text, current, versions: versions.collect() }
    }
}

#[derive(Deserialize, ToSchema)]
struct ActivateRequest {
    version: u32,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Deleted)]
pub struct DeleteResponse {
    name: String,
    deleted: bool,
}

/// Validates and stores a new version, and makes it the current one.
#[utoipa::path(put, path = "/adapters/{name}", tag = "Adapters", params(("name" = String, Path)),
    request_body(content = UploadForm, content_type = "multipart/form-data"),
    responses((status = 200, body = UploadResponse), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn upload(
    State(engine): State<Arc<Engine>>,
    NameInPath(name): NameInPath,
    request: Request,
) -> JsonResult<UploadResponse> {
    run_to_completion(engine, async move |engine| {
        refuse_base_model(&engine, &name.text)?;
        engine.check_not_stopping()?;
        let mut files = engine.adapters().begin_upload(name.clone()).await?;
        let read_result = form::read(request, &mut files).await;
        let stored = engine.adapters().finish_upload(files, read_result).await?;
        Ok(Json(UploadResponse { name: name.text, version: stored.version, digest: stored.digest }))
    })
    .await
}

/// Lists an adapter's stored versions.
#[utoipa::path(get, path = "/adapters/{name}", tag = "Adapters", params(("name" = String, Path)),
    responses((status = 200, body = VersionsResponse), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn versions(
    State(engine): State<Arc<Engine>>,
    NameInPath(name): NameInPath,
) -> JsonResult<VersionsResponse> {
    run_to_completion(engine, async move |engine| {
        let history = engine.adapters().versions(&name).await?;
        Ok(Json(VersionsResponse::new(name, history)))
    })
    .await
}

/// Makes a stored version the current one.
#[utoipa::path(post, path = "/adapters/{name}/activate", tag = "Adapters", params(("name" = String, Path)), request_body = ActivateRequest,
    responses((status = 200, body = VersionsResponse), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn activate(
    State(engine): State<Arc<Engine>>,
    NameInPath(name): NameInPath,
    body: RawBody,
) -> JsonResult<VersionsResponse> {
    let ActivateRequest { version } = body.deserialize().await?;
    run_to_completion(engine, async move |engine| {
        let history = engine.adapters().activate(&name, version).await?;
        Ok(Json(VersionsResponse::new(name, history)))
    })
    .await
}

/// Deletes an adapter with all its versions. `NAME@2` deletes only version 2, unless it is current.
#[utoipa::path(delete, path = "/adapters/{name}", tag = "Adapters", params(("name" = String, Path)),
    responses((status = 200, body = DeleteResponse), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn delete(
    State(engine): State<Arc<Engine>>,
    NameInPath(name): NameInPath,
) -> JsonResult<DeleteResponse> {
    run_to_completion(engine, async move |engine| {
        let (bare_name, version) = split_version(&name.text).unzip();
        let adapter = AdapterName::new(name.tenant, bare_name.unwrap_or(&name.text));
        engine.adapters().delete(&adapter, version).await?;
        Ok(Json(DeleteResponse { name: name.text, deleted: true }))
    })
    .await
}
