//! Admits waiting requests into the batch.
//!
//! Two kinds of requests tend to arrive together with a long shared prefix: aLoRAs, which use the
//! base model before their invocation, and scored prompts, which are an evaluation's choices after
//! one context. To compute that prefix once, such a request waits while a running one computes the
//! next block that they share.

use super::request_state::RequestState;
use super::{AdmissionContext, Batch};
use crate::request::{Admission, GrammarBitmask, Job, QueueKey};
use lorabay_types::TenantId;
use std::time::Duration;

/// A request does not wait for the prefix of one that arrived this much later, so a stream of
/// requests cannot starve it.
const ARRIVED_TOGETHER: Duration = Duration::from_secs(1);

impl Batch {
    /// Returns the next request of each queue that has one which could run. A queue may appear
    /// twice.
    pub(super) fn candidates<'a>(
        &'a self,
        context: &'a AdmissionContext,
        tenant: Option<TenantId>,
    ) -> impl Iterator<Item = &'a Job> {
        let queue_keys = self.preempted.iter().map(Job::queue_key);
        let is_selected =
            move |queue_key: &QueueKey| tenant.is_none_or(|tenant| queue_key.tenant == tenant);
        queue_keys
            .chain(context.queues.queue_keys())
            .filter(is_selected)
            .filter_map(|queue_key| self.candidate(queue_key, context))
    }

    /// Returns a queue's next request if it could run now. A preempted request comes first.
    pub(super) fn candidate<'a>(
        &'a self,
        queue_key: QueueKey,
        context: &'a AdmissionContext,
    ) -> Option<&'a Job> {
        let admits_new = |handle| context.adapters.table[handle].resident_since().is_some();
        let job = match self.preempted.iter().find(|job| job.queue_key() == queue_key) {
            Some(preempted) => preempted,
            None => context
                .queues
                .first(queue_key)
                .filter(|_| queue_key.adapter.is_none_or(admits_new))?,
        };
        let is_ready =
            job.request.grammar_bitmask != GrammarBitmask::Pending && !self.awaits_prefix(job);
        is_ready.then_some(job)
    }

    /// Returns whether a request should wait for a running one to compute a block that they share.
    fn awaits_prefix(&self, job: &Job) -> bool {
        let expects_sharing =
            job.request.adapter_start > 0 || job.request.logprobs_params.prompt_logprobs;
        let computes_shared_block = |req: &RequestState| {
            (expects_sharing || req.job.request.adapter_start > 0)
                && !req.has_ended
                && req.job.since <= job.since + ARRIVED_TOGETHER
                && self.kv_cache.will_share_next_block(
                    &req.block_table,
                    &req.job.request,
                    &job.request,
                )
        };
        (expects_sharing || job.request.adapter.is_none())
            && self.running.iter().any(computes_shared_block)
    }

    /// Appends a queue's next request to the running ones. Returns false if it cannot be admitted.
    pub(super) fn admit(&mut self, queue_key: QueueKey, context: &mut AdmissionContext) -> bool {
        let Some(req) = self.allocate_next(queue_key, context) else { return false };
        self.running.push(req);
        true
    }

    fn allocate_next(
        &mut self,
        queue_key: QueueKey,
        context: &mut AdmissionContext,
    ) -> Option<RequestState> {
        let job = self.candidate(queue_key, context)?;
        let id = job.id;
        let num_tokens = job.request.token_ids.len();
        let weight = job.request.share.weight;
        let adapter = queue_key.adapter.map(|handle| &context.adapters.table[handle]);
        let digest = adapter.and_then(|adapter| adapter.digest.clone());
        let cache_config = &self.config.kv_cache;
        let max_length = cache_config
            .longrope_threshold
            .filter(|_| !cache_config.is_long(num_tokens))
            .unwrap_or(usize::MAX);
        let prefix_hit = self.kv_cache.find_prefix_hit(job, digest);
        if !self.make_room(queue_key, weight, &prefix_hit, num_tokens) {
            return None;
        }
        let block_table = self.kv_cache.allocate(prefix_hit, num_tokens)?;
        let job = match self.preempted.iter().position(|job| job.id == id) {
            Some(index) => self.preempted.remove(index),
            None => context.queues.admit(id),
        };
        self.last_admitted.insert(queue_key.tenant, self.steps_sent + 1);
        let admission = Admission {
            admitted_at: context.now,
            adapter_ready_at: adapter.and_then(|adapter| adapter.resident_since()),
            num_cached_tokens: block_table.num_published_tokens(),
        };
        Some(RequestState::new(job?, block_table, admission, max_length))
    }
}
