//! Holds the running requests, and schedules each step for them.
//!
//! A step has a budget of `--max-batch-prefill-tokens`, which [`step_time`] lowers on a slow model.
//! [`tenants`] divides it among tenants, [`sharing`] divides a tenant's part among its adapters,
//! and [`drafts`] get what is left.
//!
//! # Bidirectional spans
//!
//! The tokens of an encoder's text or of a Gemma 3 image attend to each other, so no step splits
//! such a span. A request accumulates its shares of several steps until they cover the span, and a
//! step may exceed its budget by one span.
//!
//! # Steps in flight
//!
//! If the shard asks for two steps in flight, the next step is sent before the last is answered. A
//! step names only requests and token counts, so a request can continue from a token that the
//! router has not seen. If the request then turns out to have ended, it keeps its blocks and its
//! adapter until its last step is answered, and the extra token is dropped. Only one step is in
//! flight before a preemption, since that needs every token. A grammar's [`bitmasks`] follow their
//! step.

mod admission;
mod bitmasks;
mod drafts;
mod preemption;
mod request_state;
mod sharing;
mod step_time;
mod tenants;

pub use step_time::StepTimeConfig;

use crate::adapters::AdapterManager;
use crate::kv_cache::KvCacheManager;
use crate::queues::Queues;
use crate::request::{GrammarBitmask, Job};
use crate::{Action, RequestId, SchedulerConfig};
use lorabay_types::TenantId;
use lorabay_types::proto::{Step, StepResult};
use request_state::RequestState;
use sharing::Turn;
use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::time::Instant;
use step_time::{StepSize, StepTimer};

pub(super) struct Batch {
    config: SchedulerConfig,
    pub kv_cache: KvCacheManager,
    /// The running requests, oldest first. A step lists its requests in this order too.
    running: Vec<RequestState>,
    /// Preempted requests keep their adapters resident, and are admitted before any new request of
    /// their queue.
    preempted: VecDeque<Job>,
    /// The requests that the next step tells the shard to forget.
    finished_request_ids: Vec<RequestId>,
    /// The steps in flight, oldest first.
    in_flight: VecDeque<SentStep>,
    step_timer: StepTimer,
    /// The token budget of the step that is being scheduled.
    step_budget: usize,
    steps_sent: u64,
    /// For each tenant, the round-robin order of the adapters that want more tokens than they are
    /// guaranteed.
    turns: HashMap<TenantId, Vec<Turn>>,
    /// The number of the step for which each tenant last had a request admitted.
    last_admitted: HashMap<TenantId, u64>,
    /// Whether a new request will preempt others, as soon as no step is in flight.
    awaits_preemption: bool,
}

struct SentStep {
    chunks: Vec<SentChunk>,
    size: StepSize,
    sent_at: Instant,
    /// The requests whose bitmasks are still to be sent.
    awaiting_bitmasks: Vec<RequestId>,
}

/// A request's part of a step in flight.
struct SentChunk {
    id: RequestId,
    num_tokens: usize,
}

/// What admission needs from outside the batch.
struct AdmissionContext<'a> {
    adapters: &'a AdapterManager,
    queues: &'a mut Queues,
    now: Instant,
}

/// A request that was in the batch when the shards crashed.
pub(super) struct Interrupted {
    pub job: Job,
    pub was_in_flight: bool,
    pub has_ended: bool,
}

impl Batch {
    pub fn new(config: SchedulerConfig) -> Self {
        Self {
            kv_cache: KvCacheManager::new(config.kv_cache.clone()),
            step_timer: StepTimer::new(config.step_time),
            step_budget: 0,
            config,
            running: Vec::new(),
            preempted: VecDeque::new(),
            finished_request_ids: Vec::new(),
            in_flight: VecDeque::new(),
            steps_sent: 0,
            turns: HashMap::new(),
            last_admitted: HashMap::new(),
            awaits_preemption: false,
        }
    }

    pub fn cancel(&mut self, id: RequestId, queues: &mut Queues) {
        if let Some(index) = self.preempted.iter().position(|job| job.id == id) {
            queues.on_request_ended(self.preempted[index].queue_key());
            self.preempted.remove(index);
        } else if let Some(req) = self.running.iter_mut().find(|req| req.job.id == id) {
            req.has_ended = true;
            self.release_ended(queues);
        }
    }

    /// Preempts the requests that a pause holds or a drain ends, and returns them to `queues`.
    /// Their full blocks stay in the prefix cache. Returns whether any request has left the batch.
    pub fn suspend(
        &mut self,
        queues: &mut Queues,
        is_drained: impl Fn(&Job) -> bool,
        now: Instant,
    ) -> bool {
        let must_leave = |job: &Job| queues.pauses.holds(job) || is_drained(job);
        for req in &mut self.running {
            req.is_suspended = must_leave(&req.job);
        }
        while let Some(index) =
            self.running.iter().rposition(|req| req.is_suspended && !req.is_in_flight())
        {
            self.preempt(index);
        }
        let (leaving, staying): (VecDeque<_>, _) =
            take(&mut self.preempted).into_iter().partition(must_leave);
        self.preempted = staying;
        let has_any_left = !leaving.is_empty();
        // The oldest goes back last, and so is first in its queue.
        for job in leaving.into_iter().rev() {
            queues.on_request_ended(job.queue_key());
            queues.put_back(Job { since: now, ..job });
        }
        has_any_left
    }

    pub fn job(&mut self, id: RequestId) -> Option<&mut Job> {
        let running = self.running.iter_mut().map(|req| &mut req.job);
        running.chain(&mut self.preempted).find(|job| job.id == id)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.running.iter().map(|req| &req.job).chain(&self.preempted)
    }

    pub fn num_running(&self) -> usize {
        self.running.len()
    }

    pub fn num_preempted(&self) -> usize {
        self.preempted.len()
    }

    /// Empties the batch and the prefix cache, and returns the requests, oldest first.
    pub fn interrupt(&mut self) -> Vec<Interrupted> {
        let Self { running, preempted, .. } =
            std::mem::replace(self, Self::new(self.config.clone()));
        let running = running.into_iter().map(|mut req| {
            if req.num_draft_tokens > 0 {
                req.job.stop_drafting();
            }
            Interrupted {
                was_in_flight: req.is_in_flight(),
                has_ended: req.has_ended,
                job: req.job,
            }
        });
        let waiting = |job| Interrupted { job, was_in_flight: false, has_ended: false };
        running.chain(preempted.into_iter().map(waiting)).collect()
    }

    /// Schedules the next step, if one may be sent now. A quarantined request runs alone.
    pub fn schedule(
        &mut self,
        adapters: &AdapterManager,
        queues: &mut Queues,
        now: Instant,
    ) -> Option<Step> {
        let has_drafts = self.running.iter().any(|req| req.num_draft_tokens > 0);
        let is_serial = has_drafts || self.prefers_drafts() || self.has_serial_grammar();
        let steps_in_flight = if is_serial { 1 } else { self.config.steps_in_flight };
        if self.in_flight.len() >= steps_in_flight {
            return None;
        }
        let mut context = AdmissionContext { adapters, queues, now };
        let has_quarantined = self.running.iter().any(RequestState::is_quarantined);
        let quarantined_queue = self
            .candidates(&context, None)
            .find(|job| !has_quarantined && job.crash_count.is_quarantined())
            .filter(|_| !adapters.is_reading_quarantined())
            .map(Job::queue_key);
        // A request in flight cannot be preempted, as the router does not have all its tokens.
        let may_preempt = || self.awaits_preemption || self.lacks_kv_blocks();
        if !self.in_flight.is_empty()
            && (has_quarantined || quarantined_queue.is_some() || may_preempt())
        {
            return None;
        }
        self.awaits_preemption = false;
        let has_quarantined = has_quarantined
            || quarantined_queue.is_some_and(|queue_key| self.admit(queue_key, &mut context));
        self.allocate_for_running(|req| req.is_quarantined() == has_quarantined);
        self.step_budget = self.timed_budget();
        if !has_quarantined {
            // Nothing is admitted into the room that a quarantined request waits for.
            self.share_among_tenants(&mut context, quarantined_queue.is_none());
            self.shorten_for_admitted();
            if steps_in_flight == 1 {
                self.schedule_drafts();
            }
        } else if let Some(req) = self.running.iter_mut().find(|req| req.is_quarantined()) {
            req.num_scheduled_tokens = req.token_demand().min(self.step_budget);
        }
        self.round_to_spans();
        self.send(now)
    }

    /// Rounds each request's share to whole bidirectional spans. A request whose share ends within
    /// a span saves it for a later step, so that a long span neither starves nor gets more than its
    /// share.
    fn round_to_spans(&mut self) {
        let mut overflow_budget = self.config.max_bidirectional_span;
        let mut scheduled =
            Vec::from_iter(self.running.iter_mut().filter(|req| req.num_scheduled_tokens > 0));
        for req in &mut scheduled {
            req.round_to_spans(&mut overflow_budget);
        }
        if scheduled.iter().all(|req| req.num_scheduled_tokens == 0)
            && let Some(oldest) = scheduled.first_mut()
        {
            oldest.schedule_saved_span();
        }
    }

    /// Builds the step from the scheduled tokens, unless it would be empty.
    fn send(&mut self, now: Instant) -> Option<Step> {
        let mut step = Step::default();
        let mut chunks = Vec::new();
        let mut size = StepSize::default();
        self.steps_sent += 1;
        for req in self.running.iter_mut().filter(|req| req.num_scheduled_tokens > 0) {
            chunks.push(SentChunk { id: req.job.id, num_tokens: req.num_scheduled_tokens });
            size.add(req);
            req.send(&mut step, self.steps_sent, &mut self.kv_cache);
        }
        step.finished_request_ids = take(&mut self.finished_request_ids);
        if step.scheduled_requests.is_empty() && step.finished_request_ids.is_empty() {
            return None;
        }
        let awaiting = step.scheduled_requests.iter().filter(|chunk| chunk.awaits_bitmask);
        let awaiting_bitmasks = awaiting.map(|chunk| chunk.id).collect();
        self.in_flight.push_back(SentStep { chunks, size, sent_at: now, awaiting_bitmasks });
        Some(step)
    }

    /// Takes in the result of the oldest step in flight.
    pub fn update_from_output(
        &mut self,
        result: StepResult,
        queues: &mut Queues,
        now: Instant,
        actions: &mut Vec<Action>,
    ) {
        let Some(SentStep { chunks, size, sent_at, .. }) = self.in_flight.pop_front() else {
            return;
        };
        self.step_timer.record(size, sent_at, now);
        let speculation = self.config.speculation;
        let batch_size = self.running.len();
        let mut running = self.running.iter_mut();
        let mut results = result.outputs.into_iter();
        for SentChunk { id, num_tokens } in chunks {
            let req = running
                .find(|req| req.job.id == id)
                .expect("a request in flight stays in the batch");
            let num_known_tokens = req.job.request.token_ids.len();
            let result = results.next().unwrap_or_default();
            let token_outputs = req.update_from_output(num_tokens, result, &mut self.kv_cache);
            actions.extend(token_outputs.into_iter().map(|output| Action::Output(id, output)));
            if !req.has_ended && req.job.request.token_ids.len() > num_known_tokens {
                let Job { request, draft, .. } = req.propose(speculation, batch_size);
                if request.grammar_bitmask == GrammarBitmask::Pending {
                    let token_ids = request.token_ids[num_known_tokens..].to_vec();
                    actions.push(Action::AdvanceGrammar { id, token_ids, draft: take(draft) });
                }
            }
        }
        self.release_ended(queues);
        while let Some(index) = self.running.iter().rposition(RequestState::must_recompute) {
            self.preempt(index);
        }
    }

    fn release_ended(&mut self, queues: &mut Queues) {
        for req in self.running.extract_if(.., |req| req.has_ended && !req.is_in_flight()) {
            if req.last_step > 0 {
                self.finished_request_ids.push(req.job.id);
            }
            self.kv_cache.release(req.block_table);
            queues.on_request_ended(req.job.queue_key());
        }
    }
}
