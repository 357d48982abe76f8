//! The syntaxes in which models call tools. Each is an entry of [`SYNTAXES`], from which come both
//! the grammar that keeps calls valid and the reader that takes them apart.

mod in_reasoning;
mod json;
mod literals;
mod parser;
mod syntax;
#[cfg(test)]
mod tests;
mod write;
mod xml;

pub use in_reasoning::ReasoningCalls;
pub use parser::{ToolCallDelta, ToolCallParser};
pub use syntax::ToolCallSyntax;

use super::harmony;
use super::python_json::to_string;
use crate::grammar::{GEMMA_QUOTE, Notation};

/// For a template that knows no tools.
pub const DEFAULT: usize = 1;

/// A template has the first one whose `sign` it shows.
pub static SYNTAXES: [ToolCallSyntax; 10] = [
    // Qwen3-Coder and Qwen3.5
    ToolCallSyntax {
        sign: "<function=",
        markers: &["<tool_call>", "</tool_call>"],
        openings: &[("<tool_call>", " <function=")],
        follows_text: true,
        ends_reply: false,
        before_arguments: "> ",
        notation: Notation::Xml,
        between: None,
        end: " </tool_call>",
        write: write::xml,
    },
    // Hermes, Qwen, SmolLM3 and Granite 4
    ToolCallSyntax {
        sign: "<tool_call>",
        markers: &["<tool_call>", "</tool_call>"],
        openings: &[("<tool_call>", r#" \{ "name" : ""#)],
        between: None,
        end: r" \} </tool_call>",
        write: |name, arguments| {
            format!("<tool_call>\n{}\n</tool_call>", write::json(name, "arguments", arguments))
        },
        ..LIST
    },
    // Mistral from Devstral and Magistral on
    ToolCallSyntax {
        sign: "[ARGS]",
        markers: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        openings: &[("[TOOL_CALLS]", "")],
        follows_text: true,
        ends_reply: false,
        before_arguments: r"(?:\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\] ",
        notation: Notation::Json,
        between: None,
        end: "",
        write: |name, arguments| format!("[TOOL_CALLS]{name}[ARGS]{}", to_string(arguments)),
    },
    // Mistral v0.3, Nemo and Ministral 8B
    ToolCallSyntax {
        sign: "[TOOL_CALLS]",
        markers: &["[TOOL_CALLS]"],
        openings: &[("[TOOL_CALLS]", LIST_START)],
        write: |name, arguments| {
            format!("[TOOL_CALLS] [{}]", write::json(name, "arguments", arguments))
        },
        ..LIST
    },
    // Granite 3
    ToolCallSyntax {
        sign: "<|tool_call|>",
        markers: &["<|tool_call|>"],
        openings: &[("<|tool_call|>", LIST_START)],
        write: |name, arguments| {
            format!("<|tool_call|>[{}]", write::json(name, "arguments", arguments))
        },
        ..LIST
    },
    // OLMo 3
    ToolCallSyntax {
        sign: "<function_calls>",
        markers: &["<function_calls>", "</function_calls>"],
        openings: &[("<function_calls>", " ")],
        follows_text: true,
        ends_reply: false,
        before_arguments: r"\( ",
        notation: Notation::Pythonic,
        between: Some(r" [,\n] "),
        end: " </function_calls>",
        write: write::pythonic,
    },
    // Gemma 4
    ToolCallSyntax {
        sign: "<|tool_call>",
        markers: &["<|tool_call>", "<tool_call|>", GEMMA_QUOTE],
        openings: &[("<|tool_call>", " call:")],
        follows_text: true,
        ends_reply: false,
        before_arguments: r"\{ ",
        notation: Notation::Gemma,
        between: None,
        end: r" <tool_call\|>",
        write: write::gemma,
    },
    // gpt-oss, from the recipient in a message's header on
    ToolCallSyntax {
        sign: harmony::SIGN,
        markers: &[],
        openings: &[(harmony::RECIPIENT, "")],
        follows_text: true,
        ends_reply: true,
        before_arguments: concat!(
            r"(?:<\|channel\|>(?:commentary|analysis))?",
            r"(?:\x20?<\|constrain\|>\x20?json|\x20json|\x20code)?<\|message\|> ",
        ),
        notation: Notation::Json,
        between: None,
        end: "",
        write: |name, arguments| {
            format!("{}{name} json<|message|>{}", harmony::RECIPIENT, to_string(arguments))
        },
    },
    // Llama 3
    ToolCallSyntax {
        sign: "\"parameters\": ",
        write: |name, arguments| write::json(name, "parameters", arguments),
        ..BARE
    },
    BARE,
];

const BARE: ToolCallSyntax = ToolCallSyntax {
    sign: "",
    markers: &["<|python_tag|>"],
    openings: &[
        ("<|python_tag|>", r#" \{ (?:"type" : "function" , )?"name" : ""#),
        (r#"{"name": ""#, ""),
        (r#"{"name":""#, ""),
        (r#"{"type": "function", "name": ""#, ""),
        (r#"{"type":"function","name":""#, ""),
    ],
    follows_text: false,
    ends_reply: true,
    before_arguments: r#"" , "(?:arguments|parameters)" : "#,
    notation: Notation::Json,
    between: None,
    end: r" \}",
    write: |name, arguments| write::json(name, "arguments", arguments),
};

const LIST_START: &str = r#" \[ \{ "name" : ""#;
/// A JSON list of calls. The model may give each an id, which the reply replaces.
const LIST: ToolCallSyntax = ToolCallSyntax {
    follows_text: true,
    ends_reply: false,
    between: Some(r#"(?: , "id" : "[a-zA-Z0-9]{9}")? \} , \{ "name" : ""#),
    end: r#"(?: , "id" : "[a-zA-Z0-9]{9}")? \} \]"#,
    ..BARE
};

pub fn shown_in(template: &str) -> usize {
    SYNTAXES.iter().position(|syntax| template.contains(syntax.sign)).unwrap_or(DEFAULT)
}
