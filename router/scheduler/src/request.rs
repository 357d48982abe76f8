//! What the scheduler is asked for, and what it answers.

use crate::quarantine::CrashCount;
use crate::speculation::Drafter;
use crate::{AdapterHandle, RequestId, TenantShare};
use lorabay_types::proto::{Image, LogprobsParams, PoolingParams, SamplingParams, Token};
use lorabay_types::{Draft, TenantId};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone, Default)]
pub struct SchedulerRequest {
    pub adapter: Option<AdapterHandle>,
    /// Earlier tokens are the base model's, as those before an aLoRA's invocation are.
    pub adapter_start: usize,
    pub share: TenantShare,
    /// The prompt, and then the output too. Alone it must fit every cache group.
    pub token_ids: Vec<u32>,
    /// At least one.
    pub num_remaining_tokens: usize,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<Arc<str>>,
    pub eos_token_ids: Vec<u32>,
    pub sampling_params: SamplingParams,
    pub logprobs_params: LogprobsParams,
    pub grammar_bitmask: GrammarBitmask,
    /// What the caller expects the output to be like.
    pub predicted_token_ids: Arc<[u32]>,
    /// In place of its one token.
    pub pooling_params: Option<PoolingParams>,
    pub images: Vec<Image>,
    /// Runs of tokens that see each other, and so are computed in one step.
    pub bidirectional_spans: Vec<Range<usize>>,
}

impl SchedulerRequest {
    pub fn queue_key(&self) -> QueueKey {
        QueueKey { adapter: self.adapter, tenant: self.share.tenant }
    }

    /// How many tokens the prefix cache may supply: none whose logits or hidden states are needed.
    pub(super) fn reusable(&self) -> usize {
        let last = if self.logprobs_params.prompt_logprobs { 0 } else { self.token_ids.len() - 1 };
        self.pooling_params.map_or(last, |pooling| last.min(pooling.start as usize))
    }

    /// The last position up to `end` at which a chunk may end.
    pub(super) fn cut(&self, end: usize) -> usize {
        self.bidirectional_spans
            .iter()
            .find(|unit| unit.contains(&end))
            .map_or(end, |unit| unit.start)
    }
}

/// Whose queue a request joins. Tenants share the base model and the operator's adapters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueKey {
    pub adapter: Option<AdapterHandle>,
    pub tenant: TenantId,
}

/// The tokens that may come next.
#[derive(Clone, Default, PartialEq)]
pub enum GrammarBitmask {
    #[default]
    Unconstrained,
    /// The request follows a grammar, and sits out steps until [`super::Scheduler::set_grammar_bitmask`].
    Pending,
    Ready(Vec<u8>),
}

/// A request and its past. This is all that it takes to run it again from where it was.
pub(super) struct Job {
    pub id: RequestId,
    pub request: SchedulerRequest,
    pub prompt_length: usize,
    pub since: Instant,
    /// It has been admitted before, and so no longer times out in a queue.
    pub has_run: bool,
    pub suspicion: CrashCount,
    pub drafter: Option<Drafter>,
    /// For the tokens after the known ones.
    pub draft: Draft,
}

impl Job {
    pub fn owner(&self) -> QueueKey {
        self.request.queue_key()
    }

    /// After a fault that a wrong guess may have caused.
    pub fn stop_drafting(&mut self) {
        (self.drafter, self.draft) = Default::default();
    }
}

#[derive(Debug)]
pub struct TokenOutput {
    pub token: Token,
    pub is_last: bool,
    /// A draft had it right, so that it took no step of its own.
    pub is_accepted_draft: bool,
    /// The wrong guesses, from its place on.
    pub num_rejected_draft_tokens: usize,
    /// With the first token, if asked for: the scores of the prompt from its second token on.
    pub prompt_logprobs: Vec<Token>,
    /// As `RequestOutput::pooler_output`. The token then means nothing.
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
