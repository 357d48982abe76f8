//! Reads arguments as Qwen3-Coder writes them: `<parameter=city>`, the value and `</parameter>`,
//! each on its own line. A string has no quotes, so only the schema tells `"1"` from `1`.

use super::literals::LiteralReader;
use super::syntax::ArgumentReader;
use crate::grammar::{Object, Schema, Shape, Shapes, XML_CLOSE, XML_END, XML_OPEN, literal};
use serde_json::{Map, Value};
use std::sync::Arc;

struct Parameter {
    key: String,
    text: String,
}

/// A parameter goes out once it is whole. If the schema is a choice of objects, all wait for the
/// end, which shows the object that decides their types.
pub struct XmlReader {
    schema: Arc<Schema>,
    held: String,
    waiting: Vec<Parameter>,
    sent: usize,
}

impl XmlReader {
    pub fn new(schema: Arc<Schema>) -> Self {
        Self { schema, held: String::new(), waiting: Vec::new(), sent: 0 }
    }

    fn whole_parameter(&self) -> Option<Parameter> {
        let inner = self.held.strip_prefix(XML_OPEN)?.strip_suffix(XML_CLOSE)?;
        let (key, text) = inner.split_once('\n').unwrap_or((inner, ""));
        Some(Parameter { key: key.strip_suffix('>')?.into(), text: text.into() })
    }

    fn send(&mut self, is_end: bool, json: &mut String) {
        let Ok(shapes) = self.schema.shapes() else { return };
        let objects: Vec<_> = shapes.root_objects().collect();
        let object = match objects[..] {
            [object] => Some(object),
            _ if is_end => objects.into_iter().find(|object| fits(&self.waiting, object, shapes)),
            _ => return,
        };
        for parameter in self.waiting.drain(..) {
            let value = object.and_then(|object| parameter.literal(object, shapes));
            json.extend([if self.sent == 0 { "{" } else { ", " }, &literal(&parameter.key), ": "]);
            *json += &value.unwrap_or_else(|| literal(&parameter.text));
            self.sent += 1;
        }
    }
}

impl ArgumentReader for XmlReader {
    fn read(&mut self, character: char, json: &mut String) -> bool {
        if self.held.is_empty() && character.is_whitespace() {
            return false;
        }
        self.held.push(character);
        if self.held == XML_END {
            self.send(true, json);
            *json += if self.sent == 0 { "{}" } else { "}" };
            return true;
        }
        if let Some(parameter) = self.whole_parameter() {
            self.waiting.push(parameter);
            self.held.clear();
            self.send(false, json);
        }
        false
    }
}

impl Parameter {
    /// Its value as JSON text, unless that is a string. Where the schema allows both, text that
    /// reads as another valid value is that value.
    fn literal(&self, object: &Object, shapes: &Shapes) -> Option<String> {
        let id = object.value_of(&self.key)?;
        let json = LiteralReader::translate(&self.text);
        let is_other_value = || {
            let value = serde_json::from_str(&json).ok().filter(|_| self.text.trim() == self.text);
            value.is_some_and(|value: Value| !value.is_string() && shapes.accepts(id, &value))
        };
        (!shapes.of(id).iter().any(Shape::is_string) || is_other_value()).then_some(json)
    }
}

fn fits(parameters: &[Parameter], object: &Object, shapes: &Shapes) -> bool {
    let fields = parameters.iter().map(|parameter| {
        let value = match parameter.literal(object, shapes) {
            Some(json) => serde_json::from_str(&json).ok()?,
            None => Value::from(&*parameter.text),
        };
        Some((parameter.key.clone(), value))
    });
    fields
        .collect::<Option<Map<_, _>>>()
        .is_some_and(|fields| shapes.accepts_fields(object, &fields))
}
