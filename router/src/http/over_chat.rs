//! What the APIs that are a layer over chat share: OpenAI's Responses and Anthropic's Messages.
//!
//! Each rewrites its request into the fields of a chat completion, and returns the output as a list
//! of items: reasoning, text and tool calls.

use super::body::JsonBody;
use super::fields::DeclaredFields;
use super::openai::ChatFields;
use super::openai::options::{CommonGenerationFields, RouteParams};
use super::openai::response::ResponseOptions;
use super::response::{buffered_response, json_line, sse_response};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use lorabay_engine::{Delta, Engine, FinishReason, GenerateRequest, GenerationStream};
use lorabay_text::ToolCallDelta;
use lorabay_types::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use utoipa::ToSchema;

/// The fields of a chat completion whose results a list of items has no place for.
const CHAT_ONLY_FIELDS: [&str; 3] = ["n", "prompt_logprobs", "return_token_ids"];

/// Deserializes an API's own request, which may also have the fields of a chat completion.
pub fn deserialize<T: DeserializeOwned + ToSchema + 'static>(body: &JsonBody) -> Result<T> {
    body.refuse(&CHAT_ONLY_FIELDS)?;
    body.deserialize_with_parts(&[
        DeclaredFields::for_type::<ChatFields>(),
        DeclaredFields::for_type::<CommonGenerationFields>(),
    ])
}

/// Translates a body that has been rewritten into a chat completion's.
pub fn translate(
    engine: &Engine,
    body: JsonBody,
    max_tokens: Option<usize>,
) -> Result<(GenerateRequest, ResponseOptions)> {
    let common: CommonGenerationFields = body
        .deserialize_part()
        .map_err(|error| CommonGenerationFields::error_in(&body).unwrap_or(error))?;
    let prompts = vec![body.deserialize_part::<ChatFields>()?.prompt()?];
    let params = RouteParams { prompts, max_tokens, logprobs: None, returns_only_ids: false };
    common.translate(engine, body, params)
}

#[derive(PartialEq)]
pub enum ItemKind {
    Reasoning,
    Text,
    ToolCall { name: String },
}

/// Collects the items of one API's response, and queues the events that stream them.
pub trait OutputBuilder: Send + 'static {
    type Response: Serialize;

    /// Returns the event that ends a stream whose client has fallen too far behind.
    fn error_event(error: Error) -> Value;

    /// Queues the events that begin a stream.
    fn start(&mut self, generation: &GenerationStream);

    fn current_kind(&self) -> Option<&ItemKind>;

    /// Closes the current item, and opens an empty one.
    fn open_item(&mut self, kind: ItemKind);

    /// Adds to the current item's text, which for a tool call is the JSON of its arguments.
    fn append(&mut self, text: String);

    fn finish(&mut self, reason: FinishReason, generation: &GenerationStream);

    fn fail(&mut self, error: Error, generation: &GenerationStream);

    fn take_events(&mut self) -> Vec<Value>;

    fn into_response(self, generation: &GenerationStream) -> Self::Response;
}

/// Sends the generation's output, as a stream of events or as one response.
pub async fn send<B: OutputBuilder>(
    engine: &Engine,
    generation: GenerationStream,
    mut builder: B,
    is_stream: bool,
) -> Result<Response> {
    if !is_stream {
        let response = buffered_response(engine, generation, move |generation, outputs| {
            for delta in outputs.into_iter().flatten() {
                add_delta(&mut builder, delta, generation);
            }
            builder.into_response(generation)
        });
        return response.await;
    }
    let error_events = |error| vec![json_line(&B::error_event(error))];
    Ok(sse_response(engine, generation, error_events, |generation| {
        let events =
            stream::unfold((builder, generation), async |(mut builder, mut generation)| {
                let is_first = generation.num_generated_tokens() == 0;
                let next = generation.next().await?;
                // The number of cached tokens comes with the first token.
                if is_first {
                    builder.start(&generation);
                }
                match next {
                    Ok((_, delta)) => add_delta(&mut builder, delta, &generation),
                    Err(error) => builder.fail(error, &generation),
                }
                Some((builder.take_events(), (builder, generation)))
            });
        events.flat_map(stream::iter).map(|event| json_line(&event))
    }))
}

fn add_delta(builder: &mut impl OutputBuilder, delta: Delta, generation: &GenerationStream) {
    // One token may end a tool call, and go on with text.
    let mut tool_calls = delta.tool_calls.into_iter().peekable();
    if let Some(continued) = tool_calls.next_if(|call| call.name.is_none()) {
        builder.append(continued.arguments);
    }
    for (kind, text) in [(ItemKind::Reasoning, delta.reasoning), (ItemKind::Text, delta.text)] {
        if !text.is_empty() {
            if builder.current_kind() != Some(&kind) {
                builder.open_item(kind);
            }
            builder.append(text);
        }
    }
    for ToolCallDelta { name, arguments, .. } in tool_calls {
        if let Some(name) = name {
            builder.open_item(ItemKind::ToolCall { name });
        }
        if !arguments.is_empty() {
            builder.append(arguments);
        }
    }
    if let Some(reason) = delta.finish_reason {
        builder.finish(reason, generation);
    }
}
