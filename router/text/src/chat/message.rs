//! Holds a chat message as transformers takes it: without nulls, with text as `content`, and with
//! objects as the arguments of tool calls.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// The keys under which templates look for an earlier message's reasoning.
pub const REASONING_KEYS: [&str; 3] = ["reasoning", "reasoning_content", "thinking"];

/// Stands for an image in a message's text, through all rewrites. It is a noncharacter, which
/// Unicode keeps for a program's own use.
pub const IMAGE_PLACEHOLDER: char = '\u{fdd1}';

/// A chat message. It stays JSON, because a template may read any key.
#[derive(Clone, Deserialize, Serialize)]
pub struct ChatMessage(pub Map<String, Value>);

impl ChatMessage {
    pub fn new(role: &str, text: String) -> Self {
        Self(Map::from_iter([("role".into(), role.into()), ("content".into(), text.into())]))
    }

    /// Returns the string under `key`, or an empty one.
    pub fn string(&self, key: &str) -> &str {
        self.0.get(key).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn role(&self) -> &str {
        self.string("role")
    }

    pub fn is_system(&self) -> bool {
        matches!(self.role(), "system" | "developer")
    }

    pub fn text(&self) -> &str {
        self.string("content")
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    /// Appends to the text, with `separator` in between if neither side is empty.
    pub fn append(&mut self, separator: &str, more: &str) {
        match self.0.get_mut("content") {
            Some(Value::String(text)) if !text.is_empty() && !more.is_empty() => {
                text.extend([separator, more]);
            }
            Some(Value::String(text)) => *text += more,
            _ => self.set("content", more),
        }
    }

    /// Turns the text into a list of parts. With `has_images`, each [`IMAGE_PLACEHOLDER`] becomes
    /// an image.
    pub fn split_into_parts(&mut self, has_images: bool) {
        let mut parts = Vec::new();
        let texts = self.text().split(|character| has_images && character == IMAGE_PLACEHOLDER);
        for (index, text) in texts.enumerate() {
            if index > 0 {
                parts.push(json!({"type": "image"}));
            }
            if !text.is_empty() {
                parts.push(json!({"type": "text", "text": text}));
            }
        }
        if !parts.is_empty() {
            self.set("content", parts);
        }
    }

    /// Returns a message with the same role, no text, and these tool calls.
    pub fn with_only(&self, calls: Vec<Value>) -> Self {
        let mut message = Self::new(self.role(), String::new());
        message.set("tool_calls", calls);
        message
    }

    pub fn has_calls(&self) -> bool {
        self.0.contains_key("tool_calls")
    }

    pub fn calls_mut(&mut self) -> impl Iterator<Item = &mut Map<String, Value>> {
        let calls = self.0.get_mut("tool_calls").and_then(Value::as_array_mut);
        calls.into_iter().flatten().filter_map(Value::as_object_mut)
    }

    pub fn take_calls(&mut self) -> Vec<Value> {
        match self.0.shift_remove("tool_calls") {
            Some(Value::Array(calls)) => calls,
            _ => Vec::new(),
        }
    }
}
