//! Normalizes a JSON schema into [`Shapes`], which yield both its grammar and its validator.
//!
//! llguidance's own compiler of schemas allows a single spelling of most values: keys in the
//! schema's order, few escapes, and no exponents within bounds. Its token bitmasks change valid
//! output, and drop an optional key that the model writes late.

mod constraints;
mod formats;
mod keywords;
mod normalize;
mod number;
mod pattern;
mod shapes;
mod validate;

pub use number::{Bound, Decimal, Numbers};
pub use pattern::{Pattern, Strings};
pub use shapes::{Array, Count, Object, Property, ROOT, Shape, Shapes, ValueId};

use lorabay_types::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::sync::OnceLock;

#[derive(Deserialize, Serialize)]
pub struct Schema {
    source: Value,
    /// Whether a keyword that cannot be enforced is refused. Otherwise it is ignored.
    pub is_strict: bool,
    #[serde(skip)]
    shapes: OnceLock<Result<Shapes>>,
}

impl Schema {
    pub fn new(source: Value, is_strict: bool) -> Self {
        Self { source, is_strict, shapes: OnceLock::new() }
    }

    /// Returns the normal form. The first call can take any amount of time, so it must be part of
    /// compiling a grammar.
    pub fn shapes(&self) -> Result<&Shapes> {
        let read = || normalize::shapes(&keywords::parse(&self.source, self.is_strict)?);
        self.shapes.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    /// Keeps only the names and types of an object's properties, and which of them are required.
    /// It allows every value that this schema does.
    pub fn outline(&self) -> Self {
        let mut properties = Map::new();
        for (name, property) in self.source["properties"].as_object().into_iter().flatten() {
            let kept = ["type", "nullable"]
                .iter()
                .filter_map(|key| Some((*key, property.get(key)?.clone())));
            properties.insert(name.clone(), kept.collect());
        }
        let is_closed = self.source["additionalProperties"] == false
            && self.source.get("patternProperties").is_none();
        let source = json!({
            "type": "object",
            "properties": properties,
            "required": self.source["required"],
            "additionalProperties": !is_closed,
        });
        Self::new(source, false)
    }
}
