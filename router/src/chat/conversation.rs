//! A conversation's way through a template.

use super::calls::{self, SYNTAXES, Syntax};
use super::fitting::fit;
use super::message::Message;
use super::rewrites::calls_as_text;
use super::template::{Rendering, Template, failed};
use super::thought::Thought;
use super::tools::Tools;
use crate::error::{Kind, Result, require};
use crate::text::Templates;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// Shows where the last message ends in the rendered text.
const CONTINUE_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

#[derive(Default, Deserialize, Serialize)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Option<Tools>,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    pub has_thinking_budget: bool,
    /// More variables for the template.
    pub variables: Map<String, Value>,
}

/// How the template has the model reply.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Style {
    /// An index, so that it can come from another process.
    syntax: usize,
    pub thought: Option<Thought>,
}

impl Style {
    pub(super) fn syntax(self) -> &'static Syntax {
        SYNTAXES.get(self.syntax).unwrap_or(&SYNTAXES[calls::DEFAULT])
    }
}

impl Conversation {
    pub(super) fn render(
        &self,
        templates: &Templates,
        max_bytes: usize,
    ) -> Result<(String, Style)> {
        require!(!self.messages.is_empty(), "`messages` cannot be empty");
        require!(
            !(self.add_generation_prompt && self.continue_final_message),
            "`continue_final_message` needs `add_generation_prompt: false`"
        );
        let template = Template::compile(templates, self.tools.is_some())?;
        let knows_tools = template.reads("tools");
        let syntax = if knows_tools { calls::shown_in(template.source) } else { calls::DEFAULT };
        let continued = self.messages.last().filter(|_| self.continue_final_message);
        if let Some(continued) = continued {
            require!(
                continued.0.contains_key("content"),
                "the last message has no content to continue"
            );
        }
        let messages = self.messages_for(&template, &SYNTAXES[syntax])?;
        let text = self.fill(&template, &messages).map_err(failed)?;
        require!(
            text.len() <= max_bytes,
            "the chat template wrote {} bytes, but the limit is {max_bytes} (--max-body-size and 1 MiB)",
            text.len()
        );
        let (thought, text) = match continued {
            Some(last) => (Thought::within(template.source, last.text()), cut_at_mark(&text)?),
            None => (Thought::after(template.source, &text), text),
        };
        Ok((text, Style { syntax, thought }))
    }

    fn messages_for(&self, template: &Template, syntax: &Syntax) -> Result<Vec<Message>> {
        let mut messages = self.messages.clone();
        if !template.names_role("developer") {
            let developers = messages.iter_mut().filter(|message| message.role() == "developer");
            developers.for_each(|message| message.set("role", "system"));
        }
        if !template.reads("tools") {
            messages = calls_as_text(messages, syntax);
            let guide = self.tools.as_ref().and_then(Tools::guide);
            if let (Some(guide), Some(first)) = (guide, messages.first_mut()) {
                let text = first.text().to_owned();
                first.set("content", guide);
                first.append("\n\n", &text);
            }
        }
        // Before the rewrites, which would drop an empty message.
        if let Some(last) = messages.last_mut().filter(|_| self.continue_final_message) {
            last.append("", CONTINUE_MARK);
        }
        // Such a template writes its prompt from other variables.
        if !template.reads("messages") {
            return Ok(messages);
        }
        fit(messages, syntax, |messages| self.fill(template, messages))
    }

    fn fill(&self, template: &Template, messages: &[Message]) -> Rendering {
        let mut variables = self.variables.clone();
        variables.entry("documents").or_insert(Value::Null);
        variables.extend([
            ("messages".into(), json!(messages)),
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
