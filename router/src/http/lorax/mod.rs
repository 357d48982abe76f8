//! LoRAX's generation routes.

mod request;
mod response;

use super::body::Body;
use super::errors::NativeError;
use super::response::{events, line, whole};
use axum::extract::State;
use axum::response::Response;
use lorabay_engine::Engine;
use lorabay_types::{Error, Result};
use request::LoraxGenerateRequest;
use response::{GenerateReply, StreamEvent};
use std::sync::Arc;

type Reply = std::result::Result<Response, NativeError>;

enum Form {
    Object,
    Stream,
    /// A stream if the body asks for one, and otherwise a list of one reply.
    Either,
}

/// Generates text.
#[utoipa::path(post, path = "/generate", tag = "LoRAX", request_body = LoraxGenerateRequest,
    responses((status = 200, body = GenerateReply), (status = "4XX", body = NativeError), (status = 500, body = NativeError)))]
pub async fn generate(State(engine): State<Arc<Engine>>, body: Body) -> Reply {
    Ok(answer(&engine, body, Form::Object).await?)
}

/// Generates text, with an event for each token.
#[utoipa::path(post, path = "/generate_stream", tag = "LoRAX", request_body = LoraxGenerateRequest,
    responses((status = 200, body = StreamEvent, content_type = "text/event-stream"), (status = "4XX", body = NativeError), (status = 500, body = NativeError)))]
pub async fn generate_stream(State(engine): State<Arc<Engine>>, body: Body) -> Reply {
    Ok(answer(&engine, body, Form::Stream).await?)
}

/// As /generate_stream if `stream` is set. Otherwise as /generate, with the reply in a list.
#[utoipa::path(post, path = "/", tag = "LoRAX", request_body = LoraxGenerateRequest,
    responses((status = 200, content(([GenerateReply] = "application/json"), (StreamEvent = "text/event-stream"))), (status = "4XX", body = NativeError), (status = 500, body = NativeError)))]
pub async fn root(State(engine): State<Arc<Engine>>, body: Body) -> Reply {
    Ok(answer(&engine, body, Form::Either).await?)
}

/// SageMaker's name for /.
#[utoipa::path(post, path = "/invocations", tag = "LoRAX", request_body = LoraxGenerateRequest,
    responses((status = 200, content(([GenerateReply] = "application/json"), (StreamEvent = "text/event-stream"))), (status = "4XX", body = NativeError), (status = 500, body = NativeError)))]
pub async fn invocations(engine: State<Arc<Engine>>, body: Body) -> Reply {
    root(engine, body).await
}

fn last_words(error: Error) -> Vec<String> {
    vec![line(&NativeError::from(error))]
}

async fn answer(engine: &Engine, body: Body, form: Form) -> Result<Response> {
    let request: LoraxGenerateRequest = body.parse()?;
    let is_stream = match form {
        Form::Either => request.stream == Some(true),
        _ => matches!(form, Form::Stream),
    };
    let (generation, shown) = request.translate(engine, body, is_stream)?;
    let running = generation.start(engine).await?;
    match form {
        _ if is_stream => Ok(events(engine, running, last_words, |running| {
            let state = (running, shown.prefix.clone(), shown);
            futures_util::stream::unfold(state, async |(mut running, mut text, shown)| {
                let event = match running.next().await? {
                    Ok((_, piece)) => line(&shown.event(&running, piece, &mut text)),
                    Err(error) => line(&NativeError::from(error)),
                };
                Some((event, (running, text, shown)))
            })
        })),
        Form::Either => {
            whole(engine, running, move |running, outputs| [shown.reply(running, outputs)]).await
        }
        _ => whole(engine, running, move |running, outputs| shown.reply(running, outputs)).await,
    }
}
