//! One admitted request: how far the shard has been told to go, and how far it has answered.

use crate::blocks::{BlockTable, Blocks};
use crate::request::{Admission, GrammarBitmask, Job, QueueKey, TokenOutput};
use lorabay_types::proto::{NewRequest, RequestOutput, ScheduledRequest, Step, Token};
use lorabay_types::{Error, ErrorKind, Result, SpeculativeConfig};
use std::mem::{replace, take};

pub struct RequestState {
    pub job: Job,
    pub table: BlockTable,
    /// It stays until its steps are answered, and so keeps its blocks and its adapter.
    pub has_ended: bool,
    /// It leaves the batch once its steps are answered.
    pub is_paused: bool,
    /// Its tokens in the step that is being planned.
    pub planned: usize,
    /// The guesses that go with them, until that step is answered.
    pub drafted: usize,
    /// Its share of earlier steps, which it could not use as they ended within a unit.
    saved: usize,
    /// The number of the last step that it was in, or 0 if the shard has not heard of it.
    pub last_step: u64,
    admission: Admission,
    computed: usize,
    /// With the steps in flight. This may take in a sampled token that only the shard has seen.
    sent: usize,
    /// It cannot compute more tokens without starting again, as they would change the earlier ones.
    limit: usize,
    prompt_scores: Vec<Token>,
}

impl RequestState {
    pub fn new(job: Job, table: BlockTable, admission: Admission, limit: usize) -> Self {
        Self {
            job,
            table,
            limit,
            has_ended: false,
            is_paused: false,
            planned: 0,
            drafted: 0,
            saved: 0,
            last_step: 0,
            admission,
            computed: admission.num_cached_tokens,
            sent: admission.num_cached_tokens,
            prompt_scores: Vec::new(),
        }
    }

    pub fn owner(&self) -> QueueKey {
        self.job.owner()
    }

    pub fn is_in_flight(&self) -> bool {
        self.sent > self.computed
    }

    pub fn is_on_trial(&self) -> bool {
        self.job.suspicion.is_suspect()
    }

    pub fn must_start_again(&self) -> bool {
        self.job.request.token_ids.len() > self.limit
    }

    /// The share of the next step that it could use.
    pub fn due(&self) -> usize {
        let ready = self.ready();
        ready - self.saved.min(ready.saturating_sub(1))
    }

    /// The tokens that it could compute in the next step. They all have the same weights.
    fn ready(&self) -> usize {
        let start = Some(self.job.request.adapter_start).filter(|start| *start > self.sent);
        let end = self.length().min(self.table.reach(self.sent)).min(start.unwrap_or(usize::MAX));
        self.whole_units(end - self.sent)
    }

    fn whole_units(&self, tokens: usize) -> usize {
        self.job.request.cut(self.sent + tokens).saturating_sub(self.sent)
    }

    /// Turns its share of the step and its savings into tokens to compute. What exceeds the share
    /// comes out of `spare`.
    pub fn settle(&mut self, spare: &mut usize) {
        let paid = (self.planned + self.saved).min(self.ready());
        let count = self.whole_units(paid.min(self.planned + *spare));
        *spare -= count.saturating_sub(self.planned);
        (self.planned, self.saved) = (count, paid - count);
    }

    /// Plans the unit that it has been saving for.
    pub fn take_unit(&mut self) {
        let unit =
            self.job.request.bidirectional_spans.iter().find(|unit| unit.contains(&self.sent));
        (self.planned, self.saved) = (unit.map_or(0, |unit| unit.end - self.sent), 0);
    }

    /// The guesses that could go with its planned tokens.
    pub fn draft_length(&self) -> usize {
        let is_decode = self.planned == 1 && self.sent + 1 == self.job.request.token_ids.len();
        if is_decode { self.job.draft.tokens.len() } else { 0 }
    }

    /// Drafts anew, for a batch of so many rows.
    pub fn propose(&mut self, speculation: SpeculativeConfig, rows: usize) -> &mut Job {
        let Job { request, drafter, draft, .. } = &mut self.job;
        if let Some(drafter) = drafter {
            let room = self
                .limit
                .saturating_sub(request.token_ids.len())
                .min(request.num_remaining_tokens - 1);
            *draft = drafter.propose(
                &request.token_ids,
                &request.eos_token_ids,
                speculation.empty_draft(room, rows),
            );
        }
        &mut self.job
    }

    /// The tokens that it needs blocks for.
    pub fn length(&self) -> usize {
        self.sent + self.wanted()
    }

    /// For each group.
    pub fn missing_blocks(&self) -> impl Iterator<Item = usize> {
        self.table.missing(self.length()).filter(|_| self.wanted() > 0)
    }

    fn wanted(&self) -> usize {
        let request = &self.job.request;
        match self.sent.checked_sub(request.token_ids.len()) {
            _ if self.has_ended || self.is_paused => 0,
            _ if request.grammar_bitmask == GrammarBitmask::Pending || self.sent == self.limit => 0,
            None => request.token_ids.len() - self.sent,
            // The steps in flight sample one token more than they go beyond the known ones.
            Some(beyond) => usize::from(beyond + 1 < request.num_remaining_tokens),
        }
    }

    /// Adds its planned part to the step of that number, and its description if that is its first.
    pub fn send(&mut self, step: &mut Step, number: u64, blocks: &mut Blocks) {
        let (id, request, count) = (self.job.id, &self.job.request, take(&mut self.planned));
        step.new_requests.extend((replace(&mut self.last_step, number) == 0).then(|| NewRequest {
            id,
            adapter: request.adapter,
            token_ids: request.token_ids.clone(),
            sampling_params: Some(request.sampling_params.clone()),
            logprobs_params: Some(request.logprobs_params),
            num_cached_tokens: self.sent as u32,
            adapter_start: request.adapter_start.try_into().unwrap_or(u32::MAX),
            pooling_params: request.pooling_params,
            images: request.images.clone(),
        }));
        self.sent += count;
        let allowed = match &request.grammar_bitmask {
            GrammarBitmask::Ready(mask) if self.sent == request.token_ids.len() => mask.clone(),
            _ => Vec::new(),
        };
        let new_blocks = self.table.take_unsent();
        let guesses = &self.job.draft.tokens[..self.drafted];
        let draft = guesses.iter().map(|guess| guess.id).collect();
        let allowed_after = guesses.iter().map(|guess| guess.grammar_bitmask.clone()).collect();
        step.scheduled_requests.push(ScheduledRequest {
            id,
            num_tokens: count as u32,
            new_block_ids: new_blocks,
            grammar_bitmask: allowed,
            draft_token_ids: draft,
            draft_grammar_bitmasks: allowed_after,
        });
        blocks.order_copies(&mut self.table, self.sent, step);
    }

    /// Takes in the answer to its oldest work, and returns what its client should hear.
    pub fn answered(
        &mut self,
        count: usize,
        result: RequestOutput,
        blocks: &mut Blocks,
    ) -> Vec<Result<TokenOutput>> {
        self.computed += count;
        let (drafted, accepted) = (take(&mut self.drafted), result.accepted.len());
        if self.has_ended {
            return Vec::new();
        }
        self.prompt_scores.extend(result.prompt_logprobs);
        if let Some(reason) = result.error {
            if drafted == 0 {
                return self.fail(ErrorKind::AdapterUnusable.error(reason));
            }
            // A wrong guess may be to blame, so it starts again without any.
            self.job.stop_drafting();
            self.limit = 0;
            return Vec::new();
        }
        let tokens = &self.job.request.token_ids;
        blocks.advance(&mut self.table, &tokens[..self.computed]);
        if self.computed < tokens.len() {
            return Vec::new();
        }
        let Some(last) =
            result.sampled.or(self.job.request.pooling_params.map(|_| Token::default()))
        else {
            return self.fail(ErrorKind::Internal.error("the shard sampled no token"));
        };
        let mut replies = Vec::new();
        for token in result.accepted {
            replies.push(Ok(TokenOutput { is_accepted_draft: true, ..self.push(token) }));
            if self.has_ended {
                return replies;
            }
            (self.computed, self.sent) = (self.computed + 1, self.sent + 1);
            blocks.advance(&mut self.table, &self.job.request.token_ids);
        }
        let (pooled, rejected) = (result.pooler_output, drafted.saturating_sub(accepted));
        replies.push(Ok(TokenOutput {
            pooler_output: pooled,
            num_rejected_draft_tokens: rejected,
            ..self.push(last)
        }));
        replies
    }

    fn fail(&mut self, error: Error) -> Vec<Result<TokenOutput>> {
        self.has_ended = true;
        vec![Err(error)]
    }

    fn push(&mut self, token: Token) -> TokenOutput {
        let request = &mut self.job.request;
        request.token_ids.push(token.id);
        request.num_remaining_tokens -= 1;
        request.logprobs_params.prompt_logprobs = false;
        if request.grammar_bitmask != GrammarBitmask::Unconstrained {
            request.grammar_bitmask = GrammarBitmask::Pending;
        }
        self.job.suspicion.token_made();
        self.job.drafter.iter_mut().for_each(|drafter| drafter.follow(&request.token_ids));
        self.has_ended =
            request.num_remaining_tokens == 0 || request.eos_token_ids.contains(&token.id);
        TokenOutput {
            token,
            is_last: self.has_ended,
            is_accepted_draft: false,
            num_rejected_draft_tokens: 0,
            prompt_logprobs: take(&mut self.prompt_scores),
            pooler_output: Vec::new(),
            admission: self.admission,
        }
    }
}
