//! Probes a chat template to find the rewrites with which every message reaches the prompt.
//!
//! Templates drop or refuse the messages that they were not written for, each in its own way. So
//! the messages are first rendered with numbered placeholders in place of their texts, and are
//! rewritten until every placeholder appears in the prompt.

use super::message::ChatMessage;
use super::message_rewrites::REWRITES;
use super::template::{Rendering, failed};
use super::tool_calls::ToolCallSyntax;
use lorabay_types::{ErrorKind, Result};
use std::collections::HashMap;

/// A placeholder is this prefix and a number. It has only digits, which no Jinja filter changes.
const PLACEHOLDER_PREFIX: &str = "730519284606";
const PLACEHOLDER_DIGITS: usize = 8;

/// Returns the messages with no more rewrites than the template needs. Most templates need none.
pub fn rewrite_for_template(
    messages: Vec<ChatMessage>,
    syntax: &ToolCallSyntax,
    render: impl Fn(&[ChatMessage]) -> Rendering,
) -> Result<Vec<ChatMessage>> {
    let (probe_messages, placeholders) = insert_placeholders(messages.clone());
    let probe = |enabled: &[bool]| {
        let prompt = render(&apply_rewrites(probe_messages.clone(), enabled, syntax));
        prompt.map(|prompt| first_lost_message(&prompt, &placeholders))
    };
    let error_without_rewrites = match probe(&[]) {
        Ok(None) => return Ok(messages),
        Ok(Some(index)) => ErrorKind::InvalidRequest
            .error(format!("the chat template leaves out messages[{index}]")),
        Err(error) if error.kind() == minijinja::ErrorKind::OutOfFuel => return Err(failed(error)),
        Err(error) => failed(error),
    };
    let keeps_all_messages = |enabled: &[bool]| matches!(probe(enabled), Ok(None));

    // Enable rewrites from the mildest on, until they suffice together.
    let mut prefixes = (1..=REWRITES.len()).map(|count| vec![true; count]);
    let mut enabled =
        prefixes.find(|enabled| keeps_all_messages(enabled)).ok_or(error_without_rewrites)?;
    // The last one is needed. Disable each earlier one that is not.
    for index in (0..enabled.len() - 1).rev() {
        enabled[index] = false;
        if !keeps_all_messages(&enabled) {
            enabled[index] = true;
        }
    }
    Ok(apply_rewrites(messages, &enabled, syntax))
}

fn apply_rewrites(
    mut messages: Vec<ChatMessage>,
    enabled: &[bool],
    syntax: &ToolCallSyntax,
) -> Vec<ChatMessage> {
    for (rewrite, is_enabled) in REWRITES.iter().zip(enabled) {
        if *is_enabled {
            messages = rewrite(messages, syntax);
        }
    }
    messages
}

/// Stands for one text or tool call. Its number is its index among all placeholders.
struct Placeholder {
    message_index: usize,
    /// For the text of a message with tool calls, this is the number of their first result. If the
    /// template showed the text after that result, it would read as the answer to it.
    must_precede: Option<usize>,
}

/// Replaces each message's text and each tool call's name with a placeholder.
fn insert_placeholders(mut messages: Vec<ChatMessage>) -> (Vec<ChatMessage>, Vec<Placeholder>) {
    let mut placeholders: Vec<Placeholder> = Vec::new();
    let mut text_with_calls: Option<usize> = None;
    for (message_index, message) in messages.iter_mut().enumerate() {
        let first_number = placeholders.len();
        let is_tool_result = message.role() == "tool";
        if is_tool_result && let Some(number) = text_with_calls {
            placeholders[number].must_precede = Some(first_number);
        }
        let mut new_placeholder = || {
            placeholders.push(Placeholder { message_index, must_precede: None });
            format!("{PLACEHOLDER_PREFIX}{:0PLACEHOLDER_DIGITS$}", placeholders.len() - 1)
        };
        // Whitespace is not worth a rewrite, but even an empty result says that its call has ended.
        let has_text = !message.text().trim().is_empty() || is_tool_result;
        if has_text {
            message.set("content", new_placeholder());
        }
        for function in message.calls_mut().filter_map(|call| call.get_mut("function")) {
            function["name"] = new_placeholder().into();
        }
        text_with_calls = (has_text && message.has_calls()).then_some(first_number);
    }
    (messages, placeholders)
}

/// Returns the index of the first message with a placeholder that is missing or out of order.
fn first_lost_message(prompt: &str, placeholders: &[Placeholder]) -> Option<usize> {
    let numbers = prompt
        .split(PLACEHOLDER_PREFIX)
        .filter_map(|rest| rest.get(..PLACEHOLDER_DIGITS)?.parse().ok());
    let positions: HashMap<usize, usize> = numbers.zip(0..).collect();
    for (number, placeholder) in placeholders.iter().enumerate() {
        let Some(position) = positions.get(&number) else {
            return Some(placeholder.message_index);
        };
        let result_position = placeholder.must_precede.and_then(|result| positions.get(&result));
        if result_position.is_some_and(|result_position| result_position < position) {
            return Some(placeholder.message_index);
        }
    }
    None
}
