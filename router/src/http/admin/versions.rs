//! The routes that list an uploaded name's versions, and choose which of them take its traffic.

use super::uploads::NameInPath;
use crate::http::body::RawBody;
use crate::http::errors::OpenAiError;
use crate::http::management::run_to_completion;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use lorabay_engine::{Engine, VersionSummary};
use lorabay_registry::{Activation, AdapterName, UploadedVersion, VersionHistory};
use lorabay_types::{Caller, Error, ErrorKind, Work};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use utoipa::ToSchema;

/// Says which versions the requests for a bare name get.
#[derive(Serialize, ToSchema)]
pub struct Traffic {
    /// The version that gets all traffic, or that had it before the split. It is null while all
    /// versions are staged.
    current: Option<u32>,
    /// Maps version numbers to their shares, or is null if the traffic is not split.
    #[schema(value_type = Option<BTreeMap<String, f64>>)]
    split: Option<BTreeMap<u32, f64>>,
}

impl Traffic {
    pub fn new(history: &VersionHistory) -> Self {
        let split = history.split.as_ref().map(|split| split.shares().clone());
        Self { current: history.current, split }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Versions)]
pub struct VersionsResponse {
    name: String,
    #[serde(flatten)]
    traffic: Traffic,
    /// The version to activate for a rollback, if there is one.
    rollback_to: Option<u32>,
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
    /// The version that was current until this one was promoted.
    replaced: Option<u32>,
    /// Whether it has never been the current version.
    staged: bool,
    /// Its share of the requests for the bare name, from 0 to 1.
    share: f64,
    #[serde(flatten)]
    summary: VersionSummary,
}

impl VersionsResponse {
    fn new(engine: &Engine, name: AdapterName, history: &VersionHistory) -> Self {
        let describe = |version: &UploadedVersion| Version {
            version: version.version,
            digest: version.digest.clone(),
            created: version.created,
            size: version.size,
            replaced: version.replaced,
            staged: version.is_staged,
            share: history.share_of(version.version),
            summary: engine.adapters().version_summary(&name, version.version),
        };
        Self {
            versions: history.versions.iter().map(describe).collect(),
            traffic: Traffic::new(history),
            rollback_to: history.rollback_target(),
            name: name.text,
        }
    }
}

/// It has either `version` or `split`.
#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"split": {"1": 0.9, "2": 0.1}}))]
struct ActivateRequest {
    /// The version that gets all traffic, or its `share`.
    version: Option<u32>,
    /// From 0 to 1. The current version gets the rest.
    share: Option<f64>,
    /// Maps version numbers to shares that add up to 1.
    #[schema(value_type = Option<BTreeMap<String, f64>>)]
    split: Option<BTreeMap<u32, f64>>,
}

impl ActivateRequest {
    fn activation(self) -> Result<Activation, Error> {
        match (self.version, self.share, self.split) {
            (Some(version), None, None) => Ok(Activation::Version(version)),
            (Some(version), Some(share), None) => Ok(Activation::Canary { version, share }),
            (None, None, Some(shares)) => Ok(Activation::Split(shares)),
            _ => Err(ErrorKind::InvalidRequest
                .error("give either `version`, with an optional `share`, or `split`")),
        }
    }
}

/// Lists an adapter's stored versions, each with its share of the traffic and with the requests
/// that this replica has served on it.
#[utoipa::path(get, path = "/adapters/{name}", tag = "Adapters", params(("name" = String, Path)),
    responses((status = 200, body = VersionsResponse), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn versions(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
    NameInPath(name): NameInPath,
) -> Result<Response, OpenAiError> {
    run_to_completion(engine, async move |engine| {
        let history = engine.adapters().versions(&name).await?;
        respond_with_versions(engine, caller, name, history).await
    })
    .await
}

/// Gives a stored version all traffic, or splits the traffic among several.
#[utoipa::path(post, path = "/adapters/{name}/activate", tag = "Adapters", params(("name" = String, Path)), request_body = ActivateRequest,
    responses((status = 200, body = VersionsResponse), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn activate(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
    NameInPath(name): NameInPath,
    body: RawBody,
) -> Result<Response, OpenAiError> {
    let activation = body.deserialize::<ActivateRequest>().await?.activation()?;
    run_to_completion(engine, async move |engine| {
        let history = engine.adapters().activate(&name, activation).await?;
        respond_with_versions(engine, caller, name, history).await
    })
    .await
}

/// Serializes a name's versions, of which a trainer may have pushed thousands.
async fn respond_with_versions(
    engine: Arc<Engine>,
    caller: Caller,
    name: AdapterName,
    history: VersionHistory,
) -> Result<Response, Error> {
    let serialize =
        move || Ok(Json(VersionsResponse::new(&engine, name, &history)).into_response());
    Work::Listing.run((&*caller.tenant).into(), serialize).await
}
