//! Readies a JSON schema for llguidance, which would enforce a few keywords only loosely.

use super::unenforceable;
use crate::error::{Result, require};
use serde_json::{Map, Value, json};

/// Without a bound, a weak model can write blanks until it runs out of tokens.
const WHITESPACE: &str = r"[ \n]|\n[ \t]{1,32}";
/// llguidance reads numbers as doubles, which round integers beyond this.
const LARGEST_EXACT: i64 = (1 << 53) - 1;
const UNENFORCEABLE: &str = "$dynamicAnchor $dynamicRef $recursiveAnchor $recursiveRef contains \
    contentSchema dependencies dependentRequired dependentSchemas deprecated else if maxContains \
    minContains not propertyNames then unevaluatedItems unevaluatedProperties uniqueItems";
const FORMATS: &str = "date date-time duration email hostname ipv4 ipv6 time uri uuid";
/// Look-around, back-references and word boundaries.
const IRREGULAR: [&str; 8] = ["(?=", "(?!", "(?<=", "(?<!", r"\1", r"\k<", r"\b", r"\B"];
const TYPES: [&str; 7] = ["array", "boolean", "integer", "null", "number", "object", "string"];

type Keywords = Map<String, Value>;

pub fn prepare(schema: Value) -> Result<Value> {
    let mut schema = if schema == true { json!({}) } else { schema };
    require!(schema.is_object(), "a JSON schema must be an object");
    let mut problem = None;
    visit(&mut schema, &mut |keywords| {
        narrow_bounds(keywords);
        let found = || keywords.keys().find_map(|keyword| loosely_enforced(keyword, keywords));
        problem = problem.take().or_else(found);
    });
    if let Some(problem) = problem {
        return Err(unenforceable(problem));
    }
    // This replaces any options of the caller's, some of which would let invalid output pass.
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(schema)
}

/// Without the keywords that are known to be refused. It allows all that `schema` does.
pub fn loosened(mut schema: Value) -> Value {
    visit(&mut schema, &mut |keywords| {
        narrow_bounds(keywords);
        let is_refused = |(keyword, value): &(&String, &Value)| {
            let text = value.as_str().unwrap_or_default();
            match keyword.as_str() {
                "format" => !FORMATS.split(' ').any(|format| format == text),
                "pattern" => IRREGULAR.iter().any(|part| text.contains(part)),
                "$ref" => !text.starts_with('#'),
                _ => {
                    UNENFORCEABLE.split(' ').any(|known| known == *keyword)
                        || loosely_enforced(keyword, keywords).is_some()
                }
            }
        };
        let refused = keywords.iter().filter(is_refused).map(|(keyword, _)| keyword.clone());
        for keyword in refused.collect::<Vec<_>>() {
            keywords.shift_remove(&keyword);
        }
        if let Some(branches) = keywords.shift_remove("oneOf") {
            keywords.entry("anyOf").or_insert(branches);
        }
    });
    schema
}

/// Of an object's schema, only the names and types of its properties, and which are required.
pub fn outline(schema: &Value) -> Value {
    let typed = |(name, property): (&String, &Value)| {
        let kind = TYPES.iter().find(|kind| property["type"] == **kind);
        (name.clone(), kind.map_or(json!({}), |kind| json!({"type": kind})))
    };
    let properties: Keywords =
        schema["properties"].as_object().into_iter().flatten().map(typed).collect();
    let required = schema["required"].as_array().into_iter().flatten();
    let required: Vec<_> = required.filter_map(Value::as_str).collect();
    let is_open = schema["additionalProperties"] != false || properties.is_empty();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": is_open})
}

/// Calls `edit` for the schema and for each one within it.
fn visit(schema: &mut Value, edit: &mut impl FnMut(&mut Keywords)) {
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().for_each(|schema| visit(schema, edit)),
        Value::Object(keywords) => keywords,
        _ => return,
    };
    edit(keywords);
    for (keyword, value) in keywords {
        match keyword.as_str() {
            "const" | "default" | "enum" | "examples" => {}
            "properties" | "patternProperties" | "$defs" | "definitions" => {
                let named = value.as_object_mut().into_iter().flatten();
                named.for_each(|(_, schema)| visit(schema, edit));
            }
            _ => visit(value, edit),
        }
    }
}

/// Such as the range of a 64-bit integer. What fits the narrower range fits that too.
fn narrow_bounds(keywords: &mut Keywords) {
    for (keyword, value) in keywords {
        let number = value.as_f64().unwrap_or(0.0);
        match keyword.as_str() {
            "maximum" | "exclusiveMaximum" if number > LARGEST_EXACT as f64 => {
                *value = LARGEST_EXACT.into();
            }
            "minimum" | "exclusiveMinimum" if number < -LARGEST_EXACT as f64 => {
                *value = (-LARGEST_EXACT).into();
            }
            _ => {}
        }
    }
}

/// Why llguidance would let output pass that breaks one of the keywords.
fn loosely_enforced(keyword: &str, keywords: &Keywords) -> Option<String> {
    let value = keywords.get(keyword)?;
    match keyword {
        "const" | "enum" | "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
            is_rounded(value).then(|| format!("`{keyword}` has a number beyond 2^53"))
        }
        "minProperties" => {
            let required = keywords.get("required").and_then(Value::as_array).map_or(0, Vec::len);
            (value.as_f64()? > required as f64 + 1.0)
                .then(|| "`minProperties` could be met by repeating a key".into())
        }
        _ => None,
    }
}

fn is_rounded(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(is_rounded),
        Value::Object(fields) => fields.values().any(is_rounded),
        _ => value.as_f64().is_some_and(|number| number.abs() > LARGEST_EXACT as f64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const KEYWORDS: &str =
        "properties|items|required|const|enum|m(in|ax)imum|minProperties|default|x-guidance";

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn any_json_is_refused_or_needs_no_second_pass(schema in crate::text::any_json(KEYWORDS)) {
            if let Ok(prepared) = prepare(schema) {
                prop_assert_eq!(&prepared["x-guidance"], &json!({"whitespace_pattern": WHITESPACE}));
                prop_assert!(!is_rounded(&prepared["const"]) && !is_rounded(&prepared["enum"]));
                prop_assert_eq!(prepare(prepared.clone()), Ok(prepared));
            }
        }

        #[test]
        fn a_loosened_schema_is_never_refused_here(schema in crate::text::any_json(KEYWORDS)) {
            let loosened = loosened(json!({"items": schema}));
            prop_assert!(prepare(loosened).is_ok());
        }
    }
}
