//! The admitted requests, and the next step for them.

mod admission;
mod drafts;
mod preemption;
mod request_state;
mod sharing;
mod tenants;

use crate::adapters::Adapters;
use crate::blocks::Blocks;
use crate::queues::Queues;
use crate::request::{GrammarBitmask, Job};
use crate::{Action, AdapterHandle, RequestId, SchedulerConfig};
use lorabay_types::TenantId;
use lorabay_types::proto::{Step, StepResult};
use request_state::RequestState;
use sharing::Turn;
use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::time::Instant;

pub(super) struct Batch {
    limits: SchedulerConfig,
    pub blocks: Blocks,
    /// Oldest first. A step's work is in this order too.
    rows: Vec<RequestState>,
    /// They keep their adapters resident, and are admitted before anything new of theirs.
    preempted: VecDeque<Job>,
    released: Vec<RequestId>,
    /// For each step in flight, oldest first, its rows and their token counts.
    steps: VecDeque<Vec<(RequestId, usize)>>,
    steps_sent: u64,
    /// For each tenant, the adapters that want more of a step than they are sure to get, in the
    /// order of their turns.
    turns: HashMap<TenantId, VecDeque<Turn>>,
    /// The number of the step for which each tenant last got a row.
    last_admitted: HashMap<TenantId, u64>,
    /// A request has a right to preempt others, as soon as no step is in flight.
    awaits_preemption: bool,
}

/// Where requests are admitted from.
struct Entrance<'a> {
    adapters: &'a Adapters,
    queues: &'a mut Queues,
    now: Instant,
}

/// What a batch held when its shards were lost.
pub(super) struct Interrupted {
    pub job: Job,
    pub was_in_flight: bool,
    pub has_ended: bool,
}

impl Batch {
    pub fn new(limits: SchedulerConfig) -> Self {
        Self {
            blocks: Blocks::new(limits.kv_cache.clone()),
            limits,
            rows: Vec::new(),
            preempted: VecDeque::new(),
            released: Vec::new(),
            steps: VecDeque::new(),
            steps_sent: 0,
            turns: HashMap::new(),
            last_admitted: HashMap::new(),
            awaits_preemption: false,
        }
    }

    pub fn cancel(&mut self, id: RequestId, queues: &mut Queues) {
        if let Some(index) = self.preempted.iter().position(|job| job.id == id) {
            queues.ended(self.preempted[index].owner());
            self.preempted.remove(index);
        } else if let Some(row) = self.rows.iter_mut().find(|row| row.job.id == id) {
            row.has_ended = true;
            self.release_ended(queues);
        }
    }

    /// Hands back the requests that a pause holds. Their full blocks stay in the prefix cache.
    pub fn suspend(&mut self, queues: &mut Queues) {
        self.rows.iter_mut().for_each(|row| row.is_paused = queues.pauses.hold(&row.job));
        while let Some(index) =
            self.rows.iter().rposition(|row| row.is_paused && !row.is_in_flight())
        {
            self.preempt(index);
        }
        while let Some(index) = self.preempted.iter().position(|job| queues.pauses.hold(job))
            && let Some(job) = self.preempted.remove(index)
        {
            queues.ended(job.owner());
            queues.put_back(job);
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
    pub fn steps_left(&self) -> HashMap<AdapterHandle, usize> {
        let mut steps = HashMap::new();
        for Job { request, .. } in self.jobs() {
            let Some(handle) = request.adapter else { continue };
            let most = steps.entry(handle).or_default();
            *most = request.num_remaining_tokens.max(*most);
        }
        steps
    }

    /// Empties the batch and the prefix cache. The oldest request comes first.
    pub fn interrupt(&mut self) -> Vec<Interrupted> {
        let Self { rows, preempted, .. } = std::mem::replace(self, Self::new(self.limits.clone()));
        let rows = rows.into_iter().map(|mut row| {
            if row.drafted > 0 {
                row.job.stop_drafting();
            }
            Interrupted {
                was_in_flight: row.is_in_flight(),
                has_ended: row.has_ended,
                job: row.job,
            }
        });
        let waiting = |job| Interrupted { job, was_in_flight: false, has_ended: false };
        rows.chain(preempted.into_iter().map(waiting)).collect()
    }

    /// A request on trial has the shard to itself.
    pub fn plan(&mut self, adapters: &Adapters, queues: &mut Queues, now: Instant) -> Option<Step> {
        // A grammar's next mask needs the last token, so its row would miss every other step.
        let waits = |row: &RequestState| {
            row.job.request.grammar_bitmask != GrammarBitmask::Unconstrained || row.drafted > 0
        };
        let is_serial = self.rows.iter().any(waits) || self.prefers_drafts();
        let steps_in_flight = if is_serial { 1 } else { self.limits.steps_in_flight };
        if self.steps.len() >= steps_in_flight {
            return None;
        }
        let mut entrance = Entrance { adapters, queues, now };
        let has_trial = self.rows.iter().any(RequestState::is_on_trial);
        let suspect = (self.candidates(&entrance, None))
            .find(|job| !has_trial && job.suspicion.is_suspect())
            .filter(|_| !adapters.is_trying_one())
            .map(Job::owner);
        // A row in flight cannot be preempted, as the router does not have all its tokens.
        let may_preempt = || self.awaits_preemption || self.is_short();
        if !self.steps.is_empty() && (has_trial || suspect.is_some() || may_preempt()) {
            return None;
        }
        self.awaits_preemption = false;
        let has_trial = has_trial || suspect.is_some_and(|owner| self.admit(owner, &mut entrance));
        self.grow(|row| row.is_on_trial() == has_trial);
        if !has_trial {
            // Nothing takes the room that a suspect waits for.
            self.share_step(&mut entrance, suspect.is_none());
            if steps_in_flight == 1 {
                self.plan_drafts();
            }
        } else if let Some(row) = self.rows.iter_mut().find(|row| row.is_on_trial()) {
            row.planned = row.due().min(self.limits.max_num_batched_tokens);
        }
        self.settle_units();
        self.send()
    }

    /// Shares are planned token by token. A row whose share ends within a unit saves it for a later
    /// step, so that a long unit neither starves nor gets more than its due.
    fn settle_units(&mut self) {
        let mut spare = self.limits.max_bidirectional_span;
        let mut planned = Vec::from_iter(self.rows.iter_mut().filter(|row| row.planned > 0));
        planned.iter_mut().for_each(|row| row.settle(&mut spare));
        if planned.iter().all(|row| row.planned == 0)
            && let Some(oldest) = planned.first_mut()
        {
            oldest.take_unit();
        }
    }

    fn send(&mut self) -> Option<Step> {
        let (mut step, mut counts) = (Step::default(), Vec::new());
        self.steps_sent += 1;
        for row in self.rows.iter_mut().filter(|row| row.planned > 0) {
            counts.push((row.job.id, row.planned));
            row.send(&mut step, self.steps_sent, &mut self.blocks);
        }
        step.finished_request_ids = take(&mut self.released);
        if step.scheduled_requests.is_empty() && step.finished_request_ids.is_empty() {
            return None;
        }
        self.steps.push_back(counts);
        Some(step)
    }

    pub fn stepped(&mut self, result: StepResult, queues: &mut Queues, outputs: &mut Vec<Action>) {
        let (speculation, size) = (self.limits.speculation, self.rows.len());
        let (mut rows, mut results) = (self.rows.iter_mut(), result.outputs.into_iter());
        for (id, count) in self.steps.pop_front().unwrap_or_default() {
            let row = rows.find(|row| row.job.id == id).expect("a row in flight keeps its place");
            let known = row.job.request.token_ids.len();
            let replies = row.answered(count, results.next().unwrap_or_default(), &mut self.blocks);
            outputs.extend(replies.into_iter().map(|reply| Action::Output(id, reply)));
            if !row.has_ended && row.job.request.token_ids.len() > known {
                let Job { request, draft, .. } = row.propose(speculation, size);
                if request.grammar_bitmask == GrammarBitmask::Pending {
                    outputs.push(Action::AdvanceGrammar(
                        id,
                        request.token_ids[known..].into(),
                        take(draft),
                    ));
                }
            }
        }
        self.release_ended(queues);
        while let Some(index) = self.rows.iter().rposition(RequestState::must_start_again) {
            self.preempt(index);
        }
    }

    fn release_ended(&mut self, queues: &mut Queues) {
        for row in self.rows.extract_if(.., |row| row.has_ended && !row.is_in_flight()) {
            self.released.extend((row.last_step > 0).then_some(row.job.id));
            self.blocks.release(row.table);
            queues.ended(row.job.owner());
        }
    }
}
