//! Turns the notations that resemble JSON into JSON, a character at a time: Python's keyword
//! arguments and literals, and Gemma 4's bare keys and strings without escapes.

use super::syntax::ArgumentReader;
use crate::chat::tags::take_until;
use crate::grammar::GEMMA_QUOTE;
use serde_json::Value;
use std::mem::take;

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    /// Among brackets, numbers and words.
    #[default]
    Between,
    /// Where a key without quotes may begin.
    BeforeKey,
    BareKey,
    /// In Gemma's quote that opens a string, and then in that string.
    Opening,
    Raw,
    /// In a string that ends with this quote, and after a backslash in it.
    Quoted(char),
    Escaped(char),
}

#[derive(Default)]
pub struct LiteralReader {
    is_gemma: bool,
    place: Place,
    /// The brackets that are open.
    open: Vec<char>,
    /// A word, a bare key or a part of Gemma's quote, until it is whole.
    held: String,
    /// A bracket or a comma that goes out with the next key. Python allows a comma before `)`.
    before_key: &'static str,
}

impl LiteralReader {
    /// For what follows the opening parenthesis.
    pub fn of_pythonic_call() -> Self {
        Self { place: Place::BeforeKey, open: vec!['('], before_key: "{", ..Self::default() }
    }

    /// For what follows the opening brace.
    pub fn of_gemma_call() -> Self {
        Self { is_gemma: true, open: vec!['{'], ..Self::of_pythonic_call() }
    }

    /// The JSON text of one Python or JSON literal. For other text, the result is no valid JSON.
    pub fn translate(literal: &str) -> String {
        let mut reader = Self::default();
        let mut json = String::new();
        for character in literal.chars() {
            reader.read(character, &mut json);
        }
        reader.end_word(&mut json);
        json
    }

    fn is_among_keywords(&self) -> bool {
        self.open == ['(']
    }

    fn end_word(&mut self, json: &mut String) {
        *json += match &*take(&mut self.held) {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            word => word,
        };
    }

    fn read_between(&mut self, character: char, json: &mut String) {
        if character.is_ascii_alphabetic() {
            return self.held.push(character);
        }
        self.end_word(json);
        let has_bare_keys =
            self.is_among_keywords() || (self.is_gemma && self.open.last() == Some(&'{'));
        match character {
            '"' | '\'' => {
                json.push('"');
                self.place = Place::Quoted(character);
            }
            '<' if self.is_gemma => {
                self.held.push(character);
                self.place = Place::Opening;
            }
            ',' if has_bare_keys => {
                self.before_key = ", ";
                self.place = Place::BeforeKey;
            }
            ')' if self.is_among_keywords() => {
                json.push('}');
                self.open.clear();
            }
            _ => json.push(character),
        }
        match character {
            '{' | '[' => self.open.push(character),
            '}' | ']' => _ = self.open.pop(),
            _ => {}
        }
        if character == '{' && self.is_gemma {
            self.place = Place::BeforeKey;
        }
    }

    fn read_before_key(&mut self, character: char, json: &mut String) {
        let is_end = character == if self.is_gemma { '}' } else { ')' };
        if character.is_whitespace() || (character == ',' && !self.is_gemma) {
            return;
        }
        let before_key = take(&mut self.before_key);
        if !is_end || before_key == "{" {
            *json += before_key;
        }
        if is_end || (self.is_gemma && matches!(character, '"' | '\'' | '<')) {
            self.place = Place::Between;
            self.read_between(character, json);
        } else {
            self.held.push(character);
            self.place = Place::BareKey;
        }
    }

    fn read_bare_key(&mut self, character: char, json: &mut String) {
        if character != if self.is_gemma { ':' } else { '=' } {
            return self.held.push(character);
        }
        let key = take(&mut self.held);
        json.extend(["\"", &escaped(if self.is_gemma { &key } else { key.trim_end() }), "\": "]);
        self.place = Place::Between;
    }

    /// Up to the end of Gemma's next quote, after which comes `next`.
    fn read_raw(&mut self, character: char, next: Place, json: &mut String) {
        self.held.push(character);
        let (text, has_ended) = take_until(&mut self.held, GEMMA_QUOTE);
        *json += &escaped(&text);
        if has_ended {
            json.push('"');
            self.place = next;
        }
    }
}

impl ArgumentReader for LiteralReader {
    fn read(&mut self, character: char, json: &mut String) -> bool {
        match self.place {
            Place::Between => self.read_between(character, json),
            Place::BeforeKey => self.read_before_key(character, json),
            Place::BareKey => self.read_bare_key(character, json),
            Place::Opening => self.read_raw(character, Place::Raw, json),
            Place::Raw => self.read_raw(character, Place::Between, json),
            Place::Quoted(quote) if character == quote => {
                json.push('"');
                self.place = Place::Between;
            }
            Place::Quoted(quote) if character == '\\' => self.place = Place::Escaped(quote),
            Place::Quoted(_) if character == '"' => *json += "\\\"",
            Place::Quoted(_) => json.push(character),
            Place::Escaped(quote) => {
                match character {
                    '\'' => json.push(character),
                    'x' => *json += r"\u00",
                    _ => json.extend(['\\', character]),
                }
                self.place = Place::Quoted(quote);
            }
        }
        self.open.is_empty()
    }
}

/// As it stands within a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
