//! Converts the notations that resemble JSON into JSON, a character at a time: Python's keyword
//! arguments and literals, and Gemma 4's bare keys and strings without escapes.

use super::syntax::ArgumentParser;
use crate::chat::tag_scanner::take_until;
use crate::grammar::GEMMA_QUOTE;
use serde_json::Value;
use std::mem::take;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// Among brackets, numbers and words.
    #[default]
    Structure,
    /// Where a key without quotes may begin.
    BeforeKey,
    BareKey,
    /// Inside the quote that opens one of Gemma's strings.
    GemmaOpenQuote,
    GemmaString,
    /// In a string that ends with this quote.
    Quoted(char),
    /// After a backslash in such a string.
    Escaped(char),
}

#[derive(Default)]
pub struct LiteralArgumentParser {
    is_gemma: bool,
    state: State,
    /// The brackets that are open, with the innermost last.
    open_brackets: Vec<char>,
    /// A word, a bare key or a part of Gemma's quote, until it is whole.
    buffer: String,
    /// A bracket or a comma that is emitted with the next key, since Python allows a comma before
    /// `)`.
    before_key: &'static str,
}

impl LiteralArgumentParser {
    /// Creates a parser for what follows a pythonic call's opening parenthesis.
    pub fn for_pythonic_call() -> Self {
        Self {
            state: State::BeforeKey,
            open_brackets: vec!['('],
            before_key: "{",
            ..Self::default()
        }
    }

    /// Creates a parser for what follows the opening brace of a Gemma call.
    pub fn for_gemma_call() -> Self {
        Self { is_gemma: true, open_brackets: vec!['{'], ..Self::for_pythonic_call() }
    }

    /// Converts one Python or JSON literal into JSON. For other text, the result is not valid JSON.
    pub fn translate(literal: &str) -> String {
        let mut parser = Self::default();
        let mut json = String::new();
        for character in literal.chars() {
            parser.parse(character, &mut json);
        }
        parser.end_word(&mut json);
        json
    }

    fn is_in_keyword_arguments(&self) -> bool {
        self.open_brackets == ['(']
    }

    fn end_word(&mut self, json: &mut String) {
        *json += match &*take(&mut self.buffer) {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            word => word,
        };
    }

    fn parse_structure(&mut self, character: char, json: &mut String) {
        if character.is_ascii_alphabetic() {
            return self.buffer.push(character);
        }
        self.end_word(json);
        let has_bare_keys = self.is_in_keyword_arguments()
            || (self.is_gemma && self.open_brackets.last() == Some(&'{'));
        match character {
            '"' | '\'' => {
                json.push('"');
                self.state = State::Quoted(character);
            }
            '<' if self.is_gemma => {
                self.buffer.push(character);
                self.state = State::GemmaOpenQuote;
            }
            ',' if has_bare_keys => {
                self.before_key = ", ";
                self.state = State::BeforeKey;
            }
            ')' if self.is_in_keyword_arguments() => {
                json.push('}');
                self.open_brackets.clear();
            }
            _ => json.push(character),
        }
        match character {
            '{' | '[' => self.open_brackets.push(character),
            '}' | ']' => _ = self.open_brackets.pop(),
            _ => {}
        }
        if character == '{' && self.is_gemma {
            self.state = State::BeforeKey;
        }
    }

    fn parse_before_key(&mut self, character: char, json: &mut String) {
        let closing_bracket = if self.is_gemma { '}' } else { ')' };
        let is_end = character == closing_bracket;
        if character.is_whitespace() || (character == ',' && !self.is_gemma) {
            return;
        }
        let before_key = take(&mut self.before_key);
        if !is_end || before_key == "{" {
            *json += before_key;
        }
        if is_end || (self.is_gemma && matches!(character, '"' | '\'' | '<')) {
            self.state = State::Structure;
            self.parse_structure(character, json);
        } else {
            self.buffer.push(character);
            self.state = State::BareKey;
        }
    }

    fn parse_bare_key(&mut self, character: char, json: &mut String) {
        let key_end = if self.is_gemma { ':' } else { '=' };
        if character != key_end {
            return self.buffer.push(character);
        }
        let key = take(&mut self.buffer);
        json.extend(["\"", &escaped(if self.is_gemma { &key } else { key.trim_end() }), "\": "]);
        self.state = State::Structure;
    }

    /// Parses text up to the end of Gemma's next quote, and then moves to `next`.
    fn parse_until_gemma_quote(&mut self, character: char, next: State, json: &mut String) {
        self.buffer.push(character);
        let (text, has_ended) = take_until(&mut self.buffer, GEMMA_QUOTE);
        *json += &escaped(&text);
        if has_ended {
            json.push('"');
            self.state = next;
        }
    }
}

impl ArgumentParser for LiteralArgumentParser {
    fn parse(&mut self, character: char, json: &mut String) -> bool {
        match self.state {
            State::Structure => self.parse_structure(character, json),
            State::BeforeKey => self.parse_before_key(character, json),
            State::BareKey => self.parse_bare_key(character, json),
            State::GemmaOpenQuote => {
                self.parse_until_gemma_quote(character, State::GemmaString, json)
            }
            State::GemmaString => self.parse_until_gemma_quote(character, State::Structure, json),
            State::Quoted(quote) if character == quote => {
                json.push('"');
                self.state = State::Structure;
            }
            State::Quoted(quote) if character == '\\' => self.state = State::Escaped(quote),
            State::Quoted(_) if character == '"' => *json += "\\\"",
            State::Quoted(_) => json.push(character),
            State::Escaped(quote) => {
                match character {
                    '\'' => json.push(character),
                    'x' => *json += r"\u00",
                    _ => json.extend(['\\', character]),
                }
                self.state = State::Quoted(quote);
            }
        }
        self.open_brackets.is_empty()
    }
}

/// Escapes text for a JSON string, without the quotes.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
