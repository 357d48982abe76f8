//! The limits on how many may wait, and for how long.

use super::adapters::{Group, State};
use super::queues::Owner;
use super::{Order, Output, Scheduler};
use crate::error::{Error, Kind, Result};
use std::time::{Duration, Instant};

/// The flags of `lorabay serve` by the same names.
#[derive(Clone, Copy, Debug)]
pub struct QueueLimits {
    pub max_concurrent_downloads: usize,
    pub max_queued_per_adapter: usize,
    pub queue_timeout: Duration,
}

impl QueueLimits {
    fn check_length(&self, queued: usize) -> Result<()> {
        let limit = self.max_queued_per_adapter;
        let full = || overloaded(format!("--max-queued-per-adapter is {limit}"));
        if queued < limit { Ok(()) } else { Err(full()) }
    }

    fn timed_out(&self) -> Error {
        let seconds = self.queue_timeout.as_secs_f64();
        overloaded(format!(
            "the request waited for longer than --queue-timeout-s, which is {seconds}"
        ))
    }
}

impl Scheduler {
    /// Whether a new request may join a queue.
    pub fn check_queue(&self, owner: Owner) -> Result<()> {
        self.limits.queues.check_length(self.queues.length(owner))
    }

    /// Whether a new request may wait for an adapter's download, if it needs one.
    pub(super) fn check_download(&self, order: &Order, now: Instant) -> Result<()> {
        let limit = self.limits.queues.max_concurrent_downloads;
        match self.adapters.find(order, now) {
            Some(adapter) if adapter.is_awaited() => {
                self.limits.queues.check_length(adapter.leases)
            }
            None if self.adapters.all.count(Group::New) >= limit => {
                Err(overloaded(format!("--max-concurrent-downloads is {limit}")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses what has waited too long in a queue, or for its download to begin. Forgets old
    /// failures.
    pub fn expire(&mut self, now: Instant) {
        let limits = self.limits.queues;
        let is_late = |since| now - since >= limits.queue_timeout;
        let late = self.queues.jobs().filter(|job| !job.has_run && is_late(job.since));
        let mut late: Vec<_> = late.map(|job| job.id).collect();
        late.sort_unstable();
        for id in late {
            self.queues.remove(id);
            self.outputs.push(Output::Reply(id, Err(limits.timed_out())));
        }
        for handle in Vec::from_iter(self.adapters.all.members(Group::New)) {
            if matches!(self.adapters.all[handle].state, State::Wanted { since } if is_late(since))
            {
                self.adapters.fail(handle, limits.timed_out(), now);
            }
        }
        for handle in Vec::from_iter(self.adapters.all.members(Group::Failed)) {
            if self.adapters.all[handle].is_expired(now) {
                self.adapters.put_out_of_reach(handle);
            }
        }
    }
}

fn overloaded(reason: String) -> Error {
    Kind::Overloaded.error(format!("Model is overloaded: {reason}"))
}
