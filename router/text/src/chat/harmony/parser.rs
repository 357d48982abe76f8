//! Parses a streamed harmony response, and routes each message to a section by its header.

use super::{ANALYSIS, CHANNEL, END, Harmony, MESSAGE, NEXT, RECIPIENT, START};
use crate::chat::reasoning_format::{Section, Sections};
use crate::chat::tag_scanner::take_until;
use std::mem::take;

/// A response that begins in any other way is treated as an answer, so that no text is lost.
const HEADER_STARTS: [&str; 3] = [CHANNEL, START, " to="];
/// This leaves room for the longest function name. A longer header is treated as text.
const MAX_HEADER_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Start,
    Header,
    Reasoning,
    Answer,
    Call,
}

pub struct HarmonyParser {
    state: State,
    buffer: String,
    separates_reasoning: bool,
    has_calls: bool,
    /// Structured output is the last message, whatever tags its strings contain.
    is_structured: bool,
    num_answers: usize,
    pub num_reasoning_blocks: usize,
}

impl HarmonyParser {
    pub fn new(harmony: Harmony, has_calls: bool, is_structured: bool) -> Self {
        Self {
            state: if harmony.is_open { State::Answer } else { State::Start },
            buffer: String::new(),
            separates_reasoning: harmony.separates_reasoning,
            has_calls,
            is_structured,
            num_answers: harmony.is_open.into(),
            num_reasoning_blocks: 0,
        }
    }

    pub fn section(&self) -> Section {
        match self.state {
            State::Start | State::Header => Section::Undecided,
            State::Reasoning => Section::Reasoning,
            State::Answer | State::Call => Section::Other,
        }
    }

    pub fn push(&mut self, chunk: &str, flush: bool) -> Sections {
        let mut sections = Sections { calls: Some(String::new()), ..Sections::default() };
        for character in chunk.chars() {
            self.buffer.push(character);
            self.parse(&mut sections);
        }
        if flush && self.state != State::Header {
            if self.state == State::Start && !self.buffer.is_empty() {
                self.begin(State::Answer, &mut sections);
            }
            let buffer = take(&mut self.buffer);
            if !buffer.starts_with(END) {
                *self.section_text(&mut sections) += &buffer;
            }
        }
        sections
    }

    /// Advances the state after one character has been added to the buffer.
    fn parse(&mut self, sections: &mut Sections) {
        match self.state {
            State::Start => {
                match HEADER_STARTS.iter().find(|start| start.starts_with(&self.buffer)) {
                    Some(start) if **start == self.buffer => self.state = State::Header,
                    Some(_) => {}
                    None => self.begin(State::Answer, sections),
                }
            }
            State::Header if self.has_calls && self.buffer.ends_with(RECIPIENT) => {
                self.buffer = RECIPIENT.into();
                self.state = State::Call;
            }
            State::Header if self.buffer.ends_with(MESSAGE) => {
                let state = self.channel();
                self.buffer.clear();
                self.begin(state, sections);
            }
            State::Header if self.buffer.len() > MAX_HEADER_BYTES => {
                self.begin(self.channel(), sections);
            }
            _ => {}
        }
        match self.state {
            State::Start | State::Header => {}
            State::Call => *self.section_text(sections) += &take(&mut self.buffer),
            State::Answer if self.is_structured => sections.answer += &take(&mut self.buffer),
            State::Reasoning | State::Answer => {
                let (text, has_ended) = take_until(&mut self.buffer, NEXT);
                *self.section_text(sections) += &text;
                if has_ended {
                    self.state = State::Header;
                }
            }
        }
    }

    /// Returns the state for the message whose header is in the buffer.
    fn channel(&self) -> State {
        if self.separates_reasoning && self.buffer.contains(ANALYSIS) {
            State::Reasoning
        } else {
            State::Answer
        }
    }

    /// Begins a message. A newline separates the messages of one section.
    fn begin(&mut self, state: State, sections: &mut Sections) {
        self.state = state;
        let count = if state == State::Reasoning {
            &mut self.num_reasoning_blocks
        } else {
            &mut self.num_answers
        };
        *count += 1;
        if *count > 1 {
            self.section_text(sections).push('\n');
        }
    }

    /// Returns the section to which the current message belongs.
    fn section_text<'a>(&self, sections: &'a mut Sections) -> &'a mut String {
        match self.state {
            State::Reasoning => &mut sections.reasoning,
            State::Call => sections.calls.get_or_insert_default(),
            _ => &mut sections.answer,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn parse(whole: &str, chunk_length: usize) -> [String; 3] {
        let harmony = Harmony { is_open: false, separates_reasoning: true };
        let mut parser = HarmonyParser::new(harmony, true, false);
        let characters: Vec<_> = whole.chars().collect();
        let chunks = characters.chunks(chunk_length).map(|chunk| (String::from_iter(chunk), false));
        let [mut reasoning, mut answer, mut calls] = <[String; 3]>::default();
        for (chunk, is_last) in chunks.chain([(String::new(), true)]) {
            let sections = parser.push(&chunk, is_last);
            reasoning += &sections.reasoning;
            answer += &sections.answer;
            calls.extend(sections.calls);
        }
        [reasoning, answer, calls]
    }

    proptest! {
        #![proptest_config(lorabay_types::seeded!(1000))]

        #[test]
        fn each_message_goes_to_its_channels_section(
            messages in prop::collection::vec(
                ("analysis|commentary|final", r"(é|\n|<\|en|<\|end\|>x|<\|message\|>| to=functions\.){0,4}"),
                1..4,
            ),
            chunk_length in 1..30_usize,
        ) {
            let written = messages.iter().map(|(channel, text)| format!("{CHANNEL}{channel}{MESSAGE}{text}"));
            let whole = Vec::from_iter(written).join("<|end|><|start|>assistant");
            let joined = |is_reasoning| {
                let selected = messages.iter().filter(|(channel, _)| (channel == "analysis") == is_reasoning);
                Vec::from_iter(selected.map(|(_, text)| &**text)).join("\n")
            };
            prop_assert_eq!(parse(&whole, chunk_length), [joined(true), joined(false), String::new()]);
        }
    }

    #[test]
    fn reasoning_that_is_not_separated_begins_the_answer() {
        let harmony = Harmony { is_open: false, separates_reasoning: false };
        let text = format!("{ANALYSIS}{MESSAGE}Hm{NEXT}assistant{CHANNEL}final{MESSAGE}Yes");
        let sections = HarmonyParser::new(harmony, false, false).push(&text, true);
        assert_eq!([sections.reasoning, sections.answer], ["", "Hm\nYes"]);
    }

    #[test]
    fn text_without_a_header_is_the_answer() {
        for text in ["Yes", " t", "<|chant", &format!("{CHANNEL}{}", "x".repeat(600))] {
            assert_eq!(parse(text, 2), ["", text, ""]);
        }
    }
}
