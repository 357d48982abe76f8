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

    /// What the model was trained to put between a thought and its answer.
    pub(super) fn gap(self) -> &'static str {
        if self.tags == 0 { "\n\n" } else { "" }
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
    /// Those that `held` begins with before a thought, so that they are passed over only once.
    blanks: usize,
    /// Those that the thought so far ends with. They are a part of it only if more follows.
    line_feeds: usize,
    /// The line feeds after the thought that may still be dropped.
    gap: usize,
    /// Whether a thought has begun, even if it has ended since.
    pub has_begun: bool,
}

impl ThoughtReader {
    /// Without a `gap`, all line feeds after the thought are dropped.
    pub fn new(thought: Thought, gap: Option<&str>) -> Self {
        let place = if thought.is_open { Place::Opened } else { Place::Before };
        let (held, blanks, line_feeds) = Default::default();
        let (gap, has_begun) = (gap.map_or(usize::MAX, str::len), thought.is_open);
        Self { tags: thought.tags(), place, held, blanks, line_feeds, gap, has_begun }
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
        let [open, _] = self.tags;
        self.held += piece;
        if self.place == Place::Before {
            let start = self.held[self.blanks..].trim_start_matches(BLANKS);
            self.blanks = self.held.len() - start.len();
            if let Some(rest) = start.strip_prefix(open) {
                (self.held, self.place, self.has_begun) = (rest.into(), Place::Opened, true);
            } else if releases || !open.starts_with(start) {
                self.place = Place::Answer;
            }
        }
        if self.place == Place::Opened {
            self.skip_line_feeds(usize::MAX, Place::Thought);
        }
        let thought =
            if self.place == Place::Thought { self.read_thought(releases) } else { String::new() };
        if self.place == Place::Closed {
            self.gap -= self.skip_line_feeds(self.gap, Place::Answer);
        }
        let answer = if self.place == Place::Answer { take(&mut self.held) } else { String::new() };
        (thought, answer)
    }

    fn read_thought(&mut self, releases: bool) -> String {
        let close = self.tags[1];
        let sure = if let Some((before, after)) = self.held.split_once(close) {
            let before = before.to_owned();
            (self.held, self.place) = (after.into(), Place::Closed);
            before
        } else if releases {
            return "\n".repeat(take(&mut self.line_feeds)) + &take(&mut self.held);
        } else {
            let mut ends = (0..close.len()).rev().filter_map(|length| close.get(..length));
            let length = ends.find_map(|end| self.held.strip_suffix(end)).map_or(0, str::len);
            self.held.drain(..length).collect()
        };
        let text = sure.trim_end_matches('\n');
        let earlier = if text.is_empty() { 0 } else { take(&mut self.line_feeds) };
        self.line_feeds += sure.len() - text.len();
        "\n".repeat(earlier) + text
    }

    /// Returns how many it has dropped, and goes on to `next` once something else has come.
    fn skip_line_feeds(&mut self, most: usize, next: Place) -> usize {
        let count = self.held.bytes().take_while(|byte| *byte == b'\n').count().min(most);
        self.held.drain(..count);
        if !self.held.is_empty() {
            self.place = next;
        }
        count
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

            let mut reader = ThoughtReader::new(Thought { tags: 0, is_open }, None);
            let characters: Vec<_> = whole.chars().collect();
            let pieces = characters.chunks(piece_length).map(|piece| (String::from_iter(piece), false));
            let pieces = pieces.chain([(String::new(), true)]);
            let (thought, answer): (String, String) = pieces.map(|(piece, is_last)| reader.push(&piece, is_last)).unzip();
            prop_assert_eq!((&*thought, &*answer), expected);
        }
    }
}
