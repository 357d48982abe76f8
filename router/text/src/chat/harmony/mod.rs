//! Implements gpt-oss's harmony format. A response is a series of messages, each with a header that
//! names its channel: `analysis` for reasoning, `final` for the answer, and `commentary` for a
//! preamble. A message whose header has a recipient is a tool call.

mod history;
mod parser;

pub use history::{add_missing_descriptions, check_reasoning_effort, move_text_into_preambles};
pub use parser::HarmonyParser;

use crate::grammar::{literal, pattern};
use serde::{Deserialize, Serialize};

pub const MARKERS: [&str; 5] = [START, CHANNEL, "<|constrain|>", MESSAGE, END];
pub const EOS_TOKENS: [&str; 2] = ["<|return|>", "<|call|>"];
/// Stands before a function's name, on either side of the channel.
pub const RECIPIENT: &str = "to=functions.";
/// Only a harmony template contains this text.
pub const SIGNATURE: &str = "<|channel|>analysis<|message|>";

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
/// Separates two messages. The first tag alone may be a quotation.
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
    /// Whether `analysis` is reasoning. Otherwise it counts as part of the answer.
    pub separates_reasoning: bool,
}

pub fn is_used_by(template: &str) -> bool {
    template.contains(SIGNATURE)
}

impl Harmony {
    /// Returns the Lark rules for a response of any text, which may end with `@calls`. They need
    /// the terminal `TEXT`.
    pub(super) fn unconstrained_rules(self, has_calls: bool) -> Vec<String> {
        let next = literal(NEXT);
        let call = if has_calls { "| call" } else { "" };
        let start = if self.is_open { r#"TEXT | rest "assistant" messages"# } else { "messages" };
        let mut lark = vec![
            format!("SHOWN: ({} | {}) TEXT", literal(PREAMBLE), pattern(FINAL)),
            format!("message[lazy]: (SHOWN | {} TEXT) {next}", literal(SIGNATURE)),
            format!("rest[lazy]: TEXT {next}"),
            format!(r#"messages: (message "assistant")* (SHOWN {call})"#),
            format!("start: {start}"),
        ];
        lark.extend(has_calls.then(call_rule));
        lark
    }

    /// Returns the Lark rules for at most one reasoning message, followed by `@answer` or `@calls`.
    /// A preamble would break the structured output.
    pub(super) fn constrained_rules(self, has_answer: bool, has_calls: bool) -> Vec<String> {
        let next = literal(NEXT);
        let answer = format!("{} @answer", pattern(FINAL));
        let options = [has_answer.then_some(&*answer), has_calls.then_some("call")];
        let options = Vec::from_iter(options.into_iter().flatten()).join(" | ");
        let start = match self {
            Self { is_open: true, .. } if has_answer => "@answer".into(),
            Self { is_open: true, .. } => format!(r#"{next} "assistant" call"#),
            Self { separates_reasoning: true, .. } => {
                format!(r#"(reasoning "assistant")? ({options})"#)
            }
            Self { separates_reasoning: false, .. } => options,
        };
        let mut lark = vec![
            format!("reasoning[lazy]: {} TEXT {next}", literal(SIGNATURE)),
            format!("start: {start}"),
        ];
        lark.extend(has_calls.then(call_rule));
        lark
    }
}

fn call_rule() -> String {
    format!("CALL: {} {}\ncall: CALL @calls", pattern(BEFORE_RECIPIENT), literal(RECIPIENT))
}
