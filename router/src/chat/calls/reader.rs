//! Takes tool calls out of text that arrives in pieces. The grammar has kept them well-formed.

use super::syntax::{ArgumentReader, Syntax};
use crate::chat::thought::BLANKS;
use crate::chat::tools::Function;
use regex::Regex;
use std::mem::take;
use std::sync::Arc;

/// What a piece of text adds to one call.
#[derive(Debug, PartialEq)]
pub struct CallPart {
    pub index: usize,
    /// In a call's first part.
    pub name: Option<String>,
    /// JSON text.
    pub arguments: String,
}

enum Place {
    /// In text that a call may still follow.
    Before,
    /// In a reply that can no longer have calls.
    Text,
    /// Up to the next arguments, which the regex finds.
    Head(Regex),
    Arguments(Box<dyn ArgumentReader>),
}

pub struct CallReader {
    syntax: &'static Syntax,
    functions: Arc<[Function]>,
    follows_text: bool,
    place: Place,
    held: String,
    /// How many that begins with, so that they are passed over only once.
    blanks: usize,
    pub count: usize,
}

impl CallReader {
    /// `follows_text` is whether the first call may come after some text.
    pub fn new(syntax: &'static Syntax, functions: Arc<[Function]>, follows_text: bool) -> Self {
        let (place, held) = (Place::Before, String::new());
        Self { syntax, functions, follows_text, place, held, blanks: 0, count: 0 }
    }

    pub fn has_begun(&self) -> bool {
        !matches!(self.place, Place::Before | Place::Text)
    }

    /// Returns the text that is no part of a call, and the rest. `releases` holds no text back.
    pub fn push(&mut self, piece: &str, releases: bool) -> (String, Vec<CallPart>) {
        let (mut text, mut parts) = (String::new(), Vec::new());
        for character in piece.chars() {
            match &mut self.place {
                Place::Before => self.read_before(character, &mut text),
                Place::Text => text.push(character),
                Place::Head(head) => {
                    self.held.push(character);
                    let name = head.captures(&self.held).and_then(|found| found.get(1));
                    let is_named = |function: &&Function| {
                        Some(&*function.name) == name.map(|name| name.as_str())
                    };
                    if let Some(function) = self.functions.iter().find(is_named) {
                        let name = Some(function.name.clone());
                        parts.push(CallPart { index: self.count, name, arguments: String::new() });
                        self.place = Place::Arguments((self.syntax.arguments.reader)(function));
                        (self.count, self.held) = (self.count + 1, String::new());
                    }
                }
                Place::Arguments(reader) => {
                    let mut arguments = String::new();
                    if reader.read(character, &mut arguments) {
                        self.expect_head(self.syntax.between.unwrap_or(self.syntax.end));
                    }
                    match parts.last_mut() {
                        Some(part) => part.arguments += &arguments,
                        None if arguments.is_empty() => {}
                        None => {
                            parts.push(CallPart { index: self.count - 1, name: None, arguments })
                        }
                    }
                }
            }
        }
        if releases && matches!(self.place, Place::Before) {
            self.release(&mut text);
        }
        (text, parts)
    }

    fn read_before(&mut self, character: char, text: &mut String) {
        self.held.push(character);
        while matches!(self.place, Place::Before) && !self.held.is_empty() {
            let start = match self.follows_text {
                true => &self.held,
                false => self.held[self.blanks..].trim_start_matches(BLANKS),
            };
            self.blanks = self.held.len() - start.len();
            let mut openings = self.syntax.openings.iter();
            match openings.find(|(trigger, _)| trigger.starts_with(start)) {
                Some((trigger, lead)) if *trigger == start => self.expect_head(lead),
                Some(_) => return,
                None if self.follows_text => text.push(self.held.remove(0)),
                None => self.release(text),
            }
        }
    }

    fn release(&mut self, text: &mut String) {
        *text += &take(&mut self.held);
        if !self.follows_text {
            self.place = Place::Text;
        }
    }

    fn expect_head(&mut self, lead: &str) {
        let head =
            Regex::new(&format!("^[ \t\n]*?(?:{lead})(.+?)(?:{})$", self.syntax.before_arguments));
        self.place = Place::Head(head.expect("the tests compile each syntax's regexes"));
        self.held.clear();
    }
}
