//! Tests of how grammars compile, and the helpers with which other tests run a grammar.

use super::{Grammar, Notation, Schema, factory, lark, new_matcher, unenforceable};
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use lorabay_types::Result;
use serde_json::{Map, Value, json};
use std::sync::LazyLock;

/// Compiles a grammar for a vocabulary whose tokens are single bytes.
pub fn byte_matcher(grammar: Grammar) -> Result<Matcher> {
    static FACTORY: LazyLock<ParserFactory> =
        LazyLock::new(|| factory::for_tokens(&ApproximateTokEnv::single_byte_env()).unwrap());
    new_matcher(&FACTORY, grammar).map(|(matcher, _)| matcher)
}

/// Returns whether the token bitmasks allow each byte of `text`, and then the EOS token.
pub fn allows(mut matcher: Matcher, text: &str) -> bool {
    let eos = matcher.tok_env().unwrap().tok_trie().eos_token();
    text.bytes().map(u32::from).chain([eos]).all(|token| {
        let is_allowed = matcher.compute_mask_or_eos().unwrap().is_allowed(token);
        is_allowed && (token == eos || matcher.consume_token(token).is_ok())
    })
}

/// Returns a schema whose fields all refer to one union of models.
fn union_schema(num_models: usize, num_fields: usize) -> Value {
    let models: Vec<_> = (0..num_models)
        .map(|index| json!({"type": "object", "properties": {format!("m{index}"): {"type": "null"}}}))
        .collect();
    let mut fields = Map::new();
    for index in 0..num_fields {
        let field = match index % 3 {
            0 => json!({"$ref": "#/$defs/union"}),
            1 => json!({"$ref": "#/$defs/alias", "description": "an annotation"}),
            _ => json!({"allOf": [{"$ref": "#/$defs/union"}]}),
        };
        fields.insert(format!("f{index}"), field);
    }
    let definitions = json!({"union": {"anyOf": models}, "alias": {"$ref": "#/$defs/union"}});
    json!({"type": "object", "properties": fields, "$defs": definitions})
}

fn count_any_order_objects(lark: &str) -> usize {
    lark.lines().filter(|line| line.starts_with("first")).count()
}

#[test]
fn all_uses_of_a_ref_share_the_rules_of_its_target() {
    let num_models = 5;
    let schema = || Schema::new(union_schema(num_models, 12), true);
    assert_eq!(count_any_order_objects(&lark::json(&schema()).unwrap()), num_models + 1);
    for notation in [Notation::Json, Notation::Pythonic, Notation::Gemma, Notation::Xml] {
        let lark = lark::arguments(notation, &[schema().into()]).unwrap();
        assert_eq!(count_any_order_objects(&lark), num_models + 1);
    }
}

#[test]
fn keywords_beside_a_ref_constrain_only_that_use() {
    let schema = json!({
        "properties": {"a": {"$ref": "#/$defs/n"}, "b": {"$ref": "#/$defs/n", "maximum": 5}},
        "$defs": {"n": {"type": "integer"}},
    });
    let matcher = byte_matcher(Grammar::Json(schema)).unwrap();
    assert!(allows(matcher.clone(), r#"{"a": 9, "b": 5}"#));
    assert!(!allows(matcher, r#"{"a": 9, "b": 9}"#));
}

#[test]
fn a_cycle_of_bare_refs_is_refused() {
    let definitions = json!({"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}});
    let schema = json!({"$ref": "#/$defs/a", "$defs": definitions});
    let error = byte_matcher(Grammar::Json(schema)).err().unwrap();
    assert!(error.message.contains("leads back to itself"), "{error}");
}

/// These grammars would make llguidance panic if an object's rules were entered from two places.
#[test]
fn an_object_with_keys_in_any_order_may_contain_itself() {
    let reference = json!({"$ref": "#/$defs/node"});
    let node = json!({
        "type": "object",
        "properties": {"next": reference, "kids": {"type": "array", "items": reference}},
    });
    for (keyword, value) in [
        ("title", json!("open")),
        ("required", json!(["kids"])),
        ("additionalProperties", json!(false)),
        ("additionalProperties", reference.clone()),
        ("minProperties", json!(1)),
        ("maxProperties", json!(2)),
    ] {
        let mut schema = json!({"properties": {"tree": reference}, "$defs": {"node": node}});
        schema["$defs"]["node"][keyword] = value;
        let matcher = byte_matcher(Grammar::Json(schema.clone())).unwrap();
        assert!(allows(matcher, r#"{"tree": {"kids": [{"kids": []}], "next": {"kids": []}}}"#));
        for notation in [Notation::Json, Notation::Pythonic, Notation::Gemma, Notation::Xml] {
            let schemas = vec![Schema::new(schema.clone(), true).into()];
            let grammar = Grammar::Calls { lark: "start: arguments0".into(), notation, schemas };
            assert_eq!(byte_matcher(grammar).err().map(|error| error.message), None, "{schema}");
        }
    }
}

#[test]
fn a_panic_in_llguidance_is_an_error_without_a_backtrace() {
    // `value` passes an argument to `first` while `first` is still being compiled.
    let lark = r#"
start: "{" first::0
first::_ : member::_ | "}"
member::_ : "a" value next::set_bit(0) %if bit_clear(0)
next::_ : "," member::_ %if bit_clear(0) | "}"
value: "{" first::0
"#;
    let error = byte_matcher(Grammar::Lark(lark.into())).err().unwrap();
    assert!(error.message.ends_with("s.1.is_self_ref()"), "{error}");
}

#[test]
fn an_error_loses_the_backtrace_that_anyhow_captured() {
    let error = unenforceable("no such rule\n\nStack backtrace:\n   0: main");
    assert!(error.message.ends_with("no such rule"), "{error}");
}
