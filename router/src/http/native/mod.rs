//! LoRAX's generation routes.

mod reply;
mod request;

use super::body::Body;
use super::errors::NativeError;
use super::reply::{events, line, whole};
use crate::App;
use crate::error::{Error, Result};
use axum::extract::State;
use axum::response::Response;
use reply::{GenerateReply, StreamEvent};
use request::GenerateRequest;
use std::sync::Arc;

type Reply = std::result::Result<Response, NativeError>;

enum Form {
    Object,
    Stream,
    /// A stream if the body asks for one, and otherwise a list of one reply.
    Either,
}

/// Generates text.
#[utoipa::path(post, path = "/generate", tag = "LoRAX", request_body = GenerateRequest,
    responses((status = 200, body = GenerateReply), (status = "4XX", body = NativeError), (status = 500, body = NativeError)))]
pub async fn generate(State(app): State<Arc<App>>, body: Body) -> Reply {
    Ok(answer(&app, body, Form::Object).await?)
}

/// Generates text, with an event for each token.
#[utoipa::path(post, path = "/generate_stream", tag = "LoRAX", request_body = GenerateRequest,
    responses((status = 200, body = StreamEvent, content_type = "text/event-stream"), (status = "4XX", body = NativeError), (status = 500, body = NativeError)))]
pub async fn generate_stream(State(app): State<Arc<App>>, body: Body) -> Reply {
    Ok(answer(&app, body, Form::Stream).await?)
}

/// As /generate_stream if `stream` is set. Otherwise as /generate, with the reply in a list.
#[utoipa::path(post, path = "/", tag = "LoRAX", request_body = GenerateRequest,
    responses((status = 200, content(([GenerateReply] = "application/json"), (StreamEvent = "text/event-stream"))), (status = "4XX", body = NativeError), (status = 500, body = NativeError)))]
pub async fn root(State(app): State<Arc<App>>, body: Body) -> Reply {
    Ok(answer(&app, body, Form::Either).await?)
}

/// SageMaker's name for /.
#[utoipa::path(post, path = "/invocations", tag = "LoRAX", request_body = GenerateRequest,
    responses((status = 200, content(([GenerateReply] = "application/json"), (StreamEvent = "text/event-stream"))), (status = "4XX", body = NativeError), (status = 500, body = NativeError)))]
pub async fn invocations(app: State<Arc<App>>, body: Body) -> Reply {
    root(app, body).await
}

fn last_words(error: Error) -> Vec<String> {
    vec![line(&NativeError::from(error))]
}

async fn answer(app: &App, body: Body, form: Form) -> Result<Response> {
    let request: GenerateRequest = body.parse()?;
    let is_stream = match form {
        Form::Either => request.stream == Some(true),
        _ => matches!(form, Form::Stream),
    };
    let (generation, shown) = request.translate(app, body, is_stream)?;
    let running = generation.start(app).await?;
    match form {
        _ if is_stream => Ok(events(app, running, last_words, |running| {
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
            whole(app, running, move |running, outputs| [shown.reply(running, outputs)]).await
        }
        _ => whole(app, running, move |running, outputs| shown.reply(running, outputs)).await,
    }
}
