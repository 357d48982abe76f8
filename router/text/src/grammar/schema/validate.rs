//! Validates a value against a schema's shapes, for text that no grammar has constrained.

use super::{Decimal, Object, Shape, Shapes, ValueId};
use serde_json::{Map, Value};
use std::collections::HashMap;

impl Shapes {
    pub fn accepts(&self, id: ValueId, value: &Value) -> bool {
        Validator { shapes: self, cache: HashMap::new() }.accepts(id, value)
    }

    pub fn accepts_fields(&self, object: &Object, fields: &Map<String, Value>) -> bool {
        Validator { shapes: self, cache: HashMap::new() }.accepts_fields(object, fields)
    }
}

struct Validator<'a> {
    shapes: &'a Shapes,
    /// Without this cache, nested alternatives would take exponential time.
    cache: HashMap<(ValueId, *const Value), bool>,
}

impl Validator<'_> {
    fn accepts(&mut self, id: ValueId, value: &Value) -> bool {
        let key = (id, std::ptr::from_ref(value));
        if let Some(is_valid) = self.cache.get(&key) {
            return *is_valid;
        }
        let is_valid = self.shapes.of(id).iter().any(|shape| self.fits(shape, value));
        self.cache.insert(key, is_valid);
        is_valid
    }

    fn fits(&mut self, shape: &Shape, value: &Value) -> bool {
        match (shape, value) {
            (Shape::Constant(constant), _) => constant == value,
            (Shape::Number(numbers), Value::Number(number)) => {
                numbers.contains(&Decimal::of(number))
            }
            (Shape::String(strings), Value::String(text)) => strings.contains(text),
            (Shape::Array(array), Value::Array(items)) => {
                array.count.contains(items.len())
                    && items
                        .iter()
                        .enumerate()
                        .all(|(index, item)| self.accepts(array.item(index), item))
            }
            (Shape::Object(object), Value::Object(fields)) => self.accepts_fields(object, fields),
            _ => false,
        }
    }

    fn accepts_fields(&mut self, object: &Object, fields: &Map<String, Value>) -> bool {
        object.count.contains(fields.len())
            && object.required().all(|property| fields.contains_key(&property.key))
            && fields
                .iter()
                .all(|(key, value)| object.value_of(key).is_some_and(|id| self.accepts(id, value)))
    }
}
