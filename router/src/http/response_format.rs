//! `response_format`, which OpenAI's and LoRAX's APIs both have.

use lorabay_engine::config::LimitFlags;
use lorabay_text::{Grammar, parse_json};
use lorabay_types::{Result, require};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

/// Constrains the output to JSON that matches the schema, or to any JSON object if there is none.
#[derive(Deserialize, ToSchema)]
pub struct ResponseFormat {
    r#type: FormatType,
    /// The JSON schema, in LoRAX's format.
    schema: Option<Value>,
    /// The JSON schema, in OpenAI's format.
    json_schema: Option<NamedSchema>,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    schema: Value,
}

impl ResponseFormat {
    pub fn grammar(self) -> Option<Grammar> {
        let schema = self.json_schema.map(|named| named.schema).or(self.schema);
        let any_object = (self.r#type != FormatType::Text).then(|| json!({"type": "object"}));
        schema.or(any_object).map(Grammar::Json)
    }
}

/// Accepts a JSON schema as an object, or as a string that contains one.
pub fn json_schema_grammar(schema: Value, limits: &LimitFlags) -> Result<Grammar> {
    let Value::String(text) = schema else { return Ok(Grammar::Json(schema)) };
    parse_json("the schema", text.as_bytes(), limits.max_json_depth).map(Grammar::Json)
}

/// Returns the one grammar that a request's alternative fields give, and refuses several.
pub fn at_most_one(grammars: impl IntoIterator<Item = Option<Grammar>>) -> Result<Option<Grammar>> {
    let mut present = grammars.into_iter().flatten();
    let first = present.next();
    require!(present.next().is_none(), "a request can have only one kind of structured output");
    Ok(first)
}
