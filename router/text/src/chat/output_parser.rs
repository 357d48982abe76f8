//! Splits one sequence's output into reasoning, content and tool calls, a token at a time.

use super::reasoning_format::{ReasoningFormatParser, Section, Sections};
use super::tool_calls::{ReasoningToolCallParser, ToolCallDelta, ToolCallParser};
use std::mem::take;

/// What a chunk of the output adds to a response.
pub struct ParsedDelta {
    pub reasoning: String,
    pub text: String,
    pub tool_calls: Vec<ToolCallDelta>,
}

pub struct OutputParser {
    reasoning_parser: ReasoningFormatParser,
    calls: Option<ToolCallParser>,
    reasoning_calls: Option<ReasoningToolCallParser>,
    /// Whether the response has ended with tool calls inside its reasoning.
    has_reasoning_calls: bool,
    /// How many of the latest tokens could still turn out to open the reasoning.
    num_undecided_tokens: usize,
    /// How many tokens the reasoning has, including its tags.
    pub num_reasoning_tokens: usize,
}

impl OutputParser {
    pub(super) fn new(
        reasoning_parser: ReasoningFormatParser,
        calls: Option<ToolCallParser>,
        reasoning_calls: Option<ReasoningToolCallParser>,
    ) -> Self {
        Self {
            reasoning_parser,
            calls,
            reasoning_calls,
            has_reasoning_calls: false,
            num_undecided_tokens: 0,
            num_reasoning_tokens: 0,
        }
    }

    /// Parses one token's text. Set `flush` for the last token, and for a token that no tag can
    /// span.
    pub fn push(&mut self, chunk: String, flush: bool) -> ParsedDelta {
        let was_in_reasoning = self.is_in_reasoning();
        let earlier_blocks = self.reasoning_parser.num_reasoning_blocks();
        let Sections { reasoning, answer, calls } = self.reasoning_parser.push(chunk, flush);
        self.num_undecided_tokens += 1;
        if was_in_reasoning || self.reasoning_parser.num_reasoning_blocks() > earlier_blocks {
            self.num_reasoning_tokens += take(&mut self.num_undecided_tokens);
        } else if self.reasoning_parser.section() != Section::Undecided {
            self.num_undecided_tokens = 0;
        }
        let is_in_reasoning = self.is_in_reasoning();
        let reasoning = match &mut self.reasoning_calls {
            Some(parser) if is_in_reasoning => parser.push(&reasoning),
            Some(parser) => parser.flush_reasoning() + &reasoning,
            None => reasoning,
        };
        let (text, calls) = match (&mut self.calls, calls) {
            (None, _) => (answer, Vec::new()),
            (Some(parser), None) => parser.push(&answer, flush && !is_in_reasoning),
            (Some(parser), Some(calls)) => {
                let (_, deltas) = parser.push(&calls, false);
                (answer, deltas)
            }
        };
        ParsedDelta { reasoning, text, tool_calls: calls }
    }

    /// Adds to the last token's delta what unclosed reasoning has buffered. `is_complete` is
    /// whether the model ended the response itself.
    pub fn finish(&mut self, delta: &mut ParsedDelta, is_complete: bool) {
        let Some(parser) = &mut self.reasoning_calls else { return };
        let calls = if is_complete { parser.take_calls() } else { Vec::new() };
        self.has_reasoning_calls = !calls.is_empty();
        delta.tool_calls.extend(calls);
        delta.reasoning += &parser.flush_reasoning();
    }

    pub fn is_in_reasoning(&self) -> bool {
        self.reasoning_parser.section() == Section::Reasoning
    }

    pub fn is_in_tool_call(&self) -> bool {
        self.calls.as_ref().is_some_and(ToolCallParser::is_in_tool_call)
    }

    pub fn has_tool_calls(&self) -> bool {
        self.has_reasoning_calls || self.calls.as_ref().is_some_and(|calls| calls.num_calls > 0)
    }
}
