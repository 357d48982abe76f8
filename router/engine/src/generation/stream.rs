//! A request in the scheduler: its outputs as they come, and the time that each stage took.

use super::{Delta, FinishReason, RequestContext, Sequence, ServedAdapter, attributes};
use crate::Engine;
use crate::driver::{DropGuard, OutputSink};
use crate::memory::MemoryReservation;
use crate::metrics::{Account, Metrics};
use lorabay_scheduler::{Admission, SchedulerRequest, TokenOutput};
use lorabay_text::GrammarMatcher;
use lorabay_types::{Error, Result, TenantId};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tracing::{Instrument, Span, info, info_span};

/// The stages up to the first token, which follow one another.
#[derive(Clone, Copy, Default)]
pub struct RequestTimings {
    /// For the download, for room in the pool, and for the load.
    pub adapter_wait: Duration,
    pub preparation: Duration,
    pub queue_wait: Duration,
    pub prefill: Duration,
}

impl RequestTimings {
    /// Of a request that has just had its first answer. They also go into the metrics.
    pub fn observe(
        metrics: &Metrics,
        permit: &RequestContext,
        [received, permitted, submitted]: [Instant; 3],
        Admission { admitted_at: admitted, adapter_ready_at: adapter_ready, .. }: Admission,
    ) -> Self {
        let ready = adapter_ready.unwrap_or(submitted).max(submitted);
        let times = Self {
            adapter_wait: (permitted - received) + (ready - submitted),
            preparation: submitted - permitted,
            queue_wait: admitted - ready,
            prefill: admitted.elapsed(),
        };
        if permit.served_adapter.is_some() {
            metrics.adapter_wait.observe(times.adapter_wait.as_secs_f64());
        }
        metrics.queue_wait.observe(times.queue_wait.as_secs_f64());
        times
    }

    pub fn time_to_first_token(&self) -> Duration {
        self.adapter_wait + self.preparation + self.queue_wait + self.prefill
    }
}

/// A request that has produced its first token. Dropping it cancels the rest.
pub struct GenerationStream {
    pub adapter: Option<ServedAdapter>,
    /// Prompt by prompt, `samples` for each.
    pub sequences: Vec<Sequence>,
    pub n: usize,
    /// Each token comes with those that the filters had left.
    pub has_sampling_masks: bool,
    pub timings: RequestTimings,
    pub first_token_at: Instant,
    /// For the pieces that have been collected.
    memory: MemoryReservation,
    /// For the scores of its prompts.
    _scores: MemoryReservation,
    first: Option<(usize, Result<TokenOutput>)>,
    replies: UnboundedReceiver<(usize, Result<TokenOutput>)>,
    /// The unfinished sequences, each with the time of its last token.
    open: HashMap<usize, (DropGuard, Option<Instant>)>,
    /// Given up with the last token.
    permit: Option<RequestContext>,
    outcome: &'static str,
    failure: Option<Error>,
    metrics: Arc<Metrics>,
    tenant: TenantId,
    account: Arc<Account>,
    finishes: Vec<FinishReason>,
    request_span: Span,
    span: Span,
}

pub(super) struct Launch {
    pub permit: RequestContext,
    pub samples: usize,
    pub has_candidates: bool,
    pub guide: Option<GrammarMatcher>,
    pub received: Instant,
    pub permitted: Instant,
    pub scores: MemoryReservation,
}

impl Launch {
    pub async fn run(
        self,
        engine: &Engine,
        sequences: Vec<(Sequence, SchedulerRequest)>,
    ) -> Result<GenerationStream> {
        let (sequences, requests): (Vec<_>, Vec<_>) = sequences.into_iter().unzip();
        let (sender, mut replies) = unbounded_channel();
        let submit = |(index, request)| {
            let listener =
                OutputSink { index, sender: sender.clone(), grammar_matcher: self.guide.clone() };
            (index, (engine.driver.submit(request, listener), None))
        };
        // Further samples of a prompt start later, and so find it in the prefix cache.
        let (leaders, followers): (Vec<_>, Vec<_>) =
            requests.into_iter().enumerate().partition(|(index, _)| index % self.samples == 0);
        let submitted = Instant::now();
        let mut open: HashMap<_, _> = leaders.into_iter().map(submit).collect();
        let first = replies.recv().instrument(info_span!("first_token")).await;
        let (index, first) = first.ok_or_else(Error::shutting_down)?;
        let (first, first_token_at) = (first?, Instant::now());
        open.extend(followers.into_iter().map(submit));

        let (metrics, tenant) = (engine.metrics.clone(), self.permit.share.tenant);
        let moments = [self.received, self.permitted, submitted];
        let times = RequestTimings::observe(&metrics, &self.permit, moments, first.admission);
        metrics.first_token.observe(times.time_to_first_token().as_secs_f64());
        Ok(GenerationStream {
            tenant,
            account: metrics.usage.account(tenant, self.permit.account()),
            adapter: self.permit.served_adapter.clone(),
            sequences,
            n: self.samples,
            has_sampling_masks: self.has_candidates,
            timings: times,
            first_token_at,
            memory: engine.memory.empty_reservation(),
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

impl GenerationStream {
    /// A piece of any sequence, with its index. `None` after the last piece or an error.
    pub async fn next(&mut self) -> Option<Result<(usize, Delta)>> {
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
                None => Err(Error::shutting_down()),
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
    pub async fn collect(&mut self) -> Result<Vec<Vec<Delta>>> {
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
    pub fn first_sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.sequences.iter().step_by(self.n)
    }

    pub fn prompt_tokens(&self) -> usize {
        self.first_sequences().map(|sequence| sequence.prompt.token_ids.len()).sum()
    }

    pub fn generated_tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.num_generated_tokens).sum()
    }

    fn read(&mut self, index: usize, generated: TokenOutput) -> Delta {
        let (sequence, metrics, now) = (&mut self.sequences[index], &self.metrics, Instant::now());
        let accepted = u64::from(generated.is_accepted_draft);
        metrics.accepted_draft_tokens.inc_by(accepted);
        metrics.draft_tokens.inc_by(accepted + generated.num_rejected_draft_tokens as u64);
        let piece = sequence.read(generated);
        metrics.generated_tokens.inc();
        self.account.add_generated();
        match self.open.get_mut(&index).and_then(|(_, last)| last.replace(now)) {
            Some(last) => metrics.per_token.observe((now - last).as_secs_f64()),
            None => {
                metrics.prompt_tokens.inc_by(sequence.prompt.token_ids.len() as u64);
                metrics.cached_tokens.inc_by(sequence.num_cached_tokens as u64);
                // As in a reply's usage, a prompt counts once for all its samples.
                if index.is_multiple_of(self.n) {
                    self.account
                        .add_prompt(sequence.prompt.token_ids.len(), sequence.num_cached_tokens);
                }
            }
        }
        if let Some(finish) = piece.finish_reason {
            self.finishes.push(finish);
            self.open.remove(&index);
        }
        piece
    }
}

impl Drop for GenerationStream {
    fn drop(&mut self) {
        let milliseconds = |time: Duration| time.as_millis() as u64;
        attributes::of_reply(&self.request_span, self, &self.finishes);
        let _entered = self.span.enter();
        info!(
            tenant = self.tenant.0,
            adapter = self.adapter.as_ref().map(|adapter| &*adapter.id),
            prompt_tokens = self.prompt_tokens(),
            generated_tokens = self.generated_tokens(),
            adapter_wait_ms = milliseconds(self.timings.adapter_wait),
            queue_wait_ms = milliseconds(self.timings.queue_wait),
            first_token_ms = milliseconds(self.timings.time_to_first_token()),
            total_ms =
                milliseconds(self.timings.time_to_first_token() + self.first_token_at.elapsed()),
            cause = self.failure.as_ref().map(Error::for_log),
            "Generation {}",
            self.outcome
        );
    }
}
