//! What gpt-oss's template needs of a request.

use super::{NEXT, PREAMBLE};
use crate::chat::message::ChatMessage;
use lorabay_types::{Result, require};
use serde_json::{Map, Value};

/// The template would print any other word, which means nothing to the model.
pub fn check_effort(variables: &Map<String, Value>) -> Result<()> {
    let is_known = |effort: &Value| matches!(effort.as_str(), Some("low" | "medium" | "high"));
    require!(
        variables.get("reasoning_effort").is_none_or(is_known),
        "this model's `reasoning_effort` must be low, medium or high"
    );
    Ok(())
}

/// The template fails on a function without a description, which OpenAI allows.
pub fn describe_all(definitions: &mut [Value]) {
    let functions = definitions.iter_mut().filter_map(|tool| tool.get_mut("function"));
    for function in functions.filter_map(Value::as_object_mut) {
        if function.get("description").is_none_or(Value::is_null) {
            function.insert("description".into(), "".into());
        }
    }
}

/// The template refuses a call that has both a thought and a text. So in the turn under way, whose
/// thoughts it shows, the text becomes the preamble that the model wrote after its thought.
pub fn with_preambles(messages: &mut [ChatMessage]) {
    let answers = messages.iter_mut().rev().filter(|message| message.role() == "assistant");
    for message in answers.take_while(|message| message.has_calls()) {
        let (thought, text) = (message.string("thinking"), message.text());
        if !thought.is_empty() && !text.is_empty() {
            message.set("thinking", format!("{thought}{NEXT}assistant{PREAMBLE}{text}"));
            message.set("content", "");
        }
    }
}
