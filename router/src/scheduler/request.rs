//! What the scheduler is asked for, and what it answers.

use super::suspicion::Suspicion;
use super::{Handle, RequestId, Share};
use crate::proto::{Image, Pooling, Sampling, Scoring, Token};
use crate::speculation::{Draft, Drafter};
use crate::tenant::TenantId;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone, Default)]
pub struct Request {
    pub adapter: Option<Handle>,
    /// Earlier tokens are the base model's, as those before an aLoRA's invocation are.
    pub adapter_start: usize,
    pub share: Share,
    /// The prompt, and then the output too. Alone it must fit every cache group.
    pub tokens: Vec<u32>,
    /// At least one.
    pub tokens_left: usize,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<Arc<str>>,
    pub eos_ids: Vec<u32>,
    pub sampling: Sampling,
    pub scoring: Scoring,
    pub mask: Mask,
    /// What the caller expects the output to be like.
    pub prediction: Arc<[u32]>,
    /// In place of its one token.
    pub pooling: Option<Pooling>,
    pub images: Vec<Image>,
    /// Runs of tokens that see each other, and so are computed in one step.
    pub units: Vec<Range<usize>>,
}

impl Request {
    pub fn owner(&self) -> Owner {
        Owner { adapter: self.adapter, tenant: self.share.tenant }
    }

    /// How many tokens the prefix cache may supply: none whose logits or hidden states are needed.
    pub(super) fn reusable(&self) -> usize {
        let last = if self.scoring.prompt { 0 } else { self.tokens.len() - 1 };
        self.pooling.map_or(last, |pooling| last.min(pooling.start as usize))
    }

    /// The last position up to `end` at which a chunk may end.
    pub(super) fn cut(&self, end: usize) -> usize {
        self.units.iter().find(|unit| unit.contains(&end)).map_or(end, |unit| unit.start)
    }
}

/// Whose queue a request joins. Tenants share the base model and the operator's adapters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    pub adapter: Option<Handle>,
    pub tenant: TenantId,
}

/// The tokens that may come next.
#[derive(Clone, Default, PartialEq)]
pub enum Mask {
    #[default]
    Free,
    /// The request follows a grammar, and sits out steps until [`super::Scheduler::allow`].
    Awaited,
    Ready(Vec<u8>),
}

/// A request and its past. This is all that it takes to run it again from where it was.
pub(super) struct Job {
    pub id: RequestId,
    pub request: Request,
    pub prompt_length: usize,
    pub since: Instant,
    /// It has been admitted before, and so no longer times out in a queue.
    pub has_run: bool,
    pub suspicion: Suspicion,
    pub drafter: Option<Drafter>,
    /// For the tokens after the known ones.
    pub draft: Draft,
}

impl Job {
    pub fn owner(&self) -> Owner {
        self.request.owner()
    }

    /// After a fault that a wrong guess may have caused.
    pub fn stop_drafting(&mut self) {
        (self.drafter, self.draft) = Default::default();
    }
}

#[derive(Debug)]
pub struct Generated {
    pub token: Token,
    pub is_last: bool,
    /// A draft had it right, so that it took no step of its own.
    pub was_drafted: bool,
    /// The wrong guesses, from its place on.
    pub rejected: usize,
    /// With the first token, if asked for: the scores of the prompt from its second token on.
    pub prompt: Vec<Token>,
    /// As `RowResult::pooled`. The token then means nothing.
    pub pooled: Vec<u8>,
    pub admission: Admission,
}

#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub at: Instant,
    /// When the adapter reached the device.
    pub adapter_ready: Option<Instant>,
    /// The tokens that the prefix cache supplied.
    pub cached: usize,
}
