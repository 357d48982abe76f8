//! From a conversation to a prompt, and from the output to tool calls.

mod calls;
mod python_json;
mod renderer;
mod template;
mod tools;

pub use calls::{CallPart, CallReader};
pub use renderer::{Renderer, render_chat};
pub use template::Templates;
pub use tools::{CALL_TAGS, CallSyntax, Function, Tools};

use crate::error::{Kind, Result, require};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use template::Template;

/// Shows where the last message ends in the rendered text.
const CONTINUE_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

#[derive(Default, Deserialize, Serialize)]
pub struct Conversation {
    /// As transformers takes them: no nulls, text as `content`, and objects as arguments.
    pub messages: Vec<Map<String, Value>>,
    pub tools: Option<Tools>,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    /// More variables for the template.
    pub variables: Map<String, Value>,
}

impl Conversation {
    fn render(&self, templates: &Templates, max_bytes: usize) -> Result<(String, CallSyntax)> {
        require!(!self.messages.is_empty(), "`messages` cannot be empty");
        require!(
            !(self.add_generation_prompt && self.continue_final_message),
            "`continue_final_message` needs `add_generation_prompt: false`"
        );
        let template = templates.choose(self.tools.is_some())?;
        let (mut messages, syntax) = (self.messages.clone(), template.call_syntax());
        if !template.knows_tools {
            tools::spell_out(&mut messages, self.tools.as_ref(), syntax);
        }
        if self.continue_final_message {
            let Some(Value::String(text)) =
                messages.last_mut().and_then(|last| last.get_mut("content"))
            else {
                return Err(Kind::Invalid.error("the last message has no content to continue"));
            };
            *text += CONTINUE_MARK;
        }
        let text = self.fill(&template, messages)?;
        require!(
            text.len() <= max_bytes,
            "the chat template wrote {} bytes, but the limit is {max_bytes} (--max-body-size and 1 MiB)",
            text.len()
        );
        Ok((if self.continue_final_message { cut_at_mark(&text)? } else { text }, syntax))
    }

    fn fill(&self, template: &Template, messages: Vec<Map<String, Value>>) -> Result<String> {
        let mut variables = self.variables.clone();
        variables.entry("documents").or_insert(Value::Null);
        variables.extend([
            ("messages".into(), messages.into()),
            ("tools".into(), json!(self.tools.as_ref().map(|tools| &tools.definitions))),
            ("add_generation_prompt".into(), self.add_generation_prompt.into()),
        ]);
        template.render(variables)
    }
}

fn cut_at_mark(text: &str) -> Result<String> {
    let lost = || Kind::Invalid.error("the chat template leaves out the message to continue");
    let (kept, rest) = text.split_at(text.rfind(CONTINUE_MARK.trim_end()).ok_or_else(lost)?);
    // A template that trimmed the mark would have trimmed the message.
    Ok(if rest.starts_with(CONTINUE_MARK) { kept } else { kept.trim_end() }.to_owned())
}
