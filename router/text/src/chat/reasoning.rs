//! The thought that a reply may begin with, and its reader.

use super::message::ChatMessage;
use super::reasoning_format::Section;
use super::tags::take_until;
use serde::{Deserialize, Serialize};
use std::mem::take;

struct Tags {
    /// Text in the templates that use them.
    signs: &'static [&'static str],
    thought: [&'static str; 2],
    /// What the model was trained to put between a thought and its answer.
    gap: &'static str,
    /// What it puts around that answer.
    answer: Option<[&'static str; 2]>,
}

const THINK: [&str; 2] = ["<think>", "</think>"];
const MISTRAL: [&str; 2] = ["[THINK]", "[/THINK]"];
const GEMMA: [&str; 2] = ["<|channel>thought", "<channel|>"];
const GRANITE_3_2: [&str; 2] = ["Here is my thought process:", "Here is my response:"];
/// A template has the first whose sign it shows.
static TAGS: [Tags; 5] = [
    // Granite 3.3
    Tags {
        signs: &["<response></response>"],
        thought: THINK,
        gap: "",
        answer: Some(["<response>", "</response>"]),
    },
    // Qwen, DeepSeek-R1, SmolLM3 and OLMo 3
    Tags { signs: &THINK, thought: THINK, gap: "\n\n", answer: None },
    Tags { signs: &MISTRAL, thought: MISTRAL, gap: "", answer: None },
    Tags { signs: &GEMMA, thought: GEMMA, gap: "", answer: None },
    Tags { signs: &GRANITE_3_2, thought: GRANITE_3_2, gap: "\n\n", answer: None },
];
/// The special tokens that they are made of.
pub const MARKERS: [&str; 6] =
    ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"];
/// What may stand before a tag that must begin the reply.
pub const BLANKS: [char; 2] = [' ', '\n'];

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct ReasoningTags {
    /// An index, so that it can come from another process.
    tags: usize,
    /// Whether the prompt has opened it. Otherwise the model may.
    pub is_open: bool,
}

impl ReasoningTags {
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
        let tags =
            TAGS.iter().position(|tags| tags.signs.iter().any(|sign| template.contains(sign)))?;
        Some(Self { tags, is_open: false })
    }

    fn all_tags(self) -> &'static Tags {
        TAGS.get(self.tags).unwrap_or(&TAGS[0])
    }

    pub(super) fn gap(self) -> &'static str {
        self.all_tags().gap
    }

    pub fn tags(self) -> [&'static str; 2] {
        self.all_tags().thought
    }
}

/// Ministral 3's template shows an earlier thought only as a part of the content.
pub(super) fn write_back(template: &str, messages: &mut [ChatMessage]) {
    let [open, close] = MISTRAL;
    if !template.contains(open) || template.contains("reasoning_content") {
        return;
    }
    for message in messages.iter_mut().filter(|message| message.role() == "assistant") {
        let thought = message.string("reasoning");
        if !thought.is_empty() {
            message.set("content", [open, thought, close, message.text()].concat());
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Before,
    /// The line feeds next to the tags belong to neither thought nor answer.
    Opened,
    Thought,
    Closed,
    /// Before the answer's own tags, and within them.
    Unwrapped,
    Wrapped,
    Answer,
}

pub struct ReasoningParser {
    tags: [&'static str; 2],
    wrapper: Option<[&'static str; 2]>,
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

impl ReasoningParser {
    /// Without a `gap`, all line feeds after the thought are dropped, and so are the answer's tags.
    pub fn new(thought: ReasoningTags, gap: Option<&str>) -> Self {
        let place = if thought.is_open { Place::Opened } else { Place::Before };
        let (held, blanks, line_feeds) = Default::default();
        let wrapper = thought.all_tags().answer.filter(|_| gap.is_none());
        let (gap, has_begun) = (gap.map_or(usize::MAX, str::len), thought.is_open);
        Self { tags: thought.tags(), wrapper, place, held, blanks, line_feeds, gap, has_begun }
    }

    pub fn section(&self) -> Section {
        match self.place {
            Place::Before => Section::Undecided,
            Place::Opened | Place::Thought => Section::Thought,
            _ => Section::Other,
        }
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
            self.gap -= self.skip_line_feeds(self.gap, Place::Unwrapped);
        }
        (thought, self.read_answer(releases))
    }

    fn read_answer(&mut self, releases: bool) -> String {
        let ([open, close], mut answer) = (self.wrapper.unwrap_or_default(), String::new());
        if self.place == Place::Unwrapped {
            match self.held.strip_prefix(open).filter(|_| self.wrapper.is_some()) {
                Some(rest) => (self.held, self.place) = (rest.into(), Place::Wrapped),
                None if releases || !open.starts_with(&self.held) => self.place = Place::Answer,
                None => {}
            }
        }
        if self.place == Place::Wrapped {
            let has_ended;
            (answer, has_ended) = take_until(&mut self.held, close);
            if has_ended {
                self.place = Place::Answer;
            }
        }
        if self.place == Place::Answer || (self.place == Place::Wrapped && releases) {
            answer += &take(&mut self.held);
        }
        answer
    }

    fn read_thought(&mut self, releases: bool) -> String {
        let (sure, has_ended) = take_until(&mut self.held, self.tags[1]);
        if has_ended {
            self.place = Place::Closed;
        } else if releases {
            return "\n".repeat(take(&mut self.line_feeds)) + &sure + &take(&mut self.held);
        }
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
        #![proptest_config(lorabay_types::seeded!(2000))]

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

            let mut reader = ReasoningParser::new(ReasoningTags { tags: 1, is_open }, None);
            let characters: Vec<_> = whole.chars().collect();
            let pieces = characters.chunks(piece_length).map(|piece| (String::from_iter(piece), false));
            let pieces = pieces.chain([(String::new(), true)]);
            let (thought, answer): (String, String) = pieces.map(|(piece, is_last)| reader.push(&piece, is_last)).unzip();
            prop_assert_eq!((&*thought, &*answer), expected);
        }
    }
}
