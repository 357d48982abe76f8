//! LoRAX's generation routes.

use super::request::LoraxGenerateRequest;
use super::response::{GenerateResponse, ResponseOptions, StreamEvent};
use crate::http::body::RawBody;
use crate::http::errors::LoraxError;
use crate::http::response::{buffered_response, json_line, sse_response};
use axum::extract::State;
use axum::response::Response;
use futures_util::Stream;
use lorabay_engine::{Engine, GenerationStream};
use lorabay_types::{Error, Result};
use std::sync::Arc;

type HandlerResult = std::result::Result<Response, LoraxError>;

#[derive(Clone, Copy)]
enum ResponseShape {
    Object,
    Stream,
    /// A stream if the body asks for one, and otherwise a list of one response.
    ByRequest,
}

/// Generates text.
#[utoipa::path(post, path = "/generate", tag = "LoRAX", request_body = LoraxGenerateRequest,
    responses((status = 200, body = GenerateResponse), (status = "4XX", body = LoraxError), (status = 500, body = LoraxError)))]
pub async fn generate(State(engine): State<Arc<Engine>>, body: RawBody) -> HandlerResult {
    Ok(generate_response(&engine, body, ResponseShape::Object).await?)
}

/// Generates text, with an event for each token.
#[utoipa::path(post, path = "/generate_stream", tag = "LoRAX", request_body = LoraxGenerateRequest,
    responses((status = 200, body = StreamEvent, content_type = "text/event-stream"), (status = "4XX", body = LoraxError), (status = 500, body = LoraxError)))]
pub async fn generate_stream(State(engine): State<Arc<Engine>>, body: RawBody) -> HandlerResult {
    Ok(generate_response(&engine, body, ResponseShape::Stream).await?)
}

/// Works like /generate_stream if `stream` is set. Otherwise it works like /generate, but wraps the
/// response in a list.
#[utoipa::path(post, path = "/", tag = "LoRAX", request_body = LoraxGenerateRequest,
    responses((status = 200, content(([GenerateResponse] = "application/json"), (StreamEvent = "text/event-stream"))), (status = "4XX", body = LoraxError), (status = 500, body = LoraxError)))]
pub async fn root(State(engine): State<Arc<Engine>>, body: RawBody) -> HandlerResult {
    Ok(generate_response(&engine, body, ResponseShape::ByRequest).await?)
}

/// An alias of / for SageMaker.
#[utoipa::path(post, path = "/invocations", tag = "LoRAX", request_body = LoraxGenerateRequest,
    responses((status = 200, content(([GenerateResponse] = "application/json"), (StreamEvent = "text/event-stream"))), (status = "4XX", body = LoraxError), (status = 500, body = LoraxError)))]
pub async fn invocations(engine: State<Arc<Engine>>, body: RawBody) -> HandlerResult {
    root(engine, body).await
}

fn error_events(error: Error) -> Vec<String> {
    vec![json_line(&LoraxError::from(error))]
}

async fn generate_response(
    engine: &Engine,
    body: RawBody,
    shape: ResponseShape,
) -> Result<Response> {
    let parsed = body.parse(move |engine, body| {
        let request: LoraxGenerateRequest = body.deserialize()?;
        let is_stream = match shape {
            ResponseShape::Object => false,
            ResponseShape::Stream => true,
            ResponseShape::ByRequest => request.stream == Some(true),
        };
        request.translate(engine, body, is_stream)
    });
    let (request, options) = parsed.await?;
    let is_stream = request.stream;
    let generation = engine.generate(request).await?;
    if is_stream {
        return Ok(sse_response(engine, generation, error_events, |generation| {
            token_events(generation, options)
        }));
    }
    match shape {
        ResponseShape::ByRequest => {
            buffered_response(engine, generation, move |generation, outputs| {
                [options.response(generation, outputs)]
            })
            .await
        }
        _ => {
            buffered_response(engine, generation, move |generation, outputs| {
                options.response(generation, outputs)
            })
            .await
        }
    }
}

fn token_events(
    generation: GenerationStream,
    options: ResponseOptions,
) -> impl Stream<Item = String> {
    let full_text = options.prefix.clone();
    let state = (generation, full_text, options);
    futures_util::stream::unfold(state, async |(mut generation, mut full_text, options)| {
        let event = match generation.next().await? {
            Ok((_, delta)) => json_line(&options.event(&generation, delta, &mut full_text)),
            Err(error) => json_line(&LoraxError::from(error)),
        };
        Some((event, (generation, full_text, options)))
    })
}
