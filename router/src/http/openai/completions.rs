//! `/v1/completions`.

use super::logprobs::{CompletionLogprobs, show_as_id};
use super::options::{CommonGenerationFields, RouteParams};
use super::response::{ChoiceBuilder, ChoiceExtras, CompletionResponse, ResponseOptions};
use crate::http::body::{JsonBody, RawBody};
use crate::http::errors::OpenAiError;
use axum::extract::State;
use axum::response::Response;
use lorabay_engine::{
    DecodedToken, Delta, Engine, FinishReason, GenerateRequest, Prompt, Sequence,
};
use lorabay_types::proto::logprobs_params::Mode;
use lorabay_types::{Result, require};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Arc;
use utoipa::ToSchema;

const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"prompt": "Once upon a time", "max_tokens": 16}))]
struct CompletionRequest {
    prompt: Prompts,
    /// By default 16, or fewer if the context is full. 0 is allowed with `echo`.
    max_tokens: Option<usize>,
    /// Returns each token's logprob, and this many top logprobs.
    logprobs: Option<u32>,
    /// Prepends the prompt to the output. With `logprobs`, the prompt's tokens get logprobs too.
    echo: Option<bool>,
    /// Samples this many sequences, and returns the `n` with the highest mean logprob.
    best_of: Option<usize>,
    #[serde(flatten)]
    common: CommonGenerationFields,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice {
    /// The prompt's index times `n`, plus the sequence's index.
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    /// `stop` or `length`.
    finish_reason: Option<&'static str>,
    #[serde(flatten)]
    extras: ChoiceExtras,
}

/// Continues one prompt or several.
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionRequest,
    responses(
        (status = 200, content((CompletionResponse<CompletionChoice> = "application/json"), (CompletionResponse<CompletionChoice> = "text/event-stream"))),
        (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn completions(
    State(engine): State<Arc<Engine>>,
    body: RawBody,
) -> std::result::Result<Response, OpenAiError> {
    let (request, options, choices) = body.parse(translate).await?;
    let generation = engine.generate(request).await?;
    Ok(options.send(&engine, generation, choices).await?)
}

fn translate(
    engine: &Engine,
    body: JsonBody,
) -> Result<(GenerateRequest, ResponseOptions, CompletionChoices)> {
    let CompletionRequest { prompt, max_tokens, logprobs, echo, best_of, common } = body
        .deserialize()
        .map_err(|error| CommonGenerationFields::error_in(&body).unwrap_or(error))?;
    let is_default_max_tokens = max_tokens.is_none();
    let max_tokens = max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
    let echo = echo == Some(true);
    require!(max_tokens > 0 || echo, "`max_tokens` must be at least 1, unless `echo` is set");
    let prompts = match prompt {
        Prompts::Text(text) => vec![Prompt::Text(text)],
        Prompts::Tokens(ids) => vec![Prompt::Tokens(ids)],
        Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
        Prompts::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
    };
    let params = RouteParams {
        prompts,
        max_tokens: Some(max_tokens.max(1)),
        logprobs,
        returns_only_ids: false,
    };
    let (mut request, options) = common.translate(engine, body, params)?;
    request.is_prompt_only = max_tokens == 0;
    request.clamp_max_new_tokens = is_default_max_tokens;
    request.logprobs_params.prompt_logprobs |= echo && logprobs.is_some();

    let n = request.n;
    let max_n = engine.config().limits.max_n;
    if let Some(best_of) = best_of.filter(|best_of| *best_of != n && *best_of != 1) {
        require!((n..=max_n).contains(&best_of), "`best_of` must be from `n` to {max_n} (--max-n)");
        require!(!options.is_stream, "`best_of` above `n` is not supported when streaming");
        request.n = best_of;
        if logprobs.is_none() {
            request.logprobs_params.mode = Mode::Raw.into();
        }
    }
    let choices = CompletionChoices {
        logprobs,
        tokens_as_ids: options.tokens_as_ids,
        echo,
        prompt_only: request.is_prompt_only,
        offsets: HashMap::new(),
    };
    Ok((request, options, choices))
}

struct CompletionChoices {
    logprobs: Option<u32>,
    tokens_as_ids: bool,
    echo: bool,
    /// This is set for `max_tokens: 0`. The one token that the shard samples is dropped.
    prompt_only: bool,
    /// For each choice, the characters of its tokens so far.
    offsets: HashMap<usize, usize>,
}

impl ChoiceBuilder for CompletionChoices {
    type Choice = CompletionChoice;
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const IS_CHAT: bool = false;

    fn choice(
        &mut self,
        index: usize,
        sequence: &Sequence,
        deltas: Vec<Delta>,
        extras: ChoiceExtras,
    ) -> CompletionChoice {
        let mut text = String::new();
        let mut tokens: Vec<DecodedToken> = Vec::new();
        if self.echo && sequence.num_generated_tokens == deltas.len() {
            tokens.extend(sequence.prompt_tokens());
            let decoded = || tokens.iter().map(|token| &*token.text).collect();
            text = sequence.prompt.text.clone().unwrap_or_else(decoded);
        }
        let finish = deltas.last().and_then(|delta| delta.finish_reason);
        let finish_reason = finish.map(|finish| {
            if finish == FinishReason::Length || self.prompt_only { "length" } else { "stop" }
        });
        for delta in deltas.into_iter().filter(|_| !self.prompt_only) {
            text += &delta.text;
            tokens.push(delta.token);
        }
        if self.tokens_as_ids {
            tokens.iter_mut().for_each(show_as_id);
        }
        let offset = self.offsets.entry(index).or_default();
        let logprobs = self.logprobs.map(|count| CompletionLogprobs::new(tokens, count, offset));
        CompletionChoice { index, text, logprobs, finish_reason, extras }
    }

    fn shows_output(&self) -> bool {
        !self.prompt_only
    }
}
