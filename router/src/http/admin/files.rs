//! The routes that download the files of an uploaded version.

use super::uploads::{JsonResult, NameInPath};
use crate::http::errors::OpenAiError;
use crate::http::management::run_to_completion;
use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use lorabay_engine::Engine;
use lorabay_types::ErrorKind;
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct FileList {
    name: String,
    version: u32,
    /// The hash of what `sha256sum` prints for the files that the server reads, sorted by name.
    sha256: String,
    files: Vec<FileEntry>,
}

#[derive(Serialize, ToSchema)]
struct FileEntry {
    /// The path within the adapter's directory.
    name: String,
    size: u64,
}

/// Lists the files of `NAME@VERSION`, or of a bare name's current version.
#[utoipa::path(get, path = "/adapters/{name}/files", operation_id = "list_files", tag = "Adapters", params(("name" = String, Path)),
    responses((status = 200, body = FileList), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn list(State(engine): State<Arc<Engine>>, path: NameInPath) -> JsonResult<FileList> {
    run_to_completion(engine, async move |engine| {
        let (name, number) = path.split();
        let (version, files) = engine.adapters().version_files(&name, number).await?;
        let files = files.into_iter().map(|file| FileEntry { name: file.name, size: file.size });
        Ok(Json(FileList {
            name: name.text,
            version: version.version,
            sha256: version.sha256,
            files: files.collect(),
        }))
    })
    .await
}

/// Downloads one of a version's files.
#[utoipa::path(get, path = "/adapters/{name}/files/{file}", operation_id = "download_file", tag = "Adapters", params(("name" = String, Path), ("file" = String, Path)),
    responses((status = 200, content_type = "application/octet-stream"), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn download(
    State(engine): State<Arc<Engine>>,
    path: NameInPath,
    // `NameInPath` has already refused a path that cannot be decoded.
    Path((_, file_name)): Path<(String, String)>,
) -> Result<Response, OpenAiError> {
    run_to_completion(engine, async move |engine| {
        let (name, number) = path.split();
        let (version, files) = engine.adapters().version_files(&name, number).await?;
        // The caller's text only selects from the listing, and never becomes a path.
        let Some(file) = files.iter().find(|file| file.name == file_name) else {
            let message = format!("version {} has no file {file_name:?}", version.version);
            return Err(name.annotate(ErrorKind::AdapterNotFound.error(message)));
        };
        let chunks = engine.adapters().read_version_file(&name, &version, file).await?;
        let headers = [
            (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
            (header::CONTENT_LENGTH, file.size.to_string()),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
        ];
        Ok((headers, Body::from_stream(chunks)).into_response())
    })
    .await
}
