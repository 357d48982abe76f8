//! The shard's process.

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, Command};
use tokio::task::JoinHandle;
use tracing::{error, info, warn};

pub const SOCKET: &str = "shard-0.sock";

pub struct Shard {
    child: Child,
    /// The shard exits when this closes, even if the launcher is killed.
    _lifeline: Option<ChildStdin>,
    logs: Option<JoinHandle<()>>,
}

impl Shard {
    pub fn spawn(
        python: &Path,
        settings: &Value,
        variables: Vec<(&str, OsString)>,
    ) -> Result<Self> {
        let mut child = Command::new(python)
            // -P: the working directory holds users' adapters, and must not supply modules.
            .args(["-P", "-m", "lorabay.shard", &settings.to_string()])
            .envs([("HF_HUB_DISABLE_PROGRESS_BARS", "1"), ("HF_HUB_VERBOSITY", "error")])
            .envs(variables)
            // One heap, since glibc cannot trim the ends of the others.
            .env("MALLOC_ARENA_MAX", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C reaches the launcher alone, which then stops the shard.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {python:?}"))?;
        let logs = child.stderr.take().map(|stderr| tokio::spawn(relay_logs(stderr)));
        Ok(Self { _lifeline: child.stdin.take(), child, logs })
    }

    pub async fn ready(&mut self) -> Result<()> {
        let mut lines =
            BufReader::new(self.child.stdout.as_mut().context("the shard has no stdout")?).lines();
        while let Some(line) = lines.next_line().await? {
            if let Ok(outcome) = serde_json::from_str::<Result<(), String>>(&line) {
                return outcome.map_err(|message| anyhow!(message));
            }
        }
        Err(self.exited().await)
    }

    pub async fn exited(&mut self) -> anyhow::Error {
        match self.child.wait().await {
            Ok(status) => anyhow!("the shard ended unexpectedly ({status})"),
            Err(error) => error.into(),
        }
    }

    pub async fn stop(mut self) {
        _ = self.child.kill().await;
        // Its last words may explain a failure.
        if let Some(logs) = self.logs {
            _ = tokio::time::timeout(std::time::Duration::from_secs(1), logs).await;
        }
    }
}

async fn relay_logs(stderr: ChildStderr) {
    let mut lines = BufReader::new(stderr).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        match line.split_once('\t') {
            Some(("INFO", message)) => info!(target: "shard", "{message}"),
            Some(("WARNING", message)) => warn!(target: "shard", "{message}"),
            Some(("ERROR", message)) => error!(target: "shard", "{message}"),
            _ => warn!(target: "shard", "{line}"),
        }
    }
}
