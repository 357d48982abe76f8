//! LoRAX's `/generate` and `/generate_stream`.

use super::body::{Body, refuse_unimplemented};
use super::errors::NativeError;
use super::selection::{choose, refuse_misplaced};
use super::{digest_header, events};
use crate::App;
use crate::error::{Result, require};
use crate::generation::{Finish, Generation, Piece, Prompt, Running};
use crate::naming::{Recipe, Selector};
use crate::proto::{Sampling, Scoring, scoring::Output};
use crate::text::Stops;
use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;

const UNIMPLEMENTED: [(&str, f64); 10] = [
    ("best_of", 1.0),
    ("frequency_penalty", 0.0),
    ("grammar", 0.0),
    ("presence_penalty", 0.0),
    ("response_format", 0.0),
    ("return_full_text", 0.0),
    ("return_k_alternatives", 0.0),
    ("truncate", 0.0),
    ("typical_p", 1.0),
    ("watermark", 0.0),
];

#[derive(Deserialize)]
struct GenerateRequest {
    inputs: String,
    parameters: Option<Parameters>,
}

#[derive(Default, Deserialize)]
struct Parameters {
    adapter_id: Option<String>,
    adapter_source: Option<String>,
    merged_adapters: Option<Recipe>,
    api_token: Option<String>,
    max_new_tokens: Option<usize>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<u64>,
    stop: Option<Vec<String>>,
    ignore_eos_token: Option<bool>,
    details: Option<bool>,
    decoder_input_details: Option<bool>,
}

impl Parameters {
    fn sampling(&self) -> Sampling {
        let (temperature, top_p) = (
            self.temperature.filter(|value| *value != 0.0),
            self.top_p.filter(|value| *value != 1.0),
        );
        let samples = self.do_sample == Some(true)
            || temperature.is_some_and(|value| value != 1.0)
            || self.top_k.is_some()
            || top_p.is_some();
        Sampling {
            temperature: if samples { temperature.unwrap_or(1.0) } else { 0.0 },
            top_k: self.top_k,
            top_p,
            repetition_penalty: self.repetition_penalty.filter(|value| *value != 1.0),
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
        }
    }
}

struct Reply {
    running: Running,
    details: bool,
    prefill: bool,
    seed: Option<u64>,
}

async fn start(app: &App, body: Body, streaming: bool) -> Result<Reply> {
    let (json, advice) = (body.json()?, "`parameters.adapter_id` or `parameters.merged_adapters`");
    refuse_misplaced(json, &["adapter_id", "merged_adapters", "lora_adapters"], advice)?;
    refuse_misplaced(&json["parameters"], &["lora_adapters"], advice)?;
    refuse_unimplemented(&json["parameters"], &UNIMPLEMENTED)?;
    let GenerateRequest { inputs, parameters } = body.parse()?;
    let parameters = parameters.unwrap_or_default();
    let prefill = parameters.decoder_input_details == Some(true);
    let details = prefill || parameters.details == Some(true);
    require!(!inputs.is_empty(), "`inputs` cannot be empty");
    require!(parameters.max_new_tokens != Some(0), "`max_new_tokens` must be at least 1");
    require!(!(prefill && streaming), "`decoder_input_details` is not supported when streaming");

    let sampling = parameters.sampling();
    let output = if details || streaming { Output::Sampled } else { Output::None };
    let generation = Generation {
        selector: Selector {
            choice: choose(app, parameters.adapter_id, parameters.merged_adapters)?,
            source: parameters.adapter_source,
            token: parameters.api_token.or(body.hub_token),
        },
        prompt: Prompt::Text(inputs),
        max_new_tokens: parameters.max_new_tokens,
        ignore_eos: parameters.ignore_eos_token == Some(true),
        stops: Stops::new(
            parameters.stop.unwrap_or_default(),
            true,
            app.config.max_stop_sequences,
        )?,
        sampling,
        scoring: Scoring { output: output.into(), prompt: prefill, alternatives: 0 },
    };
    let seed = (sampling.temperature != 0.0).then_some(sampling.seed);
    Ok(Reply { running: generation.start(app).await?, details, prefill, seed })
}

pub async fn generate(
    State(app): State<Arc<App>>,
    body: Body,
) -> std::result::Result<Response, NativeError> {
    let mut reply = start(&app, body, false).await?;
    let pieces = reply.running.collect().await?;
    let mut response =
        json!({"generated_text": pieces.iter().map(|piece| &*piece.text).collect::<String>()});
    if let Some(mut details) = reply.details(pieces.last().and_then(|piece| piece.finish)) {
        let prefill = if reply.prefill { reply.running.prompt_tokens() } else { Vec::new() };
        details["prefill"] = prefill
            .iter()
            .map(|token| json!({"id": token.id, "text": token.text, "logprob": token.logprob}))
            .collect();
        details["tokens"] = pieces.iter().map(token).collect();
        details["skipped_tokens"] = json!(0);
        response["details"] = details;
    }
    Ok(digest_header(&reply.running)(Json(response).into_response()))
}

pub async fn generate_stream(
    State(app): State<Arc<App>>,
    body: Body,
) -> std::result::Result<Response, NativeError> {
    let reply = start(&app, body, true).await?;
    let mark = digest_header(&reply.running);
    let lines = futures_util::stream::unfold(
        (reply, String::new()),
        async |(mut reply, mut text)| {
            let event = match reply.running.next().await? {
                Ok(piece) => {
                    text += &piece.text;
                    json!({"token": token(&piece), "generated_text": piece.finish.map(|_| &text), "details": reply.details(piece.finish)})
                }
                Err(error) => NativeError::from(error).1,
            };
            Some((event.to_string(), (reply, text)))
        },
    );
    Ok(mark(events(lines)))
}

impl Reply {
    fn details(&self, finish: Option<Finish>) -> Option<Value> {
        let reason = match finish.filter(|_| self.details)? {
            Finish::Eos if !self.running.is_at_limit() => "eos_token",
            Finish::Stop if !self.running.is_at_limit() => "stop_sequence",
            _ => "length",
        };
        Some(json!({
            "finish_reason": reason,
            "prompt_tokens": self.running.prompt.len(),
            "generated_tokens": self.running.generated,
            "seed": self.seed,
        }))
    }
}

fn token(Piece { token, text, .. }: &Piece) -> Value {
    let text = if token.special { &token.text } else { text };
    json!({"id": token.id, "text": text, "logprob": token.logprob, "special": token.special, "skipped": false})
}
