//! The scheduler's entry points: the events that the driver reports, and [`Scheduler::schedule`].

use crate::adapters::{AdapterManager, State};
use crate::batch::Batch;
use crate::quarantine::CrashCount;
use crate::queues::Queues;
use crate::request::Job;
use crate::speculation::{Drafter, Histories, Scope};
use crate::tiers::DiskBackoff;
use crate::{
    AdapterHandle, AdapterInfo, AdapterSpec, GrammarBitmask, PauseMode, PrefillProgress, RequestId,
    SchedulerConfig, SchedulerRequest, TokenOutput, downloads, residency,
};
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{Draft, ErrorKind, Requester, Result, TenantId, proto};
use std::sync::Arc;
use std::time::Instant;

/// What the driver must do for the scheduler.
pub enum Action {
    Download(proto::DownloadRequest),
    /// Moves an adapter to another tier.
    Move {
        request: proto::MoveRequest,
        from: Tier,
    },
    Step(proto::Step),
    /// Sends the bitmasks that the last step awaits.
    GrammarBitmasks(proto::GrammarBitmasks),
    /// Delivers a token or an error. A request ends with an error, or with a token that is its
    /// last.
    Output(RequestId, Result<TokenOutput>),
    /// Has a request's grammar consume these tokens and check the draft. The driver answers with
    /// [`Scheduler::set_grammar_bitmask`].
    AdvanceGrammar {
        id: RequestId,
        token_ids: Vec<u32>,
        draft: Draft,
    },
}

pub struct Scheduler {
    pub(crate) config: SchedulerConfig,
    pub(crate) adapters: AdapterManager,
    pub(crate) queues: Queues,
    pub(crate) batch: Batch,
    pub(crate) histories: Histories,
    /// The actions that have not been returned to the driver yet.
    pub(crate) actions: Vec<Action>,
    /// False from a crash of the shards until their restart.
    pub(crate) has_shards: bool,
    pub(crate) disk_backoff: Option<DiskBackoff>,
}

impl Scheduler {
    pub fn new(config: SchedulerConfig) -> Self {
        Self {
            adapters: AdapterManager::new(config.clone()),
            batch: Batch::new(config.clone()),
            config,
            queues: Queues::default(),
            histories: Histories::default(),
            actions: Vec::new(),
            has_shards: true,
            disk_backoff: None,
        }
    }

    /// Takes a lease, which keeps an adapter in some tier until [`Self::release_adapter`]. The
    /// adapter is downloaded if no tier has it. The members of a merge must already be leased.
    pub fn acquire_adapter(
        &mut self,
        spec: AdapterSpec,
        requester: Requester,
        now: Instant,
    ) -> Result<AdapterHandle> {
        self.check_download(&spec, requester.share.tenant, now)?;
        Ok(self.adapters.acquire(spec, requester, now))
    }

    /// Hides a leased adapter from every status but the admin's, until it has been read.
    pub fn mark_as_probe(&mut self, handle: AdapterHandle) {
        self.adapters.table.update(handle, |adapter| adapter.is_probe = true);
    }

    /// Releases a lease, and returns the number of leases left.
    pub fn release_adapter(&mut self, handle: AdapterHandle) -> usize {
        self.adapters.release(handle)
    }

    /// Returns the newest version of a spec that some tier has.
    pub fn cached_version(&self, spec: &AdapterSpec) -> Option<u64> {
        self.adapters.cached_version(spec)
    }

    /// Makes a spec's cached adapter unreachable. It leaves every tier once nothing uses it.
    pub fn invalidate(&mut self, spec: &AdapterSpec) {
        self.adapters.invalidate(spec);
    }

    /// Returns the result of a leased adapter's download, or `None` while that is pending.
    pub fn download_result(&self, handle: AdapterHandle) -> Option<Result<Arc<AdapterInfo>>> {
        self.adapters.download_result(handle)
    }

    /// Queues a request. Its adapter must be leased and downloaded.
    pub fn add_request(&mut self, id: RequestId, request: SchedulerRequest, now: Instant) {
        let drafter = self.new_drafter(&request);
        self.queues.push(Job {
            id,
            num_prompt_tokens: request.token_ids.len(),
            request,
            prefill: PrefillProgress::default(),
            arrived_at: now,
            since: now,
            has_run: false,
            num_tokens_at_admission: 0,
            crash_count: CrashCount::default(),
            drafter,
            draft: Draft::default(),
        });
    }

    /// Returns how far a request has got through its prompt, or zeros once it has left.
    pub fn prefill_progress(&mut self, id: RequestId) -> PrefillProgress {
        let job = self.batch.job(id).or_else(|| self.queues.job(id));
        job.map(|job| job.prefill).unwrap_or_default()
    }

    /// Aborts a request, unless it has already ended.
    pub fn abort_request(&mut self, id: RequestId) {
        self.queues.remove(id);
        self.batch.cancel(id, &mut self.queues);
    }

    /// Pauses a tenant's requests or, without a mode, resumes them.
    pub fn pause(&mut self, by: TenantId, mode: Option<PauseMode>, now: Instant) {
        self.queues.pauses.set(by, mode);
        self.queues.apply_pauses(now);
    }

    pub fn is_paused(&self, tenant: TenantId) -> bool {
        self.queues.pauses.applies_to(tenant)
    }

    /// Returns whether requests that this pause covers may still get tokens.
    pub fn is_pausing(&self, by: TenantId) -> bool {
        let mut jobs = self.batch.jobs().chain(self.queues.jobs());
        self.queues.pauses.is_paused_by(by)
            && jobs.any(|job| by.is_operator() || job.request.share.tenant == by)
    }

    pub fn on_download_finished(
        &mut self,
        handle: AdapterHandle,
        outcome: Result<AdapterInfo>,
        now: Instant,
    ) {
        let is_disk_full = outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::DiskFull);
        if is_disk_full && self.shrink_disk(now) {
            self.actions.push(self.adapters.want_again(handle, now));
        } else {
            let outcome = outcome.and_then(|info| self.admit_tokenizer(handle, info));
            self.adapters.on_download_finished(handle, outcome, now, &mut self.actions);
        }
    }

    pub fn on_move_finished(&mut self, result: proto::MoveResult, now: Instant) {
        let Some(request) = result.request else { return };
        let is_failed_spill = request.to() == Tier::Disk && result.error.is_some();
        self.actions.extend(self.adapters.on_move_finished(
            request,
            result.error,
            &self.queues,
            now,
        ));
        if is_failed_spill {
            self.shrink_disk(now);
        }
    }

    /// Takes in the result of the oldest step in flight. It returns the outputs at once, so that
    /// grammars can advance before the next call of [`Self::schedule`].
    pub fn update_from_output(&mut self, result: proto::StepResult, now: Instant) -> Vec<Action> {
        self.batch.update_from_output(result, &mut self.queues, now, &mut self.actions);
        std::mem::take(&mut self.actions)
    }

    /// Gives a request the token bitmask that it waits for, and its checked draft.
    pub fn set_grammar_bitmask(&mut self, id: RequestId, bitmask: Vec<u8>, draft: Draft) {
        if let Some(job) = self.batch.job(id).or_else(|| self.queues.job(id)) {
            job.request.grammar_bitmask = GrammarBitmask::Ready(bitmask);
            job.draft = draft;
        }
    }

    /// Decides what happens next. Call this after events. It needs no timer: whenever an adapter
    /// waits, a step, a load or a bitmask is in progress, and the end of that is an event.
    pub fn schedule(&mut self, now: Instant) -> Vec<Action> {
        self.batch.suspend(&mut self.queues, |_| false, now);
        self.refuse_failed();
        self.schedule_residency(now);
        self.evict_from_tiers(now);
        if self.has_shards {
            let Self { config, adapters, queues, batch, actions, .. } = self;
            downloads::schedule(config, adapters, queues, batch, now, actions);
            actions.extend(batch.take_due_bitmasks(now).map(Action::GrammarBitmasks));
            while let Some(step) = batch.schedule(adapters, queues, now) {
                actions.push(Action::Step(step));
            }
        }
        self.refuse_failed();
        std::mem::take(&mut self.actions)
    }

    /// Loads waiting adapters. A drain may preempt requests, whose adapter can then be evicted at
    /// once, so this repeats until none does.
    fn schedule_residency(&mut self, now: Instant) {
        let Self { config, adapters, queues, batch, actions, .. } = self;
        loop {
            let drains = residency::schedule(config, adapters, queues, batch, now, actions);
            if !batch.suspend(queues, |job| drains.preempts(job), now) {
                return;
            }
        }
    }

    /// Returns a drafter for a request, unless speculation is off or could not save it a step.
    fn new_drafter(&mut self, request: &SchedulerRequest) -> Option<Drafter> {
        if self.config.speculation.num_speculative_tokens == 0 || request.num_remaining_tokens <= 1
        {
            return None;
        }
        let history = self.histories.get(Scope {
            tenant: request.share.tenant,
            salt: request.cache_salt.clone(),
            digest: request.adapter.and_then(|handle| self.adapters.table[handle].digest.clone()),
        });
        let is_sampled = request.sampling_params.temperature > 0.0;
        Some(Drafter::new(history, request.predicted_token_ids.clone(), is_sampled))
    }

    /// Fails the queued requests of each adapter that has failed.
    fn refuse_failed(&mut self) {
        let failure = |handle| match &self.adapters.table[handle].state {
            State::Failed { error, .. } => Some((handle, error.clone())),
            _ => None,
        };
        for (handle, error) in self.queues.adapters().filter_map(failure).collect::<Vec<_>>() {
            let spec = &self.adapters.table[handle].spec;
            self.queues.refuse(handle, spec, &error, &mut self.actions);
        }
    }
}
