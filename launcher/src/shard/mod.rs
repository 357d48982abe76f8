//! The shards of one start. They share a folder, and live and die together.

mod process;

use crate::flags::Flags;
use anyhow::{Context, Result};
use process::Process;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::task::Poll;
use tempfile::TempDir;

pub struct Group {
    processes: Vec<Process>,
    scratch: TempDir,
}

impl Group {
    pub fn spawn(python: &Path, flags: &Flags) -> Result<Self> {
        let scratch = tempfile::Builder::new()
            .prefix("lorabay-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .context("cannot make a temporary folder")?;
        let count = if flags.download_only { 1 } else { flags.num_shard };
        let spawn = |rank| {
            let settings = flags.shard_settings(scratch.path(), rank);
            Process::spawn(python, rank, &settings, flags.shard_variables())
        };
        Ok(Self { processes: (0..count).map(spawn).collect::<Result<_>>()?, scratch })
    }

    /// Returns the sockets. Ranks wait for one another, so all are watched at once.
    pub async fn ready(&mut self) -> Result<Vec<PathBuf>> {
        while !self.processes.iter().all(Process::is_ready) {
            first(self.processes.iter_mut().map(Process::next_report)).await?;
        }
        let socket = |rank| self.scratch.path().join(format!("shard-{rank}.sock"));
        Ok((0..self.processes.len()).map(socket).collect())
    }

    pub async fn exited(&mut self) -> anyhow::Error {
        first(self.processes.iter_mut().map(Process::exited)).await
    }

    pub async fn stop(mut self) {
        self.processes.iter_mut().for_each(Process::kill);
        for process in self.processes {
            process.reap().await;
        }
    }
}

async fn first<T>(futures: impl Iterator<Item = impl Future<Output = T>>) -> T {
    let mut futures: Vec<_> = futures.map(Box::pin).collect();
    std::future::poll_fn(|context| {
        let mut polls = futures.iter_mut().map(|future| future.as_mut().poll(context));
        polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
    })
    .await
}
