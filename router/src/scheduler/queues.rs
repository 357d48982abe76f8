//! One queue per adapter, served by deficit round robin.

use super::{Handle, Output, Request, RequestId};
use crate::error::Error;
use std::collections::{HashMap, VecDeque};
use std::time::Instant;

/// The tokens that a queue is granted in each round.
const QUANTUM: usize = 128;

/// `None` is the base model.
pub(super) type Owner = Option<Handle>;

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(RequestId, Instant)>,
    deficit: usize,
}

#[derive(Default)]
pub(super) struct Queues {
    requests: HashMap<RequestId, Request>,
    /// None of them is empty.
    queues: HashMap<Owner, Queue>,
    round: VecDeque<Owner>,
    /// Admitted requests that have not ended, preempted ones included.
    running: HashMap<Owner, usize>,
}

impl Queues {
    pub fn push(&mut self, id: RequestId, request: Request, now: Instant) {
        let queue = self.queues.entry(request.adapter).or_default();
        if queue.waiting.is_empty() {
            self.round.push_back(request.adapter);
        }
        queue.waiting.push_back((id, now));
        self.requests.insert(id, request);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Request> {
        let request = self.requests.remove(&id)?;
        let queue = self.queues.get_mut(&request.adapter)?;
        queue.waiting.remove(queue.waiting.iter().position(|(waiting, _)| *waiting == id)?);
        if queue.waiting.is_empty() {
            self.queues.remove(&request.adapter);
            self.round.retain(|owner| *owner != request.adapter);
        }
        Some(request)
    }

    pub fn refuse(&mut self, handle: Handle, error: &Error, outputs: &mut Vec<Output>) {
        while let Some((id, _)) = self.head(handle) {
            self.remove(id);
            outputs.push(Output::Reply(id, Err(error.clone())));
        }
    }

    /// The request whose turn it is. It stays so until admitted, or small ones would starve it.
    pub fn next(&mut self, can_run: impl Fn(Owner) -> bool) -> Option<(RequestId, &Request)> {
        self.round.iter().find(|owner| can_run(**owner))?;
        loop {
            let owner = self.round[0];
            if can_run(owner) {
                let queue = self.queues.get_mut(&owner)?;
                let (id, _) = queue.waiting[0];
                if queue.deficit >= self.requests[&id].cost() {
                    return Some((id, &self.requests[&id]));
                }
                queue.deficit += QUANTUM;
            }
            self.round.rotate_left(1);
        }
    }

    pub fn admit(&mut self, id: RequestId) -> Option<Request> {
        let request = self.remove(id)?;
        self.queues.entry(request.adapter).and_modify(|queue| queue.deficit -= request.cost());
        *self.running.entry(request.adapter).or_default() += 1;
        Some(request)
    }

    pub fn ended(&mut self, owner: Owner) {
        if *self.running.entry(owner).and_modify(|count| *count -= 1).or_default() == 0 {
            self.running.remove(&owner);
        }
    }

    /// The adapters that requests wait for.
    pub fn adapters(&self) -> impl Iterator<Item = Handle> {
        self.round.iter().flatten().copied()
    }

    /// The oldest request in an adapter's queue, and when it came.
    pub fn head(&self, handle: Handle) -> Option<(RequestId, Instant)> {
        self.queues.get(&Some(handle))?.waiting.front().copied()
    }

    /// The requests in all queues.
    pub fn count(&self) -> usize {
        self.requests.len()
    }

    pub fn queued(&self, handle: Handle) -> usize {
        self.queues.get(&Some(handle)).map_or(0, |queue| queue.waiting.len())
    }

    pub fn running(&self, handle: Handle) -> usize {
        self.running.get(&Some(handle)).copied().unwrap_or(0)
    }

    pub fn is_idle(&self, handle: Handle) -> bool {
        self.queued(handle) + self.running(handle) == 0
    }
}
