//! Writes an earlier tool call as the model would have, for a template that cannot show tool calls.

use crate::chat::python_json::to_string;
use crate::grammar::{GEMMA_QUOTE, XML_CLOSE, XML_END, XML_OPEN, is_bare_gemma_key, literal};
use serde_json::Value;

/// Writes a call as a JSON object, with its arguments under `key`.
pub fn json(name: &str, key: &str, arguments: &Value) -> String {
    format!(r#"{{"name": "{name}", "{key}": {}}}"#, to_string(arguments))
}

pub fn xml(name: &str, arguments: &Value) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| to_string(value), str::to_owned);
    let parameter = |(key, value)| format!("{XML_OPEN}{key}>\n{}{XML_CLOSE}\n", text(value));
    let parameters: String = match arguments {
        Value::Object(fields) => fields.iter().map(parameter).collect(),
        other => text(other) + "\n",
    };
    format!("<tool_call>\n<function={name}>\n{parameters}{XML_END}\n</tool_call>")
}

pub fn pythonic(name: &str, arguments: &Value) -> String {
    let keyword = |(key, value)| format!("{key}={}", to_string(value));
    let arguments = match arguments {
        Value::Object(fields) => fields.iter().map(keyword).collect::<Vec<_>>().join(", "),
        other => to_string(other),
    };
    format!("<function_calls>{name}({arguments})</function_calls>")
}

pub fn gemma(name: &str, arguments: &Value) -> String {
    let arguments = match arguments {
        Value::Object(_) => gemma_value(arguments),
        Value::String(text) => format!("{{{text}}}"),
        other => format!("{{{other}}}"),
    };
    format!("<|tool_call>call:{name}{arguments}<tool_call|>")
}

/// Writes a value with sorted keys, as Gemma's template does. What the notation cannot express is
/// written as JSON.
fn gemma_value(value: &Value) -> String {
    match value {
        Value::String(text) if !text.contains(GEMMA_QUOTE) => {
            format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}")
        }
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(gemma_value)).join(","))
        }
        Value::Object(fields) => {
            let mut fields = Vec::from_iter(fields);
            fields.sort_by_cached_key(|(key, _)| key.to_lowercase());
            let field = |(key, value): (&String, _)| {
                let key = if is_bare_gemma_key(key) { key.clone() } else { literal(key) };
                format!("{key}:{}", gemma_value(value))
            };
            format!("{{{}}}", Vec::from_iter(fields.into_iter().map(field)).join(","))
        }
        other => other.to_string(),
    }
}
