//! Advances virtual time, and finishes the restarts, bitmasks, downloads, moves and steps that are
//! due.

use super::{Download, PendingBitmask, Simulation, Source, StepCost};
use crate::AdapterInfo;
use crate::tests::shard::{Held, Shard};
use lorabay_types::proto::move_request::Tier;
use lorabay_types::proto::{MoveResult, Step, StepResult};
use lorabay_types::{ErrorKind, Result};
use std::sync::Arc;

impl Simulation {
    /// Advances one tick. Only an event leads to a schedule, so that a request which waits for no
    /// event is caught.
    pub fn advance(&mut self) {
        self.tick += 1;
        let tick = self.tick;
        let now = self.now();
        if self.restart.take_if(|end| *end <= tick).is_some() {
            self.shard = Shard::new(&self.config);
            self.has_events = true;
            self.scheduler.on_shards_restarted(self.config.clone());
        }
        let ready = self.pending_bitmasks.extract_if(.., |pending| pending.ready_at <= tick);
        for PendingBitmask { client, draft, .. } in Vec::from_iter(ready) {
            self.send_bitmask(client, draft);
        }
        let finished = self.downloads.extract_if(.., |download| download.ends_at <= tick);
        for done in Vec::from_iter(finished) {
            if self.sources[done.adapter].crashes_shard {
                return self.crash();
            }
            let outcome = self.download(&done);
            self.scheduler.on_download_finished(done.handle, outcome, now);
            self.has_events = true;
        }
        // Moves run before the step, so that an eviction which is sent too early is caught.
        if let Some(request) = self.moves.pop_front() {
            let is_drop = request.to() == Tier::Nowhere;
            let has_injected_fault = self.failing_moves > 0 && !is_drop;
            self.failing_moves -= usize::from(has_injected_fault);
            let bytes = self.shard.adapters.get(&request.handle).map_or(0, |held| held.bytes);
            let fails =
                has_injected_fault || (request.to() == Tier::Disk && !self.disk_holds(bytes));
            let error =
                (!self.shard.move_adapter(request, fails) && !is_drop).then(|| "lost".into());
            self.scheduler.on_move_finished(MoveResult { request: Some(request), error }, now);
            self.has_events = true;
        }
        if let Some(step) = self.steps.pop_front_if(|_| tick.is_multiple_of(self.step_ticks)) {
            let Some(result) = self.run_step(step) else { return self.crash() };
            let actions = self.scheduler.update_from_output(result, self.now());
            self.execute(actions);
            self.has_events = true;
        }
        if self.has_events {
            self.schedule();
        }
    }

    /// Has the shard execute a step, and lets its time pass.
    fn run_step(&mut self, step: Step) -> Option<StepResult> {
        let Shard { computed_tokens, attended_tokens, .. } = self.shard;
        let result = self.shard.step(step, &self.clients)?;
        let StepCost { fixed, per_token, per_attended_token } = self.step_cost;
        let time = fixed
            + per_token * (self.shard.computed_tokens - computed_tokens) as u32
            + per_attended_token * (self.shard.attended_tokens - attended_tokens) as u32;
        self.start += time;
        self.step_times.push(time);
        Some(result)
    }

    fn download(&mut self, download: &Download) -> Result<AdapterInfo> {
        let Source { bytes, version, is_broken, tokenizer, .. } = self.sources[download.adapter];
        if is_broken {
            return Err(ErrorKind::AdapterNotFound.error("broken"));
        }
        if download.members.is_empty() && !self.disk_holds(bytes) {
            return Err(ErrorKind::DiskFull.error("full"));
        }
        let mut digest = format!("{}.{version}@{}", download.adapter, download.upload);
        for member in &download.members {
            let lost = || ErrorKind::Unavailable.error("a member is lost");
            digest += &self.shard.adapters.get(member).ok_or_else(lost)?.digest;
        }
        let digest: Arc<str> = digest.into();
        let held = Held { digest: digest.clone(), bytes, tier: Tier::Host };
        assert!(self.shard.adapters.insert(download.handle, held).is_none());
        Ok(AdapterInfo {
            digest,
            fingerprint: None,
            source: String::new(),
            bytes,
            memory_fraction: 0.0,
            rank: 1,
            allocations: Vec::from_iter(tokenizer),
            metadata: Arc::new(()),
        })
    }

    fn disk_holds(&self, bytes: u64) -> bool {
        self.shard.bytes_in(Tier::Disk) + bytes <= self.disk_size
    }
}
