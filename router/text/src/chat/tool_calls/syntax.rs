//! Describes a tool call syntax, and derives its grammar and its parser of arguments.

use super::json_arguments::JsonArgumentParser;
use super::literal_arguments::LiteralArgumentParser;
use super::xml_arguments::XmlArgumentParser;
use crate::chat::tools::Callable;
use crate::grammar::{Grammar, Notation, literal, pattern, spaced};
use serde_json::Value;

/// A block of tool calls consists of an opening, a name, `before_arguments` and the arguments,
/// followed by `between` and the next name, or by `end`. These parts are regexes without capturing
/// groups, in which a space stands for optional whitespace.
pub struct ToolCallSyntax {
    /// A template that contains this text uses this syntax.
    pub signature: &'static str,
    /// The parts of the syntax that may be special tokens.
    pub markers: &'static [&'static str],
    /// The ways in which a block can begin.
    pub openings: &'static [Opening],
    /// Whether a block may follow text. A call without a tag is recognized only as the whole
    /// response.
    pub follows_text: bool,
    /// Whether a response ends with its first block.
    pub ends_response: bool,
    pub before_arguments: &'static str,
    pub notation: Notation,
    /// Separates two calls of a block. It is `None` if a block has only one call.
    pub between: Option<&'static str>,
    pub end: &'static str,
    /// Writes a whole call from its name and arguments.
    pub write: fn(&str, &Value) -> String,
}

pub struct Opening {
    /// The text after which a tool call must follow.
    pub trigger: &'static str,
    /// The regex from the trigger to the function's name.
    pub lead: &'static str,
}

/// Converts a tool call's streamed arguments into JSON.
pub trait ArgumentParser: Send + Sync {
    /// Parses one character, and appends to the arguments' JSON. Returns whether the arguments have
    /// ended.
    fn parse(&mut self, character: char, json: &mut String) -> bool;
}

impl ToolCallSyntax {
    /// Builds the grammar of a block, from the first call's name to the end.
    pub fn grammar(&self, functions: &[Callable], parallel_tool_calls: bool) -> Grammar {
        let mut lark = vec![format!("BEFORE: {}", pattern(&spaced(self.before_arguments)))];
        let mut calls = Vec::new();
        for (index, function) in functions.iter().enumerate() {
            // This is one terminal, since a name may be a prefix of another.
            lark.push(format!("HEAD{index}: {} BEFORE", literal(&function.name)));
            calls.push(format!("HEAD{index} arguments{index}"));
        }
        let between = self.between.filter(|_| parallel_tool_calls);
        let more = between.map(|between| format!("({} call)*", pattern(&spaced(between))));
        lark.push(format!("call: {}", calls.join("\n  | ")));
        lark.push(format!(
            "start: call {} {}",
            more.unwrap_or_default(),
            pattern(&spaced(self.end))
        ));
        Grammar::Calls {
            lark: lark.join("\n"),
            notation: self.notation,
            schemas: functions.iter().map(|function| function.schema.clone()).collect(),
        }
    }

    pub fn argument_parser(&self, function: &Callable) -> Box<dyn ArgumentParser> {
        match self.notation {
            Notation::Json => Box::<JsonArgumentParser>::default(),
            Notation::Pythonic => Box::new(LiteralArgumentParser::for_pythonic_call()),
            Notation::Gemma => Box::new(LiteralArgumentParser::for_gemma_call()),
            Notation::Xml => Box::new(XmlArgumentParser::new(function.schema.clone())),
        }
    }
}
