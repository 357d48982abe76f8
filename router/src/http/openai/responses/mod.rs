//! `/v1/responses`, which is translated into a chat completion. No response is stored.

mod input;
mod output;

use super::response::ResponseOptions;
use crate::http::body::{JsonBody, RawBody};
use crate::http::errors::OpenAiError;
use crate::http::over_chat;
use axum::extract::State;
use axum::response::Response;
use input::ResponsesRequest;
use lorabay_engine::{Engine, GenerateRequest};
use lorabay_types::{ErrorKind, Result, require};
use output::ResponseBuilder;
use std::sync::Arc;

/// Implements OpenAI's Responses API. Nothing is stored, so each request sends the whole
/// conversation.
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesRequest,
    responses(
        (status = 200, content((Value = "application/json"), (Value = "text/event-stream"))),
        (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn responses(
    State(engine): State<Arc<Engine>>,
    body: RawBody,
) -> std::result::Result<Response, OpenAiError> {
    let (request, options, settings) = body.parse(translate).await?;
    let generation = engine.generate(request).await?;
    let builder = ResponseBuilder::new(&options, settings);
    Ok(over_chat::send(&engine, generation, builder, options.is_stream).await?)
}

/// Rewrites the request as a chat completion, and translates that. It also returns the settings
/// that the response echoes.
fn translate(
    engine: &Engine,
    mut body: JsonBody,
) -> Result<(GenerateRequest, ResponseOptions, String)> {
    let request = ResponsesRequest::parse(&body)?;
    let settings = output::echoed_settings(&body.json);
    let max_tokens = request.max_output_tokens;
    require!(max_tokens != Some(0), "`max_output_tokens` must be at least 1");
    body.set(request.into_chat()?);
    let (request, options) = over_chat::translate(engine, body, max_tokens)?;
    Ok((request, options, settings))
}

pub async fn not_stored() -> OpenAiError {
    ErrorKind::RouteNotFound
        .error("responses are not stored; send the whole conversation as `input`")
        .into()
}
