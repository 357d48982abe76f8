//! Runs one shard's process. Its entry point is `lorabay/shard/__main__.py`.
//!
//! The shard reads a `ShardSettings` message from stdin, and logs to stderr. Once it has started or
//! failed to, it writes one line to stdout, which is a `Result<(), String>` in JSON.

use anyhow::{Context, Result, anyhow};
use lorabay_types::proto::ShardSettings;
use prost::Message;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines, copy, sink};
use tokio::process::{Child, ChildStderr, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{error, info, warn};

/// A process that is stuck in a device's driver survives even SIGKILL, so the wait has a limit.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
const LAST_LOGS_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ShardProcess {
    rank: u32,
    child: Child,
    /// The group also has the shard's sandboxed processes. This is `None` once they are killed.
    process_group: Option<u32>,
    /// This is `None` once the shard has reported on its start.
    stdout: Option<Lines<BufReader<ChildStdout>>>,
    log_relay: Option<JoinHandle<()>>,
}

impl ShardProcess {
    pub fn spawn(
        python: &Path,
        settings: &ShardSettings,
        environment: Vec<(&str, OsString)>,
    ) -> Result<Self> {
        let mut command = Command::new(python);
        command
            // With -P, Python imports nothing from the working directory, which holds adapters.
            .args(["-P", "-m", "lorabay.shard"])
            // This only tells the shards apart in a list of processes.
            .args(["--rank", &settings.rank.to_string()])
            .envs([("HF_HUB_DISABLE_PROGRESS_BARS", "1"), ("HF_HUB_VERBOSITY", "error")])
            .envs(environment)
            // The shard uses one malloc arena, since glibc cannot trim the others.
            .env("MALLOC_ARENA_MAX", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C reaches only the launcher, which then stops the shards.
            .process_group(0)
            .kill_on_drop(true);
        kill_on_parent_death(&mut command);
        let mut child = command.spawn().with_context(|| format!("cannot run {python:?}"))?;

        if let Some(mut stdin) = child.stdin.take() {
            let message = settings.encode_to_vec();
            // The write fails only if the shard has exited, which `next_report` reports.
            tokio::spawn(async move { stdin.write_all(&message).await });
        }
        Ok(Self {
            rank: settings.rank,
            process_group: child.id(),
            stdout: child.stdout.take().map(|stdout| BufReader::new(stdout).lines()),
            log_relay: child.stderr.take().map(|stderr| tokio::spawn(relay_logs(stderr))),
            child,
        })
    }

    pub fn is_ready(&self) -> bool {
        self.stdout.is_none()
    }

    /// Waits for the shard to report that it is ready, or why it cannot start. After that report,
    /// it waits for the shard to exit, and returns that as an error.
    pub async fn next_report(&mut self) -> Result<()> {
        while let Some(stdout) = &mut self.stdout
            && let Some(line) = stdout.next_line().await?
        {
            if let Ok(report) = serde_json::from_str::<Result<(), String>>(&line) {
                // Keep draining stdout, so that a library that prints later neither fails nor
                // blocks.
                if let Some(mut stdout) = self.stdout.take().map(Lines::into_inner) {
                    tokio::spawn(async move { copy(&mut stdout, &mut sink()).await });
                }
                return report.map_err(|message| anyhow!(message));
            }
        }
        Err(self.exited().await)
    }

    /// Waits for the shard to exit, and returns an error that says how it did.
    pub async fn exited(&mut self) -> anyhow::Error {
        match self.child.wait().await {
            Ok(status) => anyhow!("the shard of rank {} ended unexpectedly ({status})", self.rank),
            Err(error) => error.into(),
        }
    }

    /// Kills the shard and the processes that it has started.
    pub fn kill(&mut self) {
        if let Some(group) = self.process_group.take() {
            // SAFETY: the call takes no pointers.
            unsafe { libc::killpg(group as libc::pid_t, libc::SIGKILL) };
        }
    }

    /// Waits for a killed shard to exit, and for its last log lines, which may explain a failure.
    pub async fn reap(mut self) {
        if timeout(KILL_TIMEOUT, self.child.wait()).await.is_err() {
            warn!("The shard of rank {} cannot be killed", self.rank);
        }
        if let Some(log_relay) = self.log_relay {
            _ = timeout(LAST_LOGS_TIMEOUT, log_relay).await;
        }
    }
}

/// Has the kernel kill the child when the thread that spawns it ends.
fn kill_on_parent_death(command: &mut Command) {
    let launcher_pid = std::process::id();
    let request_signal = move || {
        // SAFETY: this option takes a signal number and no pointers.
        if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // If the launcher died before the request, no signal will come.
        if std::os::unix::process::parent_id() != launcher_pid {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        Ok(())
    };
    // SAFETY: between fork and exec, the closure only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(request_signal) };
}

/// Copies the shard's log, whose lines are `LEVEL<tab>message`, into the launcher's.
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
