//! Where templates run. Fuel does not stop one that nests a value without end, or compares two
//! that hold themselves, and a thread that runs out of stack takes its process along. So an
//! adapter's own template runs in a process that may die: `lorabay/template_worker.py`.

use super::conversation::{Conversation, Style};
use crate::error::{Error, Kind, Result};
use crate::off_thread;
use crate::text::Templates;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::Semaphore;

const CPU_SECONDS: u64 = 2;
const MEMORY_MIB: u64 = 512;
/// More would take the cores from the shard.
const WORKERS: usize = 2;
/// For the template's own text.
const BYTES_BESIDE_THE_BODY: usize = 1 << 20;

pub struct Renderer {
    python: PathBuf,
    max_bytes: usize,
    turns: Semaphore,
    idle: Mutex<Vec<Child>>,
}

impl Renderer {
    pub fn new(python: PathBuf, max_body_size: usize) -> Self {
        let max_bytes = max_body_size.saturating_add(BYTES_BESIDE_THE_BODY);
        Self { python, max_bytes, turns: Semaphore::new(WORKERS), idle: Mutex::default() }
    }

    pub async fn render(
        &self,
        conversation: Arc<Conversation>,
        templates: Arc<Templates>,
    ) -> Result<(String, Style)> {
        let max_bytes = self.max_bytes;
        if !templates.are_an_adapters {
            return off_thread(move || conversation.render(&templates, max_bytes)).await;
        }
        let _turn = self.turns.acquire().await.map_err(|_| Error::stopping())?;
        let task = serde_json::to_vec(&(conversation, templates, max_bytes)).map_err(broken)?;
        let answer = self.ask(&task).await?;
        let answer: std::result::Result<_, String> =
            serde_json::from_str(&answer).map_err(broken)?;
        answer.map_err(|problem| Kind::Invalid.error(problem))
    }

    async fn ask(&self, task: &[u8]) -> Result<String> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let mut used = idle().pop();
        loop {
            // A used worker may die of what earlier templates leaked, so only a new one's death counts.
            let is_new = used.is_none();
            let mut worker = used.take().map_or_else(|| self.spawn(), Ok).map_err(broken)?;
            if let Some(answer) = exchange(&mut worker, task).await {
                idle().push(worker);
                return Ok(answer);
            }
            if is_new {
                let status = worker.wait().await.map_err(broken)?;
                return Err(status.code().map_or_else(exhausted, |_| broken(status)));
            }
        }
    }

    fn spawn(&self) -> io::Result<Child> {
        Command::new(&self.python)
            .args(["-P", "-m", "lorabay.template_worker"])
            .args([CPU_SECONDS, MEMORY_MIB << 20].map(|limit| limit.to_string()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            // Ctrl-C must not end it before the open requests. It exits when its stdin closes.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
    }
}

/// `None` if the worker has ended.
async fn exchange(worker: &mut Child, task: &[u8]) -> Option<String> {
    for part in [task, b"\n"] {
        worker.stdin.as_mut()?.write_all(part).await.ok()?;
    }
    let mut answer = String::new();
    BufReader::new(worker.stdout.as_mut()?).read_line(&mut answer).await.ok()?;
    answer.ends_with('\n').then_some(answer)
}

/// The worker's part. Task and answer are JSON on one line.
pub fn render_chat(task: &[u8]) -> String {
    let render = || {
        let (conversation, templates, max_bytes): (Conversation, _, _) =
            serde_json::from_slice(task).map_err(broken)?;
        conversation.render(&templates, max_bytes)
    };
    let panicked = |_| Err(Kind::Invalid.error("the chat template failed"));
    let answer = std::panic::catch_unwind(render).unwrap_or_else(panicked);
    serde_json::json!(answer.map_err(|error| error.message)).to_string()
}

fn exhausted() -> Error {
    Kind::Invalid.error(format!(
        "the chat template nests too deeply, or exceeds the limits of {CPU_SECONDS} seconds and {MEMORY_MIB} MiB"
    ))
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Kind::Internal.error(format!("cannot run the chat template: {cause}"))
}
