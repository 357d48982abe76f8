//! A process for work that can take any amount of time, memory or stack, as a thread cannot be
//! stopped. Its other end is `lorabay/worker.py`.

use std::io;
use std::path::Path;
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

const CPU_SECONDS: u64 = 2;
const MEMORY_MIB: u64 = 512;

pub struct Sandbox(Child);

impl Sandbox {
    /// `function` is one of the extension module's.
    pub fn spawn(python: &Path, function: &str) -> io::Result<Self> {
        Command::new(python)
            .args(["-P", "-m", "lorabay.worker", function])
            .args([CPU_SECONDS, MEMORY_MIB].map(|limit| limit.to_string()))
            // Each level of a bad grammar would capture the whole stack.
            .env_remove("RUST_BACKTRACE")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            // Ctrl-C must not end it before the open requests. It exits when its stdin closes.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .map(Self)
    }

    /// Task and answer are JSON on one line. `None` if the worker has died of its limits.
    pub async fn ask(&mut self, task: &[u8]) -> io::Result<Option<String>> {
        if let Some(answer) = self.exchange(task).await {
            return Ok(Some(answer));
        }
        let status = self.0.wait().await?;
        status.code().map_or(Ok(None), |_| Err(io::Error::other(status.to_string())))
    }

    async fn exchange(&mut self, task: &[u8]) -> Option<String> {
        for part in [task, b"\n"] {
            self.0.stdin.as_mut()?.write_all(part).await.ok()?;
        }
        let mut answer = String::new();
        BufReader::new(self.0.stdout.as_mut()?).read_line(&mut answer).await.ok()?;
        answer.ends_with('\n').then_some(answer)
    }

    /// For errors.
    pub fn limits() -> String {
        format!("the limits of {CPU_SECONDS} seconds and {MEMORY_MIB} MiB")
    }
}
