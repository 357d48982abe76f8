//! Defines the normal form of a schema, which has no references, `allOf` or contradictions.

use super::{Numbers, Strings};
use serde_json::Value;

/// The index of a set of values in [`Shapes`].
pub type ValueId = usize;
/// The values of the schema itself.
pub const ROOT: ValueId = 0;

/// For each [`ValueId`], the shapes that such a value may have. Some value fits each shape, so a
/// grammar that follows them has no dead ends.
pub struct Shapes(pub(super) Vec<Vec<Shape>>);

impl Shapes {
    pub fn of(&self, id: ValueId) -> &[Shape] {
        &self.0[id]
    }

    /// Returns the object shapes among the schema's top-level values.
    pub fn root_objects(&self) -> impl Iterator<Item = &Object> {
        self.of(ROOT).iter().filter_map(|shape| match shape {
            Shape::Object(object) => Some(object),
            _ => None,
        })
    }
}

pub enum Shape {
    /// Null, a Boolean or a string.
    Constant(Value),
    Number(Numbers),
    String(Strings),
    Array(Array),
    Object(Object),
}

impl Shape {
    pub fn is_string(&self) -> bool {
        matches!(self, Self::String(_) | Self::Constant(Value::String(_)))
    }
}

pub struct Array {
    pub prefix: Vec<ValueId>,
    /// The values of the items after the prefix.
    pub items: ValueId,
    pub count: Count,
}

impl Array {
    pub fn item(&self, index: usize) -> ValueId {
        self.prefix.get(index).copied().unwrap_or(self.items)
    }
}

pub struct Object {
    /// The listed properties, in the schema's order.
    pub properties: Vec<Property>,
    /// The keys that are not listed, in disjoint sets, each with its values.
    pub unlisted: Vec<(Strings, ValueId)>,
    pub count: Count,
}

impl Object {
    pub fn required(&self) -> impl Iterator<Item = &Property> {
        self.properties.iter().filter(|property| property.is_required)
    }

    /// Returns the values of a key, or `None` if the key is not allowed.
    pub fn value_of(&self, key: &str) -> Option<ValueId> {
        match self.properties.iter().find(|property| property.key == key) {
            Some(property) => Some(property.value),
            None => self.unlisted.iter().find(|(keys, _)| keys.contains(key)).map(|(_, id)| *id),
        }
    }
}

pub struct Property {
    pub key: String,
    pub value: ValueId,
    pub is_required: bool,
}

/// Bounds on a number of characters, items or properties.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Count {
    pub min: usize,
    pub max: Option<usize>,
}

impl Count {
    pub fn exactly(count: usize) -> Self {
        Self { min: count, max: Some(count) }
    }

    /// Returns the intersection of both bounds.
    pub fn and(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    /// Returns the bounds on what follows the first `count` elements.
    pub fn after(self, count: usize) -> Self {
        Self {
            min: self.min.saturating_sub(count),
            max: self.max.map(|max| max.saturating_sub(count)),
        }
    }

    pub fn contains(self, count: usize) -> bool {
        self.min <= count && self.max.is_none_or(|max| count <= max)
    }

    pub fn is_empty(self) -> bool {
        !self.contains(self.min)
    }
}
