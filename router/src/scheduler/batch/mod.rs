//! The admitted requests, and the next step for them.

mod row;

use super::adapters::Adapters;
use super::blocks::Blocks;
use super::queues::{Owner, Queues};
use super::request::{Admission, Job, Mask};
use super::{Handle, Limits, Output, RequestId};
use crate::proto::{Step, StepResult};
use row::Row;
use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::time::Instant;

pub(super) struct Batch {
    limits: Limits,
    pub blocks: Blocks,
    /// Oldest first. A step's work is in this order too.
    rows: Vec<Row>,
    /// They keep their adapters resident, and are admitted before anything new.
    preempted: VecDeque<Job>,
    released: Vec<RequestId>,
    /// For each step in flight, oldest first, its rows and their token counts.
    steps: VecDeque<Vec<(RequestId, usize)>>,
}

/// What a batch held when its shards were lost.
pub(super) struct Interrupted {
    pub job: Job,
    pub was_in_flight: bool,
    pub has_ended: bool,
}

impl Batch {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            blocks: Blocks::new(limits.block_size, limits.block_count),
            rows: Vec::new(),
            preempted: VecDeque::new(),
            released: Vec::new(),
            steps: VecDeque::new(),
        }
    }

    pub fn cancel(&mut self, id: RequestId, queues: &mut Queues) {
        if let Some(index) = self.preempted.iter().position(|job| job.id == id) {
            queues.ended(self.preempted[index].request.adapter);
            self.preempted.remove(index);
        } else if let Some(row) = self.rows.iter_mut().find(|row| row.job.id == id) {
            row.has_ended = true;
            self.release_ended(queues);
        }
    }

    pub fn job(&mut self, id: RequestId) -> Option<&mut Job> {
        let rows = self.rows.iter_mut().map(|row| &mut row.job);
        rows.chain(&mut self.preempted).find(|job| job.id == id)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.rows.iter().map(|row| &row.job).chain(&self.preempted)
    }

    /// The running requests and the preempted ones.
    pub fn counts(&self) -> (usize, usize) {
        (self.rows.len(), self.preempted.len())
    }

    /// For each adapter in use, the most tokens that one of its requests may still generate.
    /// That is never 0, as no step is sent beyond a request's last token.
    pub fn steps_left(&self) -> HashMap<Handle, usize> {
        let mut steps = HashMap::new();
        for Job { request, .. } in self.jobs() {
            let Some(handle) = request.adapter else { continue };
            let most = steps.entry(handle).or_default();
            *most = request.tokens_left.max(*most);
        }
        steps
    }

    /// Empties the batch and the prefix cache. The oldest request comes first.
    pub fn interrupt(&mut self) -> Vec<Interrupted> {
        let Self { rows, preempted, .. } = std::mem::replace(self, Self::new(self.limits));
        let rows = rows.into_iter().map(|row| Interrupted {
            was_in_flight: row.is_in_flight(),
            has_ended: row.has_ended,
            job: row.job,
        });
        let waiting = |job| Interrupted { job, was_in_flight: false, has_ended: false };
        rows.chain(preempted.into_iter().map(waiting)).collect()
    }

    /// Decodes come first, then unfinished prompts, then new requests. A request on trial has
    /// the shard to itself.
    pub fn plan(&mut self, adapters: &Adapters, queues: &mut Queues, now: Instant) -> Option<Step> {
        // A grammar's next mask needs the last token, so its row would miss every other step.
        let has_grammar = self.rows.iter().any(|row| row.job.request.mask != Mask::Free);
        if self.steps.len() >= if has_grammar { 1 } else { self.limits.steps_in_flight } {
            return None;
        }
        let has_trial = self.rows.iter().any(Row::is_on_trial);
        let is_trial_next = !has_trial
            && next(&self.preempted, adapters, queues)
                .is_some_and(|job| job.suspicion.is_suspect());
        // A row in flight cannot be preempted, as the router does not have all its tokens.
        let size = self.limits.block_size;
        let is_short =
            self.rows.iter().filter(|row| row.needs_block(size)).count() > self.blocks.available();
        if !self.steps.is_empty() && (has_trial || is_trial_next || is_short) {
            return None;
        }
        let has_trial = has_trial || (is_trial_next && self.admit(adapters, queues, true, now));
        let may_work = |row: &Row| row.is_on_trial() == has_trial;
        self.grow(may_work);

        // There are never more rows than a step has tokens.
        let due = |row: &Row| if may_work(row) { row.due() } else { 0 };
        let mut budget =
            self.limits.step_tokens - self.rows.iter().filter(|row| due(row) == 1).count();
        let (mut step, mut counts) = (Step::default(), Vec::new());
        for index in 0.. {
            let is_new = index == self.rows.len();
            if is_new && (has_trial || budget == 0 || !self.admit(adapters, queues, false, now)) {
                break;
            }
            let row = &mut self.rows[index];
            let count = if due(row) == 1 && !is_new { 1 } else { spend(&mut budget, due(row)) };
            if count > 0 {
                let (new, work) = row.send(count);
                step.started.extend(new);
                step.work.push(work);
                counts.push((row.job.id, count));
            }
        }
        step.released = take(&mut self.released);
        if step.work.is_empty() && step.released.is_empty() {
            return None;
        }
        self.steps.push_back(counts);
        Some(step)
    }

    pub fn stepped(&mut self, result: StepResult, queues: &mut Queues, outputs: &mut Vec<Output>) {
        let (mut rows, mut results) = (self.rows.iter_mut(), result.rows.into_iter());
        for (id, count) in self.steps.pop_front().unwrap_or_default() {
            let row = rows.find(|row| row.job.id == id).expect("a row in flight keeps its place");
            let reply = row.answered(count, results.next().unwrap_or_default(), &mut self.blocks);
            outputs.extend(reply.map(|reply| Output::Reply(id, reply)));
        }
        self.release_ended(queues);
    }

    /// Gives a block to each row that has filled its last. The youngest rows make way for that.
    fn grow(&mut self, may_work: impl Fn(&Row) -> bool) {
        let mut index = 0;
        while let Some(row) = self.rows.get_mut(index) {
            let is_full = may_work(row) && row.needs_block(self.limits.block_size);
            if !is_full || self.blocks.extend(&mut row.chain).is_some() {
                index += 1;
            } else if let Some(youngest) = self.rows.pop() {
                self.released.push(youngest.job.id);
                self.blocks.release(youngest.chain);
                self.preempted.push_front(youngest.job);
            }
        }
    }

    /// Whether a row was added.
    fn admit(
        &mut self,
        adapters: &Adapters,
        queues: &mut Queues,
        trial: bool,
        now: Instant,
    ) -> bool {
        let row = self.new_row(adapters, queues, trial, now);
        row.map(|row| self.rows.push(row)).is_some()
    }

    fn new_row(
        &mut self,
        adapters: &Adapters,
        queues: &mut Queues,
        trial: bool,
        now: Instant,
    ) -> Option<Row> {
        let Job { id, request, suspicion, .. } = next(&self.preempted, adapters, queues)?;
        let is_full = self.rows.len() >= self.limits.step_tokens;
        if is_full || request.mask == Mask::Awaited || suspicion.is_suspect() != trial {
            return None;
        }
        let (id, adapter) = (*id, request.adapter.map(|handle| &adapters.all[&handle]));
        let digest = adapter.and_then(|adapter| adapter.digest.clone());
        // The last token is always computed, for its logits, and a scored prompt is in full.
        let reusable = if request.scoring.prompt { 0 } else { request.tokens.len() - 1 };
        let (chain, cached) = self.blocks.allocate(digest, &request.tokens, reusable)?;
        let job = self.preempted.pop_front().or_else(|| queues.admit(id))?;
        let adapter_ready = adapter.and_then(|adapter| adapter.resident_since());
        Some(Row::new(job, chain, Admission { at: now, adapter_ready, cached }))
    }

    fn release_ended(&mut self, queues: &mut Queues) {
        for row in self.rows.extract_if(.., |row| row.has_ended && !row.is_in_flight()) {
            self.released.push(row.job.id);
            self.blocks.release(row.chain);
            queues.ended(row.job.request.adapter);
        }
    }
}

/// The request whose turn it is to be admitted.
fn next<'a>(
    preempted: &'a VecDeque<Job>,
    adapters: &Adapters,
    queues: &'a mut Queues,
) -> Option<&'a Job> {
    let can_run =
        |owner: Owner| owner.is_none_or(|handle| adapters.all[&handle].resident_since().is_some());
    preempted.front().or_else(|| queues.next(can_run))
}

fn spend(budget: &mut usize, wanted: usize) -> usize {
    let granted = wanted.min(*budget);
    *budget -= granted;
    granted
}
