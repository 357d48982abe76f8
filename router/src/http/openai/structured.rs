//! The ways to ask for structured output under `/v1`.

use crate::http::response_format::{ResponseFormat, at_most_one, json_schema_grammar};
use lorabay_engine::config::LimitFlags;
use lorabay_text::Grammar;
use lorabay_types::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
#[schema(as = Structure)]
pub struct StructuredOutputFields {
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    /// This and the other `guided_` fields are vLLM's earlier names for `structured_outputs`.
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
}

/// vLLM's format for structured output. Set exactly one field.
#[derive(Default, Deserialize, ToSchema)]
struct StructuredOutputs {
    /// A JSON schema, or its text.
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    /// In Lark's syntax.
    grammar: Option<String>,
}

impl StructuredOutputFields {
    pub fn grammar(self, limits: &LimitFlags) -> Result<Option<Grammar>> {
        let guided = StructuredOutputs {
            json: self.guided_json,
            json_object: None,
            regex: self.guided_regex,
            choice: self.guided_choice,
            grammar: self.guided_grammar,
        };
        at_most_one([
            self.response_format.and_then(ResponseFormat::grammar),
            self.structured_outputs.unwrap_or_default().grammar(limits)?,
            guided.grammar(limits)?,
        ])
    }
}

impl StructuredOutputs {
    fn grammar(self, limits: &LimitFlags) -> Result<Option<Grammar>> {
        at_most_one([
            self.json.map(|schema| json_schema_grammar(schema, limits)).transpose()?,
            (self.json_object == Some(true)).then(|| Grammar::Json(json!({"type": "object"}))),
            self.regex.map(Grammar::Regex),
            self.choice.as_deref().map(Grammar::choice).transpose()?,
            self.grammar.map(Grammar::Lark),
        ])
    }
}
