//! Describes how a response separates reasoning from its answer, and dispatches to the matching
//! parser.

use super::harmony;
use super::harmony::{Harmony, HarmonyParser};
use super::reasoning::{ReasoningParser, ReasoningTags};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub enum ReasoningFormat {
    #[default]
    Plain,
    Tags(ReasoningTags),
    Harmony(Harmony),
}

impl ReasoningFormat {
    /// Detects the format from the template and the prompt. `continued` is the text of the message
    /// that the response continues.
    pub(super) fn detect(template: &str, prompt: &str, continued: Option<&str>) -> Self {
        if harmony::is_used_by(template) {
            return Self::Harmony(Harmony {
                is_open: continued.is_some(),
                separates_reasoning: true,
            });
        }
        let reasoning = match continued {
            Some(text) => ReasoningTags::for_continuation(template, text),
            None => ReasoningTags::for_new_response(template, prompt),
        };
        reasoning.map_or(Self::Plain, Self::Tags)
    }

    /// Returns the format in which reasoning stays part of the answer.
    pub fn without_reasoning(self) -> Self {
        match self {
            Self::Harmony(harmony) => {
                Self::Harmony(Harmony { separates_reasoning: false, ..harmony })
            }
            _ => Self::Plain,
        }
    }

    pub fn may_reason(self) -> bool {
        match self {
            Self::Plain => false,
            Self::Tags(_) => true,
            Self::Harmony(harmony) => harmony.separates_reasoning,
        }
    }

    /// Returns the tokens that end a response, even if the model's files do not list them.
    pub fn eos_tokens(self) -> &'static [&'static str] {
        if matches!(self, Self::Harmony(_)) { &harmony::EOS_TOKENS } else { &[] }
    }
}

/// What a chunk of the output adds to each section of a response.
#[derive(Default)]
pub struct Sections {
    pub reasoning: String,
    /// The answer may still contain tool calls, unless those have a section of their own.
    pub answer: String,
    pub calls: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Section {
    /// The text so far could turn out to open the reasoning.
    Undecided,
    Reasoning,
    Other,
}

pub enum ReasoningFormatParser {
    Plain,
    Tags(ReasoningParser),
    Harmony(HarmonyParser),
}

impl ReasoningFormatParser {
    /// Parses a chunk. With `flush`, no text stays in the buffer.
    pub fn push(&mut self, chunk: String, flush: bool) -> Sections {
        match self {
            Self::Plain => Sections { answer: chunk, ..Sections::default() },
            Self::Tags(parser) => {
                let (reasoning, answer) = parser.push(&chunk, flush);
                Sections { reasoning, answer, calls: None }
            }
            Self::Harmony(parser) => parser.push(&chunk, flush),
        }
    }

    pub fn section(&self) -> Section {
        match self {
            Self::Plain => Section::Other,
            Self::Tags(parser) => parser.section(),
            Self::Harmony(parser) => parser.section(),
        }
    }

    /// Returns how many blocks of reasoning have begun, even if they have ended since.
    pub fn num_reasoning_blocks(&self) -> usize {
        match self {
            Self::Plain => 0,
            Self::Tags(parser) => parser.has_begun.into(),
            Self::Harmony(parser) => parser.num_reasoning_blocks,
        }
    }
}
