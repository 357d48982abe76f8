//! One queue per adapter.

use super::request::Job;
use super::{Handle, Output, RequestId};
use crate::error::Error;
use std::collections::{HashMap, VecDeque};
use std::time::Instant;

/// `None` is the base model.
pub type Owner = Option<Handle>;
type Arrival = (RequestId, Instant);

#[derive(Default)]
pub(super) struct Queues {
    jobs: HashMap<RequestId, Job>,
    /// None of them is empty.
    queues: HashMap<Owner, VecDeque<Arrival>>,
    /// The owners of those, in the order in which they came.
    owners: Vec<Owner>,
    /// Admitted requests that have not ended, preempted ones included.
    running: HashMap<Owner, usize>,
}

impl Queues {
    pub fn push(&mut self, job: Job) {
        self.insert(job, VecDeque::push_back);
    }

    /// For a request that was interrupted, and so is older than all that wait.
    pub fn put_back(&mut self, job: Job) {
        self.insert(job, VecDeque::push_front);
    }

    fn insert(&mut self, job: Job, place: fn(&mut VecDeque<Arrival>, Arrival)) {
        let queue = self.queues.entry(job.request.adapter).or_default();
        if queue.is_empty() {
            self.owners.push(job.request.adapter);
        }
        place(queue, (job.id, job.since));
        self.jobs.insert(job.id, job);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Job> {
        let job = self.jobs.remove(&id)?;
        let owner = job.request.adapter;
        let queue = self.queues.get_mut(&owner)?;
        queue.remove(queue.iter().position(|(waiting, _)| *waiting == id)?);
        if queue.is_empty() {
            self.queues.remove(&owner);
            self.owners.retain(|other| *other != owner);
        }
        Some(job)
    }

    pub fn job(&mut self, id: RequestId) -> Option<&mut Job> {
        self.jobs.get_mut(&id)
    }

    /// In no order.
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    pub fn refuse(&mut self, handle: Handle, error: &Error, outputs: &mut Vec<Output>) {
        while let Some((id, _)) = self.head(handle) {
            self.remove(id);
            outputs.push(Output::Reply(id, Err(error.clone())));
        }
    }

    /// Those whose queues are not empty.
    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        self.owners.iter().copied()
    }

    pub fn first(&self, owner: Owner) -> Option<&Job> {
        self.jobs.get(&self.queues.get(&owner)?.front()?.0)
    }

    pub fn admit(&mut self, id: RequestId) -> Option<Job> {
        let job = self.remove(id)?;
        *self.running.entry(job.request.adapter).or_default() += 1;
        Some(Job { has_run: true, ..job })
    }

    pub fn ended(&mut self, owner: Owner) {
        if *self.running.entry(owner).and_modify(|count| *count -= 1).or_default() == 0 {
            self.running.remove(&owner);
        }
    }

    /// The adapters that requests wait for.
    pub fn adapters(&self) -> impl Iterator<Item = Handle> {
        self.owners.iter().flatten().copied()
    }

    /// The oldest request in an adapter's queue, and when it came.
    pub fn head(&self, handle: Handle) -> Option<Arrival> {
        self.queues.get(&Some(handle))?.front().copied()
    }

    /// The requests in all queues.
    pub fn count(&self) -> usize {
        self.jobs.len()
    }

    pub fn queued(&self, handle: Handle) -> usize {
        self.length(Some(handle))
    }

    pub fn length(&self, owner: Owner) -> usize {
        self.queues.get(&owner).map_or(0, VecDeque::len)
    }

    pub fn running(&self, handle: Handle) -> usize {
        self.running.get(&Some(handle)).copied().unwrap_or(0)
    }

    pub fn is_idle(&self, handle: Handle) -> bool {
        self.queued(handle) + self.running(handle) == 0
    }
}
