//! Submits, times, bills and logs a request. Generation and pooling both take this path.

mod bill;
mod report;

pub use bill::{OutputKind, RequestShape};

use crate::driver::{Driver, OutputSink, SubmittedRequest};
use crate::metrics::Metrics;
use crate::request_context::RequestContext;
use crate::usage::{Ledger, Meter};
use bill::Bill;
use lorabay_scheduler::{Admission, SchedulerRequest, TokenOutput};
use lorabay_text::GrammarMatcher;
use lorabay_types::{Error, Result, Tenant};
use report::{Outcome, Report};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tracing::Span;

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

/// A sequence that the scheduler still works on.
struct OpenSequence {
    num_prompt_tokens: usize,
    last_output_at: Option<Instant>,
    request: SubmittedRequest,
}

/// Follows a request from its arrival to its end. Dropping it aborts the unfinished sequences, bills
/// the work done for them, and logs the outcome.
pub struct Submission {
    tenant: Arc<Tenant>,
    driver: Driver,
    metrics: Arc<Metrics>,
    ledger: Arc<Ledger>,
    /// Only `drop` takes this.
    report: Option<Report>,
    adapter_resolved_at: Instant,

    outputs: Option<UnboundedReceiver<(usize, Result<TokenOutput>)>>,
    /// The output that `submit` waited for, until `next_output` returns it.
    first_output: Option<(usize, TokenOutput)>,
    open_sequences: HashMap<usize, OpenSequence>,
    /// This is held from submission until the last output. Fields drop in order, so the sequences
    /// are aborted before their adapter's lease ends.
    context: Option<RequestContext>,
}

impl Submission {
    pub fn new(
        task: Task,
        tenant: Arc<Tenant>,
        driver: Driver,
        metrics: Arc<Metrics>,
        ledger: Arc<Ledger>,
    ) -> Self {
        Self {
            report: Some(Report::new(task, tenant.id)),
            tenant,
            driver,
            metrics,
            ledger,
            adapter_resolved_at: Instant::now(),
            outputs: None,
            first_output: None,
            open_sequences: HashMap::new(),
            context: None,
        }
    }

    pub fn on_adapter_resolved(&mut self, context: &RequestContext) {
        self.report().adapter = context.served_adapter.clone();
        self.adapter_resolved_at = Instant::now();
    }

    /// Reserves the request's tokens, sends each of its sequences to the scheduler, and waits for
    /// the first output.
    pub async fn submit(
        &mut self,
        context: RequestContext,
        requests: Vec<SchedulerRequest>,
        shape: RequestShape,
        grammar_matcher: Option<GrammarMatcher>,
    ) -> Result<RequestTimings> {
        let demand = shape.demand(&requests);
        let meter = Meter::open(self.ledger.clone(), &self.tenant, context.account(), demand);
        let meter = meter.inspect_err(|error| {
            // The refusal says nothing about the version, and must not count among its errors.
            self.report().adapter = None;
            self.fail(error);
        })?;
        self.report().bill = Some(Bill::new(meter, shape, &requests));
        self.context = Some(context);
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
            if index.is_multiple_of(shape.n) {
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
        self.first_output = Some((index, output));
        Ok(timings)
    }

    /// Returns the next output of any open sequence, with that sequence's index, and bills it.
    /// It returns `None` once all sequences are finished, and after an error.
    pub async fn next_output(&mut self) -> Option<Result<(usize, TokenOutput)>> {
        if self.open_sequences.is_empty() {
            return None;
        }
        if let Err(error) = self.bill().meter.check_rate() {
            self.fail(&error);
            return Some(Err(error));
        }
        let next = match self.first_output.take() {
            Some(first) => Ok(first),
            None => self.receive().await,
        };
        Some(next.inspect(|(index, output)| self.count_output(*index, output)))
    }

    /// Ends a sequence. The last one releases the adapter and the concurrency slots at once, even
    /// if the client is slow to read the response.
    pub fn finish_sequence(&mut self, index: usize) {
        self.open_sequences.remove(&index);
        if self.open_sequences.is_empty() {
            self.context = None;
            self.report().outcome = Outcome::Finished;
        }
    }

    /// Aborts all sequences, and records the cause.
    pub fn fail(&mut self, error: &Error) {
        self.open_sequences.clear();
        self.context = None;
        let was_submitted = self.outputs.is_some();
        self.report().outcome =
            if was_submitted { Outcome::Failed(error.clone()) } else { Outcome::Rejected };
    }

    /// Sets whether a drop means that the API has rejected the request, or that its client left.
    pub fn set_rejected_on_drop(&mut self, is_rejected: bool) {
        self.report().outcome = if is_rejected { Outcome::Rejected } else { Outcome::Cancelled };
    }

    pub fn set_log_span(&mut self, span: Span) {
        self.report().log_span = span;
    }

    pub fn request_span(&mut self) -> &Span {
        &self.report().request_span
    }

    fn report(&mut self) -> &mut Report {
        self.report.as_mut().expect("the submission has not been dropped")
    }

    fn bill(&mut self) -> &mut Bill {
        self.report().bill.as_mut().expect("the request has been submitted")
    }

    fn add_sequence(&mut self, request: SchedulerRequest, sink: OutputSink) {
        let index = sink.index;
        let sequence = OpenSequence {
            num_prompt_tokens: request.token_ids.len(),
            last_output_at: None,
            request: self.driver.submit(request, sink),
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
        let metrics = self.metrics.clone();
        let resolved_at = self.adapter_resolved_at;
        let report = self.report();
        let ready_at = admission.adapter_ready_at.unwrap_or(submitted_at).max(submitted_at);
        let timings = RequestTimings {
            adapter_wait: (resolved_at - report.arrived_at) + (ready_at - submitted_at),
            preparation: submitted_at - resolved_at,
            queue_wait: admission.admitted_at - ready_at,
            prefill: admission.admitted_at.elapsed(),
        };
        if report.adapter.is_some() {
            metrics.adapter_wait.observe(timings.adapter_wait.as_secs_f64());
        }
        metrics.queue_wait.observe(timings.queue_wait.as_secs_f64());
        if report.task == Task::Generation {
            metrics.time_to_first_token.observe(timings.time_to_first_token().as_secs_f64());
            if let Some(counters) = report.version_counters() {
                counters.observe_time_to_first_token(timings.time_to_first_token());
            }
        }
        report.timings = Some(timings);
        timings
    }

    /// Bills an output, and counts it in the server's throughput.
    fn count_output(&mut self, index: usize, output: &TokenOutput) {
        self.bill().add_output(index, output);
        let is_generation = self.report().task == Task::Generation;
        let metrics = &self.metrics;
        let sequence = self.open_sequences.get_mut(&index).expect("only open sequences are read");
        let now = Instant::now();
        match sequence.last_output_at.replace(now) {
            Some(previous) => metrics.time_per_token.observe((now - previous).as_secs_f64()),
            None => {
                metrics.prompt_tokens.inc_by(sequence.num_prompt_tokens as u64);
                metrics.cached_tokens.inc_by(output.admission.num_cached_tokens as u64);
            }
        }
        if is_generation {
            let num_accepted = u64::from(output.is_accepted_draft);
            metrics.accepted_draft_tokens.inc_by(num_accepted);
            metrics.draft_tokens.inc_by(num_accepted + output.num_rejected_draft_tokens as u64);
            metrics.generated_tokens.inc();
        }
    }
}

impl Drop for Submission {
    /// Sequences are still open only if the client has left. Only the driver knows how far they
    /// have got, so the bill is completed there.
    fn drop(&mut self) {
        if self.open_sequences.is_empty() {
            return;
        }
        if let Some((index, output)) = self.first_output.take() {
            self.count_output(index, &output);
        }
        let (Some(mut report), Some(mut outputs)) = (self.report.take(), self.outputs.take())
        else {
            return;
        };
        // A graceful shutdown waits for the context, and so for the bill.
        let context = self.context.take();
        let sequences = self.open_sequences.drain();
        let requests = sequences.map(|(index, sequence)| (index, sequence.request)).collect();
        self.driver.abort(requests, move |progress_by_index| {
            let bill = report.bill.as_mut().expect("the request has been submitted");
            while let Ok((index, output)) = outputs.try_recv() {
                if let Some(output) = output.ok().filter(|_| progress_by_index.contains_key(&index))
                {
                    bill.add_output(index, &output);
                }
            }
            for (index, progress) in progress_by_index {
                bill.add_aborted(index, progress);
            }
            drop((report, context));
        });
    }
}
