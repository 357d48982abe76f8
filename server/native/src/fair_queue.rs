//! Gives the shard's threads the router's fair queue.

use lorabay_types::fair::{self, Capacity, Demand, Permit, Ticket};
use lorabay_types::proto;
use pyo3::prelude::*;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

#[pyclass(frozen)]
pub struct FairQueue(fair::FairQueue);

#[pymethods]
impl FairQueue {
    #[new]
    fn new(jobs: usize, has_reserve: bool) -> Self {
        let capacity = if has_reserve { Capacity::jobs(jobs) } else { Capacity::exactly(jobs) };
        Self(fair::FairQueue::new(capacity))
    }

    /// Joins the queue without waiting.
    fn join(&self, tenant: Option<String>, weight: f64, priority: i64) -> Turn {
        let requester = proto::Requester { tenant, weight, priority }.into();
        Turn { ticket: Some(self.0.acquire(requester, Demand::ONE_JOB)), permit: None }
    }
}

#[pyclass]
pub struct Turn {
    ticket: Option<Ticket>,
    permit: Option<Permit>,
}

#[pymethods]
impl Turn {
    /// Waits for at most `seconds`, and returns whether the turn has come.
    fn wait(&mut self, py: Python, seconds: f64) -> bool {
        if !self.poll() {
            py.detach(|| thread::park_timeout(Duration::from_secs_f64(seconds)));
        }
        self.poll()
    }

    /// Ends the turn, or leaves the queue.
    fn end(&mut self) {
        self.ticket = None;
        self.permit = None;
    }
}

impl Turn {
    fn poll(&mut self) -> bool {
        let waker = Waker::from(Arc::new(Unparker(thread::current())));
        if let Some(ticket) = &mut self.ticket
            && let Poll::Ready(permit) = Pin::new(ticket).poll(&mut Context::from_waker(&waker))
        {
            self.ticket = None;
            self.permit = Some(permit);
        }
        self.permit.is_some()
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Makes the calling thread yield to the steps for the rest of its life.
#[pyfunction]
pub fn lower_thread_priority() {
    fair::lower_thread_priority();
}
