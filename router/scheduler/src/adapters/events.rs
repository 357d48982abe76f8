//! How downloads, moves and their failures change an adapter's state.

use super::{AdapterHandle, AdapterInfo, Adapters, Residency, State, Turn};
use crate::Action;
use crate::queues::Queues;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{Error, ErrorKind, Result, proto};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A bad id is neither fetched for every request nor refused for ever.
const FAILURE_MEMORY_S: u32 = 2;
/// Where the source has asked for a longer pause.
const LONGEST_FAILURE_MEMORY_S: u32 = 300;
const MAX_FAILED_MOVES: usize = 3;

impl Adapters {
    pub fn downloaded(
        &mut self,
        handle: AdapterHandle,
        outcome: Result<AdapterInfo>,
        now: Instant,
        outputs: &mut Vec<Action>,
    ) {
        self.release_parts(handle);
        if let Err(error) = self.take_in(handle, outcome) {
            self.fail(handle, error, now);
            outputs.push(self.discard(handle));
        }
    }

    fn take_in(&mut self, handle: AdapterHandle, outcome: Result<AdapterInfo>) -> Result<()> {
        let Some(adapter) = self.all.get(handle) else { return Ok(()) };
        let lost = |reason: String| {
            ErrorKind::Unavailable.error(format!("the shards lost it, and {reason}"))
        };
        let info = match (outcome, &adapter.digest) {
            (Err(error), Some(_)) => Err(Error {
                retry_after_s: error.retry_after_s,
                ..lost(format!("reading it again failed: {error}"))
            }),
            (Ok(info), Some(digest)) if info.digest != *digest => {
                Err(lost("its files have changed since it was read".into()))
            }
            (outcome, _) => outcome,
        }?;
        let is_superseded = adapter.digest.is_some() && self.pins.contains_key(&adapter.spec.id);
        let takes_pin = adapter.claims_pin() && !is_superseded;
        self.all.update(handle, |adapter| {
            adapter.suspicion.adapter_read();
            adapter.digest = Some(info.digest.clone());
            if let Some((known, found)) =
                adapter.spec.fingerprint.as_mut().zip(info.fingerprint.as_ref())
            {
                known.clone_from(found);
            }
            adapter.state = State::Held(Arc::new(info), Residency::Host);
        });
        self.can_ever_fit(handle)?;
        if takes_pin {
            self.pin(handle);
        }
        Ok(())
    }

    /// The next plan refuses the requests in its queue.
    pub fn fail(&mut self, handle: AdapterHandle, error: Error, now: Instant) {
        let pause = error.retry_after_s.unwrap_or(0);
        let pause = pause.clamp(FAILURE_MEMORY_S, LONGEST_FAILURE_MEMORY_S);
        let until = now + Duration::from_secs(pause.into());
        let error = Error { retry_after_s: Some(pause), ..error };
        self.all.update(handle, |adapter| {
            adapter.state = State::Failed { error: adapter.spec.annotate_error(error), until };
        });
        self.unpin(handle);
        self.release_parts(handle);
    }

    /// Has it downloaded again if anything needs it, once the moves so far are done.
    pub fn want_again(&mut self, handle: AdapterHandle, now: Instant) -> Action {
        self.all.update(handle, |adapter| {
            (adapter.state, adapter.is_restored) = (State::Wanted { since: now }, false);
        });
        self.discard(handle)
    }

    /// A move that fails is an eviction from every tier.
    pub fn moved(
        &mut self,
        done: proto::MoveRequest,
        error: Option<String>,
        queues: &Queues,
        now: Instant,
    ) -> Option<Action> {
        let handle = done.handle;
        // Without a place, it has failed or been lost since the move was ordered.
        self.all.update(handle, |adapter| {
            adapter.moves = adapter.moves.saturating_sub(1);
            adapter.place()
        })??;
        match error {
            None if done.to() == Tier::Device => {
                let first = queues.head(handle).map(|job| job.id);
                self.set_place(handle, Residency::Resident(Turn { began: now, first }));
                self.all.update(handle, |adapter| {
                    (adapter.suspicion, adapter.failed_moves) = Default::default();
                });
                None
            }
            None => None,
            Some(reason) if self.all[handle].failed_moves + 1 >= MAX_FAILED_MOVES => {
                self.fail(handle, ErrorKind::Unavailable.error(reason), now);
                Some(self.discard(handle))
            }
            Some(_) => {
                self.all.update(handle, |adapter| adapter.failed_moves += 1);
                Some(self.want_again(handle, now))
            }
        }
    }

    /// The shard carries out moves in order, so the bytes that one frees count as free at once.
    pub fn start_move(&mut self, handle: AdapterHandle, to: Tier) -> Action {
        let from = match self.all[handle].place() {
            None => Tier::Nowhere,
            Some(Residency::Disk) => Tier::Disk,
            Some(Residency::Host) => Tier::Host,
            Some(_) => Tier::Device,
        };
        match to {
            Tier::Device => self.set_place(handle, Residency::Loading),
            Tier::Host => self.set_place(handle, Residency::Host),
            Tier::Disk => self.set_place(handle, Residency::Disk),
            Tier::Nowhere => self.remove(handle),
        }
        self.order_move(handle, from, to)
    }

    /// What failed on one shard may have worked on the others.
    fn discard(&mut self, handle: AdapterHandle) -> Action {
        self.order_move(handle, Tier::Nowhere, Tier::Nowhere)
    }

    fn order_move(&mut self, handle: AdapterHandle, from: Tier, to: Tier) -> Action {
        self.all.update(handle, |adapter| adapter.moves += 1);
        Action::Move { order: proto::MoveRequest { handle, to: to.into() }, from }
    }

    pub fn set_place(&mut self, handle: AdapterHandle, to: Residency) {
        self.all.update(handle, |adapter| {
            if let State::Held(_, place) = &mut adapter.state {
                *place = to;
            }
        });
    }
}
