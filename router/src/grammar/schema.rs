//! Readies a JSON schema for llguidance, which would enforce a few keywords only loosely.

use super::unenforceable;
use crate::error::{Result, require};
use serde_json::{Value, json};

/// Without a bound, a weak model can write blanks until it runs out of tokens.
const WHITESPACE: &str = r"[ \n]|\n[ \t]{1,32}";
/// llguidance reads numbers as doubles, which round integers beyond this.
const LARGEST_EXACT: i64 = (1 << 53) - 1;

pub fn prepare(schema: Value) -> Result<Value> {
    let mut schema = if schema == true { json!({}) } else { schema };
    require!(schema.is_object(), "a JSON schema must be an object");
    tighten(&mut schema)?;
    // This replaces any options of the caller's, some of which would let invalid output pass.
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(schema)
}

fn tighten(schema: &mut Value) -> Result<()> {
    let required = schema["required"].as_array().map_or(0, Vec::len) as f64;
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(tighten),
        Value::Object(keywords) => keywords,
        _ => return Ok(()),
    };
    for (keyword, value) in keywords {
        let number = value.as_f64().unwrap_or(0.0);
        match keyword.as_str() {
            "default" | "examples" => {}
            "properties" | "patternProperties" | "$defs" | "definitions" => {
                let named = value.as_object_mut().into_iter().flatten();
                named.map(|(_, schema)| schema).try_for_each(tighten)?;
            }
            // Such as the range of a 64-bit integer. What fits the narrower range fits that too.
            "maximum" | "exclusiveMaximum" if number > LARGEST_EXACT as f64 => {
                *value = LARGEST_EXACT.into();
            }
            "minimum" | "exclusiveMinimum" if number < -LARGEST_EXACT as f64 => {
                *value = (-LARGEST_EXACT).into();
            }
            "const" | "enum" | "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                if is_rounded(value) {
                    return Err(unenforceable(format!("`{keyword}` has a number beyond 2^53")));
                }
            }
            "minProperties" if number > required + 1.0 => {
                return Err(unenforceable("`minProperties` could be met by repeating a key"));
            }
            _ => tighten(value)?,
        }
    }
    Ok(())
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
    }
}
