//! Takes one reply apart, a token at a time.

use super::calls::{CallPart, CallReader, ReasoningCalls};
use super::layout::{LayoutReader, Section, Sections};
use std::mem::take;

/// What a piece of the output adds to a reply.
pub struct Parts {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallPart>,
}

pub struct Reader {
    layout: LayoutReader,
    calls: Option<CallReader>,
    reasoning_calls: Option<ReasoningCalls>,
    /// Whether the reply has ended with calls within its reasoning.
    has_reasoning_calls: bool,
    /// The last pieces, while they could still open a thought.
    undecided: usize,
    /// The pieces of thoughts, with their tags.
    pub thought_pieces: usize,
}

impl Reader {
    pub(super) fn new(
        layout: LayoutReader,
        calls: Option<CallReader>,
        reasoning_calls: Option<ReasoningCalls>,
    ) -> Self {
        Self {
            layout,
            calls,
            reasoning_calls,
            has_reasoning_calls: false,
            undecided: 0,
            thought_pieces: 0,
        }
    }

    /// `releases` is for the last piece, and for a token that no tag can span.
    pub fn push(&mut self, piece: String, releases: bool) -> Parts {
        let (was_thinking, earlier_thoughts) = (self.is_thinking(), self.layout.thoughts());
        let Sections { thought, answer, calls } = self.layout.push(piece, releases);
        self.undecided += 1;
        if was_thinking || self.layout.thoughts() > earlier_thoughts {
            self.thought_pieces += take(&mut self.undecided);
        } else if self.layout.section() != Section::Undecided {
            self.undecided = 0;
        }
        let is_thinking = self.is_thinking();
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
        Parts { reasoning, text, calls }
    }

    /// Adds to the last piece's parts what unclosed reasoning has held back. `is_complete` is
    /// whether the model ended the reply itself.
    pub fn finish(&mut self, parts: &mut Parts, is_complete: bool) {
        let Some(reader) = &mut self.reasoning_calls else { return };
        let calls = if is_complete { reader.take_calls() } else { Vec::new() };
        self.has_reasoning_calls = !calls.is_empty();
        parts.calls.extend(calls);
        parts.reasoning += &reader.release();
    }

    pub fn is_thinking(&self) -> bool {
        self.layout.section() == Section::Thought
    }

    pub fn is_calling(&self) -> bool {
        self.calls.as_ref().is_some_and(CallReader::is_calling)
    }

    pub fn has_calls(&self) -> bool {
        self.has_reasoning_calls || self.calls.as_ref().is_some_and(|calls| calls.count > 0)
    }
}
