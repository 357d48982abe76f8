//! The state of one running request: which of its tokens have been sent to the shard, and which
//! the shard has computed.

use crate::kv_cache::{BlockTable, KvCacheManager};
use crate::request::{Admission, GrammarBitmask, Job, QueueKey, TokenOutput};
use lorabay_types::proto::{NewRequest, RequestOutput, ScheduledRequest, Step, Token};
use lorabay_types::{Error, ErrorKind, Result, SpeculativeConfig};
use std::mem::take;

pub struct RequestState {
    pub job: Job,
    pub block_table: BlockTable,
    /// An ended request stays until its steps are answered, and so keeps its blocks and its
    /// adapter.
    pub has_ended: bool,
    /// A request that is paused or drained leaves the batch once its steps are answered.
    pub is_suspended: bool,
    /// Its bitmask was late for the step in flight, so that step yields nothing for it.
    pub is_sample_discarded: bool,
    /// Its tokens in the step that is being scheduled.
    pub num_scheduled_tokens: usize,
    /// The draft tokens that go with them, until that step is answered.
    pub num_draft_tokens: usize,
    /// Its shares of earlier steps, which it could not use as they ended within a bidirectional
    /// span.
    num_saved_tokens: usize,
    /// The number of the last step that it was in, or 0 if the shard has not heard of it.
    pub last_step: u64,
    admission: Admission,
    num_computed_tokens: usize,
    /// The computed tokens plus those in flight. This may include a sampled token that only the
    /// shard has seen.
    num_sent_tokens: usize,
    /// Beyond this length it must be recomputed. This is the LongRoPE threshold, or 0 after a
    /// step with draft tokens has failed.
    max_length: usize,
    /// The prompt logprobs so far, from the prefix cache and then from the shard.
    prompt_logprobs: Vec<Token>,
}

impl RequestState {
    pub fn new(
        job: Job,
        mut block_table: BlockTable,
        admission: Admission,
        max_length: usize,
    ) -> Self {
        let prompt_logprobs = block_table.take_cached_logprobs();
        Self {
            job,
            block_table,
            max_length,
            has_ended: false,
            is_suspended: false,
            is_sample_discarded: false,
            num_scheduled_tokens: 0,
            num_draft_tokens: 0,
            num_saved_tokens: 0,
            last_step: 0,
            admission,
            num_computed_tokens: admission.num_cached_tokens,
            num_sent_tokens: admission.num_cached_tokens,
            prompt_logprobs,
        }
    }

    pub fn queue_key(&self) -> QueueKey {
        self.job.queue_key()
    }

    pub fn is_in_flight(&self) -> bool {
        self.num_sent_tokens > self.num_computed_tokens
    }

    pub fn is_quarantined(&self) -> bool {
        self.job.crash_count.is_quarantined()
    }

    /// Returns whether its client has had a token, or gets one from a step in flight, and so waits
    /// for the next.
    pub fn is_streaming(&self) -> bool {
        let Job { request, num_prompt_tokens, .. } = &self.job;
        let has_output = request.token_ids.len() > *num_prompt_tokens;
        !self.has_ended && (has_output || self.num_sent_tokens >= *num_prompt_tokens)
    }

    /// Returns the position at which its next chunk starts.
    pub fn next_position(&self) -> usize {
        self.num_sent_tokens
    }

    pub fn must_recompute(&self) -> bool {
        self.job.request.token_ids.len() > self.max_length
    }

    /// Returns how many tokens of the next step's budget it could use, beyond those it has saved.
    pub fn token_demand(&self) -> usize {
        let num_ready_tokens = self.num_ready_tokens();
        num_ready_tokens - self.num_saved_tokens.min(num_ready_tokens.saturating_sub(1))
    }

    /// Returns how many tokens it could compute in the next step. They all use the same weights, so
    /// a chunk ends at an aLoRA's invocation.
    fn num_ready_tokens(&self) -> usize {
        let mut end =
            self.num_tokens_to_allocate().min(self.block_table.max_chunk_end(self.num_sent_tokens));
        if self.job.request.adapter_start > self.num_sent_tokens {
            end = end.min(self.job.request.adapter_start);
        }
        self.round_down_to_spans(end - self.num_sent_tokens)
    }

    fn round_down_to_spans(&self, tokens: usize) -> usize {
        let end = self.job.request.chunk_end(self.num_sent_tokens + tokens);
        end.saturating_sub(self.num_sent_tokens)
    }

    /// Turns its share of the step and its savings into whole spans to compute. What exceeds the
    /// share comes out of `overflow_budget`.
    pub fn round_to_spans(&mut self, overflow_budget: &mut usize) {
        let affordable =
            (self.num_scheduled_tokens + self.num_saved_tokens).min(self.num_ready_tokens());
        let num_tokens =
            self.round_down_to_spans(affordable.min(self.num_scheduled_tokens + *overflow_budget));
        *overflow_budget -= num_tokens.saturating_sub(self.num_scheduled_tokens);
        self.num_scheduled_tokens = num_tokens;
        self.num_saved_tokens = affordable - num_tokens;
    }

    /// Schedules the span that it has been saving for.
    pub fn schedule_saved_span(&mut self) {
        let spans = &self.job.request.bidirectional_spans;
        let span = spans.iter().find(|span| span.contains(&self.num_sent_tokens));
        self.num_scheduled_tokens = span.map_or(0, |span| span.end - self.num_sent_tokens);
        self.num_saved_tokens = 0;
    }

    /// Returns how many draft tokens could go with its scheduled tokens.
    pub fn draft_length(&self) -> usize {
        let is_decode = self.num_scheduled_tokens == 1
            && self.num_sent_tokens + 1 == self.job.request.token_ids.len();
        if is_decode { self.job.draft.tokens.len() } else { 0 }
    }

    /// Replaces its draft with a new one.
    pub fn propose(&mut self, speculation: SpeculativeConfig, batch_size: usize) -> &mut Job {
        let Job { request, drafter, draft, .. } = &mut self.job;
        if let Some(drafter) = drafter {
            let max_draft_tokens = self
                .max_length
                .saturating_sub(request.token_ids.len())
                .min(request.num_remaining_tokens - 1);
            *draft = drafter.propose(
                &request.token_ids,
                &request.eos_token_ids,
                speculation.empty_draft(max_draft_tokens, batch_size),
            );
        }
        &mut self.job
    }

    /// Returns the number of tokens that it needs blocks for.
    pub fn num_tokens_to_allocate(&self) -> usize {
        self.num_sent_tokens + self.num_wanted_tokens()
    }

    /// Returns how many blocks it lacks in each cache group.
    pub fn missing_blocks(&self) -> impl Iterator<Item = usize> {
        self.block_table
            .missing(self.num_tokens_to_allocate())
            .filter(|_| self.num_wanted_tokens() > 0)
    }

    /// Returns how many more tokens it could compute, if it had the blocks and the budget.
    fn num_wanted_tokens(&self) -> usize {
        let request = &self.job.request;
        if self.has_ended
            || self.is_suspended
            || self.is_sample_discarded
            || request.grammar_bitmask == GrammarBitmask::Pending
            || self.num_sent_tokens == self.max_length
        {
            return 0;
        }
        let num_known_tokens = request.token_ids.len();
        if self.num_sent_tokens < num_known_tokens {
            return num_known_tokens - self.num_sent_tokens;
        }
        // It decodes again unless the steps in flight already sample its last token.
        let num_sampled_in_flight = self.num_sent_tokens - num_known_tokens + 1;
        usize::from(num_sampled_in_flight < request.num_remaining_tokens)
    }

    /// Adds its scheduled tokens to a step, and its parameters if this is its first.
    pub fn send(&mut self, step: &mut Step, step_number: u64, kv_cache: &mut KvCacheManager) {
        self.job
            .on_scheduled(self.num_sent_tokens..self.num_sent_tokens + self.num_scheduled_tokens);
        let id = self.job.id;
        let request = &self.job.request;
        if self.last_step == 0 {
            step.new_requests.push(NewRequest {
                id,
                adapter: request.adapter,
                token_ids: request.token_ids.clone(),
                sampling_params: Some(request.sampling_params.clone()),
                logprobs_params: Some(request.logprobs_params),
                num_cached_tokens: self.num_sent_tokens as u32,
                adapter_start: request.adapter_start.try_into().unwrap_or(u32::MAX),
                pooling_params: request.pooling_params,
                images: request.images.clone(),
            });
        }
        self.last_step = step_number;
        let num_tokens = take(&mut self.num_scheduled_tokens);
        self.num_sent_tokens += num_tokens;
        let grammar_bitmask = match &request.grammar_bitmask {
            GrammarBitmask::Ready(bitmask) if self.num_sent_tokens == request.token_ids.len() => {
                bitmask.clone()
            }
            _ => Vec::new(),
        };
        let awaits_bitmask = request.grammar_bitmask != GrammarBitmask::Unconstrained
            && self.num_sent_tokens > request.token_ids.len();
        let draft = &self.job.draft.tokens[..self.num_draft_tokens];
        step.scheduled_requests.push(ScheduledRequest {
            id,
            num_tokens: num_tokens as u32,
            new_block_ids: self.block_table.take_unsent(),
            grammar_bitmask,
            awaits_bitmask,
            draft_token_ids: draft.iter().map(|token| token.id).collect(),
            draft_grammar_bitmasks: draft
                .iter()
                .map(|token| token.grammar_bitmask.clone())
                .collect(),
        });
        kv_cache.schedule_state_copies(&mut self.block_table, self.num_sent_tokens, step);
    }

    /// Takes in the result of its oldest chunk in flight, and returns the outputs for its client.
    pub fn update_from_output(
        &mut self,
        num_tokens: usize,
        result: RequestOutput,
        kv_cache: &mut KvCacheManager,
    ) -> Vec<Result<TokenOutput>> {
        if take(&mut self.is_sample_discarded) {
            self.num_sent_tokens -= num_tokens;
            return Vec::new();
        }
        self.num_computed_tokens += num_tokens;
        let num_draft_tokens = take(&mut self.num_draft_tokens);
        let num_accepted = result.accepted.len();
        if self.has_ended {
            return Vec::new();
        }
        self.prompt_logprobs.extend(result.prompt_logprobs);
        if let Some(reason) = result.error {
            if num_draft_tokens == 0 {
                return self.fail(ErrorKind::AdapterUnusable.error(reason));
            }
            // A wrong draft token may be to blame, so the request is recomputed without drafts.
            self.job.stop_drafting();
            self.max_length = 0;
            return Vec::new();
        }
        let tokens = &self.job.request.token_ids;
        let computed = &tokens[..self.num_computed_tokens];
        kv_cache.advance(&mut self.block_table, computed, &self.prompt_logprobs);
        if self.num_computed_tokens < tokens.len() {
            return Vec::new();
        }
        // A pooling request samples nothing, and ends with a placeholder token.
        let placeholder = self.job.request.pooling_params.map(|_| Token::default());
        let Some(last) = result.sampled.or(placeholder) else {
            return self.fail(ErrorKind::Internal.error("the shard sampled no token"));
        };
        let mut token_outputs = Vec::new();
        for token in result.accepted {
            token_outputs
                .push(Ok(TokenOutput { is_accepted_draft: true, ..self.append_token(token) }));
            if self.has_ended {
                return token_outputs;
            }
            self.num_computed_tokens += 1;
            self.num_sent_tokens += 1;
            kv_cache.advance(&mut self.block_table, &self.job.request.token_ids, &[]);
        }
        token_outputs.push(Ok(TokenOutput {
            pooler_output: result.pooler_output,
            num_rejected_draft_tokens: num_draft_tokens.saturating_sub(num_accepted),
            ..self.append_token(last)
        }));
        token_outputs
    }

    fn fail(&mut self, error: Error) -> Vec<Result<TokenOutput>> {
        self.has_ended = true;
        vec![Err(error)]
    }

    fn append_token(&mut self, token: Token) -> TokenOutput {
        let request = &mut self.job.request;
        request.token_ids.push(token.id);
        request.num_remaining_tokens -= 1;
        request.logprobs_params.prompt_logprobs = false;
        if request.grammar_bitmask != GrammarBitmask::Unconstrained {
            request.grammar_bitmask = GrammarBitmask::Pending;
        }
        self.job.crash_count.on_token();
        if let Some(drafter) = &mut self.job.drafter {
            drafter.follow(&request.token_ids);
        }
        self.has_ended =
            request.num_remaining_tokens == 0 || request.eos_token_ids.contains(&token.id);
        TokenOutput {
            token,
            is_last: self.has_ended,
            is_accepted_draft: false,
            num_rejected_draft_tokens: 0,
            prompt_logprobs: take(&mut self.prompt_logprobs),
            pooler_output: Vec::new(),
            admission: self.admission,
        }
    }
}
