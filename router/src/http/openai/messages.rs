//! Translates a chat's messages into the conversation that its template gets.

use super::tools::{Tool, ToolChoice, tool_config};
use crate::http::body::deserialize_item;
use lorabay_engine::Prompt;
use lorabay_text::{
    ChatImage, ChatMessage, Conversation, IMAGE_PLACEHOLDER, REASONING_KEYS, parse_json,
};
use lorabay_types::{ErrorKind, Result, require};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::sync::Arc;
use utoipa::ToSchema;

/// serde_json reads 128 levels of nesting, which a tool call's arguments share with their message.
const MAX_ARGUMENT_DEPTH: usize = 100;

/// Messages and tools stay JSON, because a template may read any key and print them in their order.
#[derive(Deserialize, ToSchema)]
#[schema(as = Chat)]
pub struct ChatFields {
    #[schema(value_type = Vec<Message>)]
    messages: Vec<Map<String, Value>>,
    #[schema(value_type = Option<Vec<Tool>>)]
    tools: Option<Vec<Value>>,
    /// `auto` by default.
    tool_choice: Option<ToolChoice>,
    parallel_tool_calls: Option<bool>,
    /// True by default, unless the last message is continued.
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    documents: Option<Vec<Value>>,
    /// Passed to the chat template. `none` also sets `enable_thinking` to false, and any other
    /// value sets it to true.
    reasoning_effort: Option<String>,
    /// `reasoning.effort` is an alias of `reasoning_effort`.
    reasoning: Option<Reasoning>,
    /// Only -1 is accepted if the model may reason.
    thinking_token_budget: Option<i64>,
    /// More variables for the template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Settings for the image processor, such as `max_pixels` or `size`. They may not make images
    /// larger than the server's own settings allow.
    #[schema(value_type = Option<Object>)]
    mm_processor_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
struct Reasoning {
    effort: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct Message {
    role: String,
    content: Option<Content>,
    /// Used if `content` is missing.
    refusal: Option<String>,
    /// The reasoning of an earlier assistant message.
    reasoning: Option<String>,
    /// The older name of `reasoning`.
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<MessageToolCall>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of content parts")]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
struct ContentPart {
    /// `text`, `refusal` or `image_url`.
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<ImageUrl>,
}

/// A data URL, or an address on a host of `--allowed-media-domains`.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum ImageUrl {
    Object {
        url: String,
        /// `low` shrinks the image to about 512 by 512 pixels. `auto`, `high` and `original` leave
        /// its size to the image processor.
        detail: Option<String>,
    },
    Text(String),
}

#[derive(Deserialize, ToSchema)]
#[schema(as = EarlierCall)]
struct MessageToolCall {
    function: MessageFunction,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = EarlierFunction)]
struct MessageFunction {
    name: String,
    /// An object, or its JSON text.
    arguments: Option<Value>,
}

impl ImageUrl {
    fn into_image(self) -> Result<ChatImage> {
        let (url, detail) = match self {
            Self::Object { url, detail } => (url, detail),
            Self::Text(url) => (url, None),
        };
        let detail = detail.as_deref().unwrap_or("auto");
        require!(
            matches!(detail, "auto" | "low" | "high" | "original"),
            r#"an image's `detail` must be "auto", "low", "high" or "original""#
        );
        Ok(ChatImage { url, is_low_detail: detail == "low" })
    }
}

impl Content {
    /// Joins the parts into one text. Each image is added to `images`, and leaves an
    /// [`IMAGE_PLACEHOLDER`] in the text.
    fn text(self, images: &mut Vec<ChatImage>) -> Result<String> {
        let parts = match self {
            Content::Text(text) => return Ok(text),
            Content::Parts(parts) => parts,
        };
        let missing =
            |field| ErrorKind::InvalidRequest.error(format!("a content part has no `{field}`"));
        let mut joined = String::new();
        let mut separator = "";
        for ContentPart { r#type, text, refusal, image_url } in parts {
            if r#type == "image_url" {
                let image_url = image_url.ok_or_else(|| missing("image_url"))?;
                images.push(image_url.into_image()?);
                joined.push(IMAGE_PLACEHOLDER);
                separator = "";
            } else {
                require!(
                    matches!(&*r#type, "text" | "refusal"),
                    "content of type {type:?} is not supported"
                );
                joined.extend([separator, &text.or(refusal).ok_or_else(|| missing("text"))?]);
                separator = "\n";
            }
        }
        Ok(joined)
    }
}

impl ChatFields {
    pub fn has_named_tool_choice(&self) -> bool {
        matches!(self.tool_choice, Some(ToolChoice::Named(_)))
    }

    pub fn prompt(self) -> Result<Prompt> {
        self.conversation(true).map(Prompt::Chat)
    }

    /// Builds the conversation. `expects_response` is the default of `add_generation_prompt`.
    pub fn conversation(self, expects_response: bool) -> Result<Arc<Conversation>> {
        let is_parallel = self.parallel_tool_calls != Some(false);
        let tools = tool_config(self.tools.unwrap_or_default(), self.tool_choice, is_parallel)?;
        let mut template_kwargs = self.chat_template_kwargs.unwrap_or_default();
        template_kwargs
            .extend(self.documents.map(|documents| ("documents".into(), documents.into())));
        let effort = self.reasoning.and_then(|reasoning| reasoning.effort);
        if let Some(effort) = effort.or(self.reasoning_effort) {
            // Granite's template calls this variable `thinking`.
            let requested = template_kwargs.get("enable_thinking").cloned();
            let enable_thinking = requested.unwrap_or((effort != "none").into());
            for name in ["enable_thinking", "thinking"] {
                template_kwargs.entry(name).or_insert(enable_thinking.clone());
            }
            template_kwargs.entry("reasoning_effort").or_insert(effort.into());
        }
        let continue_final_message = self.continue_final_message == Some(true);
        let mut images = Vec::new();
        let messages = self
            .messages
            .into_iter()
            .enumerate()
            .map(|(index, fields)| normalize_message(index, fields, &mut images));
        let messages = messages.collect::<Result<Vec<_>>>()?;
        let num_placeholders: usize =
            messages.iter().map(|message| message.text().matches(IMAGE_PLACEHOLDER).count()).sum();
        require!(
            images.is_empty() || num_placeholders == images.len(),
            "a chat with images cannot have the noncharacter U+FDD1 in its text"
        );
        Ok(Arc::new(Conversation {
            messages,
            has_images: !images.is_empty(),
            images,
            mm_processor_kwargs: self
                .mm_processor_kwargs
                .map(|kwargs| Value::Object(kwargs).to_string()),
            tools,
            add_generation_prompt: self
                .add_generation_prompt
                .unwrap_or(expects_response && !continue_final_message),
            continue_final_message,
            has_thinking_budget: self.thinking_token_budget.is_some_and(|budget| budget != -1),
            has_content_parts: false,
            template_kwargs,
        }))
    }
}

/// Normalizes a message into the form that chat templates expect, and collects its images.
fn normalize_message(
    index: usize,
    mut fields: Map<String, Value>,
    images: &mut Vec<ChatImage>,
) -> Result<ChatMessage> {
    // `function_call` is OpenAI's older form of a tool call.
    if let Some(function) = fields.shift_remove("function_call").filter(|call| !call.is_null()) {
        let calls = fields.entry("tool_calls").or_insert(Value::Null);
        let earlier = calls.as_array().into_iter().flatten().cloned();
        *calls = earlier.chain([json!({"type": "function", "function": function})]).collect();
    }
    let Message { role, content, refusal, reasoning, reasoning_content, tool_calls } =
        deserialize_item(&fields, "messages", index)?;
    // Templates test whether a key is present, so drop nulls and an empty `tool_calls`.
    fields.retain(|key, value| !value.is_null() && (key != "tool_calls" || value[0].is_object()));
    let content = content.or(refusal.map(Content::Text));
    require!(content.is_some() || role == "assistant", "messages[{index}] has no `content`");
    let empty_content = (!fields.contains_key("tool_calls")).then(|| Content::Text(String::new()));
    if let Some(content) = content.or(empty_content) {
        fields.insert("content".into(), content.text(images)?.into());
    }
    if let Some(reasoning) = reasoning.or(reasoning_content) {
        fields.extend(REASONING_KEYS.map(|key| (key.into(), reasoning.clone().into())));
    }
    for (position, MessageToolCall { mut function }) in tool_calls.into_iter().flatten().enumerate()
    {
        // Templates expect an object. Invalid JSON, such as a truncated call's, stays a string.
        function.arguments = Some(match function.arguments {
            Some(Value::String(text)) if !text.is_empty() => {
                parse_json("", text.as_bytes(), MAX_ARGUMENT_DEPTH).unwrap_or(text.into())
            }
            None | Some(Value::String(_)) => Map::new().into(),
            Some(arguments) => arguments,
        });
        let calls = fields.get_mut("tool_calls").and_then(|calls| calls.get_mut(position));
        if let Some(Value::Object(call)) = calls {
            call.insert("function".into(), json!(function));
        }
    }
    Ok(ChatMessage(fields))
}
