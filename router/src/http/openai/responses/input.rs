//! Translates a Responses request into the fields of the equivalent chat completion.

use crate::http::body::{JsonBody, deserialize_item};
use crate::http::over_chat;
use lorabay_types::{ErrorKind, Result, require};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

const STATEFUL_FIELDS: [&str; 5] =
    ["background", "conversation", "previous_response_id", "prompt", "store"];

/// It also takes `reasoning`, the adapter and the sampling fields of `/v1/chat/completions`.
#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"input": "Hello", "max_output_tokens": 16}))]
pub struct ResponsesRequest {
    /// A user's text, or a list of messages, reasoning items, function calls and their outputs.
    #[schema(value_type = ResponsesInput)]
    input: OneOrMany<Map<String, Value>>,
    /// A system message before the input.
    instructions: Option<String>,
    /// By default, as many as fit in the context.
    pub max_output_tokens: Option<usize>,
    #[schema(value_type = Option<Vec<FunctionTool>>)]
    tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
    text: Option<Text>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of objects")]
enum OneOrMany<T> {
    Text(String),
    Many(Vec<T>),
}

#[derive(Deserialize, ToSchema)]
struct Text {
    /// Of type `text`, `json_object` or `json_schema`.
    format: Option<Value>,
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the schema")]
enum ResponsesInput {
    Text(String),
    Items(Vec<Item>),
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the schema")]
enum ItemContent {
    Text(String),
    Parts(Vec<ItemPart>),
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the schema")]
struct ItemPart {
    /// `input_text`, `output_text`, `refusal` or `input_image`.
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<String>,
    /// An image's detail, as in a chat completion.
    detail: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the schema")]
struct FunctionTool {
    /// `function`.
    r#type: String,
    name: String,
    description: Option<String>,
    /// A JSON schema of type object.
    parameters: Option<Value>,
    /// Refuses a schema that cannot be enforced in full.
    strict: Option<bool>,
}

/// A message may leave out its `type`.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message {
        role: String,
        #[schema(value_type = ItemContent)]
        content: OneOrMany<Value>,
    },
    Reasoning {
        content: Option<Vec<ReasoningText>>,
    },
    FunctionCall {
        call_id: String,
        name: String,
        arguments: String,
    },
    FunctionCallOutput {
        call_id: String,
        #[schema(value_type = ItemContent)]
        output: OneOrMany<Value>,
    },
}

#[derive(Deserialize, ToSchema)]
#[schema(as = Thought)]
struct ReasoningText {
    text: String,
}

impl ResponsesRequest {
    pub fn parse(body: &JsonBody) -> Result<Self> {
        body.refuse(&STATEFUL_FIELDS).map_err(|error| {
            error.with_message(format!(
                "{error}, as nothing is stored; send the whole conversation as `input`"
            ))
        })?;
        body.refuse(&["messages"])?;
        let json = &body.json;
        let mut included = json["include"].as_array().into_iter().flatten();
        require!(
            included.all(|name| name != "message.output_text.logprobs"),
            "`include` cannot have log-probabilities; use /v1/chat/completions"
        );
        require!(
            json["text"]["format"].is_null() || json["response_format"].is_null(),
            "give `text.format` or `response_format`, not both"
        );
        over_chat::deserialize(body)
    }

    pub fn into_chat(self) -> Result<impl Iterator<Item = (&'static str, Value)>> {
        let system = self.instructions.map(|text| json!({"role": "system", "content": text}));
        let mut messages = Vec::from_iter(system);
        match self.input {
            OneOrMany::Text(text) => messages.push(json!({"role": "user", "content": text})),
            OneOrMany::Many(items) => {
                for (index, mut item) in items.into_iter().enumerate() {
                    item.entry("type").or_insert("message".into());
                    append_item(deserialize_item(item, "input", index)?, &mut messages);
                }
            }
        }
        let tools = self.tools.into_iter().flatten().map(convert_tool).collect::<Result<_>>()?;
        let format = self.text.and_then(|text| text.format);
        let fields = [
            ("messages", Value::Array(messages)),
            ("tools", tools),
            ("tool_choice", self.tool_choice.map(convert_tool_choice).transpose()?.into()),
            ("response_format", format.map(nest_under_type).into()),
        ];
        Ok(fields.into_iter().filter(|(_, value)| !value.is_null()))
    }
}

fn append_item(item: Item, messages: &mut Vec<Value>) {
    match item {
        Item::Message { role, content } if role == "assistant" => {
            assistant_message(messages, &["content"])["content"] = convert_content(content);
        }
        Item::Message { role, content } => {
            messages.push(json!({"role": role, "content": convert_content(content)}));
        }
        Item::Reasoning { content } => {
            let text: String = content.into_iter().flatten().map(|part| part.text).collect();
            if !text.is_empty() {
                assistant_message(messages, &["reasoning", "content", "tool_calls"])["reasoning"] =
                    text.into();
            }
        }
        Item::FunctionCall { call_id, name, arguments } => {
            let function = json!({"name": name, "arguments": arguments});
            let call = json!({"id": call_id, "type": "function", "function": function});
            match &mut assistant_message(messages, &[])["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                calls => *calls = json!([call]),
            }
        }
        Item::FunctionCallOutput { call_id, output } => {
            messages
                .push(json!({"role": "tool", "tool_call_id": call_id, "content": convert_content(output)}));
        }
    }
}

/// Returns the assistant message that an item belongs to, as the items of one turn form one
/// message. That is the last message, unless it already has one of `later_keys`.
fn assistant_message<'a>(messages: &'a mut Vec<Value>, later_keys: &[&str]) -> &'a mut Value {
    let is_open = |last: &Value| {
        last["role"] == "assistant" && later_keys.iter().all(|key| last[key].is_null())
    };
    if !messages.last().is_some_and(is_open) {
        messages.push(json!({"role": "assistant"}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

/// Converts content parts to chat's format. Chat itself refuses the other types, and names them.
fn convert_content(content: OneOrMany<Value>) -> Value {
    let part = |part: Value| match part["type"].as_str() {
        Some("input_text" | "output_text") => json!({"type": "text", "text": part["text"]}),
        Some("input_image") => {
            let image = json!({"url": part["image_url"], "detail": part["detail"]});
            json!({"type": "image_url", "image_url": part["image_url"].as_str().map(|_| image)})
        }
        _ => part,
    };
    match content {
        OneOrMany::Text(text) => text.into(),
        OneOrMany::Many(parts) => parts.into_iter().map(part).collect(),
    }
}

fn convert_tool(tool: Value) -> Result<Value> {
    let kind = &tool["type"];
    require!(kind == "function", "only tools of type \"function\" are supported, and not {kind}");
    Ok(nest_under_type(tool))
}

fn convert_tool_choice(mut choice: Value) -> Result<Value> {
    if choice["type"] != "allowed_tools" {
        return if choice.is_object() { convert_tool(choice) } else { Ok(choice) };
    }
    let not_a_list = || ErrorKind::InvalidRequest.error("`tool_choice.tools` must be a list");
    let tools = choice["tools"].as_array().ok_or_else(not_a_list)?.iter().cloned();
    choice["tools"] = tools.map(convert_tool).collect::<Result<_>>()?;
    Ok(nest_under_type(choice))
}

/// Converts an object to chat's format: where this API has `{"type": T, …}`, chat has `{"type": T,
/// T: {…}}`.
fn nest_under_type(flat: Value) -> Value {
    let (Some(kind), Some(fields)) = (flat["type"].as_str(), flat.as_object()) else { return flat };
    let inner = fields.iter().filter(|(key, value)| *key != "type" && !value.is_null());
    let inner: Map<_, _> = inner.map(|(key, value)| (key.clone(), value.clone())).collect();
    json!({"type": kind, kind: inner})
}
