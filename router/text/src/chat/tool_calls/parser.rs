//! Takes tool calls out of text that arrives in pieces. The grammar has kept them well-formed.

use super::syntax::{ArgumentReader, ToolCallSyntax};
use crate::chat::reasoning::BLANKS;
use crate::chat::tools::Callable;
use regex::Regex;
use std::mem::take;
use std::sync::Arc;

/// What a piece of text adds to one call.
#[derive(Debug, PartialEq)]
pub struct ToolCallDelta {
    pub index: usize,
    /// In a call's first part.
    pub name: Option<String>,
    /// JSON text.
    pub arguments: String,
}

enum Place {
    /// In text that a block of calls may still follow.
    Before,
    /// In a reply that can no longer have calls.
    Text,
    /// In a block, outside any arguments. The regex captures the next call's name, or matches the
    /// block's end without a capture.
    Frame(Regex),
    Arguments,
}

pub struct ToolCallParser {
    pub(super) syntax: &'static ToolCallSyntax,
    pub(super) functions: Arc<[Callable]>,
    follows_text: bool,
    place: Place,
    arguments: Option<Box<dyn ArgumentReader>>,
    /// The frame so far, or text that may be the start of a trigger.
    pub(super) held: String,
    /// How many that begins with, so that they are passed over only once.
    blanks: usize,
    /// Text that is still to go out.
    text: String,
    /// The whitespace that the text after a call ends with. It counts only if more text follows.
    gap: String,
    pub count: usize,
}

impl ToolCallParser {
    /// `follows_text` is whether calls may have text around them.
    pub fn new(
        syntax: &'static ToolCallSyntax,
        functions: Arc<[Callable]>,
        follows_text: bool,
    ) -> Self {
        Self {
            syntax,
            functions,
            follows_text,
            place: Place::Before,
            arguments: None,
            held: String::new(),
            blanks: 0,
            text: String::new(),
            gap: String::new(),
            count: 0,
        }
    }

    /// Whether the output is within a block, or after one where no text may follow.
    pub fn is_calling(&self) -> bool {
        self.is_in_block() || (self.count > 0 && !self.follows_text)
    }

    pub(super) fn is_in_block(&self) -> bool {
        matches!(self.place, Place::Frame(_) | Place::Arguments)
    }

    pub(super) fn is_in_frame(&self) -> bool {
        matches!(self.place, Place::Frame(_))
    }

    /// Returns the text that is no part of a call, and the rest. `releases` holds no text back.
    pub fn push(&mut self, piece: &str, releases: bool) -> (String, Vec<ToolCallDelta>) {
        // A piece's text counts as coming before its parts, so it must not split a call.
        let delays_text = matches!(self.place, Place::Arguments) && !releases;
        let mut parts = Vec::new();
        for character in piece.chars() {
            match self.place {
                Place::Before => self.read_before(character),
                Place::Text => self.add_text(character),
                Place::Frame(_) => self.read_frame(character, &mut parts),
                Place::Arguments => self.read_arguments(character, &mut parts),
            }
        }
        if releases && matches!(self.place, Place::Before) {
            self.release();
        }
        (if delays_text { String::new() } else { take(&mut self.text) }, parts)
    }

    fn add_text(&mut self, character: char) {
        if self.count > 0 && character.is_whitespace() {
            self.gap.push(character);
        } else {
            self.text += &take(&mut self.gap);
            self.text.push(character);
        }
    }

    fn read_before(&mut self, character: char) {
        self.held.push(character);
        while matches!(self.place, Place::Before) && !self.held.is_empty() {
            let start = match self.follows_text {
                true => &self.held,
                false => self.held[self.blanks..].trim_start_matches(BLANKS),
            };
            self.blanks = self.held.len() - start.len();
            let mut openings = self.syntax.openings.iter();
            match openings.find(|(trigger, _)| trigger.starts_with(start)) {
                Some((trigger, lead)) if *trigger == start => self.begin_frame(Some(lead), None),
                Some(_) => return,
                None if self.follows_text => {
                    let first = self.held.remove(0);
                    self.add_text(first);
                }
                None => self.release(),
            }
        }
    }

    fn release(&mut self) {
        take(&mut self.held).chars().for_each(|character| self.add_text(character));
        if !self.follows_text {
            self.place = Place::Text;
        }
    }

    /// What comes next is `lead` and a name, or `end`.
    fn begin_frame(&mut self, lead: Option<&str>, end: Option<&str>) {
        let head = lead.map(|lead| format!(" (?:{lead})(.+?)(?:{})", self.syntax.before_arguments));
        let options = Vec::from_iter(end.into_iter().chain(head.as_deref())).join("|");
        let frame = Regex::new(&format!("^(?:{})$", options.replace(' ', r"[\x20\t\r\n]*")));
        let frame = frame.expect("the tests compile each syntax's regexes");
        self.place = if frame.is_match("") { Place::Before } else { Place::Frame(frame) };
        self.held.clear();
        self.blanks = 0;
    }

    fn read_frame(&mut self, character: char, parts: &mut Vec<ToolCallDelta>) {
        self.held.push(character);
        let Place::Frame(frame) = &self.place else { return };
        let Some(found) = frame.captures(&self.held) else { return };
        match found.get(1) {
            None => self.place = Place::Before,
            Some(name) => {
                let mut functions = self.functions.iter();
                let Some(function) = functions.find(|each| each.name == name.as_str()) else {
                    return;
                };
                let name = Some(function.name.clone());
                parts.push(ToolCallDelta { index: self.count, name, arguments: String::new() });
                self.arguments = Some(self.syntax.argument_reader(function));
                self.place = Place::Arguments;
                self.count += 1;
            }
        }
        self.held.clear();
    }

    fn read_arguments(&mut self, character: char, parts: &mut Vec<ToolCallDelta>) {
        let mut arguments = String::new();
        if self.arguments.as_mut().is_some_and(|reader| reader.read(character, &mut arguments)) {
            self.begin_frame(self.syntax.between, Some(self.syntax.end));
        }
        match parts.last_mut() {
            Some(part) => part.arguments += &arguments,
            None if arguments.is_empty() => {}
            None => parts.push(ToolCallDelta { index: self.count - 1, name: None, arguments }),
        }
    }
}
