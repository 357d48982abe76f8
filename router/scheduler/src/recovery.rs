//! After the shards are lost: what is done again, and what is blamed.
//!
//! Most deaths are nobody's fault, so after the first everything simply goes on. What was under way
//! at two is a suspect, and runs apart from the others for a while. If the shards die then, it fails.
//!
//! Only its own success clears a suspect. If another's conviction did, several culprits could
//! shield each other for ever while bystanders were blamed.

use crate::adapters::{Adapter, Residency, State};
use crate::batch::Interrupted;
use crate::quarantine::DEATHS_OF_A_SUSPECT;
use crate::{Action, Batch, Scheduler, SchedulerConfig};
use lorabay_types::ErrorKind;
use std::time::Instant;

impl Scheduler {
    /// The shards are gone with all that they held. Nothing is ordered until [`Self::on_shards_restarted`].
    pub fn on_shards_lost(&mut self, now: Instant) {
        self.has_shards = false;
        self.outputs.retain(|output| matches!(output, Action::Output(..)));
        let mut interrupted = self.batch.interrupt();
        self.blame(&mut interrupted, now);

        for Interrupted { mut job, was_in_flight, has_ended } in interrupted.into_iter().rev() {
            self.queues.ended(job.owner());
            job.suspicion.deaths += u32::from(was_in_flight);
            if !has_ended {
                self.queues.put_back(job);
            }
        }
        for handle in Vec::from_iter(self.adapters.all.handles()) {
            self.adapters.all.update(handle, |adapter| lose(adapter, now));
        }
    }

    /// New shards may have found less memory free than the first.
    pub fn on_shards_restarted(&mut self, limits: SchedulerConfig) {
        (self.adapters.limits, self.batch) = (limits.clone(), Batch::new(limits.clone()));
        (self.limits, self.has_shards) = (limits, true);
    }

    /// Fails the suspect under way that has seen the most deaths.
    fn blame(&mut self, interrupted: &mut [Interrupted], now: Instant) {
        let mut in_flight = interrupted.iter_mut().filter(|row| row.was_in_flight);
        let request = in_flight.next().filter(|row| row.job.suspicion.is_suspect());
        let request = request.filter(|_| in_flight.next().is_none());
        let to_beat = request.as_ref().map_or(DEATHS_OF_A_SUSPECT, |row| row.job.suspicion.deaths);
        // One suspect may be read while another enters the pool. Reading is the likelier cause.
        let adapter = self
            .adapters
            .under_way()
            .filter(|(_, adapter)| adapter.suspicion.deaths >= to_beat)
            .max_by_key(|(_, adapter)| (adapter.suspicion.deaths, adapter.place().is_none()));
        if let Some((handle, _)) = adapter {
            let error =
                ErrorKind::Unavailable.error("the shards died three times while loading it");
            self.adapters.fail(handle, error, now);
        } else if let Some(row) = request
            && !std::mem::replace(&mut row.has_ended, true)
        {
            let reason =
                "the shards died several times while running this request, last of all alone";
            self.outputs.push(Action::Output(row.job.id, Err(ErrorKind::Internal.error(reason))));
        }
    }
}

/// The next plan drops it unless it is in use or to be restored.
fn lose(adapter: &mut Adapter, now: Instant) {
    if matches!(adapter.state, State::Downloading | State::Held(_, Residency::Loading)) {
        adapter.suspicion.deaths += 1;
        adapter.suspicion.was_loading = adapter.place().is_some();
    }
    if let Some(place) = adapter.place() {
        adapter.is_restored = adapter.spec.is_named() && place != Residency::Disk;
    }
    adapter.is_restored &= !adapter.suspicion.is_suspect();
    adapter.moves = 0;
    if matches!(adapter.state, State::Downloading | State::Held(..)) {
        adapter.state = State::Wanted { since: now };
    }
}
