//! gpt-oss's harmony format. A reply is a series of messages, each with a header that names its
//! channel: `analysis` for a thought, `final` for the answer, and `commentary` for a preamble. A
//! message whose header has a recipient is a call.

mod history;
mod parser;

pub use history::{check_effort, describe_all, with_preambles};
pub use parser::HarmonyParser;

use crate::grammar::{literal, pattern};
use serde::{Deserialize, Serialize};

pub const MARKERS: [&str; 5] = [START, CHANNEL, "<|constrain|>", MESSAGE, END];
pub const ENDINGS: [&str; 2] = ["<|return|>", "<|call|>"];
/// Stands before a function's name, on either side of the channel.
pub const RECIPIENT: &str = "to=functions.";
/// Only this format has it.
pub const SIGN: &str = "<|channel|>analysis<|message|>";

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
/// Between two messages. The first tag alone may be a quotation.
const NEXT: &str = "<|end|><|start|>";
const ANALYSIS: &str = "<|channel|>analysis";
const PREAMBLE: &str = "<|channel|>commentary<|message|>";
const FINAL: &str = r"<\|channel\|>final(?: ?<\|constrain\|>(?:json|JSON))?<\|message\|>";
/// The model is told to call on `commentary`, and at times does so on `analysis`.
const BEFORE_RECIPIENT: &str = r"(?:<\|channel\|>(?:commentary|analysis))? ";

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Harmony {
    /// Whether the prompt ends within the answer, rather than before a header.
    pub is_open: bool,
    /// Otherwise `analysis` counts as a part of the answer.
    pub has_thought: bool,
}

pub fn are_shown_in(template: &str) -> bool {
    template.contains(SIGN)
}

impl Harmony {
    /// Lark for a reply of any text, which may end with `@calls`. It needs the terminal `TEXT`.
    pub(super) fn free_rules(self, has_calls: bool) -> Vec<String> {
        let next = literal(NEXT);
        let call = if has_calls { "| call" } else { "" };
        let start = if self.is_open { r#"TEXT | rest "assistant" messages"# } else { "messages" };
        let mut lark = vec![
            format!("SHOWN: ({} | {}) TEXT", literal(PREAMBLE), pattern(FINAL)),
            format!("message[lazy]: (SHOWN | {} TEXT) {next}", literal(SIGN)),
            format!("rest[lazy]: TEXT {next}"),
            format!(r#"messages: (message "assistant")* (SHOWN {call})"#),
            format!("start: {start}"),
        ];
        lark.extend(has_calls.then(call_rule));
        lark
    }

    /// Lark for at most one thought, and then `@answer` or `@calls`. A preamble would spoil the answer.
    pub(super) fn strict_rules(self, has_answer: bool, has_calls: bool) -> Vec<String> {
        let (next, answer) = (literal(NEXT), format!("{} @answer", pattern(FINAL)));
        let options = [has_answer.then_some(&*answer), has_calls.then_some("call")];
        let options = Vec::from_iter(options.into_iter().flatten()).join(" | ");
        let start = match self {
            Self { is_open: true, .. } if has_answer => "@answer".into(),
            Self { is_open: true, .. } => format!(r#"{next} "assistant" call"#),
            Self { has_thought: true, .. } => format!(r#"(thought "assistant")? ({options})"#),
            Self { has_thought: false, .. } => options,
        };
        let mut lark = vec![
            format!("thought[lazy]: {} TEXT {next}", literal(SIGN)),
            format!("start: {start}"),
        ];
        lark.extend(has_calls.then(call_rule));
        lark
    }
}

fn call_rule() -> String {
    format!("CALL: {} {}\ncall: CALL @calls", pattern(BEFORE_RECIPIENT), literal(RECIPIENT))
}
