//! Calls through the token mask and the reader, in every syntax.

mod cases;
mod reading;
mod spelling;
mod valid_calls;

use super::SYNTAXES;
use crate::chat::harmony;
use crate::chat::harmony::Harmony;
use crate::chat::{OutputFormat, ReasoningFormat, TemplateFormat, ToolConfig, ToolFunction};
use crate::grammar::{allows, byte_matcher};
use llguidance::Matcher;
use serde_json::Value;

const XML: usize = 0;
const HERMES: usize = 1;
const HARMONY: usize = 7;

/// A reply's reasoning, text and calls.
#[derive(Debug, Default, PartialEq)]
struct Reply {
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
        let layout = match SYNTAXES[syntax].sign == harmony::SIGN {
            true => ReasoningFormat::Harmony(Harmony { is_open: false, has_thought: true }),
            false => ReasoningFormat::Plain,
        };
        Self::with_style(TemplateFormat { syntax, reasoning_format: layout }, parameters, must_call)
    }

    fn with_style(style: TemplateFormat, parameters: &Value, must_call: bool) -> Self {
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
        let format = OutputFormat::for_chat(style, Some(&tools), None).unwrap();
        let matcher = byte_matcher(format.grammar().unwrap())
            .unwrap_or_else(|error| panic!("{error}: {parameters}"));
        Self { format, matcher }
    }

    /// Whether each byte is in its mask, and then the end token.
    fn allows(&self, text: &str) -> bool {
        allows(self.matcher.clone(), text)
    }

    /// As the reader takes the text apart in pieces of this length, and then the end token.
    fn read(&self, text: &str, piece_length: usize) -> Reply {
        let characters: Vec<_> = text.chars().collect();
        let mut reader = self.format.parser();
        let pieces = characters.chunks(piece_length).map(String::from_iter);
        let mut all: Vec<_> = pieces.map(|piece| reader.push(piece, false)).collect();
        let mut last = reader.push(String::new(), true);
        reader.finish(&mut last, true);
        all.push(last);

        let mut reply = Reply::default();
        let mut calls = Vec::new();
        for parts in all {
            reply.reasoning += &parts.reasoning;
            reply.text += &parts.text;
            for part in parts.tool_calls {
                calls.extend(part.name.map(|name| (name, String::new())));
                calls[part.index].1 += &part.arguments;
            }
        }
        let parse = |json: String| json.parse().unwrap_or_else(|_| panic!("{json} from {text}"));
        reply.calls = calls.into_iter().map(|(name, json)| (name, parse(json))).collect();
        reply
    }
}
