//! `/tokenize`, which LoRAX and vLLM both have, each in its own form.

use super::body::Body;
use super::errors::{NativeError, OpenAiError};
use super::openai::{Chat, Target};
use crate::error::{Error, Kind, Result};
use crate::generation::{Claim, Encoding, Prompt, Written};
use crate::{App, off_thread};
use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use tokio::sync::Semaphore;
use utoipa::ToSchema;

/// This route reads any text whole. It must leave threads and memory to generation.
static AT_ONCE: Semaphore = Semaphore::const_new(2);

/// LoRAX's form has `inputs`. vLLM's has `prompt`, or `messages` and what else a chat may have.
#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    inputs: Option<String>,
    prompt: Option<String>,
    /// By default true, except for `messages`.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
    #[serde(flatten)]
    target: Target,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Tokenized {
    Lorax(Vec<PlacedToken>),
    Vllm { count: usize, max_model_len: u32, tokens: Vec<u32>, token_strs: Option<Vec<String>> },
}

/// `start` and `stop` count characters.
#[derive(Serialize, ToSchema)]
struct PlacedToken {
    id: u32,
    text: String,
    start: usize,
    stop: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum TokenizeError {
    Lorax(NativeError),
    Vllm(OpenAiError),
}

/// Tokenises with the tokenizer of `model`, or of the base model.
#[utoipa::path(post, path = "/tokenize", tag = "Text", request_body = TokenizeRequest,
    responses((status = 200, body = Tokenized), (status = "4XX", body = TokenizeError), (status = "5XX", body = TokenizeError)))]
pub async fn tokenize(State(app): State<Arc<App>>, body: Body) -> Response {
    let is_vllm =
        body.json().is_ok_and(|json| !json["prompt"].is_null() || !json["messages"].is_null());
    let reply = answer(&app, body, is_vllm).await.map_err(|error| match is_vllm {
        true => TokenizeError::Vllm(error.into()),
        false => TokenizeError::Lorax(error.into()),
    });
    match reply {
        Ok(response) => response,
        Err(TokenizeError::Lorax(error)) => error.into_response(),
        Err(TokenizeError::Vllm(error)) => error.into_response(),
    }
}

async fn answer(app: &App, body: Body, is_vllm: bool) -> Result<Response> {
    body.check::<Target>()?;
    let request: TokenizeRequest = body.parse()?;
    let prompt = match (request.prompt, request.inputs) {
        (Some(text), _) => Prompt::Text(text),
        (None, _) if is_vllm => body.parse::<Chat>()?.prompt()?,
        (None, Some(text)) => Prompt::Text(text),
        (None, None) => return Err(Kind::Invalid.error("give `inputs`, `prompt` or `messages`")),
    };
    let add_special_tokens =
        request.add_special_tokens.unwrap_or(matches!(prompt, Prompt::Text(_)));
    let selector = request.target.selector(app, &body)?;
    drop(body);
    let claim = Claim::new(app, selector, 1).await?;
    let (prompt, _) = prompt.write(app, &claim.vocabulary).await?;
    let turn = AT_ONCE.acquire().await.map_err(|_| Error::stopping())?;
    let max_model_len = app.shard.max_total_tokens;
    off_thread(move || {
        let (claim, _turn) = (claim, turn);
        let tokenizer = &claim.vocabulary.tokenizer;
        let piece = |id: &u32| tokenizer.id_to_token(*id).unwrap_or_default();
        let reply = match prompt {
            Written::Text(text) if !is_vllm => {
                let tokens = tokenizer.encode_char_offsets(text, add_special_tokens);
                let tokens = tokens.map_err(|error| Kind::Invalid.error(error))?;
                let placed = tokens.get_ids().iter().zip(tokens.get_offsets());
                let place =
                    |(id, &(start, stop))| PlacedToken { text: piece(id), id: *id, start, stop };
                Tokenized::Lorax(placed.map(place).collect())
            }
            prompt => {
                let encoding = Encoding { add_special_tokens, truncate: None };
                let tokens = prompt.encode(encoding, usize::MAX, &claim.vocabulary)?.ids;
                let wants_texts = request.return_token_strs == Some(true);
                let token_strs = wants_texts.then(|| tokens.iter().map(piece).collect());
                Tokenized::Vllm { count: tokens.len(), max_model_len, tokens, token_strs }
            }
        };
        Ok(Json(reply).into_response())
    })
    .await
}
