//! Parses arguments as Qwen3-Coder writes them: `<parameter=city>`, the value and `</parameter>`,
//! each on its own line. A string has no quotes, so only the schema tells `"1"` from `1`.

use super::literal_arguments::LiteralArgumentParser;
use super::syntax::ArgumentParser;
use crate::grammar::{Object, Schema, Shape, Shapes, XML_CLOSE, XML_END, XML_OPEN, literal};
use serde_json::{Map, Value};
use std::sync::Arc;

struct Parameter {
    key: String,
    text: String,
}

/// Emits each parameter once it is complete. If the schema is a union of objects, all parameters
/// wait for the end, when it is known which object decides their types.
pub struct XmlArgumentParser {
    schema: Arc<Schema>,
    buffer: String,
    pending: Vec<Parameter>,
    num_emitted: usize,
}

impl XmlArgumentParser {
    pub fn new(schema: Arc<Schema>) -> Self {
        Self { schema, buffer: String::new(), pending: Vec::new(), num_emitted: 0 }
    }

    fn complete_parameter(&self) -> Option<Parameter> {
        let inner = self.buffer.strip_prefix(XML_OPEN)?.strip_suffix(XML_CLOSE)?;
        let (key, text) = inner.split_once('\n').unwrap_or((inner, ""));
        Some(Parameter { key: key.strip_suffix('>')?.into(), text: text.into() })
    }

    fn emit_pending(&mut self, is_end: bool, json: &mut String) {
        let Ok(shapes) = self.schema.shapes() else { return };
        let objects: Vec<_> = shapes.root_objects().collect();
        let object = match objects[..] {
            [object] => Some(object),
            _ if is_end => {
                objects.into_iter().find(|object| matches_object(&self.pending, object, shapes))
            }
            _ => return,
        };
        for parameter in self.pending.drain(..) {
            let value = object.and_then(|object| parameter.non_string_json(object, shapes));
            json.extend([
                if self.num_emitted == 0 { "{" } else { ", " },
                &literal(&parameter.key),
                ": ",
            ]);
            *json += &value.unwrap_or_else(|| literal(&parameter.text));
            self.num_emitted += 1;
        }
    }
}

impl ArgumentParser for XmlArgumentParser {
    fn parse(&mut self, character: char, json: &mut String) -> bool {
        if self.buffer.is_empty() && character.is_whitespace() {
            return false;
        }
        self.buffer.push(character);
        if self.buffer == XML_END {
            self.emit_pending(true, json);
            *json += if self.num_emitted == 0 { "{}" } else { "}" };
            return true;
        }
        if let Some(parameter) = self.complete_parameter() {
            self.pending.push(parameter);
            self.buffer.clear();
            self.emit_pending(false, json);
        }
        false
    }
}

impl Parameter {
    /// Returns the value as JSON, or `None` if it is a string. Where the schema allows both, text
    /// that parses as another valid value is that value.
    fn non_string_json(&self, object: &Object, shapes: &Shapes) -> Option<String> {
        let id = object.value_of(&self.key)?;
        let json = LiteralArgumentParser::translate(&self.text);
        let is_other_value = || {
            let value = serde_json::from_str(&json).ok().filter(|_| self.text.trim() == self.text);
            value.is_some_and(|value: Value| !value.is_string() && shapes.accepts(id, &value))
        };
        (!shapes.of(id).iter().any(Shape::is_string) || is_other_value()).then_some(json)
    }
}

fn matches_object(parameters: &[Parameter], object: &Object, shapes: &Shapes) -> bool {
    let mut fields = Map::new();
    for parameter in parameters {
        let value = match parameter.non_string_json(object, shapes) {
            Some(json) => serde_json::from_str(&json),
            None => Ok(Value::from(&*parameter.text)),
        };
        let Ok(value) = value else { return false };
        fields.insert(parameter.key.clone(), value);
    }
    shapes.accepts_fields(object, &fields)
}
