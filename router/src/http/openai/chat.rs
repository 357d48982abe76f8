//! `/v1/chat/completions`.

use super::logprobs::{ChatLogprobs, show_as_id};
use super::messages::ChatFields;
use super::options::{CommonGenerationFields, RouteParams};
use super::response::{ChoiceBuilder, ChoiceExtras, CompletionResponse, ResponseOptions};
use crate::http::body::{JsonBody, RawBody};
use crate::http::errors::OpenAiError;
use crate::http::response::random_id;
use axum::extract::State;
use axum::response::Response;
use lorabay_engine::{Delta, Engine, FinishReason, GenerateRequest, Sequence};
use lorabay_text::ToolCallDelta;
use lorabay_types::{Result, require};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}))]
struct ChatRequest {
    #[serde(flatten)]
    chat: ChatFields,
    /// By default, as many as fit in the context.
    max_completion_tokens: Option<usize>,
    /// The earlier name of `max_completion_tokens`.
    max_tokens: Option<usize>,
    logprobs: Option<bool>,
    /// The number of top logprobs to return for each token.
    top_logprobs: Option<u32>,
    /// Whether the response includes the model's reasoning. True by default.
    include_reasoning: Option<bool>,
    /// Text that the output is expected to repeat in large part. It speeds up generation by
    /// supplying draft tokens.
    prediction: Option<Prediction>,
    #[serde(flatten)]
    common: CommonGenerationFields,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Prediction {
    Content { content: PredictedContent },
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "`prediction.content` must be a string or a list of text parts")]
enum PredictedContent {
    Text(String),
    Parts(Vec<PredictedPart>),
}

#[derive(Deserialize, ToSchema)]
struct PredictedPart {
    text: String,
}

impl Prediction {
    fn text(self) -> String {
        let Self::Content { content } = self;
        match content {
            PredictedContent::Text(text) => text,
            PredictedContent::Parts(parts) => parts.into_iter().map(|part| part.text).collect(),
        }
    }
}

#[derive(Serialize, ToSchema)]
struct ChatChoice {
    index: usize,
    /// Set in a response that is not streamed.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<AssistantMessage>,
    /// Set in a streamed chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<AssistantMessage>,
    logprobs: Option<ChatLogprobs>,
    /// `stop`, `length` or `tool_calls`.
    finish_reason: Option<&'static str>,
    #[serde(flatten)]
    extras: ChoiceExtras,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Answer)]
struct AssistantMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    /// The model's reasoning, without its tags.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<ToolCall>,
}

/// In a stream, only the first delta of a tool call has its `id`, `type` and name.
#[derive(Serialize, ToSchema)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: FunctionCall,
}

#[derive(Serialize, ToSchema)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// JSON text.
    arguments: String,
}

/// Generates the next message of a conversation. It uses the adapter's chat template if there is
/// one, and otherwise the model's.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest,
    responses(
        (status = 200, content((CompletionResponse<ChatChoice> = "application/json"), (CompletionResponse<ChatChoice> = "text/event-stream"))),
        (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn chat(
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
) -> Result<(GenerateRequest, ResponseOptions, ChatChoices)> {
    let request: ChatRequest = body.deserialize().map_err(|error| {
        CommonGenerationFields::error_in(&body)
            .or_else(|| body.error_in::<ChatFields>())
            .unwrap_or(error)
    })?;
    let max_tokens = request.max_completion_tokens.or(request.max_tokens);
    require!(max_tokens != Some(0), "`max_completion_tokens` and `max_tokens` must be at least 1");
    let has_logprobs = request.logprobs == Some(true);
    let num_top_logprobs = request.top_logprobs.unwrap_or(0);
    require!(has_logprobs || num_top_logprobs == 0, "`top_logprobs` needs `logprobs: true`");

    let shows_reasoning = request.include_reasoning != Some(false);
    require!(
        shows_reasoning || engine.config().chat.separates_reasoning(),
        "`include_reasoning: false` is not supported under --reasoning-parser none"
    );

    let logprobs = has_logprobs.then_some(num_top_logprobs);
    let has_named_tool_choice = request.chat.has_named_tool_choice();
    let params = RouteParams {
        prompts: vec![request.chat.prompt()?],
        max_tokens,
        logprobs,
        returns_only_ids: false,
    };
    let (mut generate_request, mut options) = request.common.translate(engine, body, params)?;
    options.has_prediction = request.prediction.is_some();
    generate_request.prediction = request.prediction.map(Prediction::text).unwrap_or_default();
    let choices = ChatChoices {
        logprobs,
        tokens_as_ids: options.tokens_as_ids,
        has_named_tool_choice,
        shows_reasoning,
        is_stream: options.is_stream,
    };
    Ok((generate_request, options, choices))
}

struct ChatChoices {
    logprobs: Option<u32>,
    tokens_as_ids: bool,
    has_named_tool_choice: bool,
    shows_reasoning: bool,
    is_stream: bool,
}

impl ChoiceBuilder for ChatChoices {
    type Choice = ChatChoice;
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const IS_CHAT: bool = true;

    fn choice(
        &mut self,
        index: usize,
        sequence: &Sequence,
        deltas: Vec<Delta>,
        extras: ChoiceExtras,
    ) -> ChatChoice {
        let parser = &sequence.parser;
        let is_first_chunk = sequence.num_generated_tokens == deltas.len();
        let finish_reason =
            deltas.last().and_then(|delta| delta.finish_reason).map(|finish| match finish {
                FinishReason::Length => "length",
                // As at OpenAI, a tool call that `tool_choice` forced by name ends with `stop`.
                FinishReason::Eos if parser.has_tool_calls() && !self.has_named_tool_choice => {
                    "tool_calls"
                }
                _ => "stop",
            });
        let mut reasoning = String::new();
        let mut text = String::new();
        let mut tool_calls = Vec::new();
        let mut tokens = Vec::new();
        for delta in deltas {
            reasoning += &delta.reasoning;
            text += &delta.text;
            tool_calls.extend(delta.tool_calls);
            tokens.push(delta.token);
        }
        if self.tokens_as_ids {
            tokens.iter_mut().for_each(show_as_id);
        }
        let logprobs = self.logprobs.map(|count| ChatLogprobs::new(tokens, count));
        let has_content =
            !text.is_empty() || !(parser.has_tool_calls() || parser.is_in_reasoning());
        let output = AssistantMessage {
            role: is_first_chunk.then_some("assistant"),
            content: has_content.then_some(text),
            reasoning: (self.shows_reasoning && !reasoning.is_empty()).then_some(reasoning),
            tool_calls: self.merge_tool_calls(tool_calls),
        };
        let (message, delta) =
            if self.is_stream { (None, Some(output)) } else { (Some(output), None) };
        ChatChoice { index, message, delta, logprobs, finish_reason, extras }
    }
}

impl ChatChoices {
    /// Joins consecutive deltas of one tool call.
    fn merge_tool_calls(&self, deltas: Vec<ToolCallDelta>) -> Vec<ToolCall> {
        let mut calls: Vec<ToolCall> = Vec::new();
        for ToolCallDelta { index, name, arguments } in deltas {
            match calls.last_mut().filter(|_| name.is_none()) {
                Some(call) => call.function.arguments += &arguments,
                None => calls.push(ToolCall {
                    index: self.is_stream.then_some(index),
                    id: name.is_some().then(|| random_id("call")),
                    r#type: name.is_some().then_some("function"),
                    function: FunctionCall { name, arguments },
                }),
            }
        }
        calls
    }
}
