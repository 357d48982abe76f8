//! Recovers from a crash of the shards: replays what was in progress, and finds what caused it.
//!
//! Most crashes are nobody's fault, so after the first, everything is simply replayed. A request or
//! an adapter that was in progress at two crashes is quarantined, and runs apart from the others
//! for a while. If the shards crash again then, it fails.
//!
//! Only its own success ends a quarantine. If another's failure did, several culprits could shield
//! each other for ever while bystanders were blamed. Even so, an innocent request or adapter may
//! fail if the crashes have several causes at once.

use crate::adapters::{Adapter, Residency, State};
use crate::batch::{Batch, Interrupted};
use crate::quarantine::CRASHES_BEFORE_QUARANTINE;
use crate::{Action, Scheduler, SchedulerConfig};
use lorabay_types::ErrorKind;
use std::time::Instant;

impl Scheduler {
    /// Handles a crash, in which the shards have lost all their state. Running requests go back to
    /// the heads of their queues, and the adapters that they need are downloaded again. Nothing is
    /// scheduled until [`Self::on_shards_restarted`].
    pub fn on_shards_lost(&mut self, now: Instant) {
        self.has_shards = false;
        self.actions.retain(|action| matches!(action, Action::Output(..)));
        let mut interrupted = self.batch.interrupt();
        self.blame(&mut interrupted, now);

        for Interrupted { mut job, was_in_flight, has_ended } in interrupted.into_iter().rev() {
            self.queues.on_request_ended(job.queue_key());
            job.crash_count.crashes += u32::from(was_in_flight);
            if !has_ended {
                self.queues.put_back(job);
            }
        }
        for handle in Vec::from_iter(self.adapters.table.handles()) {
            self.adapters.table.update(handle, |adapter| mark_lost(adapter, now));
        }
    }

    /// Resumes scheduling with a new config, since the new shards may have found less free memory.
    pub fn on_shards_restarted(&mut self, config: SchedulerConfig) {
        self.adapters.config = config.clone();
        self.batch = Batch::new(config.clone());
        self.config = config;
        self.has_shards = true;
    }

    /// Fails the quarantined request or adapter in progress that has seen the most crashes.
    fn blame(&mut self, interrupted: &mut [Interrupted], now: Instant) {
        let request = lone_quarantined_request(interrupted);
        let min_crashes = match &request {
            Some(request) => request.job.crash_count.crashes,
            None => CRASHES_BEFORE_QUARANTINE,
        };
        // One quarantined adapter may be read while another enters the pool. Reading is the more
        // likely cause, and so wins a tie.
        let adapter = self
            .adapters
            .in_progress()
            .filter(|(_, adapter)| adapter.crash_count.crashes >= min_crashes)
            .max_by_key(|(_, adapter)| {
                let is_being_read = adapter.residency().is_none();
                (adapter.crash_count.crashes, is_being_read)
            });
        if let Some((handle, _)) = adapter {
            let error =
                ErrorKind::Unavailable.error("the shards died three times while loading it");
            self.adapters.fail(handle, error, now);
        } else if let Some(request) = request
            && !request.has_ended
        {
            request.has_ended = true;
            let error = ErrorKind::Internal.error(
                "the shards died several times while running this request, last of all alone",
            );
            self.actions.push(Action::Output(request.job.id, Err(error)));
        }
    }
}

/// Returns the request that was in flight, if it is quarantined and ran alone. No other request can
/// be blamed for a crash.
fn lone_quarantined_request(interrupted: &mut [Interrupted]) -> Option<&mut Interrupted> {
    let mut in_flight = interrupted.iter_mut().filter(|request| request.was_in_flight);
    let request = in_flight.next()?;
    let ran_alone = in_flight.next().is_none();
    (ran_alone && request.job.crash_count.is_quarantined()).then_some(request)
}

/// Marks an adapter as lost. The next schedule drops it, unless it is in use or to be restored.
fn mark_lost(adapter: &mut Adapter, now: Instant) {
    if matches!(adapter.state, State::Downloading | State::Held(_, Residency::Loading)) {
        adapter.crash_count.crashes += 1;
        adapter.crash_count.was_loading = adapter.residency().is_some();
    }
    if let Some(residency) = adapter.residency() {
        adapter.is_restored = adapter.spec.is_named() && residency != Residency::Disk;
    }
    adapter.is_restored &= !adapter.crash_count.is_quarantined();
    adapter.pending_moves = 0;
    if matches!(adapter.state, State::Downloading | State::Held(..)) {
        adapter.state = State::Wanted { since: now };
    }
}
