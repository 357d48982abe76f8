//! How a model is told of tools, and the grammar that keeps its calls valid.

use super::{CallReader, python_json};
use crate::error::{Kind, Result, require};
use crate::grammar::{Grammar, embedded, literal};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub const CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

#[derive(Deserialize, Serialize)]
pub struct Tools {
    /// As the request gave them, for the template.
    pub definitions: Vec<Value>,
    /// Those that the model may call.
    pub callable: Vec<Function>,
    pub must_call: bool,
    pub may_call_many: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Function {
    pub name: String,
    pub parameters: Option<Value>,
}

/// A call is these four texts around its name and its arguments.
#[derive(Clone, Copy, PartialEq)]
pub struct CallSyntax {
    /// Once this is out, a call must follow.
    pub trigger: &'static str,
    pub before_name: &'static str,
    pub before_arguments: &'static str,
    pub end: &'static str,
}

impl CallSyntax {
    /// That of Hermes and Qwen.
    pub const TAGGED: Self = Self {
        trigger: CALL_TAGS[0],
        before_name: "\n{\"name\": \"",
        before_arguments: "\", \"arguments\": ",
        end: "}\n</tool_call>",
    };
    const BARE: Self = Self { trigger: "{\"name\": \"", before_name: "", end: "}", ..Self::TAGGED };
    const LLAMA: Self = Self { before_arguments: "\", \"parameters\": ", ..Self::BARE };
    pub(super) const ALL: [Self; 3] = [Self::TAGGED, Self::BARE, Self::LLAMA];

    pub fn shown_in(template: &str) -> Self {
        match () {
            () if template.contains(CALL_TAGS[0]) => Self::TAGGED,
            () if template.contains("\"parameters\": ") => Self::LLAMA,
            () => Self::BARE,
        }
    }

    fn write(self, name: &str, arguments: &str) -> String {
        [self.trigger, self.before_name, name, self.before_arguments, arguments, self.end].concat()
    }
}

impl Tools {
    /// Widens `answer`, the grammar of a reply without calls, by the calls that are allowed.
    pub fn constrain(
        &self,
        syntax: CallSyntax,
        answer: Option<Grammar>,
    ) -> Result<(Option<Grammar>, Option<CallReader>)> {
        if self.callable.is_empty() {
            return Ok((answer, None));
        }
        // Without tags, a call can be told from text only by being the whole reply.
        let is_tagged = syntax == CallSyntax::TAGGED;
        let follows_text = is_tagged && !self.must_call && answer.is_none();
        let answer = match answer {
            _ if self.must_call => String::new(),
            None => "TEXT | ".into(),
            Some(Grammar::Json(schema)) if is_tagged => format!("{} | ", embedded(schema)?),
            Some(_) => {
                return Err(Kind::Invalid.error(
                    "with `tool_choice: auto`, this model's calls could not be told from structured output",
                ));
            }
        };
        let (trigger, lead) = (literal(syntax.trigger), if follows_text { "TEXT " } else { "" });
        let more = if is_tagged && self.may_call_many {
            format!(r#" ("\n" {trigger} call)*"#)
        } else {
            String::new()
        };
        let calls = self.callable.iter().map(|function| function.rule(syntax));
        let calls = calls.collect::<Result<Vec<_>>>()?.join("\n  | ");
        let lark = format!(
            "start: {answer}opening call{more}\nopening[lazy]: {lead}{trigger}\nTEXT: /(?s:.*)/\ncall: {calls}\n"
        );
        Ok((Some(Grammar::Lark(lark)), Some(CallReader::new(syntax, follows_text))))
    }
}

impl Function {
    fn rule(&self, syntax: CallSyntax) -> Result<String> {
        let name = &self.name;
        require!(
            (1..=256).contains(&name.len()) && literal(name).len() == name.len() + 2,
            "a function's name must have 1 to 256 bytes, and no quotes, backslashes or control characters"
        );
        let mut schema = self.parameters.clone().unwrap_or_else(|| json!({}));
        require!(
            schema.is_object() && schema.get("type").is_none_or(|kind| kind == "object"),
            "the `parameters` of {name:?} must be a schema of type object"
        );
        schema["type"] = "object".into();
        if lists_all_arguments(&schema) {
            schema["additionalProperties"] = false.into();
        }
        let head = literal(&[syntax.before_name, name, syntax.before_arguments].concat());
        Ok(format!("{head} {} {}", embedded(schema)?, literal(syntax.end)))
    }
}

/// JSON Schema allows unlisted keys by default, but a function would choke on invented arguments.
fn lists_all_arguments(schema: &Value) -> bool {
    let others = [
        "additionalProperties",
        "patternProperties",
        "minProperties",
        "allOf",
        "anyOf",
        "oneOf",
        "$ref",
        "enum",
        "const",
    ];
    let mut required =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    others.iter().all(|key| schema.get(key).is_none())
        && required.all(|name| schema["properties"].get(name).is_some())
}

/// For a template that would drop tools and calls: writes them into the messages' text.
pub(super) fn spell_out(
    messages: &mut [Map<String, Value>],
    tools: Option<&Tools>,
    syntax: CallSyntax,
) {
    let text = |message: &Map<String, Value>| {
        message
            .get("content")
            .and_then(Value::as_str)
            .filter(|text| !text.is_empty())
            .map(str::to_owned)
    };
    for message in messages.iter_mut() {
        let Some(Value::Array(calls)) = message.shift_remove("tool_calls") else { continue };
        let calls = calls.iter().map(|call| &call["function"]).map(|function| {
            let name = function["name"].as_str().unwrap_or_default();
            syntax.write(name, &python_json::to_string(&function["arguments"]))
        });
        let parts: Vec<_> = text(message).into_iter().chain(calls).collect();
        message.insert("content".into(), parts.join("\n").into());
    }
    if let (Some(tools), Some(first)) =
        (tools.filter(|tools| !tools.callable.is_empty()), messages.first_mut())
    {
        let listed: Vec<_> = tools
            .definitions
            .iter()
            .map(|tool| python_json::to_string(&tool["function"]))
            .collect();
        let guide = format!(
            "You can call these functions:\n{}\n\nTo call one, write:\n{}",
            listed.join("\n"),
            syntax.write("its name", "{its arguments}")
        );
        let parts: Vec<_> = std::iter::once(guide).chain(text(first)).collect();
        first.insert("content".into(), parts.join("\n\n").into());
    }
}
