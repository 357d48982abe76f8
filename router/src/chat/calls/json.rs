//! Arguments as a JSON object.

use super::syntax::{ArgumentReader, Arguments};
use crate::chat::python_json::to_string;
use crate::grammar::embedded;
use serde_json::Value;

pub const ARGUMENTS: Arguments = Arguments {
    rules: |rules, name, function| rules.define(name, &embedded(function.parameters.clone())?),
    reader: |_| Box::<Nesting>::default(),
};

/// A whole call, with its arguments under `key`.
pub fn write(name: &str, key: &str, arguments: &Value) -> String {
    format!(r#"{{"name": "{name}", "{key}": {}}}"#, to_string(arguments))
}

/// Where JSON text stands, a character at a time.
#[derive(Default)]
pub struct Nesting {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    pub fn is_outside(&self) -> bool {
        self.depth == 0 && !self.in_string
    }

    pub fn follow(&mut self, character: char) {
        match (character, self.in_string) {
            ('}' | ']', false) => self.depth = self.depth.saturating_sub(1),
            ('{' | '[', false) => self.depth += 1,
            ('"', _) if !self.is_escaped => self.in_string = !self.in_string,
            _ => {}
        }
        self.is_escaped = character == '\\' && !self.is_escaped;
    }
}

impl ArgumentReader for Nesting {
    fn read(&mut self, character: char, json: &mut String) -> bool {
        json.push(character);
        self.follow(character);
        character == '}' && self.is_outside()
    }
}
