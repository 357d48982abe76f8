//! A chat's messages and tools, as OpenAI's clients send them.

use crate::chat::{Conversation, Function, Tools};
use crate::error::{Kind, Result, require};
use crate::generation::Prompt;
use crate::text::parse_json;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::collections::HashSet;
use std::sync::Arc;
use utoipa::ToSchema;

const MAX_TOOLS: usize = 512;
/// With the levels around them, earlier calls must stay within the 128 that serde_json reads.
const MAX_ARGUMENT_DEPTH: usize = 100;

/// Messages and tools stay JSON, because a template may read any key and print them in their order.
#[derive(Deserialize, ToSchema)]
pub struct Chat {
    #[schema(value_type = Vec<Message>)]
    messages: Vec<Map<String, Value>>,
    #[schema(value_type = Option<Vec<Tool>>)]
    tools: Option<Vec<Value>>,
    /// `auto` by default.
    tool_choice: Option<ToolChoice>,
    parallel_tool_calls: Option<bool>,
    /// True by default, unless the last message is continued.
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    documents: Option<Vec<Value>>,
    /// More variables for the template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
struct Message {
    role: String,
    content: Option<Content>,
    tool_calls: Option<Vec<EarlierCall>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of content parts")]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
struct ContentPart {
    /// Only `text` and `refusal` are supported.
    r#type: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct EarlierCall {
    function: EarlierFunction,
}

#[derive(Deserialize, Serialize, ToSchema)]
struct EarlierFunction {
    name: String,
    /// An object, or its JSON text.
    arguments: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct Tool {
    function: FunctionDefinition,
}

#[derive(Deserialize, ToSchema)]
struct FunctionDefinition {
    name: String,
    /// A JSON schema of type object.
    parameters: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected none, auto, required or a named function")]
enum ToolChoice {
    Mode(ToolMode),
    Named { function: FunctionName },
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ToolMode {
    None,
    Auto,
    Required,
}

#[derive(Deserialize, ToSchema)]
struct FunctionName {
    name: String,
}

impl Content {
    fn text(self) -> Result<String> {
        let text = |ContentPart { r#type, text }| {
            require!(
                matches!(&*r#type, "text" | "refusal"),
                "content of type {type:?} is not supported"
            );
            text.ok_or_else(|| Kind::Invalid.error("a content part has no `text`"))
        };
        match self {
            Content::Text(text) => Ok(text),
            Content::Parts(parts) => {
                Ok(parts.into_iter().map(text).collect::<Result<Vec<_>>>()?.join("\n"))
            }
        }
    }
}

impl Chat {
    pub fn names_a_function(&self) -> bool {
        matches!(self.tool_choice, Some(ToolChoice::Named { .. }))
    }

    pub fn prompt(self) -> Result<Prompt> {
        let choice = self.tool_choice.unwrap_or(ToolChoice::Mode(ToolMode::Auto));
        let tools =
            tools(self.tools.unwrap_or_default(), choice, self.parallel_tool_calls != Some(false))?;
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        variables.extend(self.documents.map(|documents| ("documents".into(), documents.into())));
        let continue_final_message = self.continue_final_message == Some(true);
        Ok(Prompt::Chat(Arc::new(Conversation {
            messages: self.messages.into_iter().enumerate().map(message).collect::<Result<_>>()?,
            tools,
            add_generation_prompt: self.add_generation_prompt.unwrap_or(!continue_final_message),
            continue_final_message,
            variables,
        })))
    }
}

fn parse<'a, T: Deserialize<'a>>(
    json: impl serde::Deserializer<'a>,
    list: &str,
    index: usize,
) -> Result<T> {
    serde_path_to_error::deserialize(json)
        .map_err(|error| Kind::Invalid.error(format!("{list}[{index}]: {error}")))
}

fn message((index, mut fields): (usize, Map<String, Value>)) -> Result<Map<String, Value>> {
    let Message { role, content, tool_calls } = parse(&fields, "messages", index)?;
    fields.retain(|key, value| !value.is_null() && (key != "tool_calls" || value[0].is_object()));
    require!(content.is_some() || role == "assistant", "messages[{index}] has no `content`");
    let stand_in = (!fields.contains_key("tool_calls")).then(|| Content::Text(String::new()));
    if let Some(content) = content.or(stand_in) {
        fields.insert("content".into(), content.text()?.into());
    }
    for (position, EarlierCall { mut function }) in tool_calls.into_iter().flatten().enumerate() {
        // Templates expect an object. Text that is no JSON, from a cut-off call say, stays as it is.
        function.arguments = Some(match function.arguments {
            Some(Value::String(text)) if !text.is_empty() => {
                parse_json("", text.as_bytes(), MAX_ARGUMENT_DEPTH).unwrap_or(text.into())
            }
            Some(Value::Object(arguments)) => arguments.into(),
            _ => Map::new().into(),
        });
        let calls = fields.get_mut("tool_calls").and_then(|calls| calls.get_mut(position));
        if let Some(Value::Object(call)) = calls {
            call.insert("function".into(), serde_json::json!(function));
        }
    }
    Ok(fields)
}

fn tools(definitions: Vec<Value>, choice: ToolChoice, is_parallel: bool) -> Result<Option<Tools>> {
    require!(definitions.len() <= MAX_TOOLS, "`tools` has more than {MAX_TOOLS} entries");
    let (mut callable, mut names) = (Vec::new(), HashSet::new());
    for (index, definition) in definitions.iter().enumerate() {
        let Tool { function: FunctionDefinition { name, parameters } } =
            parse(definition, "tools", index)?;
        require!(names.insert(name.clone()), "`tools` has two functions named {name:?}");
        callable.push(Function { name, parameters });
    }
    let (must_call, may_call_many) = match &choice {
        ToolChoice::Mode(mode) => (matches!(mode, ToolMode::Required), is_parallel),
        ToolChoice::Named { .. } => (true, false),
    };
    callable.retain(|tool| match &choice {
        ToolChoice::Mode(mode) => !matches!(mode, ToolMode::None),
        ToolChoice::Named { function } => function.name == tool.name,
    });
    require!(
        !(must_call && callable.is_empty()),
        "`tool_choice` asks for a function that is not in `tools`"
    );
    Ok((!definitions.is_empty()).then_some(Tools {
        definitions,
        callable,
        must_call,
        may_call_many,
    }))
}
