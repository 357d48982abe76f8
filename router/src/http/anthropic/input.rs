//! Translates a Messages request into the equivalent chat completion.

use super::content::{InputMessage, SystemBlock, TextOrBlocks, chat_messages};
use super::output::MessageOptions;
use crate::http::body::JsonBody;
use crate::http::over_chat;
use lorabay_engine::{Engine, GenerateRequest};
use lorabay_types::{Result, require};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

/// Anthropic's default for `output_config.effort`.
const DEFAULT_EFFORT: &str = "high";

/// It also takes the adapter and the sampling fields of `/v1/chat/completions`, such as `model`,
/// `stream`, `temperature`, `top_k` and `top_p`.
#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}))]
pub struct MessagesRequest {
    /// If the last message is the assistant's, the response continues it.
    messages: Vec<InputMessage>,
    system: Option<TextOrBlocks<SystemBlock>>,
    /// The response also ends when the context is full.
    max_tokens: Option<usize>,
    stop_sequences: Option<Vec<String>>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    /// By default, the chat template decides whether the model reasons.
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The earlier name of `output_config.format`.
    output_format: Option<OutputFormat>,
    metadata: Option<Metadata>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicTool)]
struct Tool {
    r#type: Option<ToolType>,
    name: String,
    description: Option<String>,
    /// A JSON schema of type object.
    input_schema: Value,
    /// Refuses a schema that cannot be enforced in full.
    strict: Option<bool>,
}

/// Anthropic's built-in tools have other types.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = AnthropicToolType)]
enum ToolType {
    Custom,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicToolChoice)]
struct ToolChoice {
    r#type: ToolChoiceType,
    /// The tool to call, if the type is `tool`.
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = AnthropicToolChoiceType)]
enum ToolChoiceType {
    Auto,
    Any,
    Tool,
    None,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicThinking)]
struct Thinking {
    r#type: ThinkingType,
    /// A response whose reasoning goes on for longer ends with the stop reason `max_tokens`.
    budget_tokens: Option<usize>,
    display: Option<ThinkingDisplay>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = AnthropicThinkingType)]
enum ThinkingType {
    Enabled,
    Adaptive,
    Disabled,
}

/// `summarized` returns the reasoning in full, and `omitted` only encoded in its signature.
#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = AnthropicThinkingDisplay)]
enum ThinkingDisplay {
    Summarized,
    Omitted,
}

#[derive(Default, Deserialize, ToSchema)]
#[schema(as = AnthropicOutputConfig)]
struct OutputConfig {
    /// As a chat's `reasoning_effort`. It is `high` by default if `thinking` is switched on.
    effort: Option<String>,
    format: Option<OutputFormat>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AnthropicOutputFormat)]
enum OutputFormat {
    JsonSchema { schema: Value },
}

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicMetadata)]
struct Metadata {
    /// While a name's traffic is split, requests with the same `user_id` get the same version.
    user_id: Option<String>,
}

/// A field of a chat completion, and the field of this API from which its value comes.
struct ChatField {
    name: &'static str,
    source: &'static str,
    value: Option<Value>,
}

pub fn translate(engine: &Engine, mut body: JsonBody) -> Result<(GenerateRequest, MessageOptions)> {
    // A chat's `reasoning.effort` would override `thinking`.
    body.refuse(&["reasoning"])?;
    let request: MessagesRequest = over_chat::deserialize(&body)?;
    let max_tokens = request.max_tokens;
    require!(max_tokens != Some(0), "`max_tokens` must be at least 1");
    let thinking = request.thinking.as_ref();
    let budget_tokens = thinking.and_then(|thinking| thinking.budget_tokens);
    let omits_thinking =
        thinking.is_some_and(|thinking| thinking.display == Some(ThinkingDisplay::Omitted));
    require!(
        engine.config().chat.separates_reasoning() || (!omits_thinking && budget_tokens.is_none()),
        "under --reasoning-parser none, `thinking` can neither be omitted nor have `budget_tokens`"
    );

    for ChatField { name, source, value } in request.into_chat()? {
        let Some(value) = value else { continue };
        require!(
            name == source || body.json[name].is_null(),
            "`{name}` cannot be given here, as it follows from `{source}`"
        );
        body.json[name] = value;
    }
    let (mut generate_request, chat_options) = over_chat::translate(engine, body, max_tokens)?;
    // Clients take `max_tokens` from what they know of Claude, and not from this model's context.
    generate_request.clamp_max_new_tokens = true;
    generate_request.stopping.max_reasoning_tokens = budget_tokens;
    let options = MessageOptions {
        request_id: chat_options.request_id,
        model: chat_options.model,
        is_stream: chat_options.is_stream,
        omits_thinking,
        max_tokens,
        context_length: engine.info().shard.max_total_tokens as usize,
    };
    Ok((generate_request, options))
}

impl MessagesRequest {
    fn into_chat(self) -> Result<Vec<ChatField>> {
        let messages = chat_messages(self.system, self.messages)?;
        let prefill = messages.last().filter(|message| message["role"] == "assistant");
        require!(
            prefill.is_none_or(|message| message["tool_calls"].is_null()),
            "the last of `messages` has a `tool_use` block, so its `tool_result` must follow"
        );
        let continues = prefill.map(|_| true.into());

        let tools = self.tools.map(|tools| tools.into_iter().map(Tool::into_chat).collect());
        let choice = self.tool_choice;
        let is_serial = choice.as_ref().and_then(|choice| choice.disable_parallel_tool_use);
        let is_parallel = is_serial.map(|is_serial| (!is_serial).into());

        let OutputConfig { effort, format } = self.output_config.unwrap_or_default();
        require!(
            format.is_none() || self.output_format.is_none(),
            "give `output_config.format` or `output_format`, not both"
        );
        let response_format = format.or(self.output_format).map(OutputFormat::into_chat);
        let (effort_source, effort) = match self.thinking.map(|thinking| thinking.r#type) {
            None => ("output_config.effort", effort),
            Some(ThinkingType::Disabled) => ("thinking", Some("none".into())),
            Some(_) => ("thinking", effort.or(Some(DEFAULT_EFFORT.into()))),
        };
        let user = self.metadata.and_then(|metadata| metadata.user_id);

        let field = |name, source, value| ChatField { name, source, value };
        Ok(vec![
            field("messages", "messages", Some(messages.into())),
            field("continue_final_message", "messages", continues),
            field("tools", "tools", tools),
            field("tool_choice", "tool_choice", choice.map(ToolChoice::into_chat).transpose()?),
            field("parallel_tool_calls", "tool_choice.disable_parallel_tool_use", is_parallel),
            field("response_format", "output_config.format", response_format),
            field("reasoning_effort", effort_source, effort.map(Value::from)),
            field("stop", "stop_sequences", self.stop_sequences.map(Value::from)),
            field("user", "metadata.user_id", user.map(Value::from)),
        ])
    }
}

impl Tool {
    /// Templates print a tool as it is, so it gets no keys that a chat's tool would not have.
    fn into_chat(self) -> Value {
        let Self { r#type: None | Some(ToolType::Custom), name, description, input_schema, strict } =
            self;
        let mut function = json!({"name": name});
        if let Some(description) = description {
            function["description"] = description.into();
        }
        function["parameters"] = input_schema;
        if let Some(strict) = strict {
            function["strict"] = strict.into();
        }
        json!({"type": "function", "function": function})
    }
}

impl ToolChoice {
    fn into_chat(self) -> Result<Value> {
        require!(
            self.name.is_some() == matches!(self.r#type, ToolChoiceType::Tool),
            "`tool_choice` needs a `name` if its type is \"tool\", and takes none otherwise"
        );
        Ok(match self.r#type {
            ToolChoiceType::Auto => "auto".into(),
            ToolChoiceType::Any => "required".into(),
            ToolChoiceType::None => "none".into(),
            ToolChoiceType::Tool => json!({"type": "function", "function": {"name": self.name}}),
        })
    }
}

impl OutputFormat {
    fn into_chat(self) -> Value {
        let Self::JsonSchema { schema } = self;
        json!({"type": "json_schema", "json_schema": {"schema": schema}})
    }
}
