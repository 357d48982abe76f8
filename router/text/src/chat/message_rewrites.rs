//! Rewrites messages into equivalent ones that more chat templates accept. No rewrite loses text.

use super::message::ChatMessage;
use super::tool_calls::ToolCallSyntax;
use serde_json::Value;
use sha2::{Digest, Sha256};
use std::collections::HashMap;

type Rewrite = fn(Vec<ChatMessage>, &ToolCallSyntax) -> Vec<ChatMessage>;

/// The rewrites in the order in which they apply, from the mildest to the most invasive. One that
/// changes roles may leave two messages of the same role in a row, so `alternate_roles` follows it.
pub const REWRITES: [Rewrite; 13] = [
    add_empty_content,
    shorten_call_ids,
    merge_leading_system_messages,
    later_system_messages_to_user,
    split_text_from_earlier_calls,
    split_text_from_calls,
    split_parallel_calls,
    system_messages_to_user,
    alternate_roles,
    calls_to_text,
    other_roles_to_user,
    alternate_roles,
    merge_into_one_message,
];

/// Mistral's templates accept only tool call ids of this length.
const CALL_ID_LENGTH: usize = 9;
const PARAGRAPH: &str = "\n\n";

fn edit_each(
    mut messages: Vec<ChatMessage>,
    edit: impl FnMut(&mut ChatMessage),
) -> Vec<ChatMessage> {
    messages.iter_mut().for_each(edit);
    messages
}

/// Appends each message to the previous one if `should_merge` says so and neither has tool calls.
fn merge_adjacent(
    mut messages: Vec<ChatMessage>,
    should_merge: impl Fn(&ChatMessage, &ChatMessage) -> bool,
) -> Vec<ChatMessage> {
    messages.dedup_by(|next, previous| {
        let is_merged = should_merge(previous, next) && !previous.has_calls() && !next.has_calls();
        if is_merged {
            previous.append(PARAGRAPH, next.text());
        }
        is_merged
    });
    messages
}

/// Gives every message a `content`. QwQ's template searches it even in a message that has none.
fn add_empty_content(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    edit_each(messages, |message| message.append("", ""))
}

fn shorten_call_ids(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    let shorten = |id: Option<&Value>| {
        let id = id.and_then(Value::as_str).unwrap_or_default();
        if id.len() == CALL_ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return id.to_owned();
        }
        Sha256::digest(id)[..CALL_ID_LENGTH]
            .iter()
            .map(|byte| char::from(b'a' + byte % 26))
            .collect()
    };
    edit_each(messages, |message| {
        for call in message.calls_mut() {
            call.insert("id".into(), shorten(call.get("id")).into());
        }
        if message.role() == "tool" {
            message.set("tool_call_id", shorten(message.0.get("tool_call_id")));
        }
    })
}

/// Splits text from tool calls before the last answer, where gpt-oss's template would drop it.
fn split_text_from_earlier_calls(
    mut messages: Vec<ChatMessage>,
    syntax: &ToolCallSyntax,
) -> Vec<ChatMessage> {
    let is_answer = |message: &ChatMessage| message.role() == "assistant" && !message.has_calls();
    let later = messages.split_off(messages.iter().rposition(is_answer).unwrap_or(0));
    split_text_from_calls(messages, syntax).into_iter().chain(later).collect()
}

/// Moves tool calls into a message after their text. Llama 3's template drops text that comes with
/// a call, and Gemma 4's shows it after the results.
fn split_text_from_calls(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    let mut rewritten = Vec::new();
    for mut message in messages {
        if message.has_calls() && !message.text().trim().is_empty() {
            let calls = message.take_calls();
            let calls_message = message.with_only(calls);
            rewritten.extend([message, calls_message]);
        } else {
            rewritten.push(message);
        }
    }
    rewritten
}

/// Gives each tool call its own message, since Llama 3's and gpt-oss's templates show only one.
/// Each result follows its call, and the first call keeps the message's text and reasoning.
fn split_parallel_calls(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    let mut rewritten = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = message.take_calls();
        if calls.is_empty() {
            rewritten.push(message);
            continue;
        }
        // Each turn is a message with one call, followed by that call's results.
        let mut turns = Vec::new();
        let mut turn_by_call_id = HashMap::new();
        for (index, call) in calls.into_iter().enumerate() {
            turn_by_call_id.insert(call["id"].as_str().unwrap_or_default().to_owned(), index);
            if index == 0 {
                message.set("tool_calls", vec![call]);
                turns.push(vec![message.clone()]);
            } else {
                turns.push(vec![message.with_only(vec![call])]);
            }
        }
        let last_turn = turns.len() - 1;
        while let Some(result) = messages.next_if(|next| next.role() == "tool") {
            let turn = turn_by_call_id.get(result.string("tool_call_id")).unwrap_or(&last_turn);
            turns[*turn].push(result);
        }
        rewritten.extend(turns.into_iter().flatten());
    }
    rewritten
}

/// Writes tool calls into their message's text, as the model would have generated them.
pub fn calls_to_text(messages: Vec<ChatMessage>, syntax: &ToolCallSyntax) -> Vec<ChatMessage> {
    edit_each(messages, |message| {
        for call in message.take_calls() {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            message.append("\n", &(syntax.write)(name, &call["function"]["arguments"]));
        }
    })
}

fn other_roles_to_user(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    edit_each(messages, |message| {
        let text = match message.role() {
            "system" | "developer" | "user" | "assistant" => return,
            "tool" => format!("<tool_response>\n{}\n</tool_response>", message.text()),
            role => format!("{role}: {}", message.text()),
        };
        *message = ChatMessage::new("user", text);
    })
}

/// Merges the leading system messages, since DeepSeek's templates keep only the last.
fn merge_leading_system_messages(
    mut messages: Vec<ChatMessage>,
    _: &ToolCallSyntax,
) -> Vec<ChatMessage> {
    let others = messages.split_off(count_leading_system_messages(&messages));
    merge_adjacent(messages, |_, _| true).into_iter().chain(others).collect()
}

fn later_system_messages_to_user(
    mut messages: Vec<ChatMessage>,
    syntax: &ToolCallSyntax,
) -> Vec<ChatMessage> {
    let others = messages.split_off(count_leading_system_messages(&messages));
    messages.into_iter().chain(system_messages_to_user(others, syntax)).collect()
}

fn count_leading_system_messages(messages: &[ChatMessage]) -> usize {
    messages.iter().take_while(|message| message.is_system()).count()
}

fn system_messages_to_user(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    edit_each(messages, |message| {
        if message.is_system() {
            message.set("role", "user");
        }
    })
}

/// Makes the user and the assistant alternate, starting with the user. Empty assistant messages are
/// dropped.
fn alternate_roles(mut messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    let is_answer = |message: &ChatMessage| message.role() == "assistant";
    messages
        .retain(|message| !is_answer(message) || message.has_calls() || !message.text().is_empty());
    let first = count_leading_system_messages(&messages);
    if messages.get(first).is_none_or(is_answer) {
        messages.insert(first, ChatMessage::new("user", String::new()));
    }
    merge_adjacent(messages, |previous, next| {
        previous.role() == next.role() && previous.role() != "tool"
    })
}

/// Merges the whole conversation into one user message, for a single-turn template.
fn merge_into_one_message(messages: Vec<ChatMessage>, syntax: &ToolCallSyntax) -> Vec<ChatMessage> {
    let mut merged = ChatMessage::new("user", String::new());
    let is_single = messages.len() == 1;
    for message in calls_to_text(messages, syntax) {
        let label = if is_single { String::new() } else { format!("{}: ", message.role()) };
        merged.append(PARAGRAPH, &(label + message.text()));
    }
    vec![merged]
}
