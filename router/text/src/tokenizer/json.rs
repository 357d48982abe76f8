//! Measures JSON before it is parsed.

use lorabay_types::{ErrorKind, Result, require};
use serde_json::Value;

#[derive(Debug, Default, PartialEq)]
pub struct Extent {
    /// The nesting depth of arrays and objects, which is 0 for a scalar.
    pub depth: usize,
    /// The length in bytes of the longest string or key, as it is written.
    pub longest_string: usize,
}

impl Extent {
    pub fn of(json: &[u8]) -> Self {
        let mut extent = Self::default();
        let mut depth = 0_usize;
        let mut bytes = json.iter();
        while let Some(byte) = bytes.next() {
            match byte {
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth = depth.saturating_sub(1),
                b'"' => {
                    let remaining = bytes.len();
                    let mut is_escaped = false;
                    let end = bytes.position(|byte| {
                        let is_end = *byte == b'"' && !is_escaped;
                        is_escaped = *byte == b'\\' && !is_escaped;
                        is_end
                    });
                    extent.longest_string = extent.longest_string.max(end.unwrap_or(remaining));
                }
                _ => {}
            }
            extent.depth = extent.depth.max(depth);
        }
        extent
    }
}

/// Parses a client's JSON, with a limit on its depth. `what` names it in errors.
pub fn parse_json(what: &str, json: &[u8], max_depth: usize) -> Result<Value> {
    let depth = Extent::of(json).depth;
    require!(
        depth <= max_depth,
        "{what} is nested {depth} levels deep, but the limit is {max_depth} (--max-json-depth)"
    );
    serde_json::from_slice(json).map_err(|error| {
        ErrorKind::InvalidRequest.error(format!("{what} is not valid JSON: {error}"))
    })
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Generates JSON whose keys and strings match the regex `text`.
    pub fn any_json(text: &'static str) -> impl Strategy<Value = Value> {
        let numbers =
            prop_oneof![any::<i64>().prop_map(Value::from), any::<f64>().prop_map(Value::from)];
        let leaves = prop_oneof![
            numbers,
            any::<Option<bool>>().prop_map(Value::from),
            text.prop_map(Value::from)
        ];
        leaves.prop_recursive(6, 32, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((text, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    fn depth(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
            Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }

    proptest! {
        #![proptest_config(lorabay_types::seeded!(1000))]

        #[test]
        fn brackets_within_strings_are_not_nesting(value in any_json(r#"[\[\]{}"\\é]{0,4}"#), limit in 0..6_usize) {
            let parsed = parse_json("it", value.to_string().as_bytes(), limit).ok();
            prop_assert_eq!(parsed, (depth(&value) <= limit).then_some(value));
        }

        #[test]
        fn invalid_json_is_refused(text in r#"[\[\]{}"\\,:1]{0,12}"#) {
            let expected = serde_json::from_str::<Value>(&text).ok();
            prop_assert_eq!(parse_json("it", text.as_bytes(), 12).ok(), expected);
        }
    }
}
