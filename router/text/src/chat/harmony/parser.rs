//! Sorts a reply's messages by their headers, as its text arrives in pieces.

use super::{ANALYSIS, CHANNEL, END, Harmony, MESSAGE, NEXT, RECIPIENT, START};
use crate::chat::reasoning_format::{Section, Sections};
use crate::chat::tags::take_until;
use std::mem::take;

/// A reply that begins in any other way is taken for an answer, so that no text is lost.
const FIRST_WORDS: [&str; 3] = [CHANNEL, START, " to="];
/// Room for the longest name of a function. What is longer is text too.
const MAX_HEADER_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Start,
    Header,
    Thought,
    Answer,
    Call,
}

pub struct HarmonyParser {
    place: Place,
    held: String,
    has_thought: bool,
    has_calls: bool,
    /// Such an answer is the last message, whatever tags its strings hold.
    is_structured: bool,
    answers: usize,
    pub thoughts: usize,
}

impl HarmonyParser {
    pub fn new(channels: Harmony, has_calls: bool, is_structured: bool) -> Self {
        let Harmony { is_open, has_thought } = channels;
        let (place, answers) = if is_open { (Place::Answer, 1) } else { (Place::Start, 0) };
        let held = String::new();
        Self { place, held, has_thought, has_calls, is_structured, answers, thoughts: 0 }
    }

    pub fn section(&self) -> Section {
        match self.place {
            Place::Start | Place::Header => Section::Undecided,
            Place::Thought => Section::Thought,
            Place::Answer | Place::Call => Section::Other,
        }
    }

    pub fn push(&mut self, piece: &str, releases: bool) -> Sections {
        let mut sections = Sections { calls: Some(String::new()), ..Sections::default() };
        for character in piece.chars() {
            self.held.push(character);
            self.read(&mut sections);
        }
        if releases && self.place != Place::Header {
            if self.place == Place::Start && !self.held.is_empty() {
                self.begin(Place::Answer, &mut sections);
            }
            let held = take(&mut self.held);
            if !held.starts_with(END) {
                *self.text(&mut sections) += &held;
            }
        }
        sections
    }

    fn read(&mut self, sections: &mut Sections) {
        match self.place {
            Place::Start => match FIRST_WORDS.iter().find(|word| word.starts_with(&self.held)) {
                Some(word) if **word == self.held => self.place = Place::Header,
                Some(_) => {}
                None => self.begin(Place::Answer, sections),
            },
            Place::Header if self.has_calls && self.held.ends_with(RECIPIENT) => {
                (self.held, self.place) = (RECIPIENT.into(), Place::Call);
            }
            Place::Header if self.held.ends_with(MESSAGE) => {
                let place = self.channel();
                self.held.clear();
                self.begin(place, sections);
            }
            Place::Header if self.held.len() > MAX_HEADER_BYTES => {
                self.begin(self.channel(), sections);
            }
            _ => {}
        }
        match self.place {
            Place::Start | Place::Header => {}
            Place::Call => *self.text(sections) += &take(&mut self.held),
            Place::Answer if self.is_structured => sections.answer += &take(&mut self.held),
            Place::Thought | Place::Answer => {
                let (text, has_ended) = take_until(&mut self.held, NEXT);
                *self.text(sections) += &text;
                if has_ended {
                    self.place = Place::Header;
                }
            }
        }
    }

    fn channel(&self) -> Place {
        if self.has_thought && self.held.contains(ANALYSIS) {
            Place::Thought
        } else {
            Place::Answer
        }
    }

    /// A line feed parts the messages of one section.
    fn begin(&mut self, place: Place, sections: &mut Sections) {
        self.place = place;
        let count = if place == Place::Thought { &mut self.thoughts } else { &mut self.answers };
        *count += 1;
        if *count > 1 {
            self.text(sections).push('\n');
        }
    }

    fn text<'a>(&self, sections: &'a mut Sections) -> &'a mut String {
        match self.place {
            Place::Thought => &mut sections.thought,
            Place::Call => sections.calls.get_or_insert_default(),
            _ => &mut sections.answer,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn read(whole: &str, piece_length: usize) -> [String; 3] {
        let channels = Harmony { is_open: false, has_thought: true };
        let mut reader = HarmonyParser::new(channels, true, false);
        let characters: Vec<_> = whole.chars().collect();
        let pieces = characters.chunks(piece_length).map(|piece| (String::from_iter(piece), false));
        let [mut thought, mut answer, mut calls] = <[String; 3]>::default();
        for (piece, is_last) in pieces.chain([(String::new(), true)]) {
            let sections = reader.push(&piece, is_last);
            thought += &sections.thought;
            answer += &sections.answer;
            calls.extend(sections.calls);
        }
        [thought, answer, calls]
    }

    proptest! {
        #![proptest_config(lorabay_types::seeded!(1000))]

        #[test]
        fn each_message_goes_to_its_channels_section(
            messages in prop::collection::vec(
                ("analysis|commentary|final", r"(é|\n|<\|en|<\|end\|>x|<\|message\|>| to=functions\.){0,4}"),
                1..4,
            ),
            piece_length in 1..30_usize,
        ) {
            let written = messages.iter().map(|(channel, text)| format!("{CHANNEL}{channel}{MESSAGE}{text}"));
            let whole = Vec::from_iter(written).join("<|end|><|start|>assistant");
            let joined = |is_thought| {
                let own = messages.iter().filter(|(channel, _)| (channel == "analysis") == is_thought);
                Vec::from_iter(own.map(|(_, text)| &**text)).join("\n")
            };
            prop_assert_eq!(read(&whole, piece_length), [joined(true), joined(false), String::new()]);
        }
    }

    #[test]
    fn a_thought_that_is_not_set_apart_begins_the_answer() {
        let channels = Harmony { is_open: false, has_thought: false };
        let text = format!("{ANALYSIS}{MESSAGE}Hm{NEXT}assistant{CHANNEL}final{MESSAGE}Yes");
        let sections = HarmonyParser::new(channels, false, false).push(&text, true);
        assert_eq!([sections.thought, sections.answer], ["", "Hm\nYes"]);
    }

    #[test]
    fn text_without_a_header_is_the_answer() {
        for text in ["Yes", " t", "<|chant", &format!("{CHANNEL}{}", "x".repeat(600))] {
            assert_eq!(read(text, 2), ["", text, ""]);
        }
    }
}
