//! The waiting requests, in one FIFO queue for each adapter, tenant and priority.

use crate::pause::Pauses;
use crate::request::{Job, QueueKey};
use crate::{Action, AdapterHandle, AdapterSpec, RequestId};
use lorabay_types::{Error, Priority, TenantId, Viewer};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

#[derive(Default)]
pub(super) struct Queues {
    jobs: HashMap<RequestId, Job>,
    /// The waiting requests, in order. No queue is empty.
    queues: BTreeMap<QueueKey, VecDeque<RequestId>>,
    /// The keys of `queues`, in the order in which they were added.
    queue_keys: Vec<QueueKey>,
    /// Counts the admitted requests that have not ended, including preempted ones.
    running: BTreeMap<QueueKey, usize>,
    pub pauses: Pauses,
    /// Paused requests are in no queue, and so ask for no resources.
    paused: BTreeMap<RequestId, Job>,
}

/// The numbers of one adapter's requests.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    pub queued: usize,
    pub running: usize,
    pub paused: usize,
}

impl Queues {
    pub fn push(&mut self, job: Job) {
        self.insert(job, VecDeque::push_back);
    }

    /// Puts an interrupted request at the head of its queue, since it is older than all that wait.
    pub fn put_back(&mut self, job: Job) {
        self.insert(job, VecDeque::push_front);
    }

    fn insert(&mut self, job: Job, push_id: fn(&mut VecDeque<RequestId>, RequestId)) {
        if self.pauses.holds(&job) {
            self.paused.insert(job.id, job);
            return;
        }
        let queue = self.queues.entry(job.queue_key()).or_default();
        if queue.is_empty() {
            self.queue_keys.push(job.queue_key());
        }
        push_id(queue, job.id);
        self.jobs.insert(job.id, job);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Job> {
        let Some(job) = self.jobs.remove(&id) else { return self.paused.remove(&id) };
        let queue_key = job.queue_key();
        let queue = self.queues.get_mut(&queue_key)?;
        queue.remove(queue.iter().position(|waiting| *waiting == id)?);
        if queue.is_empty() {
            self.queues.remove(&queue_key);
            self.queue_keys.retain(|key| *key != queue_key);
        }
        Some(job)
    }

    /// Moves requests into and out of the queues after the pauses have changed. Time in a pause
    /// does not count as waiting.
    pub fn apply_pauses(&mut self, now: Instant) {
        let newly_paused = self.jobs().filter(|job| self.pauses.holds(job)).map(|job| job.id);
        // A paused request stays paused even if the mode changes to `Wait`, since the caller may
        // have been told that it has stopped.
        let resumed =
            self.paused.values().filter(|job| !self.pauses.applies_to(job.queue_key().tenant));
        let mut ids = Vec::from_iter(newly_paused.chain(resumed.map(|job| job.id)));
        ids.sort_unstable();
        for id in ids.into_iter().rev() {
            if let Some(job) = self.remove(id) {
                self.put_back(Job { since: now, ..job });
            }
        }
    }

    pub fn job(&mut self, id: RequestId) -> Option<&mut Job> {
        self.jobs.get_mut(&id).or(self.paused.get_mut(&id))
    }

    pub fn paused_adapters(&self, tenant: TenantId) -> impl Iterator<Item = AdapterHandle> {
        let queue_keys = self.paused.values().map(Job::queue_key);
        queue_keys
            .filter(move |queue_key| queue_key.tenant == tenant)
            .filter_map(|queue_key| queue_key.adapter)
    }

    /// Returns the queued requests in no order. Paused ones are not included.
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    /// Fails every request that waits for an adapter.
    pub fn refuse(
        &mut self,
        handle: AdapterHandle,
        spec: &AdapterSpec,
        error: &Error,
        actions: &mut Vec<Action>,
    ) {
        while let Some(job) = self.head(handle) {
            let id = job.id;
            let error = spec.redact_error(Viewer::Tenant(job.queue_key().tenant), error);
            self.remove(id);
            actions.push(Action::Output(id, Err(error)));
        }
    }

    /// Returns the keys of the queues that are not empty.
    pub fn queue_keys(&self) -> impl Iterator<Item = QueueKey> {
        self.queue_keys.iter().copied()
    }

    pub fn first(&self, queue_key: QueueKey) -> Option<&Job> {
        self.jobs.get(self.queues.get(&queue_key)?.front()?)
    }

    /// Takes a request out of its queue, and counts it as running until
    /// [`Self::on_request_ended`].
    pub fn admit(&mut self, id: RequestId) -> Option<Job> {
        let job = self.remove(id)?;
        *self.running.entry(job.queue_key()).or_default() += 1;
        Some(Job { has_run: true, num_tokens_at_admission: job.request.token_ids.len(), ..job })
    }

    pub fn on_request_ended(&mut self, queue_key: QueueKey) {
        let count = self.running.entry(queue_key).and_modify(|count| *count -= 1).or_default();
        if *count == 0 {
            self.running.remove(&queue_key);
        }
    }

    /// Returns the adapters that requests wait for, once each.
    pub fn adapters(&self) -> impl Iterator<Item = AdapterHandle> {
        let mut last = None;
        let handles = self.queues.keys().filter_map(|queue_key| queue_key.adapter);
        handles.filter(move |handle| last.replace(*handle) != Some(*handle))
    }

    /// Returns the oldest of [`Self::heads`].
    pub fn head(&self, handle: AdapterHandle) -> Option<&Job> {
        self.heads(handle).min_by_key(|job| (job.since, job.id))
    }

    /// Returns each tenant's next request for an adapter.
    pub fn heads(&self, handle: AdapterHandle) -> impl Iterator<Item = &Job> {
        let mut last = None;
        let fronts =
            of_adapter(&self.queues, handle).filter_map(|queue| self.jobs.get(queue.front()?));
        fronts.filter(move |job| {
            let tenant = job.request.share.tenant;
            last.replace(tenant) != Some(tenant)
        })
    }

    /// Returns the number of requests in all queues.
    pub fn count(&self) -> usize {
        self.jobs.len()
    }

    pub fn queued(&self, handle: AdapterHandle) -> usize {
        of_adapter(&self.queues, handle).map(VecDeque::len).sum()
    }

    /// Counts a tenant's requests that wait for an adapter. Background requests are counted only
    /// for another such request, so that they cannot get the others refused.
    pub fn length(&self, queue_key: QueueKey) -> usize {
        let last = if queue_key.priority.is_background() { i64::MAX } else { 0 };
        let [first, last] =
            [Priority::FIRST, Priority(last)].map(|priority| QueueKey { priority, ..queue_key });
        self.queues.range(first..=last).map(|(_, queue)| queue.len()).sum()
    }

    pub fn is_idle(&self, handle: AdapterHandle) -> bool {
        self.queued(handle) == 0 && of_adapter(&self.running, handle).next().is_none()
    }

    /// Counts the requests that `viewer` may see, for each adapter and for the base model.
    pub fn demand(&self, viewer: Viewer) -> HashMap<Option<AdapterHandle>, Demand> {
        let mut demand = HashMap::<_, Demand>::new();
        for (key, queue) in &self.queues {
            if viewer.can_see(key.tenant) {
                demand.entry(key.adapter).or_default().queued += queue.len();
            }
        }
        for (key, count) in &self.running {
            if viewer.can_see(key.tenant) {
                demand.entry(key.adapter).or_default().running += count;
            }
        }
        for key in self.paused.values().map(Job::queue_key) {
            if viewer.can_see(key.tenant) {
                demand.entry(key.adapter).or_default().paused += 1;
            }
        }
        demand
    }
}

fn of_adapter<T>(
    by_key: &BTreeMap<QueueKey, T>,
    handle: AdapterHandle,
) -> impl Iterator<Item = &T> {
    let first = |handle| QueueKey {
        adapter: Some(handle),
        tenant: TenantId::OPERATOR,
        priority: Priority::FIRST,
    };
    by_key.range(first(handle)..first(handle + 1)).map(|(_, value)| value)
}
