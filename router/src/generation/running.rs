//! A request in the scheduler: its outputs as they come, and the time that each stage took.

use super::{Finish, Permit, Piece, Sequence, Served, attributes};
use crate::App;
use crate::driver::{Guard, Listener};
use crate::error::{Error, Result};
use crate::grammar::Guide;
use crate::memory::Reservation;
use crate::metrics::{Account, Metrics};
use crate::scheduler::{Admission, Generated, Request};
use crate::tenant::TenantId;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tracing::{Instrument, Span, info, info_span};

/// The stages up to the first token, which follow one another.
#[derive(Clone, Copy, Default)]
pub struct Times {
    /// For the download, for room in the pool, and for the load.
    pub adapter_wait: Duration,
    pub preparation: Duration,
    pub queue_wait: Duration,
    pub prefill: Duration,
}

impl Times {
    /// Of a request that has just had its first answer. They also go into the metrics.
    pub fn observe(
        metrics: &Metrics,
        permit: &Permit,
        [received, permitted, submitted]: [Instant; 3],
        Admission { at: admitted, adapter_ready, .. }: Admission,
    ) -> Self {
        let ready = adapter_ready.unwrap_or(submitted).max(submitted);
        let times = Self {
            adapter_wait: (permitted - received) + (ready - submitted),
            preparation: submitted - permitted,
            queue_wait: admitted - ready,
            prefill: admitted.elapsed(),
        };
        if permit.served.is_some() {
            metrics.adapter_wait.observe(times.adapter_wait.as_secs_f64());
        }
        metrics.queue_wait.observe(times.queue_wait.as_secs_f64());
        times
    }

    pub fn first_token(&self) -> Duration {
        self.adapter_wait + self.preparation + self.queue_wait + self.prefill
    }
}

/// A request that has produced its first token. Dropping it cancels the rest.
pub struct Running {
    pub adapter: Option<Served>,
    /// Prompt by prompt, `samples` for each.
    pub sequences: Vec<Sequence>,
    pub samples: usize,
    /// Each token comes with those that the filters had left.
    pub has_candidates: bool,
    pub times: Times,
    pub first_token_at: Instant,
    /// For the pieces that have been collected.
    memory: Reservation,
    /// For the scores of its prompts.
    _scores: Reservation,
    first: Option<(usize, Result<Generated>)>,
    replies: UnboundedReceiver<(usize, Result<Generated>)>,
    /// The unfinished sequences, each with the time of its last token.
    open: HashMap<usize, (Guard, Option<Instant>)>,
    /// Given up with the last token.
    permit: Option<Permit>,
    outcome: &'static str,
    failure: Option<Error>,
    metrics: Arc<Metrics>,
    tenant: TenantId,
    account: Arc<Account>,
    finishes: Vec<Finish>,
    request_span: Span,
    span: Span,
}

pub(super) struct Launch {
    pub permit: Permit,
    pub samples: usize,
    pub has_candidates: bool,
    pub guide: Option<Guide>,
    pub received: Instant,
    pub permitted: Instant,
    pub scores: Reservation,
}

impl Launch {
    pub async fn run(self, app: &App, sequences: Vec<(Sequence, Request)>) -> Result<Running> {
        let (sequences, requests): (Vec<_>, Vec<_>) = sequences.into_iter().unzip();
        let (sender, mut replies) = unbounded_channel();
        let submit = |(index, request)| {
            let listener = Listener { index, sender: sender.clone(), guide: self.guide.clone() };
            (index, (app.driver.submit(request, listener), None))
        };
        // Further samples of a prompt start later, and so find it in the prefix cache.
        let (leaders, followers): (Vec<_>, Vec<_>) =
            requests.into_iter().enumerate().partition(|(index, _)| index % self.samples == 0);
        let submitted = Instant::now();
        let mut open: HashMap<_, _> = leaders.into_iter().map(submit).collect();
        let first = replies.recv().instrument(info_span!("first_token")).await;
        let (index, first) = first.ok_or_else(Error::stopping)?;
        let (first, first_token_at) = (first?, Instant::now());
        open.extend(followers.into_iter().map(submit));

        let (metrics, tenant) = (app.metrics.clone(), self.permit.share.tenant);
        let moments = [self.received, self.permitted, submitted];
        let times = Times::observe(&metrics, &self.permit, moments, first.admission);
        metrics.first_token.observe(times.first_token().as_secs_f64());
        Ok(Running {
            tenant,
            account: metrics.usage.account(tenant, self.permit.account()),
            adapter: self.permit.served.clone(),
            sequences,
            samples: self.samples,
            has_candidates: self.has_candidates,
            times,
            first_token_at,
            memory: app.memory.nothing(),
            _scores: self.scores,
            first: Some((index, Ok(first))),
            replies,
            open,
            permit: Some(self.permit),
            outcome: "cancelled",
            failure: None,
            metrics,
            finishes: Vec::new(),
            request_span: Span::current(),
            span: info_span!("decode"),
        })
    }
}

impl Running {
    /// A piece of any sequence, with its index. `None` after the last piece or an error.
    pub async fn next(&mut self) -> Option<Result<(usize, Piece)>> {
        while !self.open.is_empty() {
            let reply = match self.first.take() {
                Some(first) => Some(first),
                None => self.replies.recv().await,
            };
            let next = match reply {
                // Tokens may have been under way when a stop string ended their sequence.
                Some((index, _)) if !self.open.contains_key(&index) => continue,
                Some((index, generated)) => {
                    generated.map(|generated| (index, self.read(index, generated)))
                }
                None => Err(Error::stopping()),
            };
            self.failure = next.as_ref().err().cloned();
            if next.is_err() || self.open.is_empty() {
                self.open.clear();
                (self.permit, self.outcome) =
                    (None, if next.is_ok() { "finished" } else { "failed" });
            }
            return Some(next);
        }
        None
    }

    /// The pieces of each sequence.
    pub async fn collect(&mut self) -> Result<Vec<Vec<Piece>>> {
        let mut outputs: Vec<_> = self.sequences.iter().map(|_| Vec::new()).collect();
        while let Some(next) = self.next().await {
            let (index, piece) = next?;
            if let Err(error) = self.memory.grow(piece.token.memory()) {
                (self.failure, self.outcome) = (Some(error.clone()), "failed");
                return Err(error);
            }
            outputs[index].push(piece);
        }
        Ok(outputs)
    }

    /// The first sequence of each prompt.
    pub fn leaders(&self) -> impl Iterator<Item = &Sequence> {
        self.sequences.iter().step_by(self.samples)
    }

    pub fn prompt_tokens(&self) -> usize {
        self.leaders().map(|sequence| sequence.prompt.ids.len()).sum()
    }

    pub fn generated_tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.generated).sum()
    }

    fn read(&mut self, index: usize, generated: Generated) -> Piece {
        let (sequence, metrics, now) = (&mut self.sequences[index], &self.metrics, Instant::now());
        let accepted = u64::from(generated.was_drafted);
        metrics.accepted_draft_tokens.inc_by(accepted);
        metrics.draft_tokens.inc_by(accepted + generated.rejected as u64);
        let piece = sequence.read(generated);
        metrics.generated_tokens.inc();
        self.account.add_generated();
        match self.open.get_mut(&index).and_then(|(_, last)| last.replace(now)) {
            Some(last) => metrics.per_token.observe((now - last).as_secs_f64()),
            None => {
                metrics.prompt_tokens.inc_by(sequence.prompt.ids.len() as u64);
                metrics.cached_tokens.inc_by(sequence.cached_tokens as u64);
                // As in a reply's usage, a prompt counts once for all its samples.
                if index.is_multiple_of(self.samples) {
                    self.account.add_prompt(sequence.prompt.ids.len(), sequence.cached_tokens);
                }
            }
        }
        if let Some(finish) = piece.finish {
            self.finishes.push(finish);
            self.open.remove(&index);
        }
        piece
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let milliseconds = |time: Duration| time.as_millis() as u64;
        attributes::of_reply(&self.request_span, self, &self.finishes);
        let _entered = self.span.enter();
        info!(
            tenant = self.tenant.0,
            adapter = self.adapter.as_ref().map(|adapter| &*adapter.id),
            prompt_tokens = self.prompt_tokens(),
            generated_tokens = self.generated_tokens(),
            adapter_wait_ms = milliseconds(self.times.adapter_wait),
            queue_wait_ms = milliseconds(self.times.queue_wait),
            first_token_ms = milliseconds(self.times.first_token()),
            total_ms = milliseconds(self.times.first_token() + self.first_token_at.elapsed()),
            cause = self.failure.as_ref().map(Error::for_log),
            "Generation {}",
            self.outcome
        );
    }
}
