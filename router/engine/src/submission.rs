//! Submits, times, bills and logs a request. Generation and pooling both take this path.

use crate::config::BASE_MODEL;
use crate::driver::{Driver, DropGuard, OutputSink};
use crate::metrics::{Account, Metrics, RequestOutcome, VersionCounters};
use crate::request_context::{RequestContext, ServedAdapter};
use lorabay_scheduler::{Admission, SchedulerRequest, TokenOutput};
use lorabay_text::GrammarMatcher;
use lorabay_types::{Error, Result, TenantId};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tracing::{Span, info};
use tracing_opentelemetry::OpenTelemetrySpanExt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Generation,
    Pooling,
}

/// The durations of the consecutive stages between a request's arrival and its first token.
#[derive(Clone, Copy, Default)]
pub struct RequestTimings {
    /// The wait for the adapter's download, for room in the pool, and for the load.
    pub adapter_wait: Duration,
    /// Rendering, tokenization and grammar compilation.
    pub preparation: Duration,
    pub queue_wait: Duration,
    pub prefill: Duration,
}

impl RequestTimings {
    pub fn time_to_first_token(&self) -> Duration {
        self.adapter_wait + self.preparation + self.queue_wait + self.prefill
    }
}

/// What the log says of a request if its submission is dropped at this moment.
enum Outcome {
    /// It failed before it reached the scheduler. The API logs that, with the status.
    Rejected,
    /// The client left.
    Cancelled,
    Failed(Error),
    Finished,
}

/// A sequence that the scheduler still works on.
struct OpenSequence {
    num_prompt_tokens: usize,
    last_output_at: Option<Instant>,
    _abort_on_drop: DropGuard,
}

/// Follows a request from its arrival to its end. Dropping it aborts the unfinished sequences, and
/// logs the outcome.
pub struct Submission {
    task: Task,
    tenant: TenantId,
    adapter: Option<ServedAdapter>,
    driver: Driver,
    metrics: Arc<Metrics>,
    /// The span of the API call, which receives the token counts.
    request_span: Span,
    /// The span in which the outcome is logged.
    log_span: Span,
    outcome: Outcome,

    arrived_at: Instant,
    adapter_resolved_at: Instant,
    /// This is set when the first output arrives.
    timings: Option<RequestTimings>,
    account: Option<Arc<Account>>,

    outputs: Option<UnboundedReceiver<(usize, Result<TokenOutput>)>>,
    /// The output that `submit` waited for, until `next_output` returns it.
    first_output: Option<(usize, TokenOutput)>,
    open_sequences: HashMap<usize, OpenSequence>,
    /// This is held from submission until the last output. Fields drop in order, so the sequences
    /// are aborted before their adapter's lease ends.
    context: Option<RequestContext>,
    /// The number of consecutive sequences that share a prompt.
    n: usize,
    num_prompts: usize,
    num_prompt_tokens: usize,
    num_generated_tokens: usize,
}

impl Submission {
    pub fn new(task: Task, tenant: TenantId, driver: Driver, metrics: Arc<Metrics>) -> Self {
        let now = Instant::now();
        Self {
            task,
            tenant,
            adapter: None,
            driver,
            metrics,
            request_span: Span::current(),
            log_span: Span::current(),
            outcome: Outcome::Cancelled,
            arrived_at: now,
            adapter_resolved_at: now,
            timings: None,
            account: None,
            outputs: None,
            first_output: None,
            open_sequences: HashMap::new(),
            context: None,
            n: 1,
            num_prompts: 0,
            num_prompt_tokens: 0,
            num_generated_tokens: 0,
        }
    }

    pub fn on_adapter_resolved(&mut self, context: &RequestContext) {
        self.adapter = context.served_adapter.clone();
        self.adapter_resolved_at = Instant::now();
    }

    /// Sends a request for each sequence to the scheduler, and waits for the first output. Every
    /// `n` consecutive requests share a prompt.
    pub async fn submit(
        &mut self,
        context: RequestContext,
        requests: Vec<SchedulerRequest>,
        n: usize,
        grammar_matcher: Option<GrammarMatcher>,
    ) -> Result<RequestTimings> {
        self.context = Some(context);
        self.n = n;
        let (sender, receiver) = unbounded_channel();
        let new_sink = move |index| OutputSink {
            index,
            sender: sender.clone(),
            grammar_matcher: grammar_matcher.clone(),
        };
        self.outputs = Some(receiver);

        // A prompt's further sequences start later, so that they find it in the prefix cache.
        let mut deferred = Vec::new();
        let submitted_at = Instant::now();
        for (index, request) in requests.into_iter().enumerate() {
            if index.is_multiple_of(n) {
                self.num_prompts += 1;
                self.num_prompt_tokens += request.token_ids.len();
                self.add_sequence(request, new_sink(index));
            } else {
                deferred.push((index, request));
            }
        }
        // Without a spare sender, the channel closes if the driver has ended.
        let new_sink = (!deferred.is_empty()).then_some(new_sink);

        let (index, output) = self.receive().await?;
        if let Some(new_sink) = new_sink {
            for (index, request) in deferred {
                self.add_sequence(request, new_sink(index));
            }
        }
        let timings = self.record_timings(submitted_at, output.admission);
        let account_name = self.adapter.as_ref().map_or(BASE_MODEL, ServedAdapter::account_name);
        self.account = Some(self.metrics.usage.account(self.tenant, account_name));
        self.first_output = Some((index, output));
        Ok(timings)
    }

    /// Returns the next output of any open sequence, with that sequence's index, and bills it.
    /// It returns `None` once all sequences are finished, and after an error.
    pub async fn next_output(&mut self) -> Option<Result<(usize, TokenOutput)>> {
        if self.open_sequences.is_empty() {
            return None;
        }
        let next = match self.first_output.take() {
            Some(first) => Ok(first),
            None => self.receive().await,
        };
        Some(next.inspect(|(index, output)| self.bill(*index, output)))
    }

    /// Ends a sequence. The last one releases the adapter and the concurrency slots at once, even
    /// if the client is slow to read the response.
    pub fn finish_sequence(&mut self, index: usize) {
        self.open_sequences.remove(&index);
        if self.open_sequences.is_empty() {
            self.context = None;
            self.outcome = Outcome::Finished;
        }
    }

    /// Aborts all sequences, and records the cause.
    pub fn fail(&mut self, error: &Error) {
        self.open_sequences.clear();
        self.context = None;
        let was_submitted = self.outputs.is_some();
        self.outcome =
            if was_submitted { Outcome::Failed(error.clone()) } else { Outcome::Rejected };
    }

    /// Sets whether a drop means that the API has rejected the request, or that its client left.
    pub fn set_rejected_on_drop(&mut self, is_rejected: bool) {
        self.outcome = if is_rejected { Outcome::Rejected } else { Outcome::Cancelled };
    }

    pub fn set_log_span(&mut self, span: Span) {
        self.log_span = span;
    }

    pub fn request_span(&self) -> &Span {
        &self.request_span
    }

    fn version_counters(&self) -> Option<&VersionCounters> {
        self.adapter.as_ref()?.counters.as_deref()
    }

    fn add_sequence(&mut self, request: SchedulerRequest, sink: OutputSink) {
        let index = sink.index;
        let sequence = OpenSequence {
            num_prompt_tokens: request.token_ids.len(),
            last_output_at: None,
            _abort_on_drop: self.driver.submit(request, sink),
        };
        self.open_sequences.insert(index, sequence);
    }

    async fn receive(&mut self) -> Result<(usize, TokenOutput)> {
        let outputs = self.outputs.as_mut().expect("the request has been submitted");
        let received = loop {
            match outputs.recv().await {
                // Tokens may have been in flight when a stop string ended their sequence.
                Some((index, _)) if !self.open_sequences.contains_key(&index) => {}
                Some((index, output)) => break output.map(|output| (index, output)),
                None => break Err(Error::shutting_down()),
            }
        };
        received.inspect_err(|error| self.fail(error))
    }

    fn record_timings(&mut self, submitted_at: Instant, admission: Admission) -> RequestTimings {
        let ready_at = admission.adapter_ready_at.unwrap_or(submitted_at).max(submitted_at);
        let timings = RequestTimings {
            adapter_wait: (self.adapter_resolved_at - self.arrived_at) + (ready_at - submitted_at),
            preparation: submitted_at - self.adapter_resolved_at,
            queue_wait: admission.admitted_at - ready_at,
            prefill: admission.admitted_at.elapsed(),
        };
        if self.adapter.is_some() {
            self.metrics.adapter_wait.observe(timings.adapter_wait.as_secs_f64());
        }
        self.metrics.queue_wait.observe(timings.queue_wait.as_secs_f64());
        if self.task == Task::Generation {
            self.metrics.time_to_first_token.observe(timings.time_to_first_token().as_secs_f64());
            if let Some(counters) = self.version_counters() {
                counters.observe_time_to_first_token(timings.time_to_first_token());
            }
        }
        self.timings = Some(timings);
        timings
    }

    /// Counts an output in the metrics and in the tenant's account.
    fn bill(&mut self, index: usize, output: &TokenOutput) {
        let metrics = &self.metrics;
        let account = self.account.as_ref().expect("the first output has opened the account");
        let sequence = self.open_sequences.get_mut(&index).expect("only open sequences are read");
        let now = Instant::now();
        match sequence.last_output_at.replace(now) {
            Some(previous) => metrics.time_per_token.observe((now - previous).as_secs_f64()),
            None => {
                let num_cached_tokens = output.admission.num_cached_tokens;
                metrics.prompt_tokens.inc_by(sequence.num_prompt_tokens as u64);
                metrics.cached_tokens.inc_by(num_cached_tokens as u64);
                // As in a response's usage, a prompt is billed once for all its sequences.
                if index.is_multiple_of(self.n) {
                    account.add_prompt(sequence.num_prompt_tokens, num_cached_tokens);
                }
            }
        }
        if self.task == Task::Generation {
            let num_accepted = u64::from(output.is_accepted_draft);
            metrics.accepted_draft_tokens.inc_by(num_accepted);
            metrics.draft_tokens.inc_by(num_accepted + output.num_rejected_draft_tokens as u64);
            metrics.generated_tokens.inc();
            account.add_generated_token();
            self.num_generated_tokens += 1;
        }
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        let (outcome, cause) = match &self.outcome {
            Outcome::Rejected => (RequestOutcome::Rejected, None),
            Outcome::Cancelled => (RequestOutcome::Cancelled, None),
            Outcome::Failed(error) => (RequestOutcome::Failed, Some(error.for_log())),
            Outcome::Finished => (RequestOutcome::Finished, None),
        };
        match self.version_counters() {
            Some(counters) => counters.record(outcome, self.arrived_at.elapsed()),
            // The API's own line lacks only the version.
            None if outcome == RequestOutcome::Rejected => return,
            None => {}
        }
        let is_generation = self.task == Task::Generation;
        let span = &self.request_span;
        span.set_attribute("gen_ai.usage.input_tokens", self.num_prompt_tokens as i64);
        if is_generation {
            span.set_attribute("gen_ai.usage.output_tokens", self.num_generated_tokens as i64);
        }

        let millis = |duration: Duration| duration.as_millis() as u64;
        let timings = self.timings;
        let time_to_first_token = timings.map(|timings| timings.time_to_first_token());
        let merge = self.adapter.as_ref().filter(|adapter| adapter.is_merge());
        let _entered = self.log_span.enter();
        info!(
            tenant = self.tenant.0,
            adapter = self.adapter.as_ref().map(|adapter| &*adapter.id),
            version = self.adapter.as_ref().and_then(ServedAdapter::version),
            member_versions = merge.and_then(ServedAdapter::joined_versions),
            inputs = (!is_generation).then_some(self.num_prompts),
            prompt_tokens = self.num_prompt_tokens,
            generated_tokens = is_generation.then_some(self.num_generated_tokens),
            adapter_wait_ms = timings.map(|timings| millis(timings.adapter_wait)),
            queue_wait_ms = timings.map(|timings| millis(timings.queue_wait)),
            first_token_ms = time_to_first_token.filter(|_| is_generation).map(millis),
            total_ms = millis(self.arrived_at.elapsed()),
            cause,
            "{:?} {}",
            self.task,
            outcome.label()
        );
    }
}
