//! `/v1/responses`, which is translated into a chat completion. No response is stored.

mod input;
mod output;

use super::messages::ChatFields;
use super::options::{CommonGenerationFields, RouteParams};
use super::response::ResponseOptions;
use crate::http::body::{JsonBody, RawBody};
use crate::http::errors::OpenAiError;
use crate::http::response::{buffered_response, json_line, sse_response};
use axum::extract::State;
use axum::response::Response;
use futures_util::{StreamExt, stream};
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
    let mut builder = ResponseBuilder::new(&options, settings);
    if !options.is_stream {
        let response = buffered_response(&engine, generation, move |generation, outputs| {
            outputs.into_iter().flatten().for_each(|delta| builder.add(delta));
            builder.response(generation)
        });
        return Ok(response.await?);
    }
    let error_events = |error| vec![json_line(&output::error_event(&error))];
    Ok(sse_response(&engine, generation, error_events, |generation| {
        let opening = builder.opening_events(&generation);
        let rest = stream::unfold((builder, generation), async |(mut builder, mut generation)| {
            let next = generation.next().await?;
            let events = builder.next_events(next.map(|(_, delta)| delta), &generation);
            Some((events, (builder, generation)))
        });
        stream::iter([opening]).chain(rest).flat_map(stream::iter).map(|event| json_line(&event))
    }))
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
    let common: CommonGenerationFields = body
        .deserialize_part()
        .map_err(|error| CommonGenerationFields::error_in(&body).unwrap_or(error))?;
    let prompts = vec![body.deserialize_part::<ChatFields>()?.prompt()?];
    let params = RouteParams { prompts, max_tokens, logprobs: None, returns_only_ids: false };
    let (request, options) = common.translate(engine, body, params)?;
    Ok((request, options, settings))
}

pub async fn not_stored() -> OpenAiError {
    ErrorKind::RouteNotFound
        .error("responses are not stored; send the whole conversation as `input`")
        .into()
}
