//! Where templates run. Fuel does not stop one that nests a value without end, or compares two
//! that hold themselves, and a thread that runs out of stack takes its process along. So an
//! adapter's own template runs in a [`Sandbox`].

use super::conversation::{Conversation, TemplateFormat};
use crate::sandbox::Sandbox;
use crate::tokenizer::ChatTemplates;
use lorabay_types::{Error, ErrorKind, Result, run_blocking};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use tokio::sync::Semaphore;

/// More would take the cores from the shard.
const WORKERS: usize = 2;
/// For the template's own text.
const BYTES_BESIDE_THE_BODY: usize = 1 << 20;

pub struct ChatRenderer {
    python: PathBuf,
    max_bytes: usize,
    turns: Semaphore,
    idle: Mutex<Vec<Sandbox>>,
}

impl ChatRenderer {
    pub fn new(python: PathBuf, max_body_size: usize) -> Self {
        let max_bytes = max_body_size.saturating_add(BYTES_BESIDE_THE_BODY);
        Self { python, max_bytes, turns: Semaphore::new(WORKERS), idle: Mutex::default() }
    }

    pub async fn render(
        &self,
        conversation: Arc<Conversation>,
        templates: Arc<ChatTemplates>,
    ) -> Result<(String, TemplateFormat)> {
        let max_bytes = self.max_bytes;
        if !templates.are_an_adapters {
            return run_blocking(move || conversation.render(&templates, max_bytes)).await;
        }
        let _turn = self.turns.acquire().await.map_err(|_| Error::shutting_down())?;
        let task = serde_json::to_vec(&(conversation, templates, max_bytes)).map_err(broken)?;
        let answer = self.ask(&task).await?;
        let answer: std::result::Result<_, String> =
            serde_json::from_str(&answer).map_err(broken)?;
        answer.map_err(|problem| ErrorKind::InvalidRequest.error(problem))
    }

    async fn ask(&self, task: &[u8]) -> Result<String> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let mut used = idle().pop();
        loop {
            // A used worker may die of what earlier templates leaked, so only a new one's death counts.
            let is_new = used.is_none();
            let spawn = || Sandbox::spawn(&self.python, "render_chat");
            let mut worker = used.take().map_or_else(spawn, Ok).map_err(broken)?;
            match worker.ask(task).await {
                Ok(Some(answer)) => {
                    idle().push(worker);
                    return Ok(answer);
                }
                death if is_new => return Err(death.map_or_else(broken, |_| exhausted())),
                _ => {}
            }
        }
    }
}

/// The worker's part.
pub fn render_chat(task: &[u8]) -> String {
    let task = serde_json::from_slice::<(Conversation, _, _)>(task).map_err(broken);
    let answer = task.and_then(|(conversation, templates, max_bytes)| {
        conversation.render(&templates, max_bytes)
    });
    serde_json::json!(answer.map_err(|error| error.message)).to_string()
}

fn exhausted() -> Error {
    let limits = Sandbox::limits();
    ErrorKind::InvalidRequest
        .error(format!("the chat template nests too deeply, or exceeds {limits}"))
}

fn broken(cause: impl std::fmt::Display) -> Error {
    ErrorKind::Internal.error(format!("cannot run the chat template: {cause}"))
}
