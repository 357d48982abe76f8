//! The shards' processes. Those of one start share a fresh directory, and live and die together.

mod process;

use crate::flags::{Flags, Storage};
use crate::scratch::{Janitor, Scratch};
use anyhow::{Context, Result};
use lorabay_engine::{RestartSettings, ShardLauncher};
use process::Process;
use std::path::{Path, PathBuf};
use std::task::Poll;

pub struct ShardProcesses<'a> {
    python: &'a Path,
    flags: &'a Flags,
    storage: &'a Storage,
    processes: Vec<Process>,
    janitor: Option<Janitor>,
    scratch: Option<Scratch>,
}

impl<'a> ShardProcesses<'a> {
    pub fn new(python: &'a Path, flags: &'a Flags, storage: &'a Storage) -> Self {
        Self { python, flags, storage, processes: Vec::new(), janitor: None, scratch: None }
    }
}

impl ShardLauncher for ShardProcesses<'_> {
    async fn start(&mut self, kept: Option<RestartSettings<'_>>) -> Result<Vec<PathBuf>> {
        let scratch = Scratch::new().context("cannot make a temporary directory")?;
        let (scratch, flags) = (self.scratch.insert(scratch).path(), self.flags);
        let ranks = 0..if flags.download_only { 1 } else { flags.num_shard };
        for rank in ranks.clone() {
            let (settings, variables) =
                (flags.shard_settings(scratch, self.storage, rank, kept), flags.shard_variables());
            self.processes.push(Process::spawn(self.python, rank, &settings, variables)?);
        }
        self.janitor = Janitor::hire(scratch, self.processes.iter().filter_map(Process::id));
        // Ranks wait for one another, so all are watched at once.
        while !self.processes.iter().all(Process::is_ready) {
            first(self.processes.iter_mut().map(Process::next_report)).await?;
        }
        Ok(ranks.map(|rank| scratch.join(format!("shard-{rank}.sock"))).collect())
    }

    async fn exited(&mut self) -> anyhow::Error {
        first(self.processes.iter_mut().map(Process::exited)).await
    }

    async fn stop(&mut self) {
        self.processes.iter_mut().for_each(Process::kill);
        if let Some(janitor) = self.janitor.take() {
            janitor.clean_up().await;
        }
        while let Some(process) = self.processes.pop() {
            process.reap().await;
        }
        self.scratch = None;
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
