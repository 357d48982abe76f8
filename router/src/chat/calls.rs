//! Takes tool calls out of text that arrives in pieces. The grammar has kept them well-formed.

use super::CallSyntax;
use std::mem::take;

/// What a piece of text adds to one call.
#[derive(Debug, PartialEq)]
pub struct CallPart {
    pub index: usize,
    /// In a call's first part.
    pub name: Option<String>,
    pub arguments: String,
}

#[derive(Clone, Copy)]
enum Place {
    /// In text that a call may still follow.
    Before,
    /// In a reply that can no longer have calls.
    Text,
    Name,
    Arguments {
        depth: usize,
        in_string: bool,
        is_escaped: bool,
    },
    Between,
}

#[derive(Clone)]
pub struct CallReader {
    syntax: CallSyntax,
    follows_text: bool,
    place: Place,
    held: String,
    pub count: usize,
}

impl CallReader {
    /// `follows_text` is whether the first call may come after some text.
    pub fn new(syntax: CallSyntax, follows_text: bool) -> Self {
        Self { syntax, follows_text, place: Place::Before, held: String::new(), count: 0 }
    }

    pub fn has_begun(&self) -> bool {
        !matches!(self.place, Place::Before | Place::Text)
    }

    /// Returns the text that is no part of a call, and the rest.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, Vec<CallPart>) {
        let (mut text, mut parts) = (String::new(), Vec::new());
        piece.chars().for_each(|character| self.read(character, &mut text, &mut parts));
        if is_last && matches!(self.place, Place::Before) {
            text += &take(&mut self.held);
        }
        (text, parts)
    }

    fn read(&mut self, character: char, text: &mut String, parts: &mut Vec<CallPart>) {
        let CallSyntax { trigger, before_name, before_arguments, .. } = self.syntax;
        self.held.push(character);
        match self.place {
            Place::Before | Place::Between if self.held.ends_with(trigger) => {
                (self.place, self.held) = (Place::Name, String::new());
            }
            Place::Before => {
                while !trigger.starts_with(&self.held) && self.follows_text {
                    text.push(self.held.remove(0));
                }
                if !trigger.starts_with(&self.held) {
                    *text += &take(&mut self.held);
                    self.place = Place::Text;
                }
            }
            Place::Text => *text += &take(&mut self.held),
            Place::Name => {
                let head = self.held.strip_prefix(before_name);
                let Some(name) = head.and_then(|head| head.strip_suffix(before_arguments)) else {
                    return;
                };
                parts.push(CallPart {
                    index: self.count,
                    name: Some(name.into()),
                    arguments: String::new(),
                });
                (self.count, self.held) = (self.count + 1, String::new());
                self.place = Place::Arguments { depth: 0, in_string: false, is_escaped: false };
            }
            Place::Arguments { depth, in_string, is_escaped } => {
                if parts.is_empty() {
                    parts.push(CallPart {
                        index: self.count - 1,
                        name: None,
                        arguments: String::new(),
                    });
                }
                if let Some(part) = parts.last_mut() {
                    part.arguments += &take(&mut self.held);
                }
                self.place = match (character, in_string) {
                    ('}', false) if depth <= 1 => Place::Between,
                    ('}', false) => Place::Arguments { depth: depth - 1, in_string, is_escaped },
                    ('{', false) => Place::Arguments { depth: depth + 1, in_string, is_escaped },
                    _ => Place::Arguments {
                        depth,
                        in_string: in_string != (character == '"' && !is_escaped),
                        is_escaped: character == '\\' && !is_escaped,
                    },
                };
            }
            Place::Between => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde_json::json;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn text_and_calls_come_apart_however_they_are_cut(
            lead in "(<tool|<|é| |_call){0,4}",
            values in prop::collection::vec(r#"([{}"\\é]|</?tool_call>){0,5}"#, 0..3),
            piece_length in 1..40_usize,
        ) {
            let calls: Vec<_> = values.iter().map(|value| ("f".to_owned(), json!({"a": {"b": value}}).to_string())).collect();
            let written = calls.iter().map(|(name, arguments)| {
                format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
            });
            let whole: Vec<_> = (lead.clone() + &written.collect::<Vec<_>>().join("\n")).chars().collect();

            let (mut reader, mut text, mut read) = (CallReader::new(CallSyntax::TAGGED, true), String::new(), Vec::new());
            for piece in whole.chunks(piece_length) {
                let (more, parts) = reader.push(&String::from_iter(piece), false);
                text += &more;
                for part in parts {
                    read.extend(part.name.map(|name| (name, String::new())));
                    read[part.index].1 += &part.arguments;
                }
            }
            prop_assert_eq!((text + &reader.push("", true).0, read), (lead, calls));
        }

        #[test]
        fn malformed_calls_too_are_read_alike_whole_and_in_pieces(
            pieces in prop::collection::vec(r#"<tool_call>|\n|\{"name": "|", "(arguments|parameters)": |[{}"\\é<]"#, 0..16),
            syntax in 0..CallSyntax::ALL.len(),
            follows_text: bool,
        ) {
            let read = |pieces: &[String]| {
                let mut reader = CallReader::new(CallSyntax::ALL[syntax], follows_text);
                let (mut text, mut calls) = (String::new(), Vec::new());
                for (index, piece) in pieces.iter().enumerate() {
                    let (more, parts) = reader.push(piece, index + 1 == pieces.len());
                    text += &more;
                    for part in parts {
                        calls.extend(part.name.map(|name| (name, String::new())));
                        calls[part.index].1 += &part.arguments;
                    }
                }
                (text, calls)
            };
            prop_assert_eq!(read(&pieces), read(&[pieces.concat()]));
        }
    }

    #[test]
    fn an_untagged_call_is_one_only_at_the_start() {
        let text = r#"See {"name": "f", "arguments": {}}"#;
        let mut reader = CallReader::new(CallSyntax::shown_in(""), false);
        assert_eq!(reader.clone().push(text, true), (text.into(), Vec::new()));
        let part = CallPart { index: 0, name: Some("f".into()), arguments: "{}".into() };
        assert_eq!(reader.push(&text[4..], true), (String::new(), vec![part]));
    }
}
