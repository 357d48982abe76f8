//! `/v1/responses`: a chat in other words. Nothing is stored.

mod input;
mod output;

use super::messages::Chat;
use super::options::{Shared, Task};
use crate::http::body::Body;
use crate::http::errors::OpenAiError;
use crate::http::response::{events, line, whole};
use axum::extract::State;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use input::ResponsesRequest;
use lorabay_engine::Engine;
use lorabay_types::{ErrorKind, require};
use output::Writer;
use std::sync::Arc;

/// Answers a conversation in the form of OpenAI's Responses API. Each request brings all of it.
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesRequest,
    responses(
        (status = 200, content((Value = "application/json"), (Value = "text/event-stream"))),
        (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn responses(
    State(engine): State<Arc<Engine>>,
    mut body: Body,
) -> Result<Response, OpenAiError> {
    let request = ResponsesRequest::parse(&body)?;
    let settings = output::settings(body.json()?);
    let max_tokens = request.max_output_tokens;
    require!(max_tokens != Some(0), "`max_output_tokens` must be at least 1");
    body.set(request.into_chat()?);
    Shared::check(&body)?;
    let prompts = vec![body.parse_part::<Chat>()?.prompt()?];
    let task = Task { prompts, max_tokens, logprobs: None, has_only_ids: false };
    let (generation, envelope) = body.parse_part::<Shared>()?.translate(&engine, body, task)?;
    let running = generation.start(&engine).await?;
    let mut writer = Writer::new(&envelope, settings);
    if !envelope.is_stream {
        let reply = whole(&engine, running, move |running, outputs| {
            outputs.into_iter().flatten().for_each(|piece| writer.add(piece));
            writer.response(running)
        });
        return Ok(reply.await?);
    }
    let last_words = |error| vec![line(&output::error_event(&error))];
    Ok(events(&engine, running, last_words, |running| {
        let opening = writer.begin(&running);
        let rest = stream::unfold((writer, running), async |(mut writer, mut running)| {
            let next = running.next().await?;
            let events = writer.stream(next.map(|(_, piece)| piece), &running);
            Some((events, (writer, running)))
        });
        stream::iter([opening]).chain(rest).flat_map(stream::iter).map(|event| line(&event))
    }))
}

pub async fn stored() -> OpenAiError {
    ErrorKind::RouteNotFound
        .error("responses are not stored; send the whole conversation as `input`")
        .into()
}
