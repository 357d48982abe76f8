//! Takes one reply apart, a token at a time.

use super::reasoning_format::{ReasoningFormatParser, Section, Sections};
use super::tool_calls::{ReasoningCalls, ToolCallDelta, ToolCallParser};
use std::mem::take;

/// What a piece of the output adds to a reply.
pub struct ParsedDelta {
    pub reasoning: String,
    pub text: String,
    pub tool_calls: Vec<ToolCallDelta>,
}

pub struct OutputParser {
    layout: ReasoningFormatParser,
    calls: Option<ToolCallParser>,
    reasoning_calls: Option<ReasoningCalls>,
    /// Whether the reply has ended with calls within its reasoning.
    has_reasoning_calls: bool,
    /// The last pieces, while they could still open a thought.
    undecided: usize,
    /// The pieces of thoughts, with their tags.
    pub num_reasoning_tokens: usize,
}

impl OutputParser {
    pub(super) fn new(
        layout: ReasoningFormatParser,
        calls: Option<ToolCallParser>,
        reasoning_calls: Option<ReasoningCalls>,
    ) -> Self {
        Self {
            layout,
            calls,
            reasoning_calls,
            has_reasoning_calls: false,
            undecided: 0,
            num_reasoning_tokens: 0,
        }
    }

    /// `releases` is for the last piece, and for a token that no tag can span.
    pub fn push(&mut self, piece: String, releases: bool) -> ParsedDelta {
        let (was_thinking, earlier_thoughts) = (self.is_in_reasoning(), self.layout.thoughts());
        let Sections { thought, answer, calls } = self.layout.push(piece, releases);
        self.undecided += 1;
        if was_thinking || self.layout.thoughts() > earlier_thoughts {
            self.num_reasoning_tokens += take(&mut self.undecided);
        } else if self.layout.section() != Section::Undecided {
            self.undecided = 0;
        }
        let is_thinking = self.is_in_reasoning();
        let reasoning = match &mut self.reasoning_calls {
            Some(reader) if is_thinking => reader.push(&thought),
            Some(reader) => reader.release() + &thought,
            None => thought,
        };
        let (text, calls) = match (&mut self.calls, calls) {
            (None, _) => (answer, Vec::new()),
            (Some(reader), None) => reader.push(&answer, releases && !is_thinking),
            (Some(reader), Some(calls)) => (answer, reader.push(&calls, false).1),
        };
        ParsedDelta { reasoning, text, tool_calls: calls }
    }

    /// Adds to the last piece's parts what unclosed reasoning has held back. `is_complete` is
    /// whether the model ended the reply itself.
    pub fn finish(&mut self, parts: &mut ParsedDelta, is_complete: bool) {
        let Some(reader) = &mut self.reasoning_calls else { return };
        let calls = if is_complete { reader.take_calls() } else { Vec::new() };
        self.has_reasoning_calls = !calls.is_empty();
        parts.tool_calls.extend(calls);
        parts.reasoning += &reader.release();
    }

    pub fn is_in_reasoning(&self) -> bool {
        self.layout.section() == Section::Thought
    }

    pub fn is_in_tool_call(&self) -> bool {
        self.calls.as_ref().is_some_and(ToolCallParser::is_calling)
    }

    pub fn has_tool_calls(&self) -> bool {
        self.has_reasoning_calls || self.calls.as_ref().is_some_and(|calls| calls.count > 0)
    }
}
