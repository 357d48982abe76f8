//! A conversation's way through a template.

use super::fitting::fit;
use super::harmony;
use super::message::{ChatMessage, IMAGE_PLACEHOLDER};
use super::reasoning;
use super::reasoning_format::ReasoningFormat;
use super::rewrites::calls_as_text;
use super::template::{Template, failed};
use super::tool_calls;
use super::tool_calls::{SYNTAXES, ToolCallSyntax};
use super::tools::ToolConfig;
use crate::tokenizer::ChatTemplates;
use lorabay_types::{ErrorKind, Result, require};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// Shows where the last message ends in the rendered text.
const CONTINUE_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

#[derive(Default, Deserialize, Serialize)]
pub struct Conversation {
    pub messages: Vec<ChatMessage>,
    /// The URL for each `IMAGE_PLACEHOLDER` in them. A template needs only to know whether there are any.
    #[serde(skip)]
    pub images: Vec<String>,
    pub has_images: bool,
    /// The template gets each message's content as a list of parts, whether or not it needs that.
    pub has_content_parts: bool,
    pub tools: Option<ToolConfig>,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    pub has_thinking_budget: bool,
    /// More variables for the template.
    pub template_kwargs: Map<String, Value>,
}

/// How the template has the model reply.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct TemplateFormat {
    /// An index, so that it can come from another process.
    pub(super) syntax: usize,
    pub reasoning_format: ReasoningFormat,
}

impl TemplateFormat {
    pub(super) fn syntax(self) -> &'static ToolCallSyntax {
        SYNTAXES.get(self.syntax).unwrap_or(&SYNTAXES[tool_calls::DEFAULT])
    }
}

impl Conversation {
    pub(super) fn render(
        &self,
        templates: &ChatTemplates,
        max_bytes: usize,
    ) -> Result<(String, TemplateFormat)> {
        require!(!self.messages.is_empty(), "`messages` cannot be empty");
        require!(
            !(self.add_generation_prompt && self.continue_final_message),
            "`continue_final_message` needs `add_generation_prompt: false`"
        );
        let template = Template::compile(templates, self.tools.is_some())?;
        let knows_tools = template.reads("tools");
        let syntax =
            if knows_tools { tool_calls::shown_in(template.source) } else { tool_calls::DEFAULT };
        let continued = self.messages.last().filter(|_| self.continue_final_message);
        if let Some(continued) = continued {
            require!(
                continued.0.contains_key("content"),
                "the last message has no content to continue"
            );
        }
        let variables = self.variables_for(&template)?;
        let fill = |messages: &[ChatMessage], wants_parts: bool| {
            let (mut variables, mut messages) = (variables.clone(), messages.to_vec());
            // After the rewrites, which decide what the turn under way is.
            if harmony::are_shown_in(template.source) {
                harmony::with_preambles(&mut messages);
            }
            let has_image = |message: &ChatMessage| {
                self.has_images && message.text().contains(IMAGE_PLACEHOLDER)
            };
            for message in messages.iter_mut().filter(|each| wants_parts || has_image(each)) {
                message.split_into_parts(self.has_images);
            }
            variables.insert("messages".into(), json!(messages));
            template.render(variables)
        };
        let mut messages = self.messages_for(&template, templates, &SYNTAXES[syntax])?;
        let mut wants_parts = self.has_content_parts;
        // Any other template writes its prompt from other variables.
        if template.reads("messages") {
            let fit_as = |wants_parts| {
                fit(messages.clone(), &SYNTAXES[syntax], |messages| fill(messages, wants_parts))
            };
            let mut fitted = fit_as(wants_parts);
            // Some that were written for images show no content but a list of parts.
            if fitted.is_err()
                && template.names("image")
                && let Ok(as_parts) = fit_as(true)
            {
                (fitted, wants_parts) = (Ok(as_parts), true);
            }
            messages = fitted?;
        }
        let text = fill(&messages, wants_parts).map_err(failed)?;
        require!(
            text.len() <= max_bytes,
            "the chat template wrote {} bytes, but the limit is {max_bytes} (--max-body-size and 1 MiB)",
            text.len()
        );
        let text = if continued.is_some() { cut_at_mark(&text)? } else { text };
        let layout =
            ReasoningFormat::after(template.source, &text, continued.map(ChatMessage::text));
        Ok((text, TemplateFormat { syntax, reasoning_format: layout }))
    }

    fn messages_for(
        &self,
        template: &Template,
        templates: &ChatTemplates,
        syntax: &ToolCallSyntax,
    ) -> Result<Vec<ChatMessage>> {
        let mut messages = self.messages.clone();
        let escape = templates.controls.escaper().map_err(|error| {
            ErrorKind::InvalidRequest
                .error(format!("the chat template has too many special tokens: {error}"))
        })?;
        for message in &mut messages {
            if !message.is_system() && message.role() != "assistant" {
                message.set("content", escape(message.text()));
            }
        }
        if !template.names("developer") {
            let developers = messages.iter_mut().filter(|message| message.role() == "developer");
            developers.for_each(|message| message.set("role", "system"));
        }
        if !template.reads("tools") {
            messages = calls_as_text(messages, syntax);
            let guide = self.tools.as_ref().and_then(ToolConfig::guide);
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
        reasoning::write_back(template.source, &mut messages);
        Ok(messages)
    }

    /// All but the messages.
    fn variables_for(&self, template: &Template) -> Result<Map<String, Value>> {
        let mut variables = self.template_kwargs.clone();
        for name in ["messages", "tools", "add_generation_prompt"] {
            require!(
                !variables.contains_key(name),
                "`{name}` is a field of the request, and cannot be set in `chat_template_kwargs`"
            );
        }
        let has_documents =
            variables.get("documents").is_some_and(|all| !all.is_null() && *all != json!([]));
        require!(
            !has_documents || template.reads("documents"),
            "the chat template does not show `documents`; put them into a message"
        );
        let mut tools = self.tools.as_ref().map(|tools| tools.definitions.clone());
        if harmony::are_shown_in(template.source) {
            harmony::check_effort(&variables)?;
            harmony::describe_all(tools.as_deref_mut().unwrap_or_default());
        }
        variables.entry("documents").or_insert(Value::Null);
        variables.extend([
            ("tools".into(), tools.into()),
            ("add_generation_prompt".into(), self.add_generation_prompt.into()),
        ]);
        Ok(variables)
    }
}

fn cut_at_mark(text: &str) -> Result<String> {
    let lost =
        || ErrorKind::InvalidRequest.error("the chat template leaves out the message to continue");
    let (kept, rest) = text.split_at(text.rfind(CONTINUE_MARK.trim_end()).ok_or_else(lost)?);
    // A template that trimmed the mark would have trimmed the message.
    Ok(if rest.starts_with(CONTINUE_MARK) { kept } else { kept.trim_end() }.to_owned())
}
