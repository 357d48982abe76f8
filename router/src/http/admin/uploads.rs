//! `/adapters/NAME`: uploads, and their versions.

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

/// A part for each file, which may also be those of a tokenizer and a chat template.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the form")]
struct Files {
    #[schema(rename = "adapter_config.json", format = Binary)]
    config: String,
    #[schema(rename = "adapter_model.safetensors", format = Binary)]
    weights: String,
}

#[derive(Serialize, ToSchema)]
pub struct Uploaded {
    name: String,
    version: u32,
    digest: String,
}

#[derive(Serialize, ToSchema)]
pub struct Versions {
    name: String,
    current: u32,
    /// Oldest first.
    versions: Vec<Version>,
}

#[derive(Serialize, ToSchema)]
struct Version {
    version: u32,
    digest: String,
    /// In seconds since 1970.
    created: u64,
    /// The bytes of its files.
    size: u64,
    /// The version that was current until this one was uploaded.
    replaced: Option<u32>,
}

impl Versions {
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
pub struct Deleted {
    name: String,
    deleted: bool,
}

/// Checks and stores a new version, and makes it the current one.
#[utoipa::path(put, path = "/adapters/{name}", tag = "Adapters", params(("name" = String, Path)),
    request_body(content = Files, content_type = "multipart/form-data"),
    responses((status = 200, body = Uploaded), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn upload(
    State(engine): State<Arc<Engine>>,
    NameInPath(name): NameInPath,
    request: Request,
) -> JsonResult<Uploaded> {
    run_to_completion(engine, async move |engine| {
        refuse_base_model(&engine, &name.text)?;
        engine.check_not_stopping()?;
        let mut files = engine.adapters().begin_upload(name.clone()).await?;
        let read_result = form::read(request, &mut files).await;
        let stored = engine.adapters().finish_upload(files, read_result).await?;
        Ok(Json(Uploaded { name: name.text, version: stored.version, digest: stored.digest }))
    })
    .await
}

/// The stored versions.
#[utoipa::path(get, path = "/adapters/{name}", tag = "Adapters", params(("name" = String, Path)),
    responses((status = 200, body = Versions), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn versions(
    State(engine): State<Arc<Engine>>,
    NameInPath(name): NameInPath,
) -> JsonResult<Versions> {
    run_to_completion(engine, async move |engine| {
        let history = engine.adapters().versions(&name).await?;
        Ok(Json(Versions::new(name, history)))
    })
    .await
}

/// Makes a stored version the current one.
#[utoipa::path(post, path = "/adapters/{name}/activate", tag = "Adapters", params(("name" = String, Path)), request_body = ActivateRequest,
    responses((status = 200, body = Versions), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn activate(
    State(engine): State<Arc<Engine>>,
    NameInPath(name): NameInPath,
    body: RawBody,
) -> JsonResult<Versions> {
    let ActivateRequest { version } = body.deserialize().await?;
    run_to_completion(engine, async move |engine| {
        let history = engine.adapters().activate(&name, version).await?;
        Ok(Json(Versions::new(name, history)))
    })
    .await
}

/// Removes the name with all its versions, or as `NAME@2` one that is not current.
#[utoipa::path(delete, path = "/adapters/{name}", tag = "Adapters", params(("name" = String, Path)),
    responses((status = 200, body = Deleted), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn delete(
    State(engine): State<Arc<Engine>>,
    NameInPath(name): NameInPath,
) -> JsonResult<Deleted> {
    run_to_completion(engine, async move |engine| {
        let (text, number) = split_version(&name.text).unzip();
        engine
            .adapters()
            .delete(&AdapterName::new(name.tenant, text.unwrap_or(&name.text)), number)
            .await?;
        Ok(Json(Deleted { name: name.text, deleted: true }))
    })
    .await
}
