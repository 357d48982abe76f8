//! Holds the constraints of one schema, and applies the keywords that contain no other schemas.

use super::{Bound, Count, Decimal, Numbers, Pattern, Strings, formats};
use crate::grammar::unenforceable;
use lorabay_types::Result;
use serde_json::{Map, Value};
use std::collections::HashMap;

const UNSUPPORTED: &str = "$dynamicRef $recursiveRef contains dependencies dependentRequired \
    dependentSchemas if not propertyNames unevaluatedItems unevaluatedProperties";

pub const NULL: u8 = 1;
pub const BOOLEAN: u8 = 2;
pub const NUMBER: u8 = 4;
pub const STRING: u8 = 8;
pub const ARRAY: u8 = 16;
pub const OBJECT: u8 = 32;

/// The index of a node. The first is the schema itself.
pub type NodeId = usize;

/// What a schema requires by itself, without the schemas that it combines.
#[derive(Default)]
pub struct Constraints {
    /// A bit for each type that is ruled out.
    pub excluded_types: u8,
    /// A Boolean or a string. Other constants become bounds, items and properties.
    pub constant: Option<Value>,
    pub numbers: Numbers,
    pub strings: Strings,
    pub prefix_items: Vec<NodeId>,
    pub items: Option<NodeId>,
    pub item_count: Count,
    /// The keys of `properties`, in the schema's order.
    pub keys: Vec<String>,
    pub properties: HashMap<String, NodeId>,
    pub pattern_properties: Vec<(Pattern, NodeId)>,
    pub additional_properties: Option<NodeId>,
    pub required: Vec<String>,
    pub property_count: Count,
}

pub type Keywords = Map<String, Value>;

impl Constraints {
    /// Returns whether no keyword has added a constraint.
    pub fn is_empty(&self) -> bool {
        // This lists every field, so that a new one cannot be forgotten.
        let Self {
            excluded_types,
            constant,
            numbers,
            strings,
            prefix_items,
            items,
            item_count,
            keys,
            properties,
            pattern_properties,
            additional_properties,
            required,
            property_count,
        } = self;
        let allows_any_array =
            prefix_items.is_empty() && items.is_none() && *item_count == Count::default();
        let allows_any_object = keys.is_empty()
            && properties.is_empty()
            && pattern_properties.is_empty()
            && additional_properties.is_none()
            && required.is_empty()
            && *property_count == Count::default();
        *excluded_types == 0
            && constant.is_none()
            && *numbers == Numbers::default()
            && strings.is_any()
            && allows_any_array
            && allows_any_object
    }

    /// Returns whether `type` rules out every value of a non-empty list.
    pub fn excludes_all(&self, list: &Value) -> bool {
        let is_excluded = |value| self.excluded_types & type_of(value) != 0;
        list.as_array().is_some_and(|values| !values.is_empty() && values.iter().all(is_excluded))
    }

    pub fn apply_type(&mut self, names: &Value) -> Result<()> {
        let names = names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice);
        let mut types = 0;
        for name in names {
            types |= match name.as_str() {
                Some("null") => NULL,
                Some("boolean") => BOOLEAN,
                Some("integer" | "number") => NUMBER,
                Some("string") => STRING,
                Some("array") => ARRAY,
                Some("object") => OBJECT,
                _ => return Err(unenforceable(format!("there is no type {name}"))),
            };
        }
        self.excluded_types = !types;
        self.numbers.is_integer = !names.contains(&"number".into());
        Ok(())
    }

    /// Applies a keyword whose value contains no schemas.
    pub fn apply(&mut self, keyword: &str, keywords: &Keywords) -> Result<()> {
        let value = &keywords[keyword];
        let text = || expect(keyword, "a string", value.as_str());
        let number = || expect(keyword, "a number", value.as_number()).map(Decimal::of);
        let count = || {
            let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
            expect(keyword, "a count", count).map(|count| count as usize)
        };
        // In draft 4, `exclusiveMinimum` and `exclusiveMaximum` are flags for the other two.
        let bound = |exclusive: &str| {
            let is_exclusive =
                keyword == exclusive || keywords.get(exclusive) == Some(&true.into());
            number().map(|value| Some(Bound { value, is_exclusive }))
        };
        let allows_strings = self.excluded_types & STRING == 0;
        match keyword {
            "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => {}
            "minimum" | "exclusiveMinimum" => {
                let lower = bound("exclusiveMinimum")?;
                self.numbers.intersect(&Numbers { lower, ..Numbers::default() });
            }
            "maximum" | "exclusiveMaximum" => {
                let upper = bound("exclusiveMaximum")?;
                self.numbers.intersect(&Numbers { upper, ..Numbers::default() });
            }
            "multipleOf" => {
                let divisor = number().ok().filter(|divisor| *divisor > Decimal::default());
                self.numbers.divisors.push(expect(keyword, "a positive number", divisor)?);
            }
            "minLength" => self.strings.length.min = count()?,
            "maxLength" => self.strings.length.max = Some(count()?),
            "pattern" if allows_strings => {
                self.strings.patterns.push(Pattern::parse(text()?).map_err(unenforceable)?);
            }
            "format" if allows_strings => {
                let unknown = || unenforceable(format!("the format {value} is not known"));
                let regex = formats::regex(text()?).ok_or_else(unknown)?;
                self.strings.patterns.push(Pattern::parse(&regex).map_err(unenforceable)?);
            }
            "minItems" => self.item_count.min = count()?,
            "maxItems" => self.item_count.max = Some(count()?),
            "minProperties" => self.property_count.min = count()?,
            "maxProperties" => self.property_count.max = Some(count()?),
            "required" => {
                let keys = serde_json::from_value(value.clone()).ok();
                self.required = expect(keyword, "a list of strings", keys)?;
            }
            "uniqueItems" if *value == false => {}
            _ if keyword == "uniqueItems"
                || UNSUPPORTED.split(' ').any(|unsupported| unsupported == keyword) =>
            {
                return Err(unenforceable(format!("`{keyword}` is not supported")));
            }
            _ => {}
        }
        Ok(())
    }
}

pub fn type_of(value: &Value) -> u8 {
    match value {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Number(_) => NUMBER,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

pub fn expect<T>(keyword: &str, kind: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| unenforceable(format!("`{keyword}` must be {kind}")))
}
