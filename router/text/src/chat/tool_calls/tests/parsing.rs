//! Tests the parsing of tool calls among text and inside reasoning, at any chunk size.

use super::{Chat, HARMONY, HERMES, Response, SYNTAXES};
use crate::chat::tool_calls::{ToolCallParser, ToolCallSyntax, detect_syntax};
use crate::chat::{ReasoningFormat, TemplateFormat, ToolFunction};
use proptest::prelude::*;
use serde_json::{Value, json};

fn schema() -> Value {
    json!({"properties": {"a": {"type": "string"}, "b": {"type": "object"}}, "required": ["a"]})
}

fn chat_in_reasoning(syntax: usize) -> Chat {
    let reasoning_format = ReasoningFormat::detect("<think>", "<think>", None);
    Chat::with_format(TemplateFormat { syntax, reasoning_format }, &schema(), false)
}

fn response(reasoning: &str, text: &str, calls: &[&Value]) -> Response {
    let calls = calls.iter().map(|arguments| ("f".into(), (*arguments).clone())).collect();
    Response { reasoning: reasoning.into(), text: text.into(), calls }
}

#[test]
fn text_may_stand_between_and_after_calls() {
    let arguments = json!({"a": "x"});
    for (syntax, ToolCallSyntax { write, .. }) in SYNTAXES[..HARMONY].iter().enumerate() {
        let call = write("f", &arguments);
        let text = format!("First:{call}\nThen:\n{call} Done.\n");
        let chat = Chat::new(syntax, &schema(), false);
        assert!(chat.allows(&text) && !Chat::new(syntax, &schema(), true).allows(&text[6..]));
        for chunk_length in [1, 4, 200] {
            assert_eq!(
                chat.parse(&text, chunk_length),
                response("", "First:\nThen:\n Done.", &[&arguments; 2])
            );
        }
    }
}

#[test]
fn an_untagged_call_is_recognized_only_at_the_start() {
    let text = r#"See {"name": "f", "arguments": {}}"#;
    let chat = Chat::new(detect_syntax(""), &json!({}), false);
    assert_eq!(chat.parse(text, 100), response("", text, &[]));
    assert_eq!(chat.parse(&text[3..], 100), response("", "", &[&json!({})]));
}

#[test]
fn valid_calls_that_end_unclosed_reasoning_are_calls() {
    let arguments = json!({"a": "x"});
    for syntax in (0..SYNTAXES.len()).filter(|syntax| *syntax != HARMONY) {
        let chat = chat_in_reasoning(syntax);
        let call = (SYNTAXES[syntax].write)("f", &arguments);
        let trigger = SYNTAXES[syntax].openings[0].trigger;
        let long = format!("{trigger} {}", "é".repeat(300));
        for before in ["", "Hm", &format!("Use {trigger} so."), &format!("{call} No."), &long] {
            let text = format!("{before}\n\n{call}\n");
            assert!(chat.allows(&text));
            for chunk_length in [1, 5, 900] {
                assert_eq!(chat.parse(&text, chunk_length), response(before, "", &[&arguments]));
            }
        }
    }
}

#[test]
fn any_other_call_within_reasoning_stays_reasoning() {
    let chat = chat_in_reasoning(HERMES);
    let write = SYNTAXES[HERMES].write;
    let call = write("f", &json!({"a": "x"}));
    for reasoning in [
        format!("Hm\n{call} or not"),
        format!("Hm\n{}", &call[..call.len() - 1]),
        format!("{call}\n<tool"),
        write("f", &json!({"a": 1})),
        write("f", &json!({})),
        write("g", &json!({"a": "x"})),
    ] {
        assert_eq!(chat.parse(&reasoning, 3), response(&reasoning, "", &[]));
    }
    assert_eq!(chat.parse(&format!("{call}\n</think>No"), 3), response(&call, "No", &[]));

    let mut parser = chat.format.parser();
    let mut cut_off = parser.push(call.clone(), true);
    parser.finish(&mut cut_off, false);
    assert_eq!((cut_off.reasoning, cut_off.tool_calls), (call, Vec::new()));
}

/// Returns the content, and each call's arguments as they are streamed.
fn parse_without_grammar(syntax: usize, chunks: &[String]) -> (String, Vec<String>) {
    let function = ToolFunction { name: "f".into(), parameters: schema(), is_strict: true };
    let syntax = &SYNTAXES[syntax];
    let mut parser =
        ToolCallParser::new(syntax, [function.to_callable().unwrap()].into(), syntax.follows_text);
    let mut text = String::new();
    let mut calls = Vec::new();
    for (index, chunk) in chunks.iter().enumerate() {
        let (more, deltas) = parser.push(chunk, index + 1 == chunks.len());
        text += &more;
        for delta in deltas {
            calls.extend(delta.name.map(|_| String::new()));
            calls[delta.index] += &delta.arguments;
        }
    }
    (text, calls)
}

proptest! {
    #![proptest_config(lorabay_types::seeded!(500))]

    #[test]
    fn a_written_call_is_parsed_back_at_any_chunk_size(
        syntax in 0..SYNTAXES.len(),
        lead in r"(<tool|<|é| |\[TOOL){0,4}",
        value in r#"([{}"\\é\n1:,]|</?tool_call>|<\|"(\|>)?){0,5}"#,
        chunk_length in 1..40_usize,
    ) {
        let arguments = json!({"a": value, "b": {"c": value}});
        let lead = if SYNTAXES[syntax].follows_text { lead } else { String::new() };
        let whole: Vec<_> = (lead.clone() + &(SYNTAXES[syntax].write)("f", &arguments)).chars().collect();
        let (text, calls) = parse_without_grammar(syntax, &Vec::from_iter(whole.chunks(chunk_length).map(String::from_iter)));
        let calls = calls.iter().map(|json| json.parse::<Value>().unwrap());
        prop_assert_eq!((text, calls.collect()), (lead, vec![arguments]));
    }

    #[test]
    fn malformed_calls_parse_the_same_whole_and_streamed(
        syntax in 0..SYNTAXES.len(),
        chunks in prop::collection::vec(
            r#"</?tool_call>|\[TOOL_CALLS\]|f\[ARGS\]|\n<function=f>\n|</?parameter(=a)?>\n|\n?\{"name": "f|", "arguments": |<function_calls>f\(|<\|tool_call>call:f\{|[{}"'\\é<\n=:)]"#,
            0..16,
        ),
    ) {
        prop_assert_eq!(parse_without_grammar(syntax, &chunks), parse_without_grammar(syntax, &[chunks.concat()]));
    }
}
