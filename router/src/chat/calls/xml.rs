//! Arguments as Qwen3-Coder writes them: `<parameter=city>`, the value and `</parameter>`, each on
//! its own line. A string has no quotes, so only the schema tells `"1"` from `1`.

use super::properties::{Property, has_only, json_value, object, properties, referred};
use super::syntax::{ArgumentReader, Arguments, Rules};
use crate::chat::python_json::to_string;
use crate::chat::tools::Function;
use crate::error::{Result, require};
use crate::grammar::literal;
use serde_json::{Value, json};
use std::collections::HashMap;

pub const ARGUMENTS: Arguments = Arguments { rules, reader };

const OPEN: &str = "<parameter=";
const CLOSE: &str = "\n</parameter>\n";
const END: &str = "</function>";
const NOT_CLOSED: &str = r"~/(?s:.*)\n<\/parameter>(?s:.*)/";
/// The template prints these as Python does.
const PYTHON_WORDS: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];
const MAX_REFERENCES: usize = 8;

pub fn write(name: &str, arguments: &Value) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| to_string(value), str::to_owned);
    let parameter = |(key, value)| format!("{OPEN}{key}>\n{}{CLOSE}", text(value));
    let parameters: String = match arguments {
        Value::Object(fields) => fields.iter().map(parameter).collect(),
        other => text(other) + "\n",
    };
    format!("<tool_call>\n<function={name}>\n{parameters}{END}\n</tool_call>")
}

/// How a value is written.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Text,
    TextOrNull,
    /// Also a string with a pattern or format, which only the grammar of JSON enforces.
    Json,
    /// JSON if it parses, and otherwise text.
    Any,
}

/// Also returns the schema that decides, behind any references and beside any null.
fn form<'a>(mut schema: &'a Value, root: &'a Value) -> (Form, &'a Value) {
    let mut text = Form::Text;
    for _ in 0..MAX_REFERENCES {
        match (referred(schema, root), schema["anyOf"].as_array().map(Vec::as_slice)) {
            (Some(target), _) if has_only(schema, &["$ref"]) => schema = target,
            (_, Some([null, other] | [other, null]))
                if null["type"] == "null" && has_only(schema, &["anyOf"]) =>
            {
                (schema, text) = (other, Form::TextOrNull);
            }
            _ => break,
        }
    }
    let form = match &schema["type"] {
        _ if has_only(schema, &[]) => Form::Any,
        _ if choices(schema).is_some() && has_only(schema, &["type", "enum", "const"]) => text,
        _ if !has_only(schema, &["type", "minLength", "maxLength"]) => Form::Json,
        kind if kind == "string" => text,
        kind if *kind == json!(["string", "null"]) => Form::TextOrNull,
        _ => Form::Json,
    };
    (form, schema)
}

/// The strings of an `enum` or `const` that has nothing else.
fn choices(schema: &Value) -> Option<Vec<&str>> {
    let values = schema.get("const").map(std::slice::from_ref);
    let values = values.or(schema["enum"].as_array().map(Vec::as_slice))?;
    let texts = values.iter().map(|value| value.as_str().filter(|text| !text.contains(CLOSE)));
    texts.collect::<Option<Vec<_>>>().filter(|texts| !texts.is_empty())
}

fn rules(rules: &mut Rules, name: &str, function: &Function) -> Result<()> {
    let (root, properties) = (&function.parameters, properties(function)?);
    let mut sequence = String::new();
    for (index, Property { key, schema, is_required }) in properties.iter().enumerate() {
        require!(!key.contains(">\n"), "the parameter {key:?} cannot be written in this syntax");
        let rule = format!("{name}_{index}");
        let value = value(rules, &rule.to_uppercase(), schema, root)?;
        rules.define(&rule, &format!("{} ({value})", literal(&format!("{OPEN}{key}>\n"))))?;
        sequence += &format!(" {rule}{}", if *is_required { "" } else { "?" });
    }
    if object(root)["additionalProperties"] != false && !function.is_strict {
        let (other, keys) = (name.to_uppercase(), properties.iter().map(|one| literal(one.key)));
        let keys = keys.chain([literal("")]).collect::<Vec<_>>().join(" | ");
        let key = format!(r#"{} (/[^>\n]+/ & ~({keys})) ">\n""#, literal(OPEN));
        rules.define(&other, &format!("{key} {}", text(&Value::Null)))?;
        sequence += &format!(" {other}*");
    }
    rules.define(name, &format!("{sequence} {}", literal(END)))
}

/// A value and its closing tag. `terminal` is a name that is free.
fn value(rules: &mut Rules, terminal: &str, schema: &Value, root: &Value) -> Result<String> {
    let ((form, decisive), close) = (form(schema, root), literal(CLOSE));
    if form != Form::Json {
        let null = if form == Form::TextOrNull {
            format!(r#"| /null|None/ {close}"#)
        } else {
            String::new()
        };
        rules.define(terminal, &format!("{} {null}", text(decisive)))?;
        return Ok(terminal.into());
    }
    let mut json = json_value(schema, root)?;
    if decisive["type"] == "boolean" && decisive.get("const").or(decisive.get("enum")).is_none() {
        json += r#" | "True" | "False""#;
    }
    if schema["anyOf"].as_array().is_some_and(|all| all.iter().any(|one| one["type"] == "null")) {
        json += r#" | "None""#;
    }
    Ok(format!("({json}) {close}"))
}

/// A terminal for a string and its closing tag.
fn text(schema: &Value) -> String {
    let bound = |keyword| schema[keyword].as_u64().map(|count: u64| count.to_string());
    let body = match choices(schema) {
        Some(texts) => texts.into_iter().map(literal).collect::<Vec<_>>().join(" | "),
        None => format!(
            "/(?s:.){{{},{}}}/ & {NOT_CLOSED}",
            bound("minLength").unwrap_or("0".into()),
            bound("maxLength").unwrap_or_default()
        ),
    };
    format!("({body}) {}", literal(CLOSE))
}

/// A parameter goes out once it is whole.
struct Parameters {
    forms: HashMap<String, Form>,
    held: String,
    count: usize,
}

fn reader(function: &Function) -> Box<dyn ArgumentReader> {
    let root = &function.parameters;
    let properties = object(root)["properties"].as_object().into_iter().flatten();
    let forms = properties.map(|(key, schema)| (key.clone(), form(schema, root).0)).collect();
    Box::new(Parameters { forms, held: String::new(), count: 0 })
}

impl ArgumentReader for Parameters {
    fn read(&mut self, character: char, json: &mut String) -> bool {
        self.held.push(character);
        if self.held == END {
            *json += if self.count == 0 { "{}" } else { "}" };
            return true;
        }
        let whole = self.held.strip_prefix(OPEN).and_then(|rest| rest.strip_suffix(CLOSE));
        if let Some((key, text)) = whole.and_then(|whole| whole.split_once(">\n")) {
            let value = to_json(text, *self.forms.get(key).unwrap_or(&Form::Any));
            json.extend([if self.count == 0 { "{" } else { ", " }, &literal(key), ": ", &value]);
            (self.count, self.held) = (self.count + 1, String::new());
        }
        false
    }
}

fn to_json(text: &str, form: Form) -> String {
    let word = PYTHON_WORDS.iter().find(|(python, _)| *python == text);
    let json = word.map_or(text, |(_, json)| json);
    let is_json = match form {
        Form::Text => false,
        Form::TextOrNull => json == "null",
        Form::Json => true,
        Form::Any => serde_json::from_str::<serde::de::IgnoredAny>(json).is_ok(),
    };
    if is_json { json.into() } else { literal(text) }
}
