//! Records how a request ended: in the log, in its trace and in its version's metrics.

use super::bill::Bill;
use super::{RequestTimings, Task};
use crate::metrics::{RequestOutcome, VersionCounters};
use crate::request_context::ServedAdapter;
use lorabay_types::{Error, TenantId};
use std::time::{Duration, Instant};
use tracing::{Span, info};
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// What the log says of a request if its submission is dropped at this moment.
pub(super) enum Outcome {
    /// It failed before it reached the scheduler. The API logs that, with the status.
    Rejected,
    /// The client left.
    Cancelled,
    Failed(Error),
    Finished,
}

/// What is known about a request so far. Dropping it records that.
pub(super) struct Report {
    pub task: Task,
    tenant: TenantId,
    pub adapter: Option<ServedAdapter>,
    /// The span of the API call, which receives the token counts.
    pub request_span: Span,
    /// The span in which the outcome is logged.
    pub log_span: Span,
    pub outcome: Outcome,
    pub arrived_at: Instant,
    /// This is set when the first output arrives.
    pub timings: Option<RequestTimings>,
    /// This is set when the request is submitted.
    pub bill: Option<Bill>,
}

impl Report {
    pub fn new(task: Task, tenant: TenantId) -> Self {
        Self {
            task,
            tenant,
            adapter: None,
            request_span: Span::current(),
            log_span: Span::current(),
            outcome: Outcome::Cancelled,
            arrived_at: Instant::now(),
            timings: None,
            bill: None,
        }
    }

    pub fn version_counters(&self) -> Option<&VersionCounters> {
        self.adapter.as_ref()?.counters.as_deref()
    }
}

impl Drop for Report {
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
        let usage = self.bill.as_ref().map(|bill| bill.meter.billed()).unwrap_or_default();
        let span = &self.request_span;
        span.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens as i64);
        if is_generation {
            span.set_attribute("gen_ai.usage.output_tokens", usage.completion_tokens as i64);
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
            inputs = (!is_generation).then(|| self.bill.as_ref().map_or(0, Bill::num_prompts)),
            prompt_tokens = usage.prompt_tokens,
            cached_tokens = usage.cached_tokens,
            generated_tokens = is_generation.then_some(usage.completion_tokens),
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
