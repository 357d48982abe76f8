//! Limits how many requests may wait, and for how long.

use crate::adapters::{Group, State};
use crate::request::QueueKey;
use crate::{Action, AdapterHandle, AdapterSpec, Scheduler};
use lorabay_types::{Error, ErrorKind, Result, TenantId};
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// The `lorabay serve` flags of the same names.
#[derive(Clone, Copy, Debug)]
pub struct QueueLimits {
    pub max_concurrent_downloads: usize,
    pub max_queued_per_adapter: usize,
    pub queue_timeout: Duration,
}

impl QueueLimits {
    fn check_length(&self, queued: usize) -> Result<()> {
        let limit = self.max_queued_per_adapter;
        if queued >= limit {
            return Err(overloaded(format!("--max-queued-per-adapter is {limit}")));
        }
        Ok(())
    }

    fn timed_out(&self) -> Error {
        let seconds = self.queue_timeout.as_secs_f64();
        overloaded(format!(
            "the request waited for longer than --queue-timeout-s, which is {seconds}"
        ))
    }
}

impl Scheduler {
    /// Checks that a new request may join a queue.
    pub fn check_queue_capacity(&self, queue_key: QueueKey) -> Result<()> {
        self.config.queue_limits.check_length(self.queues.length(queue_key))?;
        self.check_paused(queue_key)
    }

    /// Limits the adapters that paused requests hold. Each keeps its adapter in host memory, and no
    /// timeout ends that.
    fn check_paused(&self, QueueKey { adapter, tenant, .. }: QueueKey) -> Result<()> {
        let Some(adapter) = adapter.filter(|_| self.is_paused(tenant)) else { return Ok(()) };
        let mut paused_adapters = HashSet::<_>::from_iter(self.queues.paused_adapters(tenant));
        let host_bytes = if tenant.is_operator() { self.config.host_bytes } else { 0 };
        let limit = self.config.pool_bytes + host_bytes;
        let bytes = |handle: &AdapterHandle| self.adapters.table[*handle].bytes();
        if paused_adapters.insert(adapter) && paused_adapters.iter().map(bytes).sum::<u64>() > limit
        {
            return Err(overloaded(format!("paused requests may hold {limit} bytes of adapters")));
        }
        Ok(())
    }

    /// Checks that a new request may wait for an adapter's download, if it needs one.
    pub(super) fn check_download(
        &self,
        spec: &AdapterSpec,
        tenant: TenantId,
        now: Instant,
    ) -> Result<()> {
        let limit = self.config.queue_limits.max_concurrent_downloads;
        let table = &self.adapters.table;
        let tenant_downloads =
            || table.members(Group::New).filter(|handle| table[*handle].payer().tenant == tenant);
        match self.adapters.find(spec, now) {
            Some(adapter) if adapter.is_awaited() => {
                self.config.queue_limits.check_length(adapter.leases)
            }
            None if self.adapters.table.count(Group::New) >= limit
                && tenant_downloads().count() >= limit =>
            {
                Err(overloaded(format!("--max-concurrent-downloads is {limit}")))
            }
            _ => Ok(()),
        }
    }

    /// Fails the requests that have waited too long in a queue, or for their download to begin. It
    /// also forgets expired download failures.
    pub fn expire_timeouts(&mut self, now: Instant) {
        let queue_limits = self.config.queue_limits;
        let has_timed_out = |since| now - since >= queue_limits.queue_timeout;
        let timed_out = self.queues.jobs().filter(|job| !job.has_run && has_timed_out(job.since));
        let mut timed_out_ids: Vec<_> = timed_out.map(|job| job.id).collect();
        timed_out_ids.sort_unstable();
        for id in timed_out_ids {
            self.queues.remove(id);
            self.actions.push(Action::Output(id, Err(queue_limits.timed_out())));
        }
        for handle in Vec::from_iter(self.adapters.table.members(Group::New)) {
            if let State::Wanted { since } = self.adapters.table[handle].state
                && has_timed_out(since)
            {
                self.adapters.fail(handle, queue_limits.timed_out(), now);
            }
        }
        for handle in Vec::from_iter(self.adapters.table.members(Group::Failed)) {
            if self.adapters.table[handle].is_expired(now) {
                self.adapters.invalidate_handle(handle);
            }
        }
    }
}

fn overloaded(reason: String) -> Error {
    ErrorKind::Overloaded.error(format!("Model is overloaded: {reason}"))
}
