//! Extracts tool calls from streamed text. The grammar has kept them well-formed.

use super::syntax::{ArgumentParser, ToolCallSyntax};
use crate::chat::reasoning::BLANKS;
use crate::chat::tools::Callable;
use regex::Regex;
use std::mem::take;
use std::sync::Arc;

/// What a chunk of text adds to one tool call.
#[derive(Debug, PartialEq)]
pub struct ToolCallDelta {
    pub index: usize,
    /// The function's name, which only a call's first delta has.
    pub name: Option<String>,
    /// The next part of the arguments' JSON.
    pub arguments: String,
}

enum State {
    /// In text that a block of tool calls may still follow.
    BeforeBlock,
    /// In a response that can have no more tool calls.
    Text,
    /// In the frame of a block, which is all that lies outside the arguments. The regex captures
    /// the next call's name, or matches the block's end without a capture.
    Frame(Regex),
    Arguments,
}

pub struct ToolCallParser {
    pub(super) syntax: &'static ToolCallSyntax,
    pub(super) functions: Arc<[Callable]>,
    follows_text: bool,
    state: State,
    arguments: Option<Box<dyn ArgumentParser>>,
    /// The frame so far, or text that may be the start of a trigger.
    pub(super) buffer: String,
    /// How many blanks the buffer begins with, so that they are scanned only once.
    leading_blanks: usize,
    /// Content that has not been returned yet.
    text: String,
    /// The trailing whitespace of the content after a call. It counts only if more content follows.
    pending_whitespace: String,
    pub num_calls: usize,
}

impl ToolCallParser {
    /// Creates a parser. `follows_text` is whether tool calls may have text around them.
    pub fn new(
        syntax: &'static ToolCallSyntax,
        functions: Arc<[Callable]>,
        follows_text: bool,
    ) -> Self {
        Self {
            syntax,
            functions,
            follows_text,
            state: State::BeforeBlock,
            arguments: None,
            buffer: String::new(),
            leading_blanks: 0,
            text: String::new(),
            pending_whitespace: String::new(),
            num_calls: 0,
        }
    }

    /// Returns whether the output is inside a block, or after one where no text may follow.
    pub fn is_in_tool_call(&self) -> bool {
        self.is_in_block() || (self.num_calls > 0 && !self.follows_text)
    }

    pub(super) fn is_in_block(&self) -> bool {
        matches!(self.state, State::Frame(_) | State::Arguments)
    }

    pub(super) fn is_in_frame(&self) -> bool {
        matches!(self.state, State::Frame(_))
    }

    /// Parses a chunk into content and tool call deltas. With `flush`, no content stays in the
    /// buffer.
    pub fn push(&mut self, chunk: &str, flush: bool) -> (String, Vec<ToolCallDelta>) {
        // A chunk's content is sent before its deltas, so it must not split a call.
        let delays_text = matches!(self.state, State::Arguments) && !flush;
        let mut deltas = Vec::new();
        for character in chunk.chars() {
            match self.state {
                State::BeforeBlock => self.parse_before_block(character),
                State::Text => self.add_text(character),
                State::Frame(_) => self.parse_frame(character, &mut deltas),
                State::Arguments => self.parse_arguments(character, &mut deltas),
            }
        }
        if flush && matches!(self.state, State::BeforeBlock) {
            self.flush_buffer();
        }
        let text = if delays_text { String::new() } else { take(&mut self.text) };
        (text, deltas)
    }

    fn add_text(&mut self, character: char) {
        if self.num_calls > 0 && character.is_whitespace() {
            self.pending_whitespace.push(character);
        } else {
            self.text += &take(&mut self.pending_whitespace);
            self.text.push(character);
        }
    }

    fn parse_before_block(&mut self, character: char) {
        self.buffer.push(character);
        while matches!(self.state, State::BeforeBlock) && !self.buffer.is_empty() {
            let start = match self.follows_text {
                true => &self.buffer,
                false => self.buffer[self.leading_blanks..].trim_start_matches(BLANKS),
            };
            self.leading_blanks = self.buffer.len() - start.len();
            let mut openings = self.syntax.openings.iter();
            match openings.find(|opening| opening.trigger.starts_with(start)) {
                Some(opening) if opening.trigger == start => {
                    self.begin_frame(Some(opening.lead), None)
                }
                Some(_) => return,
                None if self.follows_text => {
                    let first = self.buffer.remove(0);
                    self.add_text(first);
                }
                None => self.flush_buffer(),
            }
        }
    }

    fn flush_buffer(&mut self) {
        take(&mut self.buffer).chars().for_each(|character| self.add_text(character));
        if !self.follows_text {
            self.state = State::Text;
        }
    }

    /// Starts a frame that consists of `lead` and a function's name, or of `end`.
    fn begin_frame(&mut self, lead: Option<&str>, end: Option<&str>) {
        let head = lead.map(|lead| format!(" (?:{lead})(.+?)(?:{})", self.syntax.before_arguments));
        let options = Vec::from_iter(end.into_iter().chain(head.as_deref())).join("|");
        let frame = Regex::new(&format!("^(?:{})$", options.replace(' ', r"[\x20\t\r\n]*")));
        let frame = frame.expect("the tests compile each syntax's regexes");
        self.state = if frame.is_match("") { State::BeforeBlock } else { State::Frame(frame) };
        self.buffer.clear();
        self.leading_blanks = 0;
    }

    fn parse_frame(&mut self, character: char, deltas: &mut Vec<ToolCallDelta>) {
        self.buffer.push(character);
        let State::Frame(frame) = &self.state else { return };
        let Some(captures) = frame.captures(&self.buffer) else { return };
        match captures.get(1) {
            None => self.state = State::BeforeBlock,
            Some(name) => {
                let mut functions = self.functions.iter();
                let Some(function) = functions.find(|function| function.name == name.as_str())
                else {
                    return;
                };
                let name = Some(function.name.clone());
                deltas.push(ToolCallDelta {
                    index: self.num_calls,
                    name,
                    arguments: String::new(),
                });
                self.arguments = Some(self.syntax.argument_parser(function));
                self.state = State::Arguments;
                self.num_calls += 1;
            }
        }
        self.buffer.clear();
    }

    fn parse_arguments(&mut self, character: char, deltas: &mut Vec<ToolCallDelta>) {
        let mut arguments = String::new();
        if self.arguments.as_mut().is_some_and(|parser| parser.parse(character, &mut arguments)) {
            self.begin_frame(self.syntax.between, Some(self.syntax.end));
        }
        match deltas.last_mut() {
            Some(delta) => delta.arguments += &arguments,
            None if arguments.is_empty() => {}
            None => deltas.push(ToolCallDelta { index: self.num_calls - 1, name: None, arguments }),
        }
    }
}
