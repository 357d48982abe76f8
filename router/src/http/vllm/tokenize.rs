//! `/tokenize`, which LoRAX and vLLM both have, in different formats, and vLLM's `/detokenize`.

use crate::http::body::{JsonBody, RawBody};
use crate::http::errors::{EitherError, OpenAiError};
use crate::http::fields::DeclaredFields;
use crate::http::openai::{AdapterFields, ChatFields};
use crate::http::response::{json_response, model_headers};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use lorabay_engine::{AdapterSelector, Engine, Prompt};
use lorabay_types::{ErrorKind, Result, Work, require};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

const JSON_BYTES_PER_TOKEN: usize = 8;

/// LoRAX's format has `inputs`. vLLM's has `prompt`, or `messages` with the other prompt fields of
/// `/v1/chat/completions`.
#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    inputs: Option<String>,
    prompt: Option<String>,
    /// By default true, except for `messages`.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
    /// In vLLM's format, also returns the tokenizer's `eos_token`, which trainers append to texts.
    return_eos_token: Option<bool>,
    #[serde(flatten)]
    adapter_fields: AdapterFields,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[schema(as = Tokenized)]
enum TokenizeResponse {
    Lorax(Vec<TokenWithOffsets>),
    Vllm {
        count: usize,
        max_model_len: u32,
        tokens: Vec<u32>,
        token_strs: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        eos_token: Option<String>,
    },
}

/// `start` and `stop` count characters.
#[derive(Serialize, ToSchema)]
#[schema(as = PlacedToken)]
struct TokenWithOffsets {
    id: u32,
    text: String,
    start: usize,
    stop: usize,
}

/// Tokenises with the tokenizer of `model`, or of the base model.
#[utoipa::path(post, path = "/tokenize", tag = "Text", request_body = TokenizeRequest,
    responses((status = 200, body = TokenizeResponse), (status = "4XX", body = EitherError), (status = "5XX", body = EitherError)))]
pub async fn tokenize(
    State(engine): State<Arc<Engine>>,
    body: RawBody,
) -> std::result::Result<Response, EitherError> {
    let parsed = body.parse(|engine, body| {
        let is_vllm = !body.json["prompt"].is_null() || !body.json["messages"].is_null();
        let wrap_error = if is_vllm { EitherError::vllm } else { EitherError::from };
        let translated = translate(engine, &body, is_vllm).map_err(wrap_error)?;
        Ok::<_, EitherError>((translated, wrap_error))
    });
    let ((selector, request), wrap_error) = parsed.await?;
    run(&engine, selector, request).await.map_err(wrap_error)
}

fn translate(
    engine: &Engine,
    body: &JsonBody,
    is_vllm: bool,
) -> Result<(AdapterSelector, lorabay_engine::TokenizeRequest)> {
    let request: TokenizeRequest = body
        .deserialize_with_parts(&[DeclaredFields::for_type::<ChatFields>()])
        .map_err(|error| body.error_in::<AdapterFields>().unwrap_or(error))?;
    let prompt_fields = ["inputs", "prompt", "messages"];
    let num_prompts = prompt_fields.iter().filter(|name| !body.json[name].is_null()).count();
    require!(num_prompts <= 1, "give only one of `inputs`, `prompt` and `messages`");
    let prompt = match request.prompt.or(request.inputs) {
        Some(text) => Prompt::Text(text),
        None if is_vllm => body.deserialize_part::<ChatFields>()?.prompt()?,
        None => {
            return Err(ErrorKind::InvalidRequest.error("give `inputs`, `prompt` or `messages`"));
        }
    };
    let tokenize_request = lorabay_engine::TokenizeRequest {
        add_special_tokens: request.add_special_tokens.unwrap_or(matches!(prompt, Prompt::Text(_))),
        return_token_strs: !is_vllm || request.return_token_strs == Some(true),
        return_offsets: !is_vllm,
        return_eos_token: request.return_eos_token == Some(true),
        prompt,
    };
    Ok((request.adapter_fields.selector(engine, body)?, tokenize_request))
}

async fn run(
    engine: &Engine,
    selector: AdapterSelector,
    request: lorabay_engine::TokenizeRequest,
) -> Result<Response> {
    let output = engine.tokenize(selector, request).await?;
    let headers = model_headers(engine, output.adapter.as_ref());
    let max_model_len = engine.info().shard.max_total_tokens;
    let work = Work::for_output(output.token_ids.len() * JSON_BYTES_PER_TOKEN);
    work.run(output.requester, move || {
        let tokens = output.token_ids;
        let token_strs = output.token_strs;
        let response = match output.offsets {
            Some(offsets) => {
                let parts = tokens.into_iter().zip(token_strs.unwrap_or_default()).zip(offsets);
                let token =
                    |((id, text), (start, stop))| TokenWithOffsets { id, text, start, stop };
                TokenizeResponse::Lorax(parts.map(token).collect())
            }
            None => TokenizeResponse::Vllm {
                count: tokens.len(),
                max_model_len,
                tokens,
                token_strs,
                eos_token: output.eos_token,
            },
        };
        Ok((headers, json_response(&response, output.memory)?).into_response())
    })
    .await
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeRequest {
    tokens: Vec<u32>,
    /// False by default.
    skip_special_tokens: Option<bool>,
    #[serde(flatten)]
    adapter_fields: AdapterFields,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Detokenized)]
struct DetokenizeResponse {
    prompt: String,
}

/// Decodes with the tokenizer of `model`, or of the base model.
#[utoipa::path(post, path = "/detokenize", tag = "Text", request_body = DetokenizeRequest,
    responses((status = 200, body = DetokenizeResponse), (status = "4XX", body = EitherError), (status = "5XX", body = EitherError)))]
pub async fn detokenize(
    State(engine): State<Arc<Engine>>,
    body: RawBody,
) -> std::result::Result<Response, OpenAiError> {
    let parsed = body.parse(|engine, body| -> Result<_> {
        let DetokenizeRequest { tokens, skip_special_tokens, adapter_fields } = body
            .deserialize()
            .map_err(|error| body.error_in::<AdapterFields>().unwrap_or(error))?;
        Ok((adapter_fields.selector(engine, &body)?, tokens, skip_special_tokens == Some(true)))
    });
    let (selector, token_ids, skip_special_tokens) = parsed.await?;
    let output = engine.detokenize(selector, token_ids, skip_special_tokens).await?;
    let work = Work::for_output(output.text.len());
    let serialize =
        move || json_response(&DetokenizeResponse { prompt: output.text }, output.memory);
    Ok(work.run(output.requester, serialize).await?)
}
