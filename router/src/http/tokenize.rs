//! `/tokenize`, which LoRAX and vLLM both have, each in its own form, and vLLM's `/detokenize`.

use super::body::Body;
use super::errors::{EitherError, OpenAiError};
use super::fields::Declared;
use super::openai::{Chat, Target};
use super::response::{json, weights};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use lorabay_engine::{
    ContextLimits, Engine, Prompt, RenderedPrompt, RequestContext, TokenizeOptions,
};
use lorabay_types::{Error, ErrorKind, Result, require, run_blocking};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use tokio::sync::Semaphore;
use utoipa::ToSchema;

/// These routes read any text whole. They must leave threads to generation.
static AT_ONCE: Semaphore = Semaphore::const_new(2);
const UNLIMITED: ContextLimits =
    ContextLimits { max_total_tokens: usize::MAX, max_input_tokens: usize::MAX - 1 };
/// A decoder holds each token as a string of its own, and the text a few times.
const BYTES_PER_DECODED_TOKEN: usize = 128;
const COPIES_OF_DECODED_TEXT: usize = 8;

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

/// Tokenises with the tokenizer of `model`, or of the base model.
#[utoipa::path(post, path = "/tokenize", tag = "Text", request_body = TokenizeRequest,
    responses((status = 200, body = Tokenized), (status = "4XX", body = EitherError), (status = "5XX", body = EitherError)))]
pub async fn tokenize(State(engine): State<Arc<Engine>>, body: Body) -> Response {
    let is_vllm =
        body.json().is_ok_and(|json| !json["prompt"].is_null() || !json["messages"].is_null());
    let reply = answer(&engine, body, is_vllm).await;
    reply.unwrap_or_else(|error| EitherError::new(error, is_vllm).into_response())
}

async fn answer(engine: &Engine, body: Body, is_vllm: bool) -> Result<Response> {
    body.check::<Target>()?;
    let request: TokenizeRequest = body.parse_beside(&[Declared::by::<Chat>()])?;
    let fields = body.json()?;
    let texts = ["inputs", "prompt", "messages"].into_iter().filter(|name| !fields[name].is_null());
    require!(texts.count() <= 1, "give only one of `inputs`, `prompt` and `messages`");
    let prompt = match (request.prompt, request.inputs) {
        (Some(text), _) => Prompt::Text(text),
        (None, _) if is_vllm => body.parse_part::<Chat>()?.prompt()?,
        (None, Some(text)) => Prompt::Text(text),
        (None, None) => {
            return Err(ErrorKind::InvalidRequest.error("give `inputs`, `prompt` or `messages`"));
        }
    };
    let add_special_tokens =
        request.add_special_tokens.unwrap_or(matches!(prompt, Prompt::Text(_)));
    let selector = request.target.selector(engine, &body)?;
    drop(body);
    let permit = RequestContext::new(engine, selector, 1, None).await?;
    let (prompt, _) = prompt.render(engine, &permit, UNLIMITED, true).await?;
    let turn = AT_ONCE.acquire().await.map_err(|_| Error::shutting_down())?;
    let memory = engine.memory.reserve(prompt.tokenizer_memory()).await;
    let headers = weights(engine, permit.served_adapter.as_ref());
    let max_model_len = engine.shard_info.max_total_tokens;
    run_blocking(move || {
        let (permit, _turn) = (permit, turn);
        let tokenizer = &permit.text_processor.tokenizer;
        let piece = |id: &u32| tokenizer.id_to_token(*id).unwrap_or_default();
        let reply = match prompt {
            RenderedPrompt::Text(text) if !is_vllm => {
                let tokens = tokenizer.encode_char_offsets(text, add_special_tokens);
                let tokens = tokens.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
                let placed = tokens.get_ids().iter().zip(tokens.get_offsets());
                let place =
                    |(id, &(start, stop))| PlacedToken { text: piece(id), id: *id, start, stop };
                Tokenized::Lorax(placed.map(place).collect())
            }
            prompt => {
                let encoding = TokenizeOptions { add_special_tokens, truncate: None };
                let tokens =
                    prompt.tokenize(encoding, UNLIMITED, &permit.text_processor)?.token_ids;
                let wants_texts = request.return_token_strs == Some(true);
                let token_strs = wants_texts.then(|| tokens.iter().map(piece).collect());
                Tokenized::Vllm { count: tokens.len(), max_model_len, tokens, token_strs }
            }
        };
        Ok((headers, json(&reply, memory)?).into_response())
    })
    .await
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeRequest {
    tokens: Vec<u32>,
    /// False by default.
    skip_special_tokens: Option<bool>,
    #[serde(flatten)]
    target: Target,
}

#[derive(Serialize, ToSchema)]
struct Detokenized {
    prompt: String,
}

/// Decodes with the tokenizer of `model`, or of the base model.
#[utoipa::path(post, path = "/detokenize", tag = "Text", request_body = DetokenizeRequest,
    responses((status = 200, body = Detokenized), (status = "4XX", body = EitherError), (status = "5XX", body = EitherError)))]
pub async fn detokenize(
    State(engine): State<Arc<Engine>>,
    body: Body,
) -> std::result::Result<Response, OpenAiError> {
    body.check::<Target>()?;
    let DetokenizeRequest { tokens, skip_special_tokens, target } = body.parse()?;
    let selector = target.selector(&engine, &body)?;
    drop(body);
    let permit = RequestContext::new(&engine, selector, 1, None).await?;
    permit.text_processor.check_token_ids("`tokens`", &tokens)?;
    let turn = AT_ONCE.acquire().await.map_err(|_| Error::shutting_down())?;
    let mut memory = engine.memory.empty_reservation();
    let decode = move || {
        let (permit, _turn) = (permit, turn);
        let tokenizer = &permit.text_processor.tokenizer;
        let names = tokens.iter().filter_map(|id| tokenizer.id_to_token(*id));
        let cost = |name: String| BYTES_PER_DECODED_TOKEN + name.len() * COPIES_OF_DECODED_TEXT;
        memory.grow(names.map(cost).sum())?;
        let prompt = tokenizer
            .decode(&tokens, skip_special_tokens == Some(true))
            .map_err(|error| ErrorKind::InvalidRequest.error(error))?;
        json(&Detokenized { prompt }, memory)
    };
    Ok(run_blocking(decode).await?)
}
