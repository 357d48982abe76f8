//! How a reply sets its thought apart from its answer, and the reader that follows it.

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
    /// `continued` is the text of the message that the reply continues.
    pub(super) fn after(template: &str, prompt: &str, continued: Option<&str>) -> Self {
        if harmony::are_shown_in(template) {
            return Self::Harmony(Harmony { is_open: continued.is_some(), has_thought: true });
        }
        let thought = match continued {
            Some(text) => ReasoningTags::within(template, text),
            None => ReasoningTags::after(template, prompt),
        };
        thought.map_or(Self::Plain, Self::Tags)
    }

    /// Where a thought is a part of the answer.
    pub fn without_reasoning(self) -> Self {
        match self {
            Self::Harmony(channels) => Self::Harmony(Harmony { has_thought: false, ..channels }),
            _ => Self::Plain,
        }
    }

    pub fn may_reason(self) -> bool {
        match self {
            Self::Plain => false,
            Self::Tags(_) => true,
            Self::Harmony(channels) => channels.has_thought,
        }
    }

    /// The tokens that end a reply, even if the model's files do not list them.
    pub fn eos_tokens(self) -> &'static [&'static str] {
        if matches!(self, Self::Harmony(_)) { &harmony::ENDINGS } else { &[] }
    }
}

/// What a piece of the output adds to each section of a reply.
#[derive(Default)]
pub struct Sections {
    pub thought: String,
    /// It may still hold calls, unless those have a section of their own.
    pub answer: String,
    pub calls: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Section {
    /// In what could turn out to open a thought.
    Undecided,
    Thought,
    Other,
}

pub enum ReasoningFormatParser {
    Plain,
    Thought(ReasoningParser),
    Channels(HarmonyParser),
}

impl ReasoningFormatParser {
    /// `releases` holds no text back.
    pub fn push(&mut self, piece: String, releases: bool) -> Sections {
        match self {
            Self::Plain => Sections { answer: piece, ..Sections::default() },
            Self::Thought(reader) => {
                let (thought, answer) = reader.push(&piece, releases);
                Sections { thought, answer, calls: None }
            }
            Self::Channels(reader) => reader.push(&piece, releases),
        }
    }

    pub fn section(&self) -> Section {
        match self {
            Self::Plain => Section::Other,
            Self::Thought(reader) => reader.section(),
            Self::Channels(reader) => reader.section(),
        }
    }

    /// How many have begun, even if they have ended since.
    pub fn thoughts(&self) -> usize {
        match self {
            Self::Plain => 0,
            Self::Thought(reader) => reader.has_begun.into(),
            Self::Channels(reader) => reader.thoughts,
        }
    }
}
