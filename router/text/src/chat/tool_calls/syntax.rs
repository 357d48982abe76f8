//! What describes a syntax of calls, and the grammar that follows from it.

use super::json::JsonReader;
use super::literals::LiteralReader;
use super::xml::XmlReader;
use crate::chat::tools::Callable;
use crate::grammar::{Grammar, Notation, literal, pattern, spaced};
use serde_json::Value;

/// A block of calls reads: an opening, a name, `before_arguments` and arguments; then `between` and
/// the next name, or `end`. These parts are regexes without capturing groups, in which a space
/// stands for optional whitespace.
pub struct ToolCallSyntax {
    /// Text in the templates that use it.
    pub sign: &'static str,
    /// Its parts that may be special tokens.
    pub markers: &'static [&'static str],
    /// Each is a trigger, after which a call must follow, and the regex from there to the name.
    pub openings: &'static [(&'static str, &'static str)],
    /// Without a tag, a call can be told from text only by being the whole reply.
    pub follows_text: bool,
    /// Whether a reply ends with its first block.
    pub ends_reply: bool,
    pub before_arguments: &'static str,
    pub notation: Notation,
    /// `None` if a block has only one call.
    pub between: Option<&'static str>,
    pub end: &'static str,
    /// A whole call, from its name and arguments.
    pub write: fn(&str, &Value) -> String,
}

pub trait ArgumentReader: Send + Sync {
    /// Adds to the arguments' JSON text. Returns whether they have ended.
    fn read(&mut self, character: char, json: &mut String) -> bool;
}

impl ToolCallSyntax {
    /// For a block, from the first call's name to the end.
    pub fn grammar(&self, functions: &[Callable], may_call_many: bool) -> Grammar {
        let mut lark = vec![format!("BEFORE: {}", pattern(&spaced(self.before_arguments)))];
        let mut calls = Vec::new();
        for (index, function) in functions.iter().enumerate() {
            // One terminal, as a name may be the start of another.
            lark.push(format!("HEAD{index}: {} BEFORE", literal(&function.name)));
            calls.push(format!("HEAD{index} arguments{index}"));
        }
        let between = self.between.filter(|_| may_call_many);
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

    pub fn argument_reader(&self, function: &Callable) -> Box<dyn ArgumentReader> {
        match self.notation {
            Notation::Json => Box::<JsonReader>::default(),
            Notation::Pythonic => Box::new(LiteralReader::of_pythonic_call()),
            Notation::Gemma => Box::new(LiteralReader::of_gemma_call()),
            Notation::Xml => Box::new(XmlReader::new(function.schema.clone())),
        }
    }
}
