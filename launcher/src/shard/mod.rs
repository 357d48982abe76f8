//! Starts and stops the shards' processes. All ranks start together and are killed together.
//!
//! No shard may outlive the launcher, even if the launcher is killed and the shard is stopped or
//! hung. So each asks the kernel for SIGKILL when its parent exits (`PR_SET_PDEATHSIG`). That
//! signal is sent when the *thread* that spawned the shard ends. Shards must therefore be spawned
//! on the thread that runs the server, and never on one of the runtime's blocking threads.

mod process;

use crate::flags::Flags;
use crate::scratch::ScratchDir;
use anyhow::{Context, Result};
use futures_util::future::select_all;
use lorabay_engine::config::Storage;
use lorabay_engine::{RestartSettings, ShardLauncher};
use lorabay_types::proto::ShardSettings;
use process::ShardProcess;
use std::path::{Path, PathBuf};

pub struct ShardProcesses<'a> {
    python: &'a Path,
    flags: &'a Flags,
    storage: &'a Storage,
    processes: Vec<ShardProcess>,
    scratch: ScratchDir,
}

impl<'a> ShardProcesses<'a> {
    pub fn new(
        python: &'a Path,
        flags: &'a Flags,
        storage: &'a Storage,
        scratch: ScratchDir,
    ) -> Self {
        Self { python, flags, storage, processes: Vec::new(), scratch }
    }

    fn settings(&self, rank: usize, restart: Option<RestartSettings>) -> ShardSettings {
        let mut settings = self.flags.shard_settings(rank, self.scratch.path(), self.storage);
        if let Some(restart) = restart {
            settings.revision = restart.commit.map(Into::into).or(settings.revision);
            settings.max_total_tokens = Some(restart.max_total_tokens);
        }
        settings
    }
}

impl ShardLauncher for ShardProcesses<'_> {
    async fn start(&mut self, restart: Option<RestartSettings<'_>>) -> Result<Vec<PathBuf>> {
        self.scratch.reset().context("cannot make a temporary directory")?;
        let flags = self.flags;
        let num_shards = if flags.model.download_only { 1 } else { flags.device.num_shard };
        let mut sockets = Vec::new();
        for rank in 0..num_shards {
            let settings = self.settings(rank, restart);
            let process = ShardProcess::spawn(self.python, &settings, flags.shard_environment())?;
            self.processes.push(process);
            sockets.push(settings.socket_path.into());
        }
        // Ranks wait for one another, so a failure of any rank must end the wait for all.
        while !self.processes.iter().all(ShardProcess::is_ready) {
            first_to_finish(self.processes.iter_mut().map(ShardProcess::next_report)).await?;
        }
        Ok(sockets)
    }

    async fn exited(&mut self) -> anyhow::Error {
        first_to_finish(self.processes.iter_mut().map(ShardProcess::exited)).await
    }

    async fn stop(&mut self) {
        for process in &mut self.processes {
            process.kill();
        }
        while let Some(process) = self.processes.pop() {
            process.reap().await;
        }
    }
}

/// Returns the output of the future that finishes first. Without futures, it never returns.
async fn first_to_finish<T>(futures: impl Iterator<Item = impl Future<Output = T>>) -> T {
    let futures: Vec<_> = futures.map(Box::pin).collect();
    if futures.is_empty() {
        return std::future::pending().await;
    }
    let (output, ..) = select_all(futures).await;
    output
}
