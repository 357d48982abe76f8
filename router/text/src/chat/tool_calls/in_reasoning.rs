//! Finds the tool calls that end a response whose reasoning was never closed.
//!
//! No grammar applies inside reasoning, where a model may also just quote a call. So text that
//! looks like tool calls is buffered. It becomes tool calls only if the response ends there and
//! they are valid, and is otherwise returned as reasoning.

use super::parser::{ToolCallDelta, ToolCallParser};
use super::syntax::ToolCallSyntax;
use crate::chat::tools::Callable;
use crate::grammar::ROOT;
use std::mem::take;
use std::sync::Arc;

/// This leaves room for the longest function name. A longer frame only mentions the trigger.
const MAX_FRAME_BYTES: usize = 512;

pub struct ReasoningToolCallParser {
    /// This parser has consumed the text in `buffer`.
    parser: ToolCallParser,
    parallel_tool_calls: bool,
    buffer: String,
    /// How many newlines precede the buffer. They are dropped before a call, as before a tag.
    pending_newlines: usize,
    /// One delta for each call in the buffer.
    calls: Vec<ToolCallDelta>,
}

impl ReasoningToolCallParser {
    pub fn new(
        syntax: &'static ToolCallSyntax,
        functions: Arc<[Callable]>,
        parallel_tool_calls: bool,
    ) -> Self {
        let parser = ToolCallParser::new(syntax, functions, true);
        Self {
            parser,
            parallel_tool_calls,
            buffer: String::new(),
            pending_newlines: 0,
            calls: Vec::new(),
        }
    }

    /// Returns the reasoning that can no longer turn out to be calls.
    pub fn push(&mut self, chunk: &str) -> String {
        let mut reasoning = String::new();
        for character in chunk.chars() {
            self.parse(character, &mut reasoning);
        }
        reasoning
    }

    /// Returns the whole buffer as reasoning.
    pub fn flush_reasoning(&mut self) -> String {
        self.parser = ToolCallParser::new(self.parser.syntax, self.parser.functions.clone(), true);
        self.calls.clear();
        "\n".repeat(take(&mut self.pending_newlines)) + &take(&mut self.buffer)
    }

    /// Takes the buffer as tool calls, if it contains nothing but complete and valid ones.
    pub fn take_calls(&mut self) -> Vec<ToolCallDelta> {
        let is_complete = !self.parser.is_in_block() && self.parser.buffer.is_empty();
        if !is_complete
            || self.calls.is_empty()
            || !self.calls.iter().all(|call| self.is_valid(call))
        {
            return Vec::new();
        }
        let mut calls = take(&mut self.calls);
        if !self.parallel_tool_calls {
            calls.truncate(1);
        }
        self.flush_reasoning();
        calls
    }

    fn is_valid(&self, call: &ToolCallDelta) -> bool {
        let function = self
            .parser
            .functions
            .iter()
            .find(|function| Some(&function.name) == call.name.as_ref());
        let shapes = function.and_then(|function| function.schema.shapes().ok());
        let arguments = serde_json::from_str(&call.arguments).ok();
        shapes.zip(arguments).is_some_and(|(shapes, arguments)| shapes.accepts(ROOT, &arguments))
    }

    fn parse(&mut self, character: char, reasoning: &mut String) {
        self.buffer.push(character);
        let (text, deltas) = self.parser.push(character.encode_utf8(&mut [0; 4]), false);
        for delta in deltas {
            match self.calls.last_mut().filter(|_| delta.name.is_none()) {
                Some(call) => call.arguments += &delta.arguments,
                None => self.calls.push(delta),
            }
        }
        if !text.is_empty() {
            return self.restart(self.parser.buffer.len(), reasoning);
        }
        if self.parser.is_in_frame() {
            let frame = &self.parser.buffer;
            let triggers = self.parser.syntax.openings.iter().map(|opening| opening.trigger);
            if let Some(trigger) = triggers.clone().find(|trigger| frame.ends_with(trigger)) {
                self.restart(trigger.len(), reasoning);
            } else if frame.len() > MAX_FRAME_BYTES {
                let longest = triggers.map(str::len).max().unwrap_or(0);
                self.restart(longest, reasoning);
            }
        }
    }

    /// Moves the buffer into `reasoning`, except for the last `bytes`, which may begin another
    /// call.
    fn restart(&mut self, bytes: usize, reasoning: &mut String) {
        let rest = self.buffer.split_off(self.buffer.ceil_char_boundary(self.buffer.len() - bytes));
        let text_length = self.buffer.trim_end_matches('\n').len();
        let trailing_newlines = self.buffer.split_off(text_length).len();
        let earlier_newlines = if text_length == 0 { take(&mut self.pending_newlines) } else { 0 };
        *reasoning += &self.flush_reasoning();
        self.pending_newlines = earlier_newlines + trailing_newlines;
        rest.chars().for_each(|character| self.parse(character, reasoning));
    }
}
