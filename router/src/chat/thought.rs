//! The thought that a reply may begin with, and its reader.

use serde::{Deserialize, Serialize};
use std::mem::take;

/// What opens and closes a thought: for Qwen3 and DeepSeek-R1, for Mistral, and for Gemma 4.
const TAGS: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<|channel>thought", "<channel|>"]];
/// The special tokens that they are made of.
pub const MARKERS: [&str; 6] =
    ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"];
/// What may stand before a tag that must begin the reply.
pub const BLANKS: [char; 2] = [' ', '\n'];

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Thought {
    /// An index, so that it can come from another process.
    tags: usize,
    /// Whether the prompt has opened it. Otherwise the model may.
    pub is_open: bool,
}

impl Thought {
    /// For a new reply. A prompt that ends by closing a thought has switched thinking off.
    pub(super) fn after(template: &str, prompt: &str) -> Option<Self> {
        let (thought, prompt) = (Self::shown_in(template)?, prompt.trim_end());
        let [open, close] = thought.tags();
        (!prompt.ends_with(close)).then_some(Self { is_open: prompt.ends_with(open), ..thought })
    }

    /// For a message that is continued.
    pub(super) fn within(template: &str, text: &str) -> Option<Self> {
        let thought = Self::shown_in(template)?;
        let [open, close] = thought.tags();
        (text.rfind(open) > text.rfind(close)).then_some(Self { is_open: true, ..thought })
    }

    fn shown_in(template: &str) -> Option<Self> {
        let tags = TAGS.iter().position(|tags| tags.iter().any(|tag| template.contains(tag)))?;
        Some(Self { tags, is_open: false })
    }

    pub fn tags(self) -> [&'static str; 2] {
        *TAGS.get(self.tags).unwrap_or(&TAGS[0])
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Before,
    /// The line feeds next to the tags belong to neither thought nor answer.
    Opened,
    Thought,
    Closed,
    Answer,
}

pub struct ThoughtReader {
    tags: [&'static str; 2],
    place: Place,
    held: String,
    /// Whether a thought has begun, even if it has ended since.
    pub has_begun: bool,
}

impl ThoughtReader {
    pub fn new(thought: Thought) -> Self {
        let place = if thought.is_open { Place::Opened } else { Place::Before };
        Self { tags: thought.tags(), place, held: String::new(), has_begun: thought.is_open }
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.place, Place::Opened | Place::Thought)
    }

    /// Whether what was read could still turn out to be the opening tag.
    pub fn is_undecided(&self) -> bool {
        self.place == Place::Before
    }

    /// Returns what the piece adds to the thought and to the answer. `releases` holds nothing back.
    pub fn push(&mut self, piece: &str, releases: bool) -> (String, String) {
        let ([open, close], mut thought) = (self.tags, String::new());
        self.held += piece;
        if self.place == Place::Before {
            let start = self.held.trim_start_matches(BLANKS);
            if let Some(rest) = start.strip_prefix(open) {
                (self.held, self.place, self.has_begun) = (rest.into(), Place::Opened, true);
            } else if releases || !open.starts_with(start) {
                self.place = Place::Answer;
            }
        }
        self.skip_line_feeds(Place::Opened, Place::Thought);
        if self.place == Place::Thought {
            if let Some((before, after)) = self.held.split_once(close) {
                thought = before.trim_end_matches('\n').into();
                (self.held, self.place) = (after.into(), Place::Closed);
            } else if releases {
                thought = take(&mut self.held);
            } else {
                let mut ends = (0..close.len()).rev().filter_map(|length| close.get(..length));
                let sure = ends.find_map(|end| self.held.strip_suffix(end)).unwrap_or_default();
                let length = sure.trim_end_matches('\n').len();
                thought = self.held.drain(..length).collect();
            }
        }
        self.skip_line_feeds(Place::Closed, Place::Answer);
        let answer = if self.place == Place::Answer { take(&mut self.held) } else { String::new() };
        (thought, answer)
    }

    fn skip_line_feeds(&mut self, from: Place, to: Place) {
        if self.place == from {
            self.held = self.held.trim_start_matches('\n').into();
            self.place = if self.held.is_empty() { from } else { to };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn pieces_come_apart_as_the_whole_would(
            parts in prop::collection::vec("<think>|</think>|</?th|\n| |é", 0..8),
            piece_length in 1..12_usize,
            is_open: bool,
        ) {
            let whole = parts.concat();
            let opened = whole.trim_start_matches(BLANKS).strip_prefix("<think>");
            let expected = match if is_open { Some(&*whole) } else { opened } {
                None => ("", &*whole),
                Some(rest) => match rest.trim_start_matches('\n').split_once("</think>") {
                    None => (rest.trim_start_matches('\n'), ""),
                    Some((thought, answer)) => (thought.trim_end_matches('\n'), answer.trim_start_matches('\n')),
                },
            };

            let mut reader = ThoughtReader::new(Thought { tags: 0, is_open });
            let characters: Vec<_> = whole.chars().collect();
            let pieces = characters.chunks(piece_length).map(|piece| (String::from_iter(piece), false));
            let pieces = pieces.chain([(String::new(), true)]);
            let (thought, answer): (String, String) = pieces.map(|(piece, is_last)| reader.push(&piece, is_last)).unzip();
            prop_assert_eq!((&*thought, &*answer), expected);
        }
    }
}
