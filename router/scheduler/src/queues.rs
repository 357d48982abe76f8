//! One queue for each adapter and tenant.

use crate::pause::Pauses;
use crate::request::{Job, QueueKey};
use crate::{Action, AdapterHandle, AdapterSpec, RequestId};
use lorabay_types::{Error, TenantId, Viewer};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

#[derive(Default)]
pub(super) struct Queues {
    jobs: HashMap<RequestId, Job>,
    /// None of them is empty.
    queues: BTreeMap<QueueKey, VecDeque<RequestId>>,
    /// The owners of those, in the order in which they came.
    owners: Vec<QueueKey>,
    /// Admitted requests that have not ended, preempted ones included.
    running: BTreeMap<QueueKey, usize>,
    pub pauses: Pauses,
    /// What a pause holds is in no queue, and so asks for nothing.
    paused: BTreeMap<RequestId, Job>,
}

/// The requests for one adapter.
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

    /// For a request that was interrupted, and so is older than all that wait.
    pub fn put_back(&mut self, job: Job) {
        self.insert(job, VecDeque::push_front);
    }

    fn insert(&mut self, job: Job, place: fn(&mut VecDeque<RequestId>, RequestId)) {
        if self.pauses.hold(&job) {
            self.paused.insert(job.id, job);
            return;
        }
        let queue = self.queues.entry(job.owner()).or_default();
        if queue.is_empty() {
            self.owners.push(job.owner());
        }
        place(queue, job.id);
        self.jobs.insert(job.id, job);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Job> {
        let Some(job) = self.jobs.remove(&id) else { return self.paused.remove(&id) };
        let owner = job.owner();
        let queue = self.queues.get_mut(&owner)?;
        queue.remove(queue.iter().position(|waiting| *waiting == id)?);
        if queue.is_empty() {
            self.queues.remove(&owner);
            self.owners.retain(|other| *other != owner);
        }
        Some(job)
    }

    /// Call this when the pauses have changed. The time in a pause does not count as waiting.
    pub fn follow_pauses(&mut self, now: Instant) {
        let held = self.jobs().filter(|job| self.pauses.hold(job)).map(|job| job.id);
        // What has stopped stays so under any pause, as that may have been acknowledged.
        let freed = self.paused.values().filter(|job| !self.pauses.cover(job.owner().tenant));
        let mut jobs = Vec::from_iter(held.chain(freed.map(|job| job.id)));
        jobs.sort_unstable();
        for id in jobs.into_iter().rev() {
            if let Some(job) = self.remove(id) {
                self.put_back(Job { since: now, ..job });
            }
        }
    }

    pub fn job(&mut self, id: RequestId) -> Option<&mut Job> {
        self.jobs.get_mut(&id).or(self.paused.get_mut(&id))
    }

    pub fn paused_adapters(&self, tenant: TenantId) -> impl Iterator<Item = AdapterHandle> {
        let owners = self.paused.values().map(Job::owner);
        owners.filter(move |owner| owner.tenant == tenant).filter_map(|owner| owner.adapter)
    }

    /// In no order, and without the paused ones.
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    /// Fails every request that waits for an adapter.
    pub fn refuse(
        &mut self,
        handle: AdapterHandle,
        spec: &AdapterSpec,
        error: &Error,
        outputs: &mut Vec<Action>,
    ) {
        while let Some(job) = self.head(handle) {
            let id = job.id;
            let error = spec.redact_error(Viewer::Tenant(job.owner().tenant), error);
            self.remove(id);
            outputs.push(Action::Output(id, Err(error)));
        }
    }

    /// Those whose queues are not empty.
    pub fn owners(&self) -> impl Iterator<Item = QueueKey> {
        self.owners.iter().copied()
    }

    pub fn first(&self, owner: QueueKey) -> Option<&Job> {
        self.jobs.get(self.queues.get(&owner)?.front()?)
    }

    pub fn admit(&mut self, id: RequestId) -> Option<Job> {
        let job = self.remove(id)?;
        *self.running.entry(job.owner()).or_default() += 1;
        Some(Job { has_run: true, ..job })
    }

    pub fn ended(&mut self, owner: QueueKey) {
        if *self.running.entry(owner).and_modify(|count| *count -= 1).or_default() == 0 {
            self.running.remove(&owner);
        }
    }

    /// The adapters that requests wait for.
    pub fn adapters(&self) -> impl Iterator<Item = AdapterHandle> {
        let mut last = None;
        let all = self.queues.keys().filter_map(|owner| owner.adapter);
        all.filter(move |handle| last.replace(*handle) != Some(*handle))
    }

    /// The oldest request that waits for an adapter.
    pub fn head(&self, handle: AdapterHandle) -> Option<&Job> {
        let firsts =
            of_adapter(&self.queues, handle).filter_map(|queue| self.jobs.get(queue.front()?));
        firsts.min_by_key(|job| (job.since, job.id))
    }

    /// The requests in all queues.
    pub fn count(&self) -> usize {
        self.jobs.len()
    }

    pub fn queued(&self, handle: AdapterHandle) -> usize {
        of_adapter(&self.queues, handle).map(VecDeque::len).sum()
    }

    pub fn length(&self, owner: QueueKey) -> usize {
        self.queues.get(&owner).map_or(0, VecDeque::len)
    }

    pub fn is_idle(&self, handle: AdapterHandle) -> bool {
        self.queued(handle) == 0 && of_adapter(&self.running, handle).next().is_none()
    }

    /// For each adapter, and for the base model.
    pub fn demand(&self, viewer: Viewer) -> HashMap<Option<AdapterHandle>, Demand> {
        let mut demand = HashMap::<_, Demand>::new();
        for (owner, queue) in self.queues.iter().filter(|(owner, _)| viewer.can_see(owner.tenant)) {
            demand.entry(owner.adapter).or_default().queued += queue.len();
        }
        for (owner, count) in self.running.iter().filter(|(owner, _)| viewer.can_see(owner.tenant))
        {
            demand.entry(owner.adapter).or_default().running += count;
        }
        for owner in
            self.paused.values().map(Job::owner).filter(|owner| viewer.can_see(owner.tenant))
        {
            demand.entry(owner.adapter).or_default().paused += 1;
        }
        demand
    }
}

fn of_adapter<T>(
    by_owner: &BTreeMap<QueueKey, T>,
    handle: AdapterHandle,
) -> impl Iterator<Item = &T> {
    let first = |handle| QueueKey { adapter: Some(handle), tenant: TenantId::OPERATOR };
    by_owner.range(first(handle)..first(handle + 1)).map(|(_, value)| value)
}
