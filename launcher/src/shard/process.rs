//! One shard's process.

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, BufReader, Lines, copy, sink};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{error, info, warn};

pub struct Process {
    rank: usize,
    child: Child,
    /// Until it has reported that it is ready.
    stdout: Option<Lines<BufReader<ChildStdout>>>,
    /// The shard exits when this closes, even if the launcher is killed.
    _lifeline: Option<ChildStdin>,
    logs: Option<JoinHandle<()>>,
}

impl Process {
    pub fn spawn(
        python: &Path,
        rank: usize,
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
            // Ctrl-C reaches the launcher alone, which then stops the shards.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {python:?}"))?;
        let logs = child.stderr.take().map(|stderr| tokio::spawn(relay_logs(stderr)));
        let stdout = child.stdout.take().map(|stdout| BufReader::new(stdout).lines());
        Ok(Self { rank, stdout, _lifeline: child.stdin.take(), child, logs })
    }

    /// Also that of its process group.
    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    pub fn is_ready(&self) -> bool {
        self.stdout.is_none()
    }

    /// First that it is ready or why it cannot be, and then that it has ended.
    pub async fn next_report(&mut self) -> Result<()> {
        while let Some(stdout) = &mut self.stdout
            && let Some(line) = stdout.next_line().await?
        {
            if let Ok(outcome) = serde_json::from_str::<Result<(), String>>(&line) {
                // A library that prints later must meet neither a closed pipe nor a full one.
                if let Some(mut rest) = self.stdout.take().map(Lines::into_inner) {
                    tokio::spawn(async move { copy(&mut rest, &mut sink()).await });
                }
                return outcome.map_err(|message| anyhow!(message));
            }
        }
        Err(self.exited().await)
    }

    pub async fn exited(&mut self) -> anyhow::Error {
        match self.child.wait().await {
            Ok(status) => anyhow!("the shard of rank {} ended unexpectedly ({status})", self.rank),
            Err(error) => error.into(),
        }
    }

    pub fn kill(&mut self) {
        _ = self.child.start_kill();
    }

    pub async fn reap(mut self) {
        // A process that is stuck in a device's driver outlasts even SIGKILL.
        if timeout(Duration::from_secs(30), self.child.wait()).await.is_err() {
            warn!("The shard of rank {} cannot be killed", self.rank);
        }
        // Its last words may explain a failure.
        if let Some(logs) = self.logs {
            _ = timeout(Duration::from_secs(1), logs).await;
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
