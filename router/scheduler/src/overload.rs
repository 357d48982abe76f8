//! The limits on how many may wait, and for how long.

use crate::adapters::{Group, State};
use crate::request::QueueKey;
use crate::{Action, AdapterHandle, AdapterSpec, Scheduler};
use lorabay_types::{Error, ErrorKind, Result};
use std::collections::HashSet;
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
    pub fn check_queue_capacity(&self, owner: QueueKey) -> Result<()> {
        self.limits.queue_limits.check_length(self.queues.length(owner))?;
        self.check_paused(owner)
    }

    /// A paused request keeps its adapter in host memory, and no time limit ends that.
    fn check_paused(&self, QueueKey { adapter, tenant }: QueueKey) -> Result<()> {
        let Some(adapter) = adapter.filter(|_| self.is_paused(tenant)) else { return Ok(()) };
        let mut held = HashSet::<_>::from_iter(self.queues.paused_adapters(tenant));
        let limit =
            self.limits.pool_bytes + if tenant.is_operator() { self.limits.host_bytes } else { 0 };
        let bytes = |handle: &AdapterHandle| self.adapters.all[*handle].bytes();
        if held.insert(adapter) && held.iter().map(bytes).sum::<u64>() > limit {
            return Err(overloaded(format!("paused requests may hold {limit} bytes of adapters")));
        }
        Ok(())
    }

    /// Whether a new request may wait for an adapter's download, if it needs one.
    pub(super) fn check_download(&self, spec: &AdapterSpec, now: Instant) -> Result<()> {
        let limit = self.limits.queue_limits.max_concurrent_downloads;
        let all = &self.adapters.all;
        let own = || all.members(Group::New).filter(|new| all[*new].spec.tenant == spec.tenant);
        match self.adapters.find(spec, now) {
            Some(adapter) if adapter.is_awaited() => {
                self.limits.queue_limits.check_length(adapter.leases)
            }
            None if self.adapters.all.count(Group::New) >= limit && own().count() >= limit => {
                Err(overloaded(format!("--max-concurrent-downloads is {limit}")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses what has waited too long in a queue, or for its download to begin. Forgets old
    /// failures.
    pub fn expire_timeouts(&mut self, now: Instant) {
        let limits = self.limits.queue_limits;
        let is_late = |since| now - since >= limits.queue_timeout;
        let late = self.queues.jobs().filter(|job| !job.has_run && is_late(job.since));
        let mut late: Vec<_> = late.map(|job| job.id).collect();
        late.sort_unstable();
        for id in late {
            self.queues.remove(id);
            self.outputs.push(Action::Output(id, Err(limits.timed_out())));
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
    ErrorKind::Overloaded.error(format!("Model is overloaded: {reason}"))
}
