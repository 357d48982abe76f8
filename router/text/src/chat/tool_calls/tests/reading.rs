//! Calls among text and within reasoning, however the output is cut into pieces.

use super::{Chat, HARMONY, HERMES, Reply, SYNTAXES};
use crate::chat::tool_calls::{ToolCallParser, ToolCallSyntax, shown_in};
use crate::chat::{ReasoningFormat, TemplateFormat, ToolFunction};
use proptest::prelude::*;
use serde_json::{Value, json};

fn schema() -> Value {
    json!({"properties": {"a": {"type": "string"}, "b": {"type": "object"}}, "required": ["a"]})
}

fn thinking(syntax: usize) -> Chat {
    let layout = ReasoningFormat::after("<think>", "<think>", None);
    Chat::with_style(TemplateFormat { syntax, reasoning_format: layout }, &schema(), false)
}

fn reply(reasoning: &str, text: &str, calls: &[&Value]) -> Reply {
    let calls = calls.iter().map(|arguments| ("f".into(), (*arguments).clone())).collect();
    Reply { reasoning: reasoning.into(), text: text.into(), calls }
}

#[test]
fn text_may_stand_between_and_after_calls() {
    let arguments = json!({"a": "x"});
    for (syntax, ToolCallSyntax { write, .. }) in SYNTAXES[..HARMONY].iter().enumerate() {
        let call = write("f", &arguments);
        let text = format!("First:{call}\nThen:\n{call} Done.\n");
        let chat = Chat::new(syntax, &schema(), false);
        assert!(chat.allows(&text) && !Chat::new(syntax, &schema(), true).allows(&text[6..]));
        for piece_length in [1, 4, 200] {
            assert_eq!(
                chat.read(&text, piece_length),
                reply("", "First:\nThen:\n Done.", &[&arguments; 2])
            );
        }
    }
}

#[test]
fn an_untagged_call_is_one_only_at_the_start() {
    let text = r#"See {"name": "f", "arguments": {}}"#;
    let chat = Chat::new(shown_in(""), &json!({}), false);
    assert_eq!(chat.read(text, 100), reply("", text, &[]));
    assert_eq!(chat.read(&text[3..], 100), reply("", "", &[&json!({})]));
}

#[test]
fn valid_calls_that_end_unclosed_reasoning_are_calls() {
    let arguments = json!({"a": "x"});
    for syntax in (0..SYNTAXES.len()).filter(|syntax| *syntax != HARMONY) {
        let chat = thinking(syntax);
        let call = (SYNTAXES[syntax].write)("f", &arguments);
        let trigger = SYNTAXES[syntax].openings[0].0;
        let long = format!("{trigger} {}", "é".repeat(300));
        for before in ["", "Hm", &format!("Use {trigger} so."), &format!("{call} No."), &long] {
            let text = format!("{before}\n\n{call}\n");
            assert!(chat.allows(&text));
            for piece_length in [1, 5, 900] {
                assert_eq!(chat.read(&text, piece_length), reply(before, "", &[&arguments]));
            }
        }
    }
}

#[test]
fn any_other_call_within_reasoning_stays_reasoning() {
    let chat = thinking(HERMES);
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
        assert_eq!(chat.read(&reasoning, 3), reply(&reasoning, "", &[]));
    }
    assert_eq!(chat.read(&format!("{call}\n</think>No"), 3), reply(&call, "No", &[]));

    let mut reader = chat.format.parser();
    let mut cut_off = reader.push(call.clone(), true);
    reader.finish(&mut cut_off, false);
    assert_eq!((cut_off.reasoning, cut_off.tool_calls), (call, Vec::new()));
}

/// The text, and each call's arguments as they go out.
fn read_unchecked(syntax: usize, pieces: &[String]) -> (String, Vec<String>) {
    let function = ToolFunction { name: "f".into(), parameters: schema(), is_strict: true };
    let syntax = &SYNTAXES[syntax];
    let mut reader =
        ToolCallParser::new(syntax, [function.enforced().unwrap()].into(), syntax.follows_text);
    let mut text = String::new();
    let mut calls = Vec::new();
    for (index, piece) in pieces.iter().enumerate() {
        let (more, parts) = reader.push(piece, index + 1 == pieces.len());
        text += &more;
        for part in parts {
            calls.extend(part.name.map(|_| String::new()));
            calls[part.index] += &part.arguments;
        }
    }
    (text, calls)
}

proptest! {
    #![proptest_config(lorabay_types::seeded!(500))]

    #[test]
    fn what_a_syntax_writes_is_read_back_however_it_is_cut(
        syntax in 0..SYNTAXES.len(),
        lead in r"(<tool|<|é| |\[TOOL){0,4}",
        value in r#"([{}"\\é\n1:,]|</?tool_call>|<\|"(\|>)?){0,5}"#,
        piece_length in 1..40_usize,
    ) {
        let arguments = json!({"a": value, "b": {"c": value}});
        let lead = if SYNTAXES[syntax].follows_text { lead } else { String::new() };
        let whole: Vec<_> = (lead.clone() + &(SYNTAXES[syntax].write)("f", &arguments)).chars().collect();
        let (text, calls) = read_unchecked(syntax, &Vec::from_iter(whole.chunks(piece_length).map(String::from_iter)));
        let calls = calls.iter().map(|json| json.parse::<Value>().unwrap());
        prop_assert_eq!((text, calls.collect()), (lead, vec![arguments]));
    }

    #[test]
    fn malformed_calls_too_are_read_alike_whole_and_in_pieces(
        syntax in 0..SYNTAXES.len(),
        pieces in prop::collection::vec(
            r#"</?tool_call>|\[TOOL_CALLS\]|f\[ARGS\]|\n<function=f>\n|</?parameter(=a)?>\n|\n?\{"name": "f|", "arguments": |<function_calls>f\(|<\|tool_call>call:f\{|[{}"'\\é<\n=:)]"#,
            0..16,
        ),
    ) {
        prop_assert_eq!(read_unchecked(syntax, &pieces), read_unchecked(syntax, &[pieces.concat()]));
    }
}
