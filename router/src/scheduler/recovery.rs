//! After the shards are lost: what is done again, and what is blamed.
//!
//! Most deaths are nobody's fault, so after the first everything simply goes on. What was under way
//! at two is a suspect, and runs apart from the others for a while. If the shards die then, it fails.

use super::adapters::{Adapter, Adapters, Place, State};
use super::batch::{Batch, Interrupted};
use super::queues::Queues;
use super::request::Job;
use super::{Limits, Output, Scheduler};
use crate::error::Kind;
use std::time::Instant;

const DEATHS_OF_A_SUSPECT: u32 = 2;
/// Enough to pass the steps that were in flight. Each further death makes it eight times as long.
const FIRST_TRIAL_TOKENS: usize = 4;

#[derive(Clone, Copy, Default)]
pub(super) struct Suspicion {
    /// At which it was under way.
    deaths: u32,
    /// What a request must still generate alone.
    trial_tokens: usize,
}

impl Suspicion {
    pub fn is_on_trial(self) -> bool {
        self.trial_tokens > 0
    }

    pub fn is_suspect(self) -> bool {
        self.deaths >= DEATHS_OF_A_SUSPECT
    }

    pub fn token_made(&mut self) {
        self.trial_tokens = self.trial_tokens.saturating_sub(1);
    }

    fn witness_death(&mut self) {
        self.deaths = self.deaths.saturating_add(1);
        if let Some(further) = self.deaths.checked_sub(DEATHS_OF_A_SUSPECT) {
            self.trial_tokens = FIRST_TRIAL_TOKENS.saturating_mul(8_usize.saturating_pow(further));
        }
    }

    /// Another is to blame. A pending trial still takes place, since there may be two culprits.
    fn acquit(&mut self) {
        self.deaths = 0;
    }
}

impl Scheduler {
    /// The shards are gone with all that they held. Nothing is ordered until [`Self::restarted`].
    pub fn lost(&mut self, now: Instant) {
        self.has_shards = false;
        self.outputs.retain(|output| matches!(output, Output::Reply(..)));
        let mut interrupted = self.batch.interrupt();
        let is_solved = self.blame_adapter(now) || self.blame_request(&mut interrupted);

        for Interrupted { mut job, was_in_flight, has_ended } in interrupted.into_iter().rev() {
            self.queues.ended(job.request.adapter);
            if was_in_flight && !is_solved {
                job.suspicion.witness_death();
            }
            if !has_ended {
                self.queues.put_back(job);
            }
        }
        if is_solved {
            self.queues.jobs_mut().for_each(|job| job.suspicion.acquit());
        }
        for adapter in self.adapters.all.values_mut() {
            if is_solved {
                adapter.suspicion = Suspicion::default();
            } else if is_under_way(adapter) {
                adapter.suspicion.witness_death();
            }
            if let Some(place) = adapter.place() {
                adapter.is_restored = adapter.order.version != 0 && place != Place::Disk;
            }
            // The next plan drops the others that nothing uses.
            if matches!(adapter.state, State::Downloading | State::Held(..)) {
                adapter.state = State::Wanted { since: now };
            }
        }
    }

    /// New shards may have found less memory free than the first.
    pub fn restarted(&mut self, limits: Limits) {
        (self.limits, self.adapters.limits, self.batch) = (limits, limits, Batch::new(limits));
        self.has_shards = true;
    }

    fn blame_adapter(&mut self, now: Instant) -> bool {
        let all = self.adapters.all.iter();
        // One suspect may be read while another enters the pool. Reading is the likelier cause.
        let culprit = all
            .filter(|(_, adapter)| adapter.suspicion.is_suspect() && is_under_way(adapter))
            .min_by_key(|(_, adapter)| adapter.place().is_some());
        let Some((&handle, _)) = culprit else { return false };
        let error = Kind::Unavailable.error("the shards died three times while loading it");
        self.adapters.fail(handle, error, now);
        true
    }

    fn blame_request(&mut self, interrupted: &mut [Interrupted]) -> bool {
        let mut in_flight = interrupted.iter_mut().filter(|row| row.was_in_flight);
        let (Some(alone), None) = (in_flight.next(), in_flight.next()) else { return false };
        let Job { id, suspicion, .. } = alone.job;
        let is_guilty = suspicion.is_suspect() || suspicion.is_on_trial();
        if is_guilty && !std::mem::replace(&mut alone.has_ended, true) {
            let reason =
                "the shards died several times while running this request, last of all alone";
            self.outputs.push(Output::Reply(id, Err(Kind::Internal.error(reason))));
        }
        is_guilty
    }
}

/// A suspect adapter is read once nothing else could be to blame for a death: no other suspect,
/// and none of the adapters that requests on trial may be waiting for.
pub(super) fn may_try_adapter(adapters: &Adapters, queues: &Queues, batch: &Batch) -> bool {
    let is_rival = |adapter: &Adapter| adapter.suspicion.is_suspect() || adapter.digest.is_some();
    let is_due = |job: &Job| {
        let is_held = |handle| adapters.all[&handle].place().is_some();
        job.suspicion.is_on_trial() && job.request.adapter.is_none_or(is_held)
    };
    !adapters.all.values().any(|adapter| is_under_way(adapter) && is_rival(adapter))
        && !queues.jobs().chain(batch.jobs()).any(is_due)
}

fn is_under_way(adapter: &Adapter) -> bool {
    matches!(adapter.state, State::Downloading | State::Held(_, Place::Loading))
}
