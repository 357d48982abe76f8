//! Decides where a chat template runs: on a blocking thread, or in a sandboxed process.
//!
//! minijinja's fuel does not stop a template that nests a value without end, or compares two values
//! that contain themselves. So an adapter's own template runs in the [`SandboxPool`]. The base
//! model's template is the operator's choice, and is trusted.

use super::conversation::{Conversation, TemplateFormat};
use crate::sandbox::{self, SandboxError, SandboxPool};
use crate::tokenizer::ChatTemplates;
use lorabay_types::{Error, ErrorKind, Requester, Result, Work};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::Arc;

/// A prompt may exceed the request body's limit by this much, for the template's own text.
const TEMPLATE_TEXT_BYTES: usize = 1 << 20;

pub struct ChatRenderer {
    sandboxes: Arc<SandboxPool>,
    max_prompt_bytes: usize,
}

#[derive(Deserialize, Serialize)]
struct RenderTask {
    conversation: Arc<Conversation>,
    templates: Arc<ChatTemplates>,
    max_prompt_bytes: usize,
}

/// What a sandbox returns for a [`RenderTask`]. An error is a message for the client.
type RenderResult = std::result::Result<(String, TemplateFormat), String>;

impl RenderTask {
    fn run(&self) -> Result<(String, TemplateFormat)> {
        self.conversation.render(&self.templates, self.max_prompt_bytes)
    }
}

impl ChatRenderer {
    pub fn new(python: PathBuf, max_body_size: usize) -> Self {
        Self {
            sandboxes: SandboxPool::shared(python),
            max_prompt_bytes: max_body_size.saturating_add(TEMPLATE_TEXT_BYTES),
        }
    }

    /// Applies the chat template. Returns the prompt, and the format in which the model responds.
    pub async fn render(
        &self,
        requester: Requester,
        conversation: Arc<Conversation>,
        templates: Arc<ChatTemplates>,
    ) -> Result<(String, TemplateFormat)> {
        let work = conversation.work();
        let task = RenderTask { conversation, templates, max_prompt_bytes: self.max_prompt_bytes };
        if !task.templates.are_from_adapter {
            return work.run(requester, move || task.run()).await;
        }
        let _permit = Work::Template.acquire(requester).await;
        let task = work.run(requester, move || serde_json::to_vec(&task).map_err(internal_error));
        let result = self.sandboxes.run("render_chat", &task.await?).await.map_err(crash_error)?;
        let work = Work::for_input(result.len());
        let parse = move || serde_json::from_str::<RenderResult>(&result).map_err(internal_error);
        work.run(requester, parse)
            .await?
            .map_err(|message| ErrorKind::InvalidRequest.error(message))
    }
}

fn crash_error(error: SandboxError) -> Error {
    match error {
        SandboxError::LimitExceeded => ErrorKind::InvalidRequest
            .error(format!("the chat template nests too deeply, or exceeds {}", sandbox::limits())),
        SandboxError::Io(cause) => internal_error(cause),
    }
}

/// Renders a chat inside a sandboxed process. The task and the result are JSON.
pub fn render_chat(task: &[u8]) -> String {
    let task = serde_json::from_slice::<RenderTask>(task).map_err(internal_error);
    let result: RenderResult = task.and_then(|task| task.run()).map_err(|error| error.message);
    serde_json::json!(result).to_string()
}

fn internal_error(cause: impl std::fmt::Display) -> Error {
    ErrorKind::Internal.error(format!("cannot run the chat template: {cause}"))
}
