//! Applies a chat template to a conversation, and detects the format in which the model responds.

use super::harmony;
use super::message::{ChatMessage, IMAGE_PLACEHOLDER};
use super::message_rewrites::calls_to_text;
use super::reasoning;
use super::reasoning_format::ReasoningFormat;
use super::template::{Rendering, Template, failed};
use super::template_probe::rewrite_for_template;
use super::tool_calls;
use super::tool_calls::{SYNTAXES, ToolCallSyntax};
use super::tools::ToolConfig;
use crate::tokenizer::ChatTemplates;
use lorabay_types::{ErrorKind, Result, Work, require};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::mem::take;
use tokio::runtime::Handle;

/// Marks the end of the message to continue in the rendered prompt.
const CONTINUATION_MARKER: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// An image in a chat's messages.
pub struct ChatImage {
    pub url: String,
    /// Whether the request asks for OpenAI's `"detail": "low"`.
    pub is_low_detail: bool,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Conversation {
    pub messages: Vec<ChatMessage>,
    /// The image of each `IMAGE_PLACEHOLDER` in the messages. A template needs only `has_images`.
    #[serde(skip)]
    pub images: Vec<ChatImage>,
    /// Settings for the image processor, as the text of a JSON object.
    #[serde(skip)]
    pub mm_processor_kwargs: Option<String>,
    pub has_images: bool,
    /// Whether the template gets each message's content as a list of parts, even if it does not
    /// need that.
    pub has_content_parts: bool,
    pub tools: Option<ToolConfig>,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    pub has_thinking_budget: bool,
    /// Additional variables for the template.
    pub template_kwargs: Map<String, Value>,
}

impl Conversation {
    /// Returns the queue in which it is rendered. This reads only as much as a short one has.
    pub fn work(&self) -> Work {
        let fields = self.messages.iter().map(|message| &message.0).chain([&self.template_kwargs]);
        let tools = self.tools.iter().flat_map(|tools| &tools.definitions);
        let mut num_bytes = 0;
        _ = fields.flat_map(Map::values).chain(tools).all(|value| is_short(value, &mut num_bytes));
        Work::for_input(num_bytes)
    }
}

impl Drop for Conversation {
    /// Frees a long conversation on a blocking thread, as its owner may be driving the steps.
    fn drop(&mut self) {
        if self.work() == Work::LongInput
            && let Ok(runtime) = Handle::try_current()
        {
            let json =
                (take(&mut self.messages), self.tools.take(), take(&mut self.template_kwargs));
            runtime.spawn_blocking(move || drop(json));
        }
    }
}

/// Adds a value's approximate size to `num_bytes`, and stops once that is no longer short.
fn is_short(value: &Value, num_bytes: &mut usize) -> bool {
    const BYTES_PER_VALUE: usize = 8;
    *num_bytes += BYTES_PER_VALUE + value.as_str().map_or(0, str::len);
    *num_bytes <= Work::MAX_SHORT_BYTES
        && match value {
            Value::Array(items) => items.iter().all(|item| is_short(item, num_bytes)),
            Value::Object(fields) => fields.values().all(|field| is_short(field, num_bytes)),
            _ => true,
        }
}

/// The format in which a chat template makes the model respond.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct TemplateFormat {
    /// The index into `SYNTAXES`. Unlike a reference, it can come from a sandboxed process.
    pub(super) syntax: usize,
    pub reasoning_format: ReasoningFormat,
}

impl TemplateFormat {
    pub(super) fn syntax(self) -> &'static ToolCallSyntax {
        SYNTAXES.get(self.syntax).unwrap_or(&SYNTAXES[tool_calls::DEFAULT_SYNTAX])
    }
}

impl Conversation {
    /// Returns the prompt and the format of the response.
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
        let syntax_index = match template.reads("tools") {
            true => tool_calls::detect_syntax(template.source),
            false => tool_calls::DEFAULT_SYNTAX,
        };
        let syntax = &SYNTAXES[syntax_index];
        let continued = self.messages.last().filter(|_| self.continue_final_message);
        if let Some(continued) = continued {
            require!(
                continued.0.contains_key("content"),
                "the last message has no content to continue"
            );
        }
        let variables = self.variables_for(&template)?;
        let render = |messages: &[ChatMessage], as_parts: bool| {
            self.render_messages(&template, variables.clone(), messages.to_vec(), as_parts)
        };
        let mut messages = self.messages_for(&template, templates, syntax)?;
        let mut as_parts = self.has_content_parts;
        // Any other template writes its prompt from other variables.
        if template.reads("messages") {
            let rewrite = |as_parts| {
                rewrite_for_template(messages.clone(), syntax, |messages| {
                    render(messages, as_parts)
                })
            };
            let mut rewritten = rewrite(as_parts);
            // Some templates for images show content only if it is a list of parts.
            if rewritten.is_err()
                && template.has_string_literal("image")
                && let Ok(messages_for_parts) = rewrite(true)
            {
                rewritten = Ok(messages_for_parts);
                as_parts = true;
            }
            messages = rewritten?;
        }
        let text = render(&messages, as_parts).map_err(failed)?;
        require!(
            text.len() <= max_bytes,
            "the chat template wrote {} bytes, but the limit is {max_bytes} (--max-body-size and 1 MiB)",
            text.len()
        );
        let text = if continued.is_some() { cut_at_continuation_marker(&text)? } else { text };
        let reasoning_format =
            ReasoningFormat::detect(template.source, &text, continued.map(ChatMessage::text));
        Ok((text, TemplateFormat { syntax: syntax_index, reasoning_format }))
    }

    /// Runs the template once. With `as_parts`, it gets every content as a list of parts.
    fn render_messages(
        &self,
        template: &Template,
        mut variables: Map<String, Value>,
        mut messages: Vec<ChatMessage>,
        as_parts: bool,
    ) -> Rendering {
        // This comes after the rewrites, which decide where the current turn begins.
        if harmony::is_used_by(template.source) {
            harmony::move_text_into_preambles(&mut messages);
        }
        for message in &mut messages {
            let has_image = self.has_images && message.text().contains(IMAGE_PLACEHOLDER);
            if as_parts || has_image {
                message.split_into_parts(self.has_images);
            }
        }
        variables.insert("messages".into(), json!(messages));
        template.render(variables)
    }

    /// Returns the messages with control tokens escaped, and with the roles, tools and reasoning in
    /// a form that the template knows.
    fn messages_for(
        &self,
        template: &Template,
        templates: &ChatTemplates,
        syntax: &ToolCallSyntax,
    ) -> Result<Vec<ChatMessage>> {
        let mut messages = self.messages.clone();
        let escape = templates.control_tokens.escaper().map_err(|error| {
            ErrorKind::InvalidRequest
                .error(format!("the chat template has too many special tokens: {error}"))
        })?;
        for message in &mut messages {
            if !message.is_system() && message.role() != "assistant" {
                message.set("content", escape(message.text()));
            }
        }
        if !template.has_string_literal("developer") {
            let developers = messages.iter_mut().filter(|message| message.role() == "developer");
            developers.for_each(|message| message.set("role", "system"));
        }
        if !template.reads("tools") {
            messages = calls_to_text(messages, syntax);
            let instructions = self.tools.as_ref().and_then(ToolConfig::instructions);
            if let (Some(instructions), Some(first)) = (instructions, messages.first_mut()) {
                let text = first.text().to_owned();
                first.set("content", instructions);
                first.append("\n\n", &text);
            }
        }
        // This comes before the rewrites, which would drop an empty message.
        if let Some(last) = messages.last_mut().filter(|_| self.continue_final_message) {
            last.append("", CONTINUATION_MARKER);
        }
        reasoning::write_into_content(template.source, &mut messages);
        Ok(messages)
    }

    /// Returns all of the template's variables except `messages`.
    fn variables_for(&self, template: &Template) -> Result<Map<String, Value>> {
        let mut variables = self.template_kwargs.clone();
        for name in ["messages", "tools", "add_generation_prompt"] {
            require!(
                !variables.contains_key(name),
                "`{name}` is a field of the request, and cannot be set in `chat_template_kwargs`"
            );
        }
        let has_documents = variables
            .get("documents")
            .is_some_and(|documents| !documents.is_null() && *documents != json!([]));
        require!(
            !has_documents || template.reads("documents"),
            "the chat template does not show `documents`; put them into a message"
        );
        let mut tools = self.tools.as_ref().map(|tools| tools.definitions.clone());
        if harmony::is_used_by(template.source) {
            harmony::check_reasoning_effort(&variables)?;
            harmony::add_missing_descriptions(tools.as_deref_mut().unwrap_or_default());
        }
        variables.entry("documents").or_insert(Value::Null);
        variables.extend([
            ("tools".into(), tools.into()),
            ("add_generation_prompt".into(), self.add_generation_prompt.into()),
        ]);
        Ok(variables)
    }
}

fn cut_at_continuation_marker(text: &str) -> Result<String> {
    let lost =
        || ErrorKind::InvalidRequest.error("the chat template leaves out the message to continue");
    let (kept, rest) = text.split_at(text.rfind(CONTINUATION_MARKER.trim_end()).ok_or_else(lost)?);
    // A template that trimmed the marker would have trimmed the message.
    Ok(if rest.starts_with(CONTINUATION_MARKER) { kept } else { kept.trim_end() }.to_owned())
}
