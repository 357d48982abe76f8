//! Parses arguments that are a JSON object, which is passed on as the model wrote it.

use super::syntax::ArgumentParser;

#[derive(Default)]
pub struct JsonArgumentParser {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl ArgumentParser for JsonArgumentParser {
    fn parse(&mut self, character: char, json: &mut String) -> bool {
        if self.depth == 0 && character.is_whitespace() {
            return false;
        }
        json.push(character);
        match (character, self.in_string) {
            ('}' | ']', false) => self.depth = self.depth.saturating_sub(1),
            ('{' | '[', false) => self.depth += 1,
            ('"', _) if !self.is_escaped => self.in_string = !self.in_string,
            _ => {}
        }
        self.is_escaped = character == '\\' && !self.is_escaped;
        self.depth == 0
    }
}
