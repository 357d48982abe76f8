//! Writes the Lark rule for the value of one `<parameter=key>`. A string has no quotes there, and
//! any other value is a literal. The parser tells them apart with the schema.

use super::Writer;
use super::notation::spaced;
use super::strings::unwritable;
use crate::grammar::escapes::Quoting;
use crate::grammar::schema::{Shape, ValueId};
use crate::grammar::{literal, pattern};
use lorabay_types::Result;
use serde_json::Value;

pub const XML_OPEN: &str = "<parameter=";
pub const XML_CLOSE: &str = "\n</parameter>";
pub const XML_END: &str = "</function>";

impl Writer<'_> {
    /// Returns the name of a rule that spans from the newline before a value to the whitespace
    /// after its closing tag.
    pub(super) fn xml_value(&mut self, id: ValueId) -> Result<String> {
        if let Some(name) = self.xml_names.get(&id) {
            return Ok(name.clone());
        }
        let close =
            self.rules.terminal(&format!("{} {}", literal(XML_CLOSE), pattern(&spaced(" "))));
        let mut shapes = self.shapes.of(id);
        // Any text is then a valid string, whether or not it also reads as another value.
        let is_any_text =
            |shape: &Shape| matches!(shape, Shape::String(strings) if strings.is_any());
        if let Some(index) = shapes.iter().position(is_any_text) {
            shapes = &shapes[index..=index];
        }

        let mut options = Vec::new();
        for nonterminal in self.nonterminals(shapes)? {
            options.push(format!(
                "{} {nonterminal} {}",
                self.rules.lexeme(r#""\n""#),
                self.rules.rule(&close)
            ));
        }
        let terminals = self.xml_terminals(shapes)?;
        if !terminals.is_empty() {
            // The terminal includes the closing tag, so that the lexer need not choose between a
            // string and a word.
            let mut line =
                format!(r#"("\n" ({})) & {}"#, terminals.join(" | "), self.without(XML_CLOSE));
            if self.shapes.accepts(id, &"".into()) {
                line += r#" | """#;
            }
            options.push(self.rules.lexeme(&format!("({line}) {close}")));
        }
        let name = self.rules.rule(&options.join(" | "));
        self.xml_names.insert(id, name.clone());
        Ok(name)
    }

    fn xml_terminals(&mut self, shapes: &[Shape]) -> Result<Vec<String>> {
        // The lexer could not follow a string and a container that begin alike.
        let has_containers =
            shapes.iter().any(|shape| matches!(shape, Shape::Array(_) | Shape::Object(_)));
        let start = if has_containers { r" & ~/[\[{](?s:.*)/" } else { "" };
        let mut terminals = Vec::new();
        for shape in shapes {
            terminals.extend(match shape {
                Shape::Constant(Value::String(text)) if format!("\n{text}").contains(XML_CLOSE) => {
                    return Err(unwritable("string", text));
                }
                Shape::Constant(Value::String(text)) => Some(literal(text)),
                Shape::String(strings) => Some(self.string(strings, Quoting::Raw) + start),
                _ => self.scalar(shape),
            });
        }
        Ok(terminals)
    }
}
