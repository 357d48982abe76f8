//! Detects the tags around the reasoning that a response may begin with, and parses it from a
//! stream.

use super::message::ChatMessage;
use super::reasoning_format::Section;
use super::tag_scanner::take_until;
use serde::{Deserialize, Serialize};
use std::mem::take;

struct TagSet {
    /// A template that contains any of these strings uses this tag set.
    signatures: &'static [&'static str],
    reasoning: [&'static str; 2],
    /// What the model was trained to put between its reasoning and its answer.
    gap: &'static str,
    /// The tags that it puts around that answer.
    answer: Option<[&'static str; 2]>,
}

const THINK: [&str; 2] = ["<think>", "</think>"];
const MISTRAL: [&str; 2] = ["[THINK]", "[/THINK]"];
const GEMMA: [&str; 2] = ["<|channel>thought", "<channel|>"];
const GRANITE_3_2: [&str; 2] = ["Here is my thought process:", "Here is my response:"];
/// A template uses the first tag set whose signature it contains.
static TAG_SETS: [TagSet; 5] = [
    // Granite 3.3
    TagSet {
        signatures: &["<response></response>"],
        reasoning: THINK,
        gap: "",
        answer: Some(["<response>", "</response>"]),
    },
    // Qwen, DeepSeek-R1, SmolLM3 and OLMo 3
    TagSet { signatures: &THINK, reasoning: THINK, gap: "\n\n", answer: None },
    TagSet { signatures: &MISTRAL, reasoning: MISTRAL, gap: "", answer: None },
    TagSet { signatures: &GEMMA, reasoning: GEMMA, gap: "", answer: None },
    TagSet { signatures: &GRANITE_3_2, reasoning: GRANITE_3_2, gap: "\n\n", answer: None },
];
/// The special tokens of which the tags are made.
pub const MARKERS: [&str; 6] =
    ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"];
/// The characters that may precede a tag that must begin the response.
pub const BLANKS: [char; 2] = [' ', '\n'];

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct ReasoningTags {
    /// The index into `TAG_SETS`. Unlike a reference, it can come from a sandboxed process.
    index: usize,
    /// Whether the prompt has opened the reasoning. Otherwise the model may open it.
    pub is_open: bool,
}

impl ReasoningTags {
    /// Detects the tags for a new response. A prompt that ends with the closing tag has switched
    /// reasoning off.
    pub(super) fn for_new_response(template: &str, prompt: &str) -> Option<Self> {
        let reasoning = Self::detect(template)?;
        let prompt = prompt.trim_end();
        let [open, close] = reasoning.tags();
        (!prompt.ends_with(close)).then_some(Self { is_open: prompt.ends_with(open), ..reasoning })
    }

    /// Detects the tags for a continued message, if its `text` ends inside the reasoning.
    pub(super) fn for_continuation(template: &str, text: &str) -> Option<Self> {
        let reasoning = Self::detect(template)?;
        let [open, close] = reasoning.tags();
        (text.rfind(open) > text.rfind(close)).then_some(Self { is_open: true, ..reasoning })
    }

    fn detect(template: &str) -> Option<Self> {
        let index = TAG_SETS.iter().position(|tags| {
            tags.signatures.iter().any(|signature| template.contains(signature))
        })?;
        Some(Self { index, is_open: false })
    }

    fn tag_set(self) -> &'static TagSet {
        TAG_SETS.get(self.index).unwrap_or(&TAG_SETS[0])
    }

    pub(super) fn gap(self) -> &'static str {
        self.tag_set().gap
    }

    /// Returns the opening and the closing tag.
    pub fn tags(self) -> [&'static str; 2] {
        self.tag_set().reasoning
    }
}

/// Writes earlier reasoning into the content, which is the only place where Ministral 3's template
/// shows it.
pub(super) fn write_into_content(template: &str, messages: &mut [ChatMessage]) {
    let [open, close] = MISTRAL;
    if !template.contains(open) || template.contains("reasoning_content") {
        return;
    }
    for message in messages.iter_mut().filter(|message| message.role() == "assistant") {
        let reasoning = message.string("reasoning");
        if !reasoning.is_empty() {
            message.set("content", [open, reasoning, close, message.text()].concat());
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    BeforeReasoning,
    /// The newlines next to the tags belong to neither the reasoning nor the answer.
    AfterOpenTag,
    Reasoning,
    AfterCloseTag,
    /// The answer may still open tags of its own.
    BeforeAnswerTag,
    InAnswerTags,
    Answer,
}

pub struct ReasoningParser {
    tags: [&'static str; 2],
    answer_tags: Option<[&'static str; 2]>,
    state: State,
    buffer: String,
    /// How many blanks `buffer` begins with before the reasoning, so that they are scanned only
    /// once.
    leading_blanks: usize,
    /// How many newlines end the reasoning so far. They are part of it only if more follows.
    pending_newlines: usize,
    /// How many newlines after the reasoning may still be dropped.
    gap: usize,
    /// Whether the reasoning has begun, even if it has ended since.
    pub has_begun: bool,
}

impl ReasoningParser {
    /// Creates a parser that drops `gap` after the reasoning. Without one, it drops all newlines
    /// there, and the answer's tags.
    pub fn new(reasoning: ReasoningTags, gap: Option<&str>) -> Self {
        Self {
            tags: reasoning.tags(),
            answer_tags: reasoning.tag_set().answer.filter(|_| gap.is_none()),
            state: if reasoning.is_open { State::AfterOpenTag } else { State::BeforeReasoning },
            buffer: String::new(),
            leading_blanks: 0,
            pending_newlines: 0,
            gap: gap.map_or(usize::MAX, str::len),
            has_begun: reasoning.is_open,
        }
    }

    pub fn section(&self) -> Section {
        match self.state {
            State::BeforeReasoning => Section::Undecided,
            State::AfterOpenTag | State::Reasoning => Section::Reasoning,
            _ => Section::Other,
        }
    }

    /// Returns what the chunk adds to the reasoning and to the answer. With `flush`, no text
    /// stays in the buffer.
    pub fn push(&mut self, chunk: &str, flush: bool) -> (String, String) {
        let [open, _] = self.tags;
        self.buffer += chunk;
        if self.state == State::BeforeReasoning {
            let start = self.buffer[self.leading_blanks..].trim_start_matches(BLANKS);
            self.leading_blanks = self.buffer.len() - start.len();
            if let Some(rest) = start.strip_prefix(open) {
                self.buffer = rest.into();
                self.state = State::AfterOpenTag;
                self.has_begun = true;
            } else if flush || !open.starts_with(start) {
                self.state = State::Answer;
            }
        }
        if self.state == State::AfterOpenTag {
            self.skip_newlines(usize::MAX, State::Reasoning);
        }
        let reasoning = if self.state == State::Reasoning {
            self.parse_reasoning(flush)
        } else {
            String::new()
        };
        if self.state == State::AfterCloseTag {
            self.gap -= self.skip_newlines(self.gap, State::BeforeAnswerTag);
        }
        (reasoning, self.parse_answer(flush))
    }

    fn parse_answer(&mut self, flush: bool) -> String {
        let [open, close] = self.answer_tags.unwrap_or_default();
        let mut answer = String::new();
        if self.state == State::BeforeAnswerTag {
            match self.buffer.strip_prefix(open).filter(|_| self.answer_tags.is_some()) {
                Some(rest) => {
                    self.buffer = rest.into();
                    self.state = State::InAnswerTags;
                }
                None if flush || !open.starts_with(&self.buffer) => self.state = State::Answer,
                None => {}
            }
        }
        if self.state == State::InAnswerTags {
            let (text, has_ended) = take_until(&mut self.buffer, close);
            answer = text;
            if has_ended {
                self.state = State::Answer;
            }
        }
        if self.state == State::Answer || (self.state == State::InAnswerTags && flush) {
            answer += &take(&mut self.buffer);
        }
        answer
    }

    fn parse_reasoning(&mut self, flush: bool) -> String {
        let [_, close] = self.tags;
        let (before_tag, has_ended) = take_until(&mut self.buffer, close);
        if has_ended {
            self.state = State::AfterCloseTag;
        } else if flush {
            return "\n".repeat(take(&mut self.pending_newlines))
                + &before_tag
                + &take(&mut self.buffer);
        }
        let text = before_tag.trim_end_matches('\n');
        let earlier = if text.is_empty() { 0 } else { take(&mut self.pending_newlines) };
        self.pending_newlines += before_tag.len() - text.len();
        "\n".repeat(earlier) + text
    }

    /// Drops leading newlines and returns their count. Moves to `next` once other text has arrived.
    fn skip_newlines(&mut self, max_count: usize, next: State) -> usize {
        let count = self.buffer.bytes().take_while(|byte| *byte == b'\n').count().min(max_count);
        self.buffer.drain(..count);
        if !self.buffer.is_empty() {
            self.state = next;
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
        fn streaming_gives_the_same_split_as_the_whole_text(
            parts in prop::collection::vec("<think>|</think>|</?th|\n| |é", 0..8),
            chunk_length in 1..12_usize,
            is_open: bool,
        ) {
            let whole = parts.concat();
            let opened = whole.trim_start_matches(BLANKS).strip_prefix("<think>");
            let expected = match if is_open { Some(&*whole) } else { opened } {
                None => ("", &*whole),
                Some(rest) => match rest.trim_start_matches('\n').split_once("</think>") {
                    None => (rest.trim_start_matches('\n'), ""),
                    Some((reasoning, answer)) => (reasoning.trim_end_matches('\n'), answer.trim_start_matches('\n')),
                },
            };

            let mut parser = ReasoningParser::new(ReasoningTags { index: 1, is_open }, None);
            let characters: Vec<_> = whole.chars().collect();
            let chunks = characters.chunks(chunk_length).map(|chunk| (String::from_iter(chunk), false));
            let chunks = chunks.chain([(String::new(), true)]);
            let (reasoning, answer): (String, String) = chunks.map(|(chunk, is_last)| parser.push(&chunk, is_last)).unzip();
            prop_assert_eq!((&*reasoning, &*answer), expected);
        }
    }
}
