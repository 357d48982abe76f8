//! A message as transformers takes it: no nulls, text as `content`, and objects as arguments.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// Templates know an earlier thought by any of these names.
pub const REASONING_KEYS: [&str; 3] = ["reasoning", "reasoning_content", "thinking"];

/// Stands for an image in a message's text, through all rewrites. It is a noncharacter, which
/// Unicode keeps for a program's own use.
pub const IMAGE_PLACEHOLDER: char = '\u{fdd1}';

/// It stays JSON, because a template may read any key.
#[derive(Clone, Deserialize, Serialize)]
pub struct ChatMessage(pub Map<String, Value>);

impl ChatMessage {
    pub fn new(role: &str, text: String) -> Self {
        Self(Map::from_iter([("role".into(), role.into()), ("content".into(), text.into())]))
    }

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

    /// Adds to the text, after `separator` if there is some already.
    pub fn append(&mut self, separator: &str, more: &str) {
        match self.0.get_mut("content") {
            Some(Value::String(text)) if !text.is_empty() && !more.is_empty() => {
                text.extend([separator, more]);
            }
            Some(Value::String(text)) => *text += more,
            _ => self.set("content", more),
        }
    }

    /// Makes its text a list of parts, with an image for each [`IMAGE_PLACEHOLDER`] if it `has_images`.
    pub fn split_into_parts(&mut self, has_images: bool) {
        let mut parts = Vec::new();
        for (index, text) in
            self.text().split(|char| has_images && char == IMAGE_PLACEHOLDER).enumerate()
        {
            parts.extend((index > 0).then(|| json!({"type": "image"})));
            parts.extend((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
        }
        if !parts.is_empty() {
            self.set("content", parts);
        }
    }

    /// A message of the same role with just these calls.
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
