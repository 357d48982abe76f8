//! One admitted request: how far the shard has been told to go, and how far it has answered.

use crate::error::{Kind, Result};
use crate::proto::{NewRow, RowResult, Token, Work};
use crate::scheduler::blocks::{Blocks, Chain};
use crate::scheduler::queues::Owner;
use crate::scheduler::request::{Admission, Generated, Job, Mask};
use std::mem::{replace, take};

pub struct Row {
    pub job: Job,
    pub chain: Chain,
    /// It stays until its steps are answered, and so keeps its blocks and its adapter.
    pub has_ended: bool,
    /// Its tokens in the step that is being planned.
    pub planned: usize,
    /// The number of the last step that it was in, or 0 if the shard has not heard of it.
    pub last_step: u64,
    admission: Admission,
    computed: usize,
    /// With the steps in flight. This may take in a sampled token that only the shard has seen.
    sent: usize,
    /// How many of its blocks the shard knows.
    blocks_sent: usize,
    prompt_scores: Vec<Token>,
}

impl Row {
    pub fn new(job: Job, chain: Chain, admission: Admission) -> Self {
        Self {
            job,
            blocks_sent: chain.blocks.len(),
            chain,
            has_ended: false,
            planned: 0,
            last_step: 0,
            admission,
            computed: admission.cached,
            sent: admission.cached,
            prompt_scores: Vec::new(),
        }
    }

    pub fn owner(&self) -> Owner {
        self.job.request.adapter
    }

    pub fn is_in_flight(&self) -> bool {
        self.sent > self.computed
    }

    pub fn is_on_trial(&self) -> bool {
        self.job.suspicion.is_suspect()
    }

    /// The tokens that it could compute in the next step.
    pub fn due(&self) -> usize {
        let request = &self.job.request;
        match self.sent.checked_sub(request.tokens.len()) {
            _ if request.mask == Mask::Awaited || self.has_ended => 0,
            None => request.tokens.len() - self.sent,
            // The steps in flight sample one token more than they go beyond the known ones.
            Some(beyond) => usize::from(beyond + 1 < request.tokens_left),
        }
    }

    pub fn needs_block(&self, block_size: usize) -> bool {
        self.due() > 0 && self.sent == self.chain.blocks.len() * block_size
    }

    /// Its planned part of a step, after its description if that step is its first.
    pub fn send(&mut self, step: u64) -> (Option<NewRow>, Work) {
        let (id, request, count) = (self.job.id, &self.job.request, take(&mut self.planned));
        let new = (replace(&mut self.last_step, step) == 0).then(|| NewRow {
            id,
            adapter: request.adapter,
            tokens: request.tokens.clone(),
            sampling: Some(request.sampling.clone()),
            scoring: Some(request.scoring),
            cached: self.sent as u32,
            blocks: self.chain.blocks.clone(),
        });
        let new_block = self.chain.blocks.get(self.blocks_sent).copied();
        (self.sent, self.blocks_sent) = (self.sent + count, self.chain.blocks.len());
        let allowed = match &request.mask {
            Mask::Ready(mask) if self.sent == request.tokens.len() => mask.clone(),
            _ => Vec::new(),
        };
        (new, Work { id, count: count as u32, new_block, allowed })
    }

    /// Takes in the answer to its oldest work, and returns what its client should hear.
    pub fn answered(
        &mut self,
        count: usize,
        result: RowResult,
        blocks: &mut Blocks,
    ) -> Option<Result<Generated>> {
        self.computed += count;
        if self.has_ended {
            return None;
        }
        let tokens = &self.job.request.tokens;
        self.prompt_scores.extend(result.prompt);
        let reply = match (result.error, result.sampled) {
            (Some(reason), _) => Err(Kind::AdapterUnusable.error(reason)),
            (None, sampled) => {
                blocks.publish(&mut self.chain, &tokens[..self.computed]);
                if self.computed < tokens.len() {
                    return None;
                }
                let missing = || Kind::Internal.error("the shard sampled no token");
                sampled.map(|token| self.push(token)).ok_or_else(missing)
            }
        };
        self.has_ended = !matches!(reply, Ok(Generated { is_last: false, .. }));
        Some(reply)
    }

    fn push(&mut self, token: Token) -> Generated {
        let request = &mut self.job.request;
        request.tokens.push(token.id);
        request.tokens_left -= 1;
        request.scoring.prompt = false;
        if request.mask != Mask::Free {
            request.mask = Mask::Awaited;
        }
        self.job.suspicion.token_made();
        Generated {
            is_last: request.tokens_left == 0 || request.eos_ids.contains(&token.id),
            token,
            prompt: take(&mut self.prompt_scores),
            admission: self.admission,
        }
    }
}
