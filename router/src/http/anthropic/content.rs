//! Translates `system` and `messages`, with their content blocks, into a chat's messages.

use super::signature;
use lorabay_types::{ErrorKind, Result, require};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use std::fmt;
use std::marker::PhantomData;
use utoipa::ToSchema;

/// Claude Code begins its system prompt with such a line for Anthropic's accounting. It changes
/// between requests, so keeping it would defeat the prefix cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// A string is short for one text block.
#[derive(ToSchema)]
#[serde(untagged)]
pub enum TextOrBlocks<Block> {
    Text(String),
    Blocks(Vec<Block>),
}

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicInputMessage)]
pub struct InputMessage {
    role: Role,
    content: TextOrBlocks<ContentBlock>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = AnthropicRole)]
enum Role {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AnthropicSystemBlock)]
pub enum SystemBlock {
    Text { text: String },
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AnthropicContentBlock)]
enum ContentBlock {
    Text {
        text: String,
    },
    Image {
        source: ImageSource,
    },
    Thinking {
        thinking: String,
        signature: Option<String>,
    },
    ToolUse {
        id: String,
        name: String,
        #[schema(value_type = Object)]
        input: Map<String, Value>,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<TextOrBlocks<ResultBlock>>,
        /// The model sees `Error:` before the content.
        is_error: Option<bool>,
        /// `failed` means the same as `is_error`.
        status: Option<ResultStatus>,
    },
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AnthropicResultBlock)]
enum ResultBlock {
    Text { text: String },
    Image { source: ImageSource },
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = AnthropicResultStatus)]
enum ResultStatus {
    Completed,
    Failed,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AnthropicImageSource)]
enum ImageSource {
    Base64 {
        media_type: String,
        data: String,
    },
    /// An address on a host of `--allowed-media-domains`.
    Url {
        url: String,
    },
}

/// Unlike an untagged enum's, this implementation keeps the error that names a bad block.
impl<'de, Block: Deserialize<'de>> Deserialize<'de> for TextOrBlocks<Block> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        struct ContentVisitor<Block>(PhantomData<Block>);

        impl<'de, Block: Deserialize<'de>> Visitor<'de> for ContentVisitor<Block> {
            type Value = TextOrBlocks<Block>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a string or a list of content blocks")
            }

            fn visit_str<E>(self, text: &str) -> std::result::Result<Self::Value, E> {
                Ok(TextOrBlocks::Text(text.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(
                self,
                blocks: A,
            ) -> std::result::Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(blocks)).map(TextOrBlocks::Blocks)
            }
        }

        deserializer.deserialize_any(ContentVisitor(PhantomData))
    }
}

impl<Block> TextOrBlocks<Block> {
    fn into_blocks(self, text_block: fn(String) -> Block) -> Vec<Block> {
        match self {
            Self::Text(text) => vec![text_block(text)],
            Self::Blocks(blocks) => blocks,
        }
    }
}

/// Consecutive messages of one role, which Anthropic combines.
struct Turn {
    role: Role,
    parts: Vec<Value>,
    reasoning: Vec<String>,
    tool_calls: Vec<Value>,
    tool_results: Vec<Value>,
}

pub fn chat_messages(
    system: Option<TextOrBlocks<SystemBlock>>,
    messages: Vec<InputMessage>,
) -> Result<Vec<Value>> {
    require!(!messages.is_empty(), "`messages` cannot be empty");
    let mut chat = Vec::new();
    let mut turn = Turn::new(Role::System);
    let system = system.map(|system| system.into_blocks(|text| SystemBlock::Text { text }));
    for SystemBlock::Text { text } in system.into_iter().flatten() {
        turn.parts.extend(text_part(without_billing_line(&text)));
    }
    for (index, InputMessage { role, content }) in messages.into_iter().enumerate() {
        if role != turn.role {
            std::mem::replace(&mut turn, Turn::new(role)).write_to(&mut chat);
        }
        for block in content.into_blocks(|text| ContentBlock::Text { text }) {
            turn.add(block).map_err(|reason| {
                ErrorKind::InvalidRequest.error(format!("messages[{index}]: {reason}"))
            })?;
        }
    }
    turn.write_to(&mut chat);
    Ok(chat)
}

impl Turn {
    fn new(role: Role) -> Self {
        Self {
            role,
            parts: Vec::new(),
            reasoning: Vec::new(),
            tool_calls: Vec::new(),
            tool_results: Vec::new(),
        }
    }

    fn add(&mut self, block: ContentBlock) -> std::result::Result<(), &'static str> {
        match (block, self.role) {
            (ContentBlock::Text { text }, _) => self.parts.extend(text_part(&text)),
            (ContentBlock::Image { source }, Role::User) => self.parts.push(image_part(source)),
            (ContentBlock::Thinking { thinking, signature }, Role::Assistant) => {
                let omitted = || signature::decode(&signature?);
                let reasoning = if thinking.is_empty() { omitted() } else { Some(thinking) };
                self.reasoning.extend(reasoning.filter(|text| !text.is_empty()));
            }
            (ContentBlock::ToolUse { id, name, input }, Role::Assistant) => {
                let function = json!({"name": name, "arguments": input});
                self.tool_calls.push(json!({"id": id, "type": "function", "function": function}));
            }
            (ContentBlock::ToolResult { tool_use_id, content, is_error, status }, Role::User) => {
                let is_error = is_error == Some(true) || status == Some(ResultStatus::Failed);
                self.tool_results.push(tool_message(tool_use_id, content, is_error));
            }
            (ContentBlock::Image { .. } | ContentBlock::ToolResult { .. }, _) => {
                return Err("only a user's message can have `image` and `tool_result` blocks");
            }
            (ContentBlock::Thinking { .. } | ContentBlock::ToolUse { .. }, _) => {
                return Err(
                    "only an assistant's message can have `thinking` and `tool_use` blocks",
                );
            }
        }
        Ok(())
    }

    /// Writes a message for each tool result, and then one with the rest.
    fn write_to(self, chat: &mut Vec<Value>) {
        // Templates need a user's turn even if it is empty. An empty prefill is no prefill.
        let is_needed = self.role == Role::User && self.tool_results.is_empty();
        chat.extend(self.tool_results);
        let mut message = Map::new();
        if is_needed || !self.parts.is_empty() {
            message.insert("content".into(), self.parts.into());
        }
        if !self.reasoning.is_empty() {
            message.insert("reasoning".into(), self.reasoning.join("\n").into());
        }
        if !self.tool_calls.is_empty() {
            message.insert("tool_calls".into(), self.tool_calls.into());
        }
        if !message.is_empty() {
            let role = match self.role {
                Role::User => "user",
                Role::Assistant => "assistant",
                Role::System => "system",
            };
            message.shift_insert(0, "role".into(), role.into());
            chat.push(message.into());
        }
    }
}

fn tool_message(id: String, content: Option<TextOrBlocks<ResultBlock>>, is_error: bool) -> Value {
    // Chat templates have no flag for a failed call.
    let mut parts = Vec::from_iter(text_part(if is_error { "Error:" } else { "" }));
    let blocks = content.map(|content| content.into_blocks(|text| ResultBlock::Text { text }));
    parts.extend(blocks.into_iter().flatten().filter_map(|block| match block {
        ResultBlock::Text { text } => text_part(&text),
        ResultBlock::Image { source } => Some(image_part(source)),
    }));
    json!({"role": "tool", "tool_call_id": id, "content": parts})
}

/// Returns no part for an empty text, since chat puts a line feed between parts.
fn text_part(text: &str) -> Option<Value> {
    (!text.is_empty()).then(|| json!({"type": "text", "text": text}))
}

fn image_part(source: ImageSource) -> Value {
    let url = match source {
        ImageSource::Base64 { media_type, data } => format!("data:{media_type};base64,{data}"),
        ImageSource::Url { url } => url,
    };
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn without_billing_line(text: &str) -> &str {
    match text.strip_prefix(BILLING_LINE) {
        Some(line) => line.split_once('\n').map_or("", |(_, rest)| rest),
        None => text,
    }
}
