//! Anthropic's Messages API, which is translated into a chat completion.

mod content;
mod input;
mod output;
mod signature;

use super::body::{JsonBody, RawBody};
use super::errors::{AnthropicError, ErrorFormat};
use super::fields::RouteKind;
use super::group::RouteGroup;
use super::over_chat;
use super::response::model_headers;
use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use input::MessagesRequest;
use lorabay_engine::{Engine, GenerateRequest, TokenizeRequest};
use output::{MessageBuilder, MessageOptions, MessageResponse};
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;
use utoipa_axum::routes;

/// Anthropic's API requires this header, so all of its clients send it. Its value changes nothing.
pub const VERSION_HEADER: &str = "anthropic-version";

pub fn is_anthropic_client(headers: &HeaderMap) -> bool {
    headers.contains_key(VERSION_HEADER)
}

pub fn routes() -> [RouteGroup; 1] {
    let messages = RouteGroup::new(ErrorFormat::Anthropic)
        .kind(RouteKind::Generation)
        .prefixes(&["/v1/messages"])
        .route(routes!(messages))
        .route(routes!(count_tokens));
    [messages]
}

/// Implements Anthropic's Messages API, with the same templates, tools and reasoning as a chat.
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesRequest,
    responses(
        (status = 200, content((MessageResponse = "application/json"), (Value = "text/event-stream"))),
        (status = "4XX", body = AnthropicError), (status = "5XX", body = AnthropicError)))]
async fn messages(
    State(engine): State<Arc<Engine>>,
    body: RawBody,
) -> Result<Response, AnthropicError> {
    let (request, options) = body.parse(translate).await?;
    let generation = engine.generate(request).await?;
    let is_stream = options.is_stream;
    Ok(over_chat::send(&engine, generation, MessageBuilder::new(options), is_stream).await?)
}

fn translate(
    engine: &Engine,
    body: JsonBody,
) -> Result<(GenerateRequest, MessageOptions), AnthropicError> {
    // The SDKs' tool runner asks the server to store its conversation. After this error code, it
    // sends the whole conversation in each request.
    body.refuse(&["thread"])
        .map_err(|error| AnthropicError::from(error).with_code("thread_unsupported_request"))?;
    Ok(input::translate(engine, body)?)
}

#[derive(Serialize, ToSchema)]
struct TokenCount {
    input_tokens: usize,
}

/// Counts the tokens of the prompt that `/v1/messages` would build from the same request, even if
/// it would not fit in the context.
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = MessagesRequest,
    responses((status = 200, body = TokenCount), (status = "4XX", body = AnthropicError), (status = "5XX", body = AnthropicError)))]
async fn count_tokens(
    State(engine): State<Arc<Engine>>,
    body: RawBody,
) -> Result<Response, AnthropicError> {
    let (mut request, _) = body.parse(translate).await?;
    let tokenize_request = TokenizeRequest {
        prompt: request.prompts.pop().expect("a chat has one prompt"),
        add_special_tokens: request.tokenize_options.add_special_tokens,
        return_token_strs: false,
        return_offsets: false,
        return_eos_token: false,
    };
    let output = engine.tokenize(request.selector, tokenize_request).await?;
    let max_kept = request.tokenize_options.truncate.unwrap_or(usize::MAX);
    let count = TokenCount { input_tokens: output.token_ids.len().min(max_kept) };
    Ok((model_headers(&engine, output.adapter.as_ref()), Json(count)).into_response())
}
