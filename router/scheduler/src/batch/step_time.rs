//! Lowers a step's token budget, so that a long prompt on a slow model does not stall the streams.
//!
//! A step should take no longer than [`StepTimeConfig::target`] while a stream waits for its next
//! token. Otherwise it may take three times as long, which is more efficient and only delays
//! requests that arrive meanwhile. The budget always has room for every decode, and for as many
//! prompt tokens again. Smaller steps would not bring a stream's next token any sooner, and the
//! bounds in [`super::sharing`] need that half.
//!
//! One earlier step predicts the time of a token. A step also has a fixed cost, so a small one
//! overstates that time. The prediction therefore falls with any step that beats it, and rises only
//! with one that misses the target. A model whose steps never miss it keeps its whole budget, and
//! after a passing delay the budget is back within a few steps.

use super::Batch;
use super::request_state::RequestState;
use lorabay_types::proto::ShardInfo;
use std::time::{Duration, Instant};

/// A step may take this many times its target while no stream waits.
const SLACK_WITHOUT_STREAMS: u32 = 3;
/// A token's attention costs as much as its matmuls at about this context length in a small model,
/// and at a greater one in a large model. Predictions for a longer context therefore err on the
/// slow side.
const BREAK_EVEN_CONTEXT: f64 = 2048.0;
/// The bytes of weights that a CPU thread applies to a token in a second. This fits 4-bit weights,
/// and errs on the slow side for wider ones.
const WEIGHT_BYTES_PER_THREAD_SECOND: f64 = 50e9;

#[derive(Clone, Copy, Debug)]
pub struct StepTimeConfig {
    /// The longest that a step should keep a stream waiting.
    pub target: Duration,
    /// The budget never falls below this, since matmuls with fewer rows are inefficient.
    pub min_tokens: usize,
    /// The time of a token, until a step has been measured.
    pub initial_token_time: Duration,
}

impl Default for StepTimeConfig {
    fn default() -> Self {
        Self { target: Duration::from_secs(1), min_tokens: 16, initial_token_time: Duration::ZERO }
    }
}

impl From<&ShardInfo> for StepTimeConfig {
    fn from(info: &ShardInfo) -> Self {
        if info.device != "cpu" {
            return Self::default();
        }
        let bytes_per_second = WEIGHT_BYTES_PER_THREAD_SECOND * f64::from(info.threads.max(1));
        let seconds = info.weight_bytes as f64 / bytes_per_second;
        Self { initial_token_time: Duration::from_secs_f64(seconds), ..Self::default() }
    }
}

/// The work in one step.
#[derive(Clone, Copy, Default)]
pub struct StepSize {
    num_tokens: usize,
    /// The sum of its tokens' context lengths.
    total_context: usize,
}

impl StepSize {
    pub fn add(&mut self, req: &RequestState) {
        let num_tokens = req.num_scheduled_tokens + req.num_draft_tokens;
        self.num_tokens += num_tokens;
        self.total_context += num_tokens * (req.next_position() + num_tokens / 2);
    }
}

/// Predicts the time of a token from the steps so far.
pub struct StepTimer {
    config: StepTimeConfig,
    /// The seconds per token of the step that predicts the others, and its mean context length.
    token_seconds: f64,
    context: usize,
    last_answered_at: Option<Instant>,
}

impl StepTimer {
    pub fn new(config: StepTimeConfig) -> Self {
        let token_seconds = config.initial_token_time.as_secs_f64();
        Self { config, token_seconds, context: 0, last_answered_at: None }
    }

    /// Learns from a step that has just been answered.
    pub fn record(&mut self, size: StepSize, sent_at: Instant, now: Instant) {
        // With two steps in flight, a step begins only when the one before it ends.
        let began_at = self.last_answered_at.replace(now).map_or(sent_at, |at| at.max(sent_at));
        let duration = now - began_at;
        let Some(context) = size.total_context.checked_div(size.num_tokens) else { return };
        let token_seconds = duration.as_secs_f64() / size.num_tokens as f64;
        let was_too_long =
            duration > self.config.target && size.num_tokens >= self.config.min_tokens;
        if was_too_long || token_seconds < self.predict_token_seconds(context) {
            self.token_seconds = token_seconds;
            self.context = context;
        }
    }

    /// Assumes that a shorter context saves nothing, and that a longer one costs the most it can.
    fn predict_token_seconds(&self, context: usize) -> f64 {
        let cost = |context: usize| BREAK_EVEN_CONTEXT + context as f64;
        self.token_seconds * cost(context.max(self.context)) / cost(self.context)
    }
}

impl Batch {
    /// Returns the token budget of the next step, for the requests that are running now.
    pub(super) fn timed_budget(&self) -> usize {
        let StepTimeConfig { mut target, min_tokens, .. } = self.config.step_time;
        if !self.running.iter().any(RequestState::is_streaming) {
            target = target.saturating_mul(SLACK_WITHOUT_STREAMS);
        }
        let mut num_decodes = 0;
        let mut longest_context = 0;
        for req in &self.running {
            match req.token_demand() {
                0 => {}
                1 => num_decodes += 1,
                _ => longest_context = longest_context.max(req.next_position()),
            }
        }
        let token_seconds = self.step_timer.predict_token_seconds(longest_context);
        let affordable = (target.as_secs_f64() / token_seconds) as usize;
        affordable.max(min_tokens).max(2 * num_decodes).min(self.config.max_num_batched_tokens)
    }

    /// Shortens the step's chunks if it has admitted a request that lowers the budget, as one with
    /// a long cached prefix does.
    pub(super) fn shorten_for_admitted(&mut self) {
        let budget = self.timed_budget();
        let num_scheduled = self.step_budget - self.remaining_budget();
        self.step_budget = self.step_budget.min(budget);
        if num_scheduled > budget {
            for req in self.running.iter_mut().filter(|req| req.num_scheduled_tokens > 1) {
                let shortened = req.num_scheduled_tokens * budget / num_scheduled;
                req.num_scheduled_tokens = shortened.max(1);
            }
        }
    }
}
