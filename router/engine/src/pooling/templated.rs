//! Builds the chat messages for a model whose texts go through its chat template, the way
//! sentence-transformers does.

use super::PoolingRequest;
use lorabay_text::{ChatMessage, Conversation};
use lorabay_types::Result;
use lorabay_types::proto::TextSettings;
use serde_json::{Map, Value};

/// This stands in for an instruction when probing a template. No Jinja filter changes digits.
const PROBE: &str = "418273650912";

/// What the template gets besides the texts.
#[derive(Default)]
pub(super) struct TemplateInputs {
    variables: Map<String, Value>,
    /// When an embedder scores pairs, this many inputs are queries, and the rest are documents.
    query_count: Option<usize>,
}

impl TemplateInputs {
    /// Builds the conversation for the input at `index`: one text, or a query and a document.
    pub fn conversation(
        &self,
        settings: &TextSettings,
        index: usize,
        prompt: &str,
        first: &str,
        second: Option<&str>,
    ) -> Conversation {
        let system = (!prompt.is_empty()).then_some(("system", prompt));
        let texts = match second {
            Some(second) => vec![("query", first), ("document", second)],
            None => vec![("user", first)],
        };
        let messages = system.into_iter().chain(texts);
        let mut variables = self.variables.clone();
        if let Some(query_count) = self.query_count {
            // sentence-transformers' `encode_query` and `encode_document` set this variable.
            let task = if index < query_count { "query" } else { "document" };
            variables.entry("task").or_insert(task.into());
        }
        let requested =
            variables.shift_remove("add_generation_prompt").as_ref().and_then(Value::as_bool);
        let mut conversation = Conversation::default();
        conversation.messages =
            messages.map(|(role, text)| ChatMessage::new(role, text.into())).collect();
        conversation.add_generation_prompt = requested.unwrap_or(settings.add_generation_prompt);
        conversation.has_content_parts = settings.has_content_parts;
        conversation.template_kwargs = variables;
        conversation
    }
}

impl PoolingRequest {
    /// Gives the template more variables for every text. `field` names their source in an error.
    pub fn set_template_variables(
        &mut self,
        field: &str,
        variables: Map<String, Value>,
    ) -> Result<()> {
        let uses_template = self.context.tasks.text.as_ref().is_some_and(|text| text.is_message);
        if !variables.is_empty() && !uses_template {
            return Err(self.unsupported(&format!(
                "cannot apply `{field}`, since its texts do not go through a chat template"
            )));
        }
        self.template.variables = variables;
        Ok(())
    }

    /// Marks the first `count` inputs as queries, and the rest as documents.
    pub fn set_query_count(&mut self, count: usize) {
        self.template.query_count = Some(count);
    }

    /// Returns whether the template writes `variable` into the text of a query with this `prompt`.
    pub async fn template_writes(&self, variable: &str, prompt: &str) -> Result<bool> {
        let settings = self.context.tasks.text.clone().unwrap_or_default();
        let document = self.classifier().is_ok().then_some("document");
        let mut probe = self.template.conversation(&settings, 0, prompt, "query", document);
        probe.template_kwargs.insert(variable.into(), PROBE.into());
        let templates = self.context.text_processor.chat_templates.clone();
        let (text, _) = self
            .input_processor
            .chat_renderer
            .render(self.context.requester(), probe.into(), templates)
            .await?;
        Ok(text.contains(PROBE))
    }
}
