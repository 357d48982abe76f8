//! Ways to say the same in messages that more templates take. None loses any text.

use super::message::ChatMessage;
use super::tool_calls::ToolCallSyntax;
use serde_json::Value;
use sha2::{Digest, Sha256};
use std::collections::HashMap;

type Rewrite = fn(Vec<ChatMessage>, &ToolCallSyntax) -> Vec<ChatMessage>;

/// In the order in which they apply, which is also from the mildest to the harshest. Those that
/// change roles may leave two of a kind in a row.
pub const REWRITES: [Rewrite; 13] = [
    text_beside_calls,
    short_ids,
    one_leading_system,
    later_systems_as_user,
    earlier_text_before_calls,
    text_before_calls,
    one_call_a_turn,
    systems_as_user,
    alternating,
    calls_as_text,
    other_roles_as_user,
    alternating,
    one_message,
];

/// Mistral's templates take no other.
const ID_LENGTH: usize = 9;
const PARAGRAPH: &str = "\n\n";

fn each(mut messages: Vec<ChatMessage>, edit: impl FnMut(&mut ChatMessage)) -> Vec<ChatMessage> {
    messages.iter_mut().for_each(edit);
    messages
}

fn joined(
    mut messages: Vec<ChatMessage>,
    belongs: impl Fn(&ChatMessage, &ChatMessage) -> bool,
) -> Vec<ChatMessage> {
    messages.dedup_by(|next, last| {
        let is_joined = belongs(last, next) && !last.has_calls() && !next.has_calls();
        if is_joined {
            last.append(PARAGRAPH, next.text());
        }
        is_joined
    });
    messages
}

/// QwQ's template searches the text even of a message that has none.
fn text_beside_calls(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    each(messages, |message| message.append("", ""))
}

fn short_ids(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    let short = |id: Option<&Value>| {
        let id = id.and_then(Value::as_str).unwrap_or_default();
        if id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return id.to_owned();
        }
        Sha256::digest(id)[..ID_LENGTH].iter().map(|byte| char::from(b'a' + byte % 26)).collect()
    };
    each(messages, |message| {
        for call in message.calls_mut() {
            call.insert("id".into(), short(call.get("id")).into());
        }
        if message.role() == "tool" {
            message.set("tool_call_id", short(message.0.get("tool_call_id")));
        }
    })
}

/// gpt-oss's template shows no text beside the calls that led to an earlier answer.
fn earlier_text_before_calls(
    mut messages: Vec<ChatMessage>,
    syntax: &ToolCallSyntax,
) -> Vec<ChatMessage> {
    let is_answer = |message: &ChatMessage| message.role() == "assistant" && !message.has_calls();
    let later = messages.split_off(messages.iter().rposition(is_answer).unwrap_or(0));
    text_before_calls(messages, syntax).into_iter().chain(later).collect()
}

/// Llama 3's template shows no text beside a call, and Gemma 4's shows it after the results.
fn text_before_calls(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    let split = |mut message: ChatMessage| {
        let has_both = message.has_calls() && !message.text().trim().is_empty();
        let calls = has_both.then(|| message.take_calls()).map(|calls| message.with_only(calls));
        [message].into_iter().chain(calls)
    };
    messages.into_iter().flat_map(split).collect()
}

/// Llama 3's and gpt-oss's templates show a single call. A result follows its own call, and the
/// first call keeps the message's text and thought.
fn one_call_a_turn(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    let (mut split, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let calls = message.take_calls();
        let id = |call: &Value| call["id"].as_str().unwrap_or_default().to_owned();
        let places: HashMap<_, _> = calls.iter().map(id).zip(0..).collect();
        let (mut calls, is_call) = (calls.into_iter(), !places.is_empty());
        if let Some(first) = calls.next() {
            message.set("tool_calls", vec![first]);
        }
        let others: Vec<_> = calls.map(|call| vec![message.with_only(vec![call])]).collect();
        let (last, mut turns) =
            (others.len(), Vec::from_iter([vec![message]].into_iter().chain(others)));
        while let Some(result) = messages.next_if(|next| is_call && next.role() == "tool") {
            turns[*places.get(result.string("tool_call_id")).unwrap_or(&last)].push(result);
        }
        split.extend(turns.into_iter().flatten());
    }
    split
}

pub fn calls_as_text(messages: Vec<ChatMessage>, syntax: &ToolCallSyntax) -> Vec<ChatMessage> {
    each(messages, |message| {
        for call in message.take_calls() {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            message.append("\n", &(syntax.write)(name, &call["function"]["arguments"]));
        }
    })
}

fn other_roles_as_user(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    each(messages, |message| {
        let text = match message.role() {
            "system" | "developer" | "user" | "assistant" => return,
            "tool" => format!("<tool_response>\n{}\n</tool_response>", message.text()),
            role => format!("{role}: {}", message.text()),
        };
        *message = ChatMessage::new("user", text);
    })
}

/// DeepSeek's templates keep only the last.
fn one_leading_system(mut messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    let others = messages.split_off(leading_systems(&messages));
    joined(messages, |_, _| true).into_iter().chain(others).collect()
}

fn later_systems_as_user(
    mut messages: Vec<ChatMessage>,
    syntax: &ToolCallSyntax,
) -> Vec<ChatMessage> {
    let others = messages.split_off(leading_systems(&messages));
    messages.into_iter().chain(systems_as_user(others, syntax)).collect()
}

fn leading_systems(messages: &[ChatMessage]) -> usize {
    messages.iter().take_while(|message| message.is_system()).count()
}

fn systems_as_user(messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    each(messages, |message| {
        if message.is_system() {
            message.set("role", "user");
        }
    })
}

/// The user and the assistant take turns, the user first. An empty answer is no turn.
fn alternating(mut messages: Vec<ChatMessage>, _: &ToolCallSyntax) -> Vec<ChatMessage> {
    let is_answer = |message: &ChatMessage| message.role() == "assistant";
    messages
        .retain(|message| !is_answer(message) || message.has_calls() || !message.text().is_empty());
    let first = leading_systems(&messages);
    if messages.get(first).is_none_or(is_answer) {
        messages.insert(first, ChatMessage::new("user", String::new()));
    }
    joined(messages, |last, next| last.role() == next.role() && last.role() != "tool")
}

/// For a template of a single turn.
fn one_message(messages: Vec<ChatMessage>, syntax: &ToolCallSyntax) -> Vec<ChatMessage> {
    let (mut all, is_single) = (ChatMessage::new("user", String::new()), messages.len() == 1);
    for message in calls_as_text(messages, syntax) {
        let label = if is_single { String::new() } else { format!("{}: ", message.role()) };
        all.append(PARAGRAPH, &(label + message.text()));
    }
    vec![all]
}
