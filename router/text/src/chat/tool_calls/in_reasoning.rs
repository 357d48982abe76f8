//! Finds the calls that end a reply whose reasoning was never closed.
//!
//! No grammar applies within reasoning, where a model may also just quote a call. So text that
//! looks like calls is held back. It becomes calls only if the reply ends there and they are valid,
//! and otherwise goes out as reasoning.

use super::parser::{ToolCallDelta, ToolCallParser};
use super::syntax::ToolCallSyntax;
use crate::chat::tools::Callable;
use crate::grammar::ROOT;
use std::mem::take;
use std::sync::Arc;

/// Room for the longest name of a function. What is longer only mentions the trigger.
const MAX_FRAME_BYTES: usize = 512;

pub struct ReasoningCalls {
    /// It has read what is held.
    reader: ToolCallParser,
    may_be_many: bool,
    held: String,
    /// How many line feeds come before that. They are left out next to a call, as next to a tag.
    line_feeds: usize,
    /// One part for each call that is held.
    calls: Vec<ToolCallDelta>,
}

impl ReasoningCalls {
    pub fn new(
        syntax: &'static ToolCallSyntax,
        functions: Arc<[Callable]>,
        may_be_many: bool,
    ) -> Self {
        let reader = ToolCallParser::new(syntax, functions, true);
        Self { reader, may_be_many, held: String::new(), line_feeds: 0, calls: Vec::new() }
    }

    /// Returns the reasoning that can no longer turn out to be calls.
    pub fn push(&mut self, piece: &str) -> String {
        let mut reasoning = String::new();
        for character in piece.chars() {
            self.read(character, &mut reasoning);
        }
        reasoning
    }

    /// Returns all that is held, as reasoning.
    pub fn release(&mut self) -> String {
        self.reader = ToolCallParser::new(self.reader.syntax, self.reader.functions.clone(), true);
        self.calls.clear();
        "\n".repeat(take(&mut self.line_feeds)) + &take(&mut self.held)
    }

    /// Takes what is held as calls, if it is nothing but whole and valid ones.
    pub fn take_calls(&mut self) -> Vec<ToolCallDelta> {
        let is_whole = !self.reader.is_in_block() && self.reader.held.is_empty();
        if !is_whole || self.calls.is_empty() || !self.calls.iter().all(|call| self.is_valid(call))
        {
            return Vec::new();
        }
        let mut calls = take(&mut self.calls);
        if !self.may_be_many {
            calls.truncate(1);
        }
        self.release();
        calls
    }

    fn is_valid(&self, call: &ToolCallDelta) -> bool {
        let function =
            self.reader.functions.iter().find(|each| Some(&each.name) == call.name.as_ref());
        let shapes = function.and_then(|function| function.schema.shapes().ok());
        let arguments = serde_json::from_str(&call.arguments).ok();
        shapes.zip(arguments).is_some_and(|(shapes, arguments)| shapes.accepts(ROOT, &arguments))
    }

    fn read(&mut self, character: char, reasoning: &mut String) {
        self.held.push(character);
        let (text, parts) = self.reader.push(character.encode_utf8(&mut [0; 4]), false);
        for part in parts {
            match self.calls.last_mut().filter(|_| part.name.is_none()) {
                Some(call) => call.arguments += &part.arguments,
                None => self.calls.push(part),
            }
        }
        if !text.is_empty() {
            return self.start_over(self.reader.held.len(), reasoning);
        }
        if self.reader.is_in_frame() {
            let frame = &self.reader.held;
            let triggers = self.reader.syntax.openings.iter().map(|(trigger, _)| *trigger);
            if let Some(trigger) = triggers.clone().find(|trigger| frame.ends_with(trigger)) {
                self.start_over(trigger.len(), reasoning);
            } else if frame.len() > MAX_FRAME_BYTES {
                let longest = triggers.map(str::len).max().unwrap_or(0);
                self.start_over(longest, reasoning);
            }
        }
    }

    /// Gives up what is held, except for the last `bytes`, which may begin other calls.
    fn start_over(&mut self, bytes: usize, reasoning: &mut String) {
        let rest = self.held.split_off(self.held.ceil_char_boundary(self.held.len() - bytes));
        let text_length = self.held.trim_end_matches('\n').len();
        let last_line_feeds = self.held.split_off(text_length).len();
        let earlier_line_feeds = if text_length == 0 { take(&mut self.line_feeds) } else { 0 };
        *reasoning += &self.release();
        self.line_feeds = earlier_line_feeds + last_line_feeds;
        rest.chars().for_each(|character| self.read(character, reasoning));
    }
}
