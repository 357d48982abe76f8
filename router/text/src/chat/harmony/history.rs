//! Adapts a request to what gpt-oss's chat template expects.

use super::{NEXT, PREAMBLE};
use crate::chat::message::ChatMessage;
use lorabay_types::{Result, require};
use serde_json::{Map, Value};

/// Validates `reasoning_effort`. The template would print any other word, which means nothing to
/// the model.
pub fn check_reasoning_effort(variables: &Map<String, Value>) -> Result<()> {
    let is_known = |effort: &Value| matches!(effort.as_str(), Some("low" | "medium" | "high"));
    require!(
        variables.get("reasoning_effort").is_none_or(is_known),
        "this model's `reasoning_effort` must be low, medium or high"
    );
    Ok(())
}

/// Gives each function a description. OpenAI allows one without, but the template fails on it.
pub fn add_missing_descriptions(definitions: &mut [Value]) {
    let functions = definitions.iter_mut().filter_map(|tool| tool.get_mut("function"));
    for function in functions.filter_map(Value::as_object_mut) {
        if function.get("description").is_none_or(Value::is_null) {
            function.insert("description".into(), "".into());
        }
    }
}

/// Moves the text of the current turn's tool calls into their reasoning, as the preamble that the
/// model wrote after it. The template shows this turn's reasoning, and refuses a call that has both
/// reasoning and text.
pub fn move_text_into_preambles(messages: &mut [ChatMessage]) {
    let answers = messages.iter_mut().rev().filter(|message| message.role() == "assistant");
    for message in answers.take_while(|message| message.has_calls()) {
        let reasoning = message.string("thinking");
        let text = message.text();
        if !reasoning.is_empty() && !text.is_empty() {
            message.set("thinking", format!("{reasoning}{NEXT}assistant{PREAMBLE}{text}"));
            message.set("content", "");
        }
    }
}
