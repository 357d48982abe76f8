//! `/usage`, which reports the stored usage of all replicas.

use crate::http::errors::OpenAiError;
use crate::http::response::json_response;
use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use lorabay_engine::Engine;
use lorabay_registry::{Day, DayRange, UsageRow};
use lorabay_types::{Caller, ErrorKind, Work};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    /// The first day, in UTC.
    #[param(value_type = Option<String>, format = Date)]
    start: Option<Day>,
    /// The last day, which is included.
    #[param(value_type = Option<String>, format = Date)]
    end: Option<Day>,
}

#[derive(Serialize, ToSchema)]
struct UsageResponse {
    /// Sorted by day, tenant, adapter and version.
    usage: Vec<DailyUsage>,
}

#[derive(Serialize, ToSchema)]
struct DailyUsage {
    #[schema(value_type = String, format = Date)]
    day: Day,
    /// Null for the operator's own requests.
    tenant: Option<&'static str>,
    #[schema(value_type = String)]
    adapter: Arc<str>,
    /// Only an upload has a version.
    version: Option<u32>,
    requests: u64,
    prompt_tokens: u64,
    /// The part of `prompt_tokens` that the prefix cache supplied.
    cached_tokens: u64,
    completion_tokens: u64,
}

impl From<UsageRow> for DailyUsage {
    fn from(UsageRow { day, account, usage }: UsageRow) -> Self {
        Self {
            day,
            tenant: account.tenant.0,
            adapter: account.adapter,
            version: account.version,
            requests: usage.requests,
            prompt_tokens: usage.prompt_tokens,
            cached_tokens: usage.cached_tokens,
            completion_tokens: usage.completion_tokens,
        }
    }
}

/// Returns the requests and tokens of each day, tenant, adapter and version. A tenant gets only its
/// own rows.
#[utoipa::path(get, path = "/usage", tag = "Status", params(UsageQuery),
    responses((status = 200, body = UsageResponse), (status = "4XX", body = OpenAiError), (status = 503, body = OpenAiError)))]
pub async fn usage(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
    query: Result<Query<UsageQuery>, QueryRejection>,
) -> Result<Response, OpenAiError> {
    let Query(UsageQuery { start, end }) =
        query.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
    let (rows, memory) = engine.usage(&caller, DayRange { start, end }).await?;
    let response = Work::Listing.run((&*caller.tenant).into(), move || {
        let usage = rows.into_iter().map(DailyUsage::from).collect();
        Ok(json_response(&UsageResponse { usage }, memory)?.into_response())
    });
    Ok(response.await?)
}
