//! Decides what the shard does next. It has no I/O and no clock: events go in, [`Output`]s come out.

mod adapters;
mod batch;
mod blocks;
mod queues;
mod residency;
mod status;
#[cfg(test)]
mod tests;
mod tiers;

pub use adapters::{AdapterInfo, Handle, Order};
pub use batch::{Admission, Generated, Mask, Request};
pub use status::{AdapterState, AdapterStatus, Load, Status};

use crate::error::{Kind, Result};
use crate::proto::{self, r#move::Tier};
use adapters::Adapters;
use batch::Batch;
use queues::Queues;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub type RequestId = u64;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub pool_bytes: u64,
    pub host_bytes: u64,
    pub disk_bytes: u64,
    pub max_active_adapters: usize,
    pub cycle_time: Duration,
    pub block_size: usize,
    pub block_count: usize,
    /// Prompt chunks and decodes share these.
    pub step_tokens: usize,
}

pub enum Output {
    Download(proto::DownloadRequest),
    Move {
        order: proto::Move,
        from: Tier,
    },
    Step(proto::Step),
    /// A request ends with an error, or with a token that is its last.
    Reply(RequestId, Result<Generated>),
}

pub struct Scheduler {
    limits: Limits,
    adapters: Adapters,
    queues: Queues,
    batch: Batch,
    outputs: Vec<Output>,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        let (adapters, batch) = (Adapters::new(limits), Batch::new(limits));
        Self { limits, adapters, queues: Queues::default(), batch, outputs: Vec::new() }
    }

    /// Keeps an adapter in some tier until [`Self::release`], and downloads it if none has it.
    pub fn acquire(&mut self, order: Order, now: Instant) -> Handle {
        self.adapters.acquire(order, now)
    }

    /// Returns the number of leases left.
    pub fn release(&mut self, handle: Handle) -> usize {
        self.adapters.release(handle)
    }

    pub fn knows(&self, order: &Order) -> bool {
        self.adapters.knows(order)
    }

    /// The adapter leaves every tier once nothing uses it.
    pub fn forget(&mut self, order: &Order) {
        self.adapters.forget(order);
    }

    /// `None` while an acquired adapter is downloading.
    pub fn outcome(&self, handle: Handle) -> Option<Result<Arc<AdapterInfo>>> {
        self.adapters.outcome(handle)
    }

    /// The request's adapter must be acquired and downloaded.
    pub fn submit(&mut self, id: RequestId, request: Request, now: Instant) {
        match request.adapter.and_then(|handle| self.outcome(handle)) {
            Some(Err(error)) => self.outputs.push(Output::Reply(id, Err(error))),
            _ => self.queues.push(id, request, now),
        }
    }

    /// Does nothing if the request has ended.
    pub fn cancel(&mut self, id: RequestId) {
        self.queues.remove(id);
        self.batch.cancel(id, &mut self.queues);
    }

    pub fn downloaded(&mut self, handle: Handle, outcome: Result<AdapterInfo>, now: Instant) {
        self.adapters.downloaded(handle, outcome, now, &mut self.outputs);
    }

    pub fn moved(&mut self, moved: proto::Moved, now: Instant) {
        let Some(done) = moved.r#move else { return };
        match moved.error {
            Some(reason) => {
                if let Some(error) =
                    self.adapters.fail(done.handle, Kind::Unavailable.error(reason), now)
                {
                    self.queues.refuse(done.handle, &error, &mut self.outputs);
                }
            }
            None if done.to() == Tier::Device => {
                self.adapters.loaded(done.handle, &self.queues, now)
            }
            None => {}
        }
    }

    /// Returns the replies at once, so that grammars can follow them before the next plan.
    pub fn stepped(&mut self, result: proto::StepResult) -> Vec<Output> {
        self.batch.stepped(result, &mut self.queues, &mut self.outputs);
        std::mem::take(&mut self.outputs)
    }

    /// Gives a request the mask that it awaits.
    pub fn allow(&mut self, id: RequestId, mask: Vec<u8>) {
        self.batch.allow(id, mask);
    }

    /// Call this after events. No timer is needed: whenever an adapter waits, a step, a load or a mask
    /// is under way, and its end is an event.
    pub fn plan(&mut self, now: Instant) -> Vec<Output> {
        let Self { limits, adapters, queues, batch, outputs } = self;
        residency::plan(limits, adapters, queues, batch, now, outputs);
        tiers::plan(limits, adapters, queues, now, outputs);
        outputs.extend(batch.plan(adapters, queues, now).map(Output::Step));
        std::mem::take(outputs)
    }
}
