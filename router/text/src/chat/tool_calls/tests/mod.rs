//! Tests tool calls against the token bitmasks and the parser, in every syntax.

mod bitmasks;
mod parsing;
mod valid_calls;
mod writer;

use super::SYNTAXES;
use crate::chat::harmony;
use crate::chat::harmony::Harmony;
use crate::chat::{OutputFormat, ReasoningFormat, TemplateFormat, ToolConfig, ToolFunction};
use crate::grammar::{allows, byte_matcher};
use llguidance::Matcher;
use serde_json::Value;

// These are indices into `SYNTAXES`.
const XML: usize = 0;
const HERMES: usize = 1;
const MISTRAL_ARGS: usize = 2;
const MISTRAL_LIST: usize = 3;
const GRANITE: usize = 4;
const OLMO: usize = 5;
const GEMMA: usize = 6;
const HARMONY: usize = 7;
const LLAMA: usize = 8;

/// A parsed response.
#[derive(Debug, Default, PartialEq)]
struct Response {
    reasoning: String,
    text: String,
    calls: Vec<(String, Value)>,
}

/// A chat that offers the strict function `f`, and `f2`, which has no arguments.
struct Chat {
    format: OutputFormat,
    matcher: Matcher,
}

impl Chat {
    fn new(syntax: usize, parameters: &Value, must_call: bool) -> Self {
        let reasoning_format = match SYNTAXES[syntax].signature == harmony::SIGNATURE {
            true => ReasoningFormat::Harmony(Harmony { is_open: false, separates_reasoning: true }),
            false => ReasoningFormat::Plain,
        };
        Self::with_format(TemplateFormat { syntax, reasoning_format }, parameters, must_call)
    }

    fn with_format(template_format: TemplateFormat, parameters: &Value, must_call: bool) -> Self {
        let callable = vec![
            ToolFunction { name: "f".into(), parameters: parameters.clone(), is_strict: true },
            ToolFunction { name: "f2".into(), parameters: Value::Null, is_strict: true },
        ];
        let tools = ToolConfig {
            definitions: Vec::new(),
            callable,
            is_call_required: must_call,
            parallel_tool_calls: true,
        };
        let format = OutputFormat::for_chat(template_format, Some(&tools), None).unwrap();
        let matcher = byte_matcher(format.grammar().unwrap())
            .unwrap_or_else(|error| panic!("{error}: {parameters}"));
        Self { format, matcher }
    }

    /// Returns whether the token bitmasks allow each byte, and then the EOS token.
    fn allows(&self, text: &str) -> bool {
        allows(self.matcher.clone(), text)
    }

    /// Parses the text in chunks of this length, followed by the EOS token.
    fn parse(&self, text: &str, chunk_length: usize) -> Response {
        let characters: Vec<_> = text.chars().collect();
        let mut parser = self.format.parser();
        let chunks = characters.chunks(chunk_length).map(String::from_iter);
        let mut deltas: Vec<_> = chunks.map(|chunk| parser.push(chunk, false)).collect();
        let mut last = parser.push(String::new(), true);
        parser.finish(&mut last, true);
        deltas.push(last);

        let mut response = Response::default();
        let mut calls = Vec::new();
        for delta in deltas {
            response.reasoning += &delta.reasoning;
            response.text += &delta.text;
            for call in delta.tool_calls {
                calls.extend(call.name.map(|name| (name, String::new())));
                calls[call.index].1 += &call.arguments;
            }
        }
        let parse = |json: String| json.parse().unwrap_or_else(|_| panic!("{json} from {text}"));
        response.calls = calls.into_iter().map(|(name, json)| (name, parse(json))).collect();
        response
    }
}
