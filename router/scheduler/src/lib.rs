//! The scheduler decides what the shards do next: which requests run in each step, which KV blocks
//! they get, and which adapters are downloaded, loaded and evicted.
//!
//! It has no I/O and no clock: events go in, [`Action`]s come out.

mod adapters;
mod batch;
mod blocks;
mod downloads;
mod overload;
mod pause;
mod quarantine;
mod queues;
mod recovery;
mod request;
mod residency;
mod shares;
mod speculation;
mod status;
#[cfg(test)]
mod tests;
mod tiers;

pub use adapters::{AdapterHandle, AdapterInfo, AdapterSpec, DownloadQueue};
pub use blocks::KvCacheConfig;
pub use overload::QueueLimits;
pub use pause::PauseMode;
pub use request::{Admission, GrammarBitmask, QueueKey, SchedulerRequest, TokenOutput};
pub use shares::TenantShare;
pub use status::{AdapterState, AdapterStatus, BaseStatus, SchedulerStats, TierStatus, WaitReason};
pub use tiers::MAX_ADAPTERS_PER_TIER;

use crate::speculation::{Drafter, Histories, Scope};
use adapters::Adapters;
use batch::Batch;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{Draft, ErrorKind, Result, SpeculativeConfig, TenantId, proto};
use queues::Queues;
use request::Job;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub type RequestId = u64;

#[derive(Clone, Debug)]
pub struct SchedulerConfig {
    pub pool_bytes: u64,
    pub host_bytes: u64,
    pub disk_bytes: u64,
    pub max_active_adapters: usize,
    pub cycle_time: Duration,
    pub kv_cache: KvCacheConfig,
    /// Prompt chunks and decodes share these.
    pub max_num_batched_tokens: usize,
    /// A step may exceed those by this many, to finish a request's unit.
    pub max_bidirectional_span: usize,
    /// How many steps may be unanswered at once.
    pub steps_in_flight: usize,
    pub queue_limits: QueueLimits,
    pub speculation: SpeculativeConfig,
}

pub enum Action {
    Download(proto::DownloadRequest),
    Move {
        order: proto::MoveRequest,
        from: Tier,
    },
    Step(proto::Step),
    /// A request ends with an error, or with a token that is its last.
    Output(RequestId, Result<TokenOutput>),
    /// A grammar is to take in these tokens, check the draft, and answer with [`Scheduler::set_grammar_bitmask`].
    AdvanceGrammar(RequestId, Vec<u32>, Draft),
}

pub struct Scheduler {
    limits: SchedulerConfig,
    adapters: Adapters,
    queues: Queues,
    batch: Batch,
    histories: Histories,
    outputs: Vec<Action>,
    has_shards: bool,
    /// After the disk was full: the disk cache's limit, and until when it holds.
    shrunk_disk: Option<(u64, Instant)>,
}

impl Scheduler {
    pub fn new(limits: SchedulerConfig) -> Self {
        let (adapters, batch) = (Adapters::new(limits.clone()), Batch::new(limits.clone()));
        let (queues, histories, outputs) = Default::default();
        Self {
            limits,
            adapters,
            queues,
            batch,
            histories,
            outputs,
            has_shards: true,
            shrunk_disk: None,
        }
    }

    /// Keeps an adapter in some tier until [`Self::release_adapter`], and downloads it if none has it.
    /// The members of a merge must be acquired.
    pub fn acquire_adapter(&mut self, spec: AdapterSpec, now: Instant) -> Result<AdapterHandle> {
        self.check_download(&spec, now)?;
        Ok(self.adapters.acquire(spec, now))
    }

    /// Keeps an acquired adapter out of all but the admin's status, until it has been read.
    pub fn mark_as_probe(&mut self, handle: AdapterHandle) {
        self.adapters.all.update(handle, |adapter| adapter.is_probe = true);
    }

    /// Returns the number of leases left.
    pub fn release_adapter(&mut self, handle: AdapterHandle) -> usize {
        self.adapters.release(handle)
    }

    /// Of all versions of a spec, the newest that some tier has.
    pub fn cached_version(&self, spec: &AdapterSpec) -> Option<u64> {
        self.adapters.held_version(spec)
    }

    /// The adapter leaves every tier once nothing uses it.
    pub fn invalidate(&mut self, spec: &AdapterSpec) {
        self.adapters.forget(spec);
    }

    /// `None` while an acquired adapter is downloading.
    pub fn download_result(&self, handle: AdapterHandle) -> Option<Result<Arc<AdapterInfo>>> {
        self.adapters.outcome(handle)
    }

    /// The request's adapter must be acquired and downloaded.
    pub fn add_request(&mut self, id: RequestId, request: SchedulerRequest, now: Instant) {
        let drafter = (self.limits.speculation.num_speculative_tokens > 0
            && request.num_remaining_tokens > 1)
            .then(|| {
                let history = self.histories.get(Scope {
                    tenant: request.share.tenant,
                    salt: request.cache_salt.clone(),
                    digest: request.adapter.and_then(|own| self.adapters.all[own].digest.clone()),
                });
                Drafter::new(
                    history,
                    request.predicted_token_ids.clone(),
                    request.sampling_params.temperature > 0.0,
                )
            });
        self.queues.push(Job {
            id,
            prompt_length: request.token_ids.len(),
            request,
            since: now,
            has_run: false,
            suspicion: <_>::default(),
            drafter,
            draft: Draft::default(),
        });
    }

    /// Does nothing if the request has ended.
    pub fn abort_request(&mut self, id: RequestId) {
        self.queues.remove(id);
        self.batch.cancel(id, &mut self.queues);
    }

    /// Without a mode, it resumes.
    pub fn pause(&mut self, by: TenantId, mode: Option<PauseMode>, now: Instant) {
        self.queues.pauses.set(by, mode);
        self.queues.follow_pauses(now);
    }

    pub fn is_paused(&self, tenant: TenantId) -> bool {
        self.queues.pauses.cover(tenant)
    }

    /// Whether requests that this pause covers may still get tokens.
    pub fn is_pausing(&self, by: TenantId) -> bool {
        let mut jobs = self.batch.jobs().chain(self.queues.jobs());
        self.queues.pauses.has(by)
            && jobs.any(|job| by.is_operator() || job.request.share.tenant == by)
    }

    pub fn on_download_finished(
        &mut self,
        handle: AdapterHandle,
        outcome: Result<AdapterInfo>,
        now: Instant,
    ) {
        let found_no_room = outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::DiskFull);
        if found_no_room && self.shrink_disk(now) {
            self.outputs.push(self.adapters.want_again(handle, now));
        } else {
            self.adapters.downloaded(handle, outcome, now, &mut self.outputs);
        }
    }

    pub fn on_move_finished(&mut self, moved: proto::MoveResult, now: Instant) {
        let Some(done) = moved.request else { return };
        let is_failed_spill = done.to() == Tier::Disk && moved.error.is_some();
        self.outputs.extend(self.adapters.moved(done, moved.error, &self.queues, now));
        if is_failed_spill {
            self.shrink_disk(now);
        }
    }

    /// Returns the replies at once, so that grammars can follow them before the next plan.
    pub fn update_from_output(&mut self, result: proto::StepResult) -> Vec<Action> {
        self.batch.stepped(result, &mut self.queues, &mut self.outputs);
        std::mem::take(&mut self.outputs)
    }

    /// Gives a request the mask that it awaits.
    pub fn set_grammar_bitmask(&mut self, id: RequestId, mask: Vec<u8>, draft: Draft) {
        if let Some(job) = self.batch.job(id).or_else(|| self.queues.job(id)) {
            (job.request.grammar_bitmask, job.draft) = (GrammarBitmask::Ready(mask), draft);
        }
    }

    /// Call this after events. It needs no timer: whenever an adapter waits, a step, a load or a mask
    /// is under way, and its end is an event.
    pub fn schedule(&mut self, now: Instant) -> Vec<Action> {
        self.batch.suspend(&mut self.queues);
        self.refuse_failed();
        let Self { limits, adapters, queues, batch, outputs, .. } = self;
        residency::plan(limits, adapters, queues, batch, now, outputs);
        self.plan_tiers(now);
        if self.has_shards {
            let Self { limits, adapters, queues, batch, outputs, .. } = self;
            downloads::plan(limits, adapters, queues, batch, now, outputs);
            outputs
                .extend(std::iter::from_fn(|| batch.plan(adapters, queues, now)).map(Action::Step));
        }
        self.refuse_failed();
        std::mem::take(&mut self.outputs)
    }

    fn refuse_failed(&mut self) {
        let failure = |handle| match &self.adapters.all[handle].state {
            adapters::State::Failed { error, .. } => Some((handle, error.clone())),
            _ => None,
        };
        for (handle, error) in self.queues.adapters().filter_map(failure).collect::<Vec<_>>() {
            let spec = &self.adapters.all[handle].spec;
            self.queues.refuse(handle, spec, &error, &mut self.outputs);
        }
    }
}
