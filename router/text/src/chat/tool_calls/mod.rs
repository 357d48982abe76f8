//! Lists the syntaxes in which models call tools. Each entry of [`SYNTAXES`] yields both the
//! grammar that keeps tool calls valid and the parser that extracts them.

mod in_reasoning;
mod json_arguments;
mod literal_arguments;
mod parser;
mod syntax;
#[cfg(test)]
mod tests;
mod write;
mod xml_arguments;

pub use in_reasoning::ReasoningToolCallParser;
pub use parser::{ToolCallDelta, ToolCallParser};
pub use syntax::{Opening, ToolCallSyntax};

use super::harmony;
use super::python_json::to_string;
use crate::grammar::{GEMMA_QUOTE, Notation};

/// The index of the syntax for a template that does not support tools.
pub const DEFAULT_SYNTAX: usize = 1;

/// A template uses the first syntax whose `signature` it contains.
pub static SYNTAXES: [ToolCallSyntax; 10] = [
    // Qwen3-Coder and Qwen3.5
    ToolCallSyntax {
        signature: "<function=",
        markers: &["<tool_call>", "</tool_call>"],
        openings: &[Opening { trigger: "<tool_call>", lead: " <function=" }],
        follows_text: true,
        ends_response: false,
        before_arguments: "> ",
        notation: Notation::Xml,
        between: None,
        end: " </tool_call>",
        write: write::xml,
    },
    // Hermes, Qwen, SmolLM3 and Granite 4
    ToolCallSyntax {
        signature: "<tool_call>",
        markers: &["<tool_call>", "</tool_call>"],
        openings: &[Opening { trigger: "<tool_call>", lead: r#" \{ "name" : ""# }],
        between: None,
        end: r" \} </tool_call>",
        write: |name, arguments| {
            format!("<tool_call>\n{}\n</tool_call>", write::json(name, "arguments", arguments))
        },
        ..LIST
    },
    // Mistral from Devstral and Magistral on
    ToolCallSyntax {
        signature: "[ARGS]",
        markers: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        openings: &[Opening { trigger: "[TOOL_CALLS]", lead: "" }],
        follows_text: true,
        ends_response: false,
        before_arguments: r"(?:\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\] ",
        notation: Notation::Json,
        between: None,
        end: "",
        write: |name, arguments| format!("[TOOL_CALLS]{name}[ARGS]{}", to_string(arguments)),
    },
    // Mistral v0.3, Nemo and Ministral 8B
    ToolCallSyntax {
        signature: "[TOOL_CALLS]",
        markers: &["[TOOL_CALLS]"],
        openings: &[Opening { trigger: "[TOOL_CALLS]", lead: LIST_START }],
        write: |name, arguments| {
            format!("[TOOL_CALLS] [{}]", write::json(name, "arguments", arguments))
        },
        ..LIST
    },
    // Granite 3
    ToolCallSyntax {
        signature: "<|tool_call|>",
        markers: &["<|tool_call|>"],
        openings: &[Opening { trigger: "<|tool_call|>", lead: LIST_START }],
        write: |name, arguments| {
            format!("<|tool_call|>[{}]", write::json(name, "arguments", arguments))
        },
        ..LIST
    },
    // OLMo 3
    ToolCallSyntax {
        signature: "<function_calls>",
        markers: &["<function_calls>", "</function_calls>"],
        openings: &[Opening { trigger: "<function_calls>", lead: " " }],
        follows_text: true,
        ends_response: false,
        before_arguments: r"\( ",
        notation: Notation::Pythonic,
        between: Some(r" [,\n] "),
        end: " </function_calls>",
        write: write::pythonic,
    },
    // Gemma 4
    ToolCallSyntax {
        signature: "<|tool_call>",
        markers: &["<|tool_call>", "<tool_call|>", GEMMA_QUOTE],
        openings: &[Opening { trigger: "<|tool_call>", lead: " call:" }],
        follows_text: true,
        ends_response: false,
        before_arguments: r"\{ ",
        notation: Notation::Gemma,
        between: None,
        end: r" <tool_call\|>",
        write: write::gemma,
    },
    // gpt-oss, from the recipient in a message's header on
    ToolCallSyntax {
        signature: harmony::SIGNATURE,
        markers: &[],
        openings: &[Opening { trigger: harmony::RECIPIENT, lead: "" }],
        follows_text: true,
        ends_response: true,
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
        signature: "\"parameters\": ",
        write: |name, arguments| write::json(name, "parameters", arguments),
        ..BARE
    },
    BARE,
];

/// A call that is a JSON object without tags.
const BARE: ToolCallSyntax = ToolCallSyntax {
    signature: "",
    markers: &["<|python_tag|>"],
    openings: &[
        Opening { trigger: "<|python_tag|>", lead: r#" \{ (?:"type" : "function" , )?"name" : ""# },
        Opening { trigger: r#"{"name": ""#, lead: "" },
        Opening { trigger: r#"{"name":""#, lead: "" },
        Opening { trigger: r#"{"type": "function", "name": ""#, lead: "" },
        Opening { trigger: r#"{"type":"function","name":""#, lead: "" },
    ],
    follows_text: false,
    ends_response: true,
    before_arguments: r#"" , "(?:arguments|parameters)" : "#,
    notation: Notation::Json,
    between: None,
    end: r" \}",
    write: |name, arguments| write::json(name, "arguments", arguments),
};

const LIST_START: &str = r#" \[ \{ "name" : ""#;
/// The base of the syntaxes with a JSON list of calls. The model may give each an id, which the
/// response replaces.
const LIST: ToolCallSyntax = ToolCallSyntax {
    follows_text: true,
    ends_response: false,
    between: Some(r#"(?: , "id" : "[a-zA-Z0-9]{9}")? \} , \{ "name" : ""#),
    end: r#"(?: , "id" : "[a-zA-Z0-9]{9}")? \} \]"#,
    ..BARE
};

/// Returns the index of the syntax that a template uses.
pub fn detect_syntax(template: &str) -> usize {
    SYNTAXES.iter().position(|syntax| template.contains(syntax.signature)).unwrap_or(DEFAULT_SYNTAX)
}
