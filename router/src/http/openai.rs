//! OpenAI's `/v1/completions`.

use super::body::{Body, refuse_unimplemented};
use super::errors::OpenAiError;
use super::selection::{choose, refuse_misplaced};
use super::{digest_header, events};
use crate::App;
use crate::error::{Kind, Result, require};
use crate::generation::{Finish, Generation, Piece, Prompt, Running, Token};
use crate::naming::{Choice, Recipe, Selector};
use crate::proto::{Sampling, Scoring, scoring::Output};
use crate::text::Stops;
use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

const DEFAULT_MAX_TOKENS: usize = 16;
const MAX_LOGPROBS: u32 = 20;
const MAX_STOP_STRINGS: usize = 256;
const LOWEST_LOGPROB: f32 = -9999.0;
const UNIMPLEMENTED: [(&str, f64); 19] = [
    ("allowed_token_ids", 0.0),
    ("best_of", 1.0),
    ("frequency_penalty", 0.0),
    ("guided_choice", 0.0),
    ("guided_grammar", 0.0),
    ("guided_json", 0.0),
    ("guided_regex", 0.0),
    ("logit_bias", 0.0),
    ("min_p", 0.0),
    ("min_tokens", 0.0),
    ("n", 1.0),
    ("presence_penalty", 0.0),
    ("prompt_logprobs", -1.0),
    ("response_format", 0.0),
    ("return_token_ids", 0.0),
    ("stop_token_ids", 0.0),
    ("structured_outputs", 0.0),
    ("suffix", 0.0),
    ("truncate_prompt_tokens", 0.0),
];

#[derive(Deserialize)]
struct CompletionRequest {
    model: Option<String>,
    adapter_source: Option<String>,
    api_token: Option<String>,
    merged_adapters: Option<Recipe>,
    lora_adapters: Option<Vec<String>>,
    prompt: Value,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<i64>,
    stop: Option<Stop>,
    include_stop_str_in_output: Option<bool>,
    #[serde(alias = "ignore_eos_token")]
    ignore_eos: Option<bool>,
    logprobs: Option<u32>,
    echo: Option<bool>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub async fn completions(
    State(app): State<Arc<App>>,
    body: Body,
) -> std::result::Result<Response, OpenAiError> {
    let (json, advice) = (body.json()?, "`model`, `merged_adapters` or `lora_adapters`");
    refuse_misplaced(json, &["adapter_id"], advice)?;
    refuse_misplaced(&json["parameters"], &["adapter_id", "merged_adapters"], advice)?;
    refuse_unimplemented(json, &UNIMPLEMENTED)?;
    for key in ["add_special_tokens", "skip_special_tokens"] {
        require!(json[key] != false, "`{key}: false` is not supported");
    }
    let mut request: CompletionRequest = body.parse()?;
    request.api_token = request.api_token.or(body.hub_token);
    let streaming = request.stream == Some(true);
    require!(
        streaming || request.stream_options.is_none(),
        "`stream_options` needs `stream: true`"
    );
    let wants_usage =
        request.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true));

    let mut completion = Completion::start(&app, request).await?;
    let mark = digest_header(&completion.running);
    if !streaming {
        let pieces = completion.running.collect().await?;
        let mut response = completion.chunk(pieces);
        response["usage"] = completion.usage();
        return Ok(mark(Json(response).into_response()));
    }
    let chunks = stream::unfold(Some(completion), move |completion| async move {
        let mut completion = completion?;
        match completion.running.next().await {
            Some(Ok(piece)) => Some((completion.chunk(vec![piece]), Some(completion))),
            Some(Err(error)) => Some((OpenAiError::from(error).1, None)),
            None => {
                wants_usage.then(|| (completion.envelope(Vec::new(), completion.usage()), None))
            }
        }
    });
    Ok(mark(events(
        chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()])),
    )))
}

struct Completion {
    running: Running,
    id: String,
    created: u64,
    model: String,
    logprobs: bool,
    /// The prompt's text, while it is still to be echoed. Token ids have none of their own.
    echo: Option<Option<String>>,
    /// `max_tokens: 0`. The one token that the shard samples is dropped.
    prompt_only: bool,
    /// The characters of the tokens so far.
    offset: usize,
}

impl Completion {
    async fn start(app: &App, request: CompletionRequest) -> Result<Self> {
        let (echo, max_tokens) =
            (request.echo == Some(true), request.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS));
        require!(max_tokens > 0 || echo, "`max_tokens` must be at least 1, unless `echo` is set");
        require!(
            request.logprobs.unwrap_or(0) <= MAX_LOGPROBS,
            "`logprobs` must be at most {MAX_LOGPROBS}"
        );
        require!(request.top_k.unwrap_or(0) >= -1, "`top_k` must be above 0, or 0 or -1 for off");
        require!(
            request.merged_adapters.is_none() || request.lora_adapters.is_none(),
            "give `merged_adapters` or `lora_adapters`, not both"
        );
        let merge =
            request.lora_adapters.map(Recipe::linear).transpose()?.or(request.merged_adapters);
        let choice = choose(app, request.model, merge)?;
        let model = match &choice {
            Choice::Base => app.config.served_model_name.clone(),
            Choice::One(id) => id.clone(),
            Choice::Merge(recipe) => recipe.id(),
        };
        let prompt = prompt(request.prompt)?;
        let prompt_text =
            if let Prompt::Text(text) = &prompt { echo.then(|| text.clone()) } else { None };
        let stops = match request.stop {
            None => Vec::new(),
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Many(stops)) => stops,
        };
        let logprobs = request.logprobs.is_some();
        let generation = Generation {
            selector: Selector { choice, source: request.adapter_source, token: request.api_token },
            prompt,
            max_new_tokens: Some(max_tokens.max(1)),
            ignore_eos: request.ignore_eos == Some(true),
            stops: Stops::new(
                stops,
                request.include_stop_str_in_output == Some(true),
                MAX_STOP_STRINGS,
            )?,
            sampling: Sampling {
                temperature: request.temperature.unwrap_or(1.0),
                top_k: request.top_k.filter(|k| *k > 0).map(|k| k.try_into().unwrap_or(u32::MAX)),
                top_p: request.top_p.filter(|value| *value != 1.0),
                repetition_penalty: request.repetition_penalty.filter(|value| *value != 1.0),
                seed: request.seed.map_or_else(|| fastrand::u64(..), i64::cast_unsigned),
            },
            scoring: Scoring {
                output: if logprobs { Output::Raw } else { Output::None }.into(),
                prompt: logprobs && echo,
                alternatives: request.logprobs.unwrap_or(0),
            },
        };
        Ok(Self {
            running: generation.start(app).await?,
            id: format!("cmpl-{:032x}", fastrand::u128(..)),
            created: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            model,
            logprobs,
            echo: echo.then_some(prompt_text),
            prompt_only: max_tokens == 0,
            offset: 0,
        })
    }

    /// One choice with these pieces, after the prompt if that is due.
    fn chunk(&mut self, pieces: Vec<Piece>) -> Value {
        let (mut text, mut tokens) = (String::new(), Vec::new());
        if let Some(prompt_text) = self.echo.take() {
            tokens = self.running.prompt_tokens();
            text = prompt_text.unwrap_or_else(|| tokens.iter().map(|token| &*token.text).collect());
        }
        let finish = pieces.last().and_then(|piece| piece.finish);
        let finish_reason = finish.map(|finish| {
            if finish == Finish::Length || self.prompt_only { "length" } else { "stop" }
        });
        for piece in pieces.into_iter().filter(|_| !self.prompt_only) {
            text += &piece.text;
            tokens.push(piece.token);
        }
        let logprobs = self.logprobs.then(|| self.describe(&tokens));
        self.envelope(vec![json!({"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish_reason})], Value::Null)
    }

    fn describe(&mut self, tokens: &[Token]) -> Value {
        let floored = |logprob: f32| json!(logprob.max(LOWEST_LOGPROB));
        let top = |token: &Token| {
            // Where tokens read the same, the actual one wins, and then the likeliest.
            let others = token
                .alternatives
                .iter()
                .rev()
                .map(|(text, logprob)| (text.clone(), floored(*logprob)));
            Some(
                others
                    .chain([(token.text.clone(), floored(token.logprob?))])
                    .collect::<Map<_, _>>(),
            )
        };
        let advance = |token: &Token| {
            let start = self.offset;
            self.offset += token.text.chars().count();
            start
        };
        json!({
            "tokens": tokens.iter().map(|token| &token.text).collect::<Vec<_>>(),
            "token_logprobs": tokens.iter().map(|token| token.logprob.map(floored)).collect::<Vec<_>>(),
            "top_logprobs": tokens.iter().map(top).collect::<Vec<_>>(),
            "text_offset": tokens.iter().map(advance).collect::<Vec<_>>(),
        })
    }

    fn usage(&self) -> Value {
        let (prompt, output) =
            (self.running.prompt.len(), if self.prompt_only { 0 } else { self.running.generated });
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self.running.cached_tokens},
        })
    }

    fn envelope(&self, choices: Vec<Value>, usage: Value) -> Value {
        json!({"id": self.id, "object": "text_completion", "created": self.created, "model": self.model, "choices": choices, "usage": usage})
    }
}

fn prompt(value: Value) -> Result<Prompt> {
    match value {
        Value::String(text) => Ok(Prompt::Text(text)),
        // Many clients wrap a single prompt in a list.
        Value::Array(mut items) if items.len() == 1 && !items[0].is_number() => {
            prompt(items.remove(0))
        }
        other => serde_json::from_value(other).map(Prompt::Tokens).map_err(|_| {
            Kind::Invalid.error("`prompt` must be one string or one list of token ids")
        }),
    }
}
