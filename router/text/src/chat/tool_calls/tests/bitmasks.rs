//! Tests what the token bitmasks forbid, and objects at the limits of their grammar.

use super::writer::CallWriter;
use super::{Chat, HERMES, SYNTAXES, XML};
use crate::grammar::{Grammar, allows, byte_matcher};
use fastrand::Rng;
use proptest::prelude::*;
use serde_json::{Map, Value, json};

/// Writes a call to `f`. The arguments are a list of pairs, so that a key may repeat.
fn call(syntax: usize, pairs: &Value) -> String {
    let pairs = serde_json::from_value(pairs.clone()).unwrap();
    CallWriter(Rng::with_seed(1)).response(syntax, &[("f", pairs)])
}

fn output_allows(schema: &Value, text: &str) -> bool {
    allows(byte_matcher(Grammar::Json(schema.clone())).unwrap(), text)
}

#[test]
fn invalid_calls_are_masked_in_every_syntax() {
    let point = json!({
        "properties": {"x": {"type": "integer"}, "y": {"type": "integer", "maximum": 5}},
        "required": ["y"],
        "additionalProperties": {"type": "boolean"},
        "maxProperties": 3,
    });
    let properties =
        json!({"dry_run": {"type": "boolean"}, "path": {"enum": ["a"]}, "at": {"items": point}});
    let mut schema = json!({"properties": properties, "required": ["path"]});
    schema["properties"]["at"]["type"] = "array".into();
    for syntax in 0..SYNTAXES.len() {
        let chat = Chat::new(syntax, &schema, true);
        let valid =
            json!([["at", [{"z": true, "y": 5, "x": 1}]], ["path", "a"], ["dry_run", true]]);
        assert!(chat.allows(&call(syntax, &valid)));
        for invalid in [
            json!([]),
            json!([["dry_run", true]]),
            json!([["path", "a"], ["path", "a"]]),
            json!([["dry_run", true], ["path", "a"], ["dry_run", false]]),
            json!([["path", "a"], ["force", true]]),
            json!([["path", "b"]]),
            json!([["path", "a"], ["dry_run", 1]]),
            json!([["path", "a"], ["at", [{"x": 1}]]]),
            json!([["path", "a"], ["at", [{"y": 6}]]]),
            json!([["path", "a"], ["at", [{"y": 1, "x": true}]]]),
            json!([["path", "a"], ["at", [{"y": 1, "z": 1}]]]),
            json!([["path", "a"], ["at", [{"y": 1, "x": 1, "z": true, "w": true}]]]),
        ] {
            let text = call(syntax, &invalid);
            assert!(!chat.allows(&text), "{text}");
        }
    }
}

#[test]
fn a_multiple_may_be_written_with_a_point() {
    let schema = json!({"properties": {"n": {"type": "number", "multipleOf": 5}}});
    let chat = Chat::new(HERMES, &schema, true);
    let allows = |number: Value| chat.allows(&(SYNTAXES[HERMES].write)("f", &json!({"n": number})));
    assert_eq!(
        [json!(10), json!(10.0), json!(10.5), json!(11)].map(allows),
        [true, true, false, false]
    );
}

#[test]
fn an_escape_does_not_make_a_listed_key_an_unlisted_one() {
    let schema = json!({"properties": {"a": {"type": "null"}, "é": {"type": "null"}}});
    assert!(output_allows(&schema, r#"{"\u00E9": null, "\u00e8": 1}"#));
    assert!(
        !output_allows(&schema, r#"{"\u00E9": 1}"#) && !output_allows(&schema, r#"{"\u0061": 1}"#)
    );
}

#[test]
fn large_objects_keep_their_required_keys_and_lose_no_optional_one() {
    for (required, optional) in [(64, 0), (3, 3000), (300, 300)] {
        let keys: Vec<_> = (0..required + optional).map(|index| format!("k{index}")).collect();
        let properties: Map<_, _> =
            keys.iter().map(|key| (key.clone(), json!({"type": "null"}))).collect();
        let chat = Chat::new(
            HERMES,
            &json!({"properties": properties, "required": keys[..required]}),
            true,
        );
        let text =
            |keys: &[&String]| call(HERMES, &keys.iter().map(|key| json!([key, null])).collect());

        let mut order: Vec<_> = keys[..required].iter().collect();
        if required <= 64 {
            order.reverse();
        }
        assert!(
            !chat.allows(&text(&order[1..]))
                && !chat.allows(&text(&[&order[..], &order[..1]].concat()))
        );
        for (position, key) in keys[required..].iter().step_by(100).enumerate() {
            order.insert(position % 3, key);
        }
        assert!(chat.allows(&text(&order)));
    }
}

#[test]
fn a_map_may_have_thousands_of_keys() {
    let chat =
        Chat::new(HERMES, &json!({"properties": {"a": {}}, "additionalProperties": true}), true);
    let pairs = (0..2100).map(|index| json!([index.to_string(), 1])).chain([json!(["a", 1])]);
    let tokens: Vec<_> = call(HERMES, &pairs.collect()).bytes().map(u32::from).collect();
    assert!(chat.matcher.clone().consume_tokens(&tokens).is_ok());
}

#[test]
fn structured_output_keeps_the_schemas_order_only_where_no_key_can_be_lost() {
    let mut schema =
        json!({"properties": {"why": {}, "answer": {}}, "required": ["why", "answer"]});
    assert!(output_allows(&schema, r#"{"why": 1, "answer": 2, "more": 3}"#));
    assert!(!output_allows(&schema, r#"{"answer": 2, "why": 1}"#));
    schema["required"] = json!(["answer"]);
    assert!(output_allows(&schema, r#"{"answer": 2, "more": 3, "why": 1}"#));
    assert!(!output_allows(&schema, r#"{"more": 3, "answer": 2}"#));
}

#[test]
fn the_schema_decides_the_type_of_an_xml_parameter() {
    let list = json!({"type": ["string", "array"], "items": {"type": "integer"}});
    let long = json!({"type": ["string", "null"], "minLength": 5});
    let variant =
        |kind, value| json!({"properties": {"a": {"type": value}, "kind": {"const": kind}}});
    let variants = json!({"anyOf": [variant("text", "string"), variant("count", "integer")]});
    for (schema, arguments) in [
        (json!({"properties": {"a": {"type": "string"}}}), json!({"a": "None"})),
        (
            json!({"properties": {"a": list, "b": list, "c": list}}),
            json!({"a": [1], "b": "[true]", "c": "[x"}),
        ),
        (json!({"properties": {"a": long, "b": {}}}), json!({"a": null, "b": "\"quoted\""})),
        (variants.clone(), json!({"a": "1", "kind": "text"})),
        (variants, json!({"a": 1, "kind": "count"})),
    ] {
        let chat = Chat::new(XML, &schema, true);
        let text = (SYNTAXES[XML].write)("f", &arguments);
        assert!(chat.allows(&text), "{text}");
        assert_eq!(chat.parse(&text, 3).calls, [("f".into(), arguments)]);
    }
}

proptest! {
    #![proptest_config(lorabay_types::seeded!(150))]

    #[test]
    fn a_bounded_number_passes_exactly_if_it_is_within_its_bounds(
        bound in r"-?(0|[19][059]{0,2})(\.[059]{1,2})?(e-?[0-2])?",
        keyword in "m(in|ax)imum|exclusiveM(in|ax)imum",
        numbers in prop::collection::vec(r"-?((0|[19][059]{0,3})(\.[059]{1,3})?|[19](\.[059]{1,2})?[eE][+-]?0?[0-3])", 12),
    ) {
        let limit: f64 = bound.parse().unwrap();
        let matcher = byte_matcher(Grammar::Json(json!({"type": "number", &keyword: limit}))).unwrap();
        for text in numbers.into_iter().chain([limit.to_string()]) {
            let number: f64 = text.parse().unwrap();
            let is_beyond = if keyword.contains("inimum") { number < limit } else { number > limit };
            let is_excluded = number == limit && keyword.starts_with("exclusive");
            let is_valid = !is_beyond && !is_excluded;
            prop_assert_eq!(allows(matcher.clone(), &text), is_valid, "{}", text);
        }
    }

    #[test]
    fn any_json_is_a_grammar_or_a_clear_error(
        schema in crate::tokenizer::any_json(r"properties|items|required|const|enum|m(in|ax)(imum|Items|Properties)|(any|one|all)Of|type|object|\$ref|#|pattern"),
    ) {
        if let Err(error) = byte_matcher(Grammar::Json(schema)) {
            prop_assert!(!error.message.contains("panic") && !error.message.contains(": at "), "{}", error);
        }
    }
}
