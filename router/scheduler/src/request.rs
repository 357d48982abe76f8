//! The requests that the scheduler takes, and the outputs that it returns.

use crate::quarantine::CrashCount;
use crate::speculation::Drafter;
use crate::{AdapterHandle, TenantShare};
use lorabay_types::proto::{Image, LogprobsParams, PoolingParams, SamplingParams, Token};
use lorabay_types::{Draft, Priority, TenantId};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

pub type RequestId = u64;

/// One sequence to generate, or one input to pool.
#[derive(Clone, Default)]
pub struct SchedulerRequest {
    pub adapter: Option<AdapterHandle>,
    /// The position from which the adapter applies. Earlier tokens use the base model, as those
    /// before an aLoRA's invocation do.
    pub adapter_start: usize,
    pub share: TenantShare,
    pub priority: Priority,
    /// The prompt, to which the output is appended. On its own, the request must fit every cache
    /// group.
    pub token_ids: Vec<u32>,
    /// The most tokens that it may still generate. A new request has at least one.
    pub num_remaining_tokens: usize,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<Arc<str>>,
    pub eos_token_ids: Vec<u32>,
    pub sampling_params: SamplingParams,
    pub logprobs_params: LogprobsParams,
    pub grammar_bitmask: GrammarBitmask,
    /// The output that the caller predicts, from which tokens are drafted.
    pub predicted_token_ids: Arc<[u32]>,
    /// If set, the request returns pooled hidden states in place of its one token.
    pub pooling_params: Option<PoolingParams>,
    pub images: Vec<Image>,
    /// Spans of tokens that attend to each other, and so must be computed in one step.
    pub bidirectional_spans: Vec<Range<usize>>,
}

impl SchedulerRequest {
    pub fn queue_key(&self) -> QueueKey {
        QueueKey { adapter: self.adapter, tenant: self.share.tenant, priority: self.priority }
    }

    /// Returns how many tokens the prefix cache may supply. It supplies neither the last token nor
    /// any that is pooled.
    pub(super) fn max_cached_tokens(&self) -> usize {
        let last = self.token_ids.len() - 1;
        self.pooling_params.map_or(last, |pooling| last.min(pooling.start as usize))
    }

    /// Returns how many top logprobs each prompt token gets, or `None` if the prompt is not scored.
    pub(super) fn num_top_prompt_logprobs(&self) -> Option<u32> {
        let params = &self.logprobs_params;
        params.prompt_logprobs.then_some(params.num_top_logprobs)
    }

    /// Returns the last position up to `end` at which a chunk splits no bidirectional span.
    pub(super) fn chunk_end(&self, end: usize) -> usize {
        self.bidirectional_spans
            .iter()
            .find(|span| span.contains(&end))
            .map_or(end, |span| span.start)
    }
}

/// Identifies a queue. It includes the tenant, since tenants share the base model and the
/// operator's adapters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueKey {
    pub adapter: Option<AdapterHandle>,
    pub tenant: TenantId,
    pub priority: Priority,
}

/// The tokens that may come next.
#[derive(Clone, Default, PartialEq)]
pub enum GrammarBitmask {
    #[default]
    Unconstrained,
    /// The request follows a grammar, and is not scheduled until
    /// [`super::Scheduler::set_grammar_bitmask`].
    Pending,
    Ready(Vec<u8>),
}

/// A request with the scheduler's bookkeeping, whether it waits or runs. This is all that it takes
/// to resume the request after a preemption or a crash.
pub(super) struct Job {
    pub id: RequestId,
    pub request: SchedulerRequest,
    pub num_prompt_tokens: usize,
    pub prefill: PrefillProgress,
    pub arrived_at: Instant,
    /// When it began to wait. A drain or a pause makes it begin again.
    pub since: Instant,
    /// It has been admitted before, and so no longer times out in a queue.
    pub has_run: bool,
    /// Its length when it last left its queue.
    pub num_tokens_at_admission: usize,
    pub crash_count: CrashCount,
    pub drafter: Option<Drafter>,
    /// The draft for the tokens after the known ones.
    pub draft: Draft,
}

impl Job {
    pub fn queue_key(&self) -> QueueKey {
        self.request.queue_key()
    }

    /// Notes that a step computes these positions. Any that it skips came from the prefix cache.
    pub fn on_scheduled(&mut self, positions: Range<usize>) {
        let prefill = &mut self.prefill;
        prefill.num_cached_tokens +=
            positions.start.min(self.num_prompt_tokens).saturating_sub(prefill.num_tokens);
        prefill.num_tokens = positions.end.min(self.num_prompt_tokens).max(prefill.num_tokens);
    }

    /// Returns whether it has generated a token since it last left its queue.
    pub fn has_progressed(&self) -> bool {
        self.request.token_ids.len() > self.num_tokens_at_admission
    }

    /// Turns speculation off, after a fault that a wrong draft token may have caused.
    pub fn stop_drafting(&mut self) {
        self.drafter = None;
        self.draft = Draft::default();
    }
}

/// How far steps have taken a request through its prompt. A preemption does not undo this.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PrefillProgress {
    pub num_tokens: usize,
    /// The part of `num_tokens` that the prefix cache supplied.
    pub num_cached_tokens: usize,
}

#[derive(Debug)]
pub struct TokenOutput {
    pub token: Token,
    pub is_last: bool,
    /// Whether it is an accepted draft token, which took no step of its own.
    pub is_accepted_draft: bool,
    /// The number of draft tokens that were rejected, from this position on.
    pub num_rejected_draft_tokens: usize,
    /// The prompt's logprobs from its second token on. They come with the first token, if asked
    /// for.
    pub prompt_logprobs: Vec<Token>,
    /// The `RequestOutput::pooler_output` of a pooling request, whose `token` means nothing.
    pub pooler_output: Vec<u8>,
    pub admission: Admission,
}

#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub admitted_at: Instant,
    /// When the adapter reached the device.
    pub adapter_ready_at: Option<Instant>,
    /// The tokens that the prefix cache supplied.
    pub num_cached_tokens: usize,
}
