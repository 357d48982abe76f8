//! Holds the tools that a request offers, and prepares their schemas for a grammar.

use super::python_json;
use crate::grammar::{Schema, literal};
use lorabay_types::{Result, require};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::sync::Arc;

#[derive(Deserialize, Serialize)]
pub struct ToolConfig {
    /// The tools as the request gave them, for the template.
    pub definitions: Vec<Value>,
    /// The functions that the model may call.
    pub callable: Vec<ToolFunction>,
    pub is_call_required: bool,
    pub parallel_tool_calls: bool,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct ToolFunction {
    pub name: String,
    /// The JSON schema of the arguments.
    pub parameters: Value,
    /// Whether a schema that cannot be enforced in full is refused.
    pub is_strict: bool,
}

/// A function with the schema that constrains its calls.
#[derive(Clone)]
pub struct Callable {
    pub name: String,
    pub schema: Arc<Schema>,
}

impl ToolConfig {
    /// Returns a prompt that describes the tools, for a template that would not show them.
    pub(super) fn instructions(&self) -> Option<String> {
        let listed = self.definitions.iter().map(|tool| python_json::to_string(&tool["function"]));
        (!self.callable.is_empty()).then(|| {
            format!(
                "You can call these functions:\n{}\n\nTo call one, write:\n\
                 <tool_call>\n{{\"name\": \"its name\", \"arguments\": {{its arguments}}}}\n</tool_call>",
                listed.collect::<Vec<_>>().join("\n"),
            )
        })
    }
}

impl ToolFunction {
    /// Validates the function, and builds the schema that constrains its calls.
    pub(super) fn to_callable(&self) -> Result<Callable> {
        let Self { name, parameters, is_strict } = self;
        require!(
            (1..=256).contains(&name.len())
                && literal(name).len() == name.len() + 2
                && name.trim() == name,
            "a function's name must have 1 to 256 bytes, and no quotes, backslashes, control characters or outer spaces"
        );
        let mut schema = if parameters.is_null() { json!({}) } else { parameters.clone() };
        require!(
            schema.is_object() && schema.get("type").is_none_or(|kind| kind == "object"),
            "the `parameters` of {name:?} must be a schema of type object"
        );
        if lists_all_arguments(&schema) {
            schema["additionalProperties"] = false.into();
        }
        schema["type"] = "object".into();
        Ok(Callable { name: name.clone(), schema: Schema::new(schema, *is_strict).into() })
    }
}

/// Returns whether unlisted arguments should be forbidden. JSON Schema allows them by default, but
/// a function would fail on invented arguments. An empty schema has no arguments, and an object
/// without `properties` has any.
fn lists_all_arguments(schema: &Value) -> bool {
    let opening_keywords = "additionalProperties patternProperties propertyNames minProperties allOf anyOf oneOf \
        $ref enum const";
    let mut required =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    (schema.get("properties").is_some() || *schema == json!({}))
        && opening_keywords.split(' ').all(|key| schema.get(key).is_none())
        && required.all(|name| schema["properties"].get(name).is_some())
}
