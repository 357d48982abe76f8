//! Builds what the responses of all APIs share: LoRAX's headers, JSON bodies and server-sent
//! events.

use super::read_ahead::read_ahead;
use axum::body::Bytes;
use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use lorabay_engine::{Delta, Engine, GenerationStream, MemoryReservation, ServedAdapter};
use lorabay_types::{Error, ErrorKind, Result};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde::Serialize;
use std::convert::Infallible;
use std::time::Duration;
use utoipa::ToSchema;

/// Clients and proxies refuse a response with a much longer header.
const MAX_HEADER_BYTES: usize = 2048;

/// Identifies the version of an uploaded adapter that served the request. These fields are absent
/// for other adapters.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = Provenance)]
pub struct AdapterVersionFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    adapter_version: Option<u32>,
    /// For a merge, the version of each member, or null for a member that was not uploaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    adapter_versions: Option<Vec<Option<u32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    adapter_digest: Option<String>,
}

impl AdapterVersionFields {
    pub fn new(adapter: Option<&ServedAdapter>) -> Self {
        let has_uploads = |adapter: &&ServedAdapter| adapter.versions.iter().any(Option::is_some);
        let Some(adapter) = adapter.filter(has_uploads) else { return Self::default() };
        Self {
            adapter_version: adapter.version(),
            adapter_versions: adapter.is_merge().then(|| adapter.versions.clone()),
            adapter_digest: Some(adapter.digest.to_string()),
        }
    }
}

pub fn random_id(prefix: &str) -> String {
    format!("{prefix}_{:024x}", fastrand::u128(..) >> 32)
}

/// Waits for all sequences, and responds with the JSON that `build` makes of them. That runs on a
/// blocking thread, as a batch with logprobs takes long.
pub async fn buffered_response<T: Serialize>(
    engine: &Engine,
    mut generation: GenerationStream,
    build: impl FnOnce(&GenerationStream, Vec<Vec<Delta>>) -> T + Send + 'static,
) -> Result<Response> {
    let outputs = generation.collect().await?;
    let mut headers = generation_headers(engine, &generation);
    headers.extend(
        usage_headers(&generation)
            .map(|(name, value)| (HeaderName::from_static(name), value.into())),
    );
    let requester = generation.requester;
    let memory = engine.reserve_memory(requester);
    let work = generation.response_work();
    work.run(requester, move || {
        let response = build(&generation, outputs);
        // Releasing the generation's memory makes room for the JSON.
        drop(generation);
        Ok((headers, json_response(&response, memory)?).into_response())
    })
    .await
}

/// Serializes a response, whose bytes count against `memory` until the client has read them.
pub fn json_response(response: &impl Serialize, mut memory: MemoryReservation) -> Result<Response> {
    struct ReservedBytes {
        bytes: Vec<u8>,
        _memory: MemoryReservation,
    }
    impl AsRef<[u8]> for ReservedBytes {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    let bytes = serde_json::to_vec(response).map_err(|error| ErrorKind::Internal.error(error))?;
    memory.shrink_to(bytes.len());
    memory.grow(bytes.len() - memory.bytes())?;
    let body = Bytes::from_owner(ReservedBytes { bytes, _memory: memory });
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// Responds with server-sent events, each of which has one line of data. `error_events` end the
/// stream if the client falls too far behind.
pub fn sse_response<S: Stream<Item = String> + Send + 'static>(
    engine: &Engine,
    generation: GenerationStream,
    error_events: fn(Error) -> Vec<String>,
    lines: impl FnOnce(GenerationStream) -> S,
) -> Response {
    let headers = generation_headers(engine, &generation);
    let limit = engine.config().limits.max_unread_size;
    let memory = engine.reserve_memory(generation.requester);
    let lines = read_ahead(lines(generation), String::len, limit, memory, error_events);
    let events = lines.map(|line| Ok::<_, Infallible>(event(&line)));
    let events = Sse::new(events).keep_alive(KeepAlive::default());
    (headers, [("x-accel-buffering", "no")], events).into_response()
}

/// Builds an event. If its JSON begins with a `type` field, that is also the event's name.
fn event(line: &str) -> Event {
    let name = line.strip_prefix(r#"{"type":""#).and_then(|rest| rest.split('"').next());
    name.map_or_else(Event::default, |name| Event::default().event(name)).data(line)
}

/// Serializes an event on one line. It escapes Unicode's line breaks, at which some clients, such
/// as httpx, also end a line.
pub fn json_line(event: &impl Serialize) -> String {
    let json = serde_json::to_string(event).expect("responses have only string keys");
    json.replace('\u{85}', r"\u0085").replace('\u{2028}', r"\u2028").replace('\u{2029}', r"\u2029")
}

fn generation_headers(engine: &Engine, generation: &GenerationStream) -> HeaderMap {
    let texts = generation.first_sequences().filter_map(|sequence| sequence.prompt.text.as_ref());
    let characters: usize = texts.map(|text| text.chars().count()).sum();
    let mut headers = model_headers(engine, generation.adapter.as_ref());
    headers.insert("x-compute-characters", characters.into());
    headers
}

/// Returns the headers that identify the model and the adapter behind a response.
pub fn model_headers(engine: &Engine, adapter: Option<&ServedAdapter>) -> HeaderMap {
    let mut values = vec![
        ("x-compute-type", format!("{}+optimized", engine.info().shard.device)),
        ("x-model-id", engine.config().model_id.clone()),
        ("x-model-digest", engine.info().shard.model_digest.clone()),
    ];
    if let Some(adapter) = adapter {
        values.extend([
            ("x-adapter-id", adapter.members.join(",")),
            ("x-adapter-source", adapter.source.clone()),
            ("x-adapter-digest", adapter.digest.to_string()),
            ("x-adapter-tokenizer-digest", adapter.tokenizer_digest.to_string()),
        ]);
        values.extend(adapter.joined_versions().map(|versions| ("x-adapter-version", versions)));
    }
    let header = |(name, value): (&'static str, String)| {
        let mut ascii = utf8_percent_encode(&value, CONTROLS).to_string();
        ascii.truncate(MAX_HEADER_BYTES);
        Some((HeaderName::from_static(name), HeaderValue::from_str(ascii.trim()).ok()?))
    };
    values.into_iter().filter_map(header).collect()
}

/// Returns LoRAX's headers with token counts, and with durations in whole milliseconds.
fn usage_headers(generation: &GenerationStream) -> [(&'static str, u64); 12] {
    let sequences = &generation.sequences;
    let prompt_tokens = generation.num_prompt_tokens() as u64;
    let generated_tokens = generation.num_generated_tokens() as u64;
    let draft_tokens = sequences.iter().map(|sequence| sequence.num_accepted_draft_tokens as u64);
    let lengths = sequences.iter().map(|sequence| sequence.num_generated_tokens as u64);
    let longest = lengths.max().unwrap_or(1);

    let millis = |duration: Duration| duration.as_millis() as u64;
    let timings = generation.timings;
    let decode = generation.first_token_at.elapsed();
    let total = millis(timings.time_to_first_token() + decode);
    let inference = millis(timings.prefill + decode);
    [
        ("x-prompt-tokens", prompt_tokens),
        ("x-generated-tokens", generated_tokens),
        ("x-skipped-tokens", draft_tokens.sum()),
        ("x-total-tokens", prompt_tokens + generated_tokens),
        ("x-total-time", total),
        ("x-compute-time", total),
        ("x-validation-time", millis(timings.preparation)),
        ("x-queue-time", millis(timings.adapter_wait + timings.queue_wait)),
        ("x-inference-time", inference),
        ("x-time-per-token", inference / longest),
        ("x-time-to-first-token", millis(timings.prefill)),
        ("x-time-per-output-token", millis(decode) / (longest - 1).max(1)),
    ]
}
