//! How a waiting request becomes a row.

use super::request_state::RequestState;
use super::{Batch, Entrance};
use crate::request::{Admission, GrammarBitmask, Job, QueueKey};
use lorabay_types::TenantId;
use std::time::Duration;

/// A request waits for the prefix of none that came later by more, so no stream can starve it.
const ARRIVED_TOGETHER: Duration = Duration::from_secs(1);

impl Batch {
    /// The next request of each adapter that has one which could run. An adapter may come twice.
    pub(super) fn candidates<'a>(
        &'a self,
        entrance: &'a Entrance,
        tenant: Option<TenantId>,
    ) -> impl Iterator<Item = &'a Job> {
        let owners = self.preempted.iter().map(Job::owner);
        let is_asked = move |owner: &QueueKey| tenant.is_none_or(|tenant| owner.tenant == tenant);
        owners
            .chain(entrance.queues.owners())
            .filter(is_asked)
            .filter_map(|owner| self.candidate(owner, entrance))
    }

    pub(super) fn candidate<'a>(
        &'a self,
        owner: QueueKey,
        entrance: &'a Entrance,
    ) -> Option<&'a Job> {
        let takes_new = |handle| entrance.adapters.all[handle].resident_since().is_some();
        (self.preempted.iter().find(|job| job.owner() == owner))
            .or_else(|| {
                entrance.queues.first(owner).filter(|_| owner.adapter.is_none_or(takes_new))
            })
            .filter(|job| {
                job.request.grammar_bitmask != GrammarBitmask::Pending && !self.awaits_prefix(job)
            })
    }

    /// What precedes an aLoRA's invocation is computed once, even for requests that come together.
    fn awaits_prefix(&self, job: &Job) -> bool {
        let computes_it = |row: &RequestState| {
            (job.request.adapter_start > 0 || row.job.request.adapter_start > 0)
                && !row.has_ended
                && row.job.since <= job.since + ARRIVED_TOGETHER
                && self.blocks.will_share(&row.table, &row.job.request, &job.request)
        };
        (job.request.adapter.is_none() || job.request.adapter_start > 0)
            && self.rows.iter().any(computes_it)
    }

    /// Returns whether the adapter's candidate has become the last row.
    pub(super) fn admit(&mut self, owner: QueueKey, entrance: &mut Entrance) -> bool {
        self.new_row(owner, entrance).map(|row| self.rows.push(row)).is_some()
    }

    fn new_row(&mut self, owner: QueueKey, entrance: &mut Entrance) -> Option<RequestState> {
        let job @ Job { id, request, .. } = self.candidate(owner, entrance)?;
        let (id, length, weight) = (*id, request.token_ids.len(), request.share.weight);
        let adapter = owner.adapter.map(|handle| &entrance.adapters.all[handle]);
        let digest = adapter.and_then(|adapter| adapter.digest.clone());
        let cache = &self.limits.kv_cache;
        let limit =
            cache.longrope_threshold.filter(|_| !cache.is_long(length)).unwrap_or(usize::MAX);
        let found = self.blocks.find(job, digest);
        self.make_room(owner, weight, &found, length)?;
        let table = self.blocks.allocate(found, length)?;
        let job = match self.preempted.iter().position(|job| job.id == id) {
            Some(index) => self.preempted.remove(index),
            None => entrance.queues.admit(id),
        };
        self.last_admitted.insert(owner.tenant, self.steps_sent + 1);
        let adapter_ready = adapter.and_then(|adapter| adapter.resident_since());
        let admission = Admission {
            admitted_at: entrance.now,
            adapter_ready_at: adapter_ready,
            num_cached_tokens: table.published(),
        };
        Some(RequestState::new(job?, table, admission, limit))
    }
}
