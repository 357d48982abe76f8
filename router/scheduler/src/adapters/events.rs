//! Applies downloads, moves and their failures to an adapter's state.
//!
//! Moves between tiers travel on their own ordered gRPC stream, and not inside steps. So a load
//! waits for a step, or delays one, only while the pool is being compacted. The order lets the
//! scheduler count evicted bytes as free at once. A move that fails is an eviction.

use super::{AdapterHandle, AdapterInfo, AdapterManager, Residency, State, Turn};
use crate::Action;
use crate::quarantine::CrashCount;
use crate::queues::Queues;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{Error, ErrorKind, Result, proto};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A failure is remembered this long, so that a bad id is neither fetched for every request nor
/// refused for ever.
const FAILURE_TTL_S: u32 = 2;
/// A source may ask for a longer wait, up to this.
const MAX_FAILURE_TTL_S: u32 = 300;
const MAX_FAILED_MOVES: usize = 3;

impl AdapterManager {
    pub fn on_download_finished(
        &mut self,
        handle: AdapterHandle,
        outcome: Result<AdapterInfo>,
        now: Instant,
        actions: &mut Vec<Action>,
    ) {
        self.release_members(handle);
        if let Err(error) = self.accept_download(handle, outcome) {
            self.fail(handle, error, now);
            actions.push(self.discard(handle));
        }
    }

    /// Records a download. An adapter that is read again must have its old digest.
    fn accept_download(
        &mut self,
        handle: AdapterHandle,
        outcome: Result<AdapterInfo>,
    ) -> Result<()> {
        let Some(adapter) = self.table.get(handle) else { return Ok(()) };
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
        self.table.update(handle, |adapter| {
            adapter.crash_count.on_download();
            adapter.digest = Some(info.digest.clone());
            if let Some((expected, actual)) =
                adapter.spec.fingerprint.as_mut().zip(info.fingerprint.as_ref())
            {
                expected.clone_from(actual);
            }
            adapter.state = State::Held(Arc::new(info), Residency::Host);
        });
        self.check_fits_pool(handle)?;
        if takes_pin {
            self.pin(handle);
        }
        Ok(())
    }

    /// Marks an adapter as failed. The next schedule fails the requests in its queue.
    pub fn fail(&mut self, handle: AdapterHandle, error: Error, now: Instant) {
        let retry_after_s = error.retry_after_s.unwrap_or(0);
        let retry_after_s = retry_after_s.clamp(FAILURE_TTL_S, MAX_FAILURE_TTL_S);
        let until = now + Duration::from_secs(retry_after_s.into());
        let error = Error { retry_after_s: Some(retry_after_s), ..error };
        self.table.update(handle, |adapter| {
            adapter.state = State::Failed { error: adapter.spec.annotate_error(error), until };
        });
        self.unpin(handle);
        self.release_members(handle);
    }

    /// Drops an adapter's copy. If anything needs it, it is downloaded again once its pending moves
    /// are done.
    pub fn want_again(&mut self, handle: AdapterHandle, now: Instant) -> Action {
        self.table.update(handle, |adapter| {
            adapter.state = State::Wanted { since: now };
            adapter.is_restored = false;
        });
        self.discard(handle)
    }

    /// Handles the end of a move. A move that fails is an eviction from every tier.
    pub fn on_move_finished(
        &mut self,
        request: proto::MoveRequest,
        error: Option<String>,
        queues: &Queues,
        now: Instant,
    ) -> Option<Action> {
        let handle = request.handle;
        let is_held = self.table.update(handle, |adapter| {
            adapter.pending_moves = adapter.pending_moves.saturating_sub(1);
            adapter.residency().is_some()
        })?;
        if !is_held {
            // It has failed or been lost since the move was sent.
            return None;
        }
        match error {
            None if request.to() == Tier::Device => {
                let loaded_for = self.table[handle].loaded_for;
                let first = queues.heads(handle).find(|job| Some(job.id) == loaded_for);
                let first = first.or_else(|| queues.head(handle)).map(|job| job.id);
                self.set_residency(handle, Residency::Resident(Turn { began: now, first }));
                self.table.update(handle, |adapter| {
                    adapter.crash_count = CrashCount::default();
                    adapter.failed_moves = 0;
                });
                None
            }
            None => None,
            Some(reason) if self.table[handle].failed_moves + 1 >= MAX_FAILED_MOVES => {
                self.fail(handle, ErrorKind::Unavailable.error(reason), now);
                Some(self.discard(handle))
            }
            Some(_) => {
                self.table.update(handle, |adapter| adapter.failed_moves += 1);
                Some(self.want_again(handle, now))
            }
        }
    }

    /// Starts a move. The shard carries out moves in order, so the bytes that one frees count as
    /// free at once.
    pub fn start_move(&mut self, handle: AdapterHandle, to: Tier) -> Action {
        let from = match self.table[handle].residency() {
            None => Tier::Nowhere,
            Some(Residency::Disk) => Tier::Disk,
            Some(Residency::Host) => Tier::Host,
            Some(_) => Tier::Device,
        };
        match to {
            Tier::Device => self.set_residency(handle, Residency::Loading),
            Tier::Host => self.set_residency(handle, Residency::Host),
            Tier::Disk => self.set_residency(handle, Residency::Disk),
            Tier::Nowhere => self.remove(handle),
        }
        self.move_action(handle, from, to)
    }

    /// Has all shards drop an adapter, since what failed on one may have worked on the others.
    fn discard(&mut self, handle: AdapterHandle) -> Action {
        self.move_action(handle, Tier::Nowhere, Tier::Nowhere)
    }

    fn move_action(&mut self, handle: AdapterHandle, from: Tier, to: Tier) -> Action {
        self.table.update(handle, |adapter| adapter.pending_moves += 1);
        Action::Move { request: proto::MoveRequest { handle, to: to.into() }, from }
    }

    pub fn set_residency(&mut self, handle: AdapterHandle, to: Residency) {
        self.table.update(handle, |adapter| {
            if let State::Held(_, residency) = &mut adapter.state {
                *residency = to;
            }
        });
    }
}
