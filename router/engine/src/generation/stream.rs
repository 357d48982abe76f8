//! Streams the output of a generation request.

use super::attributes::record_finish_reasons;
use super::{Delta, FinishReason, Sequence, ValidRequest};
use crate::memory::{BUFFERED_BYTES_PER_JSON_BYTE, MemoryReservation};
use crate::request_context::{RequestContext, ServedAdapter};
use crate::submission::{RequestShape, RequestTimings, Submission};
use lorabay_types::{Requester, Result, Work};
use std::time::Instant;
use tracing::{Instrument, info_span};

/// A request that has produced its first token. Dropping it aborts the rest.
pub struct GenerationStream {
    pub adapter: Option<ServedAdapter>,
    pub requester: Requester,
    /// The `n` sequences of each prompt, prompt by prompt.
    pub sequences: Vec<Sequence>,
    pub n: usize,
    /// Whether each token comes with the set of tokens that it was sampled from.
    pub has_sampling_masks: bool,
    pub timings: RequestTimings,
    pub first_token_at: Instant,
    submission: Submission,
    finish_reasons: Vec<FinishReason>,
    /// This covers the deltas that `collect` has buffered.
    output_memory: MemoryReservation,
    prompt_memory: MemoryReservation,
}

impl GenerationStream {
    /// Submits a request, and waits for its first token.
    pub(crate) async fn start(
        request: ValidRequest,
        shape: RequestShape,
        context: RequestContext,
        mut submission: Submission,
        output_memory: MemoryReservation,
    ) -> Result<Self> {
        let adapter = context.served_adapter.clone();
        let requester = context.requester();
        let timings = submission
            .submit(context, request.scheduler_requests, shape, request.grammar_matcher)
            .instrument(info_span!("first_token"))
            .await?;
        submission.set_log_span(info_span!("decode"));
        Ok(Self {
            adapter,
            requester,
            sequences: request.sequences,
            n: request.n,
            has_sampling_masks: request.has_sampling_masks,
            timings,
            first_token_at: Instant::now(),
            submission,
            finish_reasons: Vec::new(),
            output_memory,
            prompt_memory: request.prompt_memory,
        })
    }

    /// Returns the next delta of any sequence, with that sequence's index. It returns `None` after
    /// the last delta, and after an error.
    pub async fn next(&mut self) -> Option<Result<(usize, Delta)>> {
        let (index, output) = match self.submission.next_output().await? {
            Ok(next) => next,
            Err(error) => return Some(Err(error)),
        };
        let delta = self.sequences[index].process_output(output);
        if let Some(reason) = delta.finish_reason {
            self.finish_reasons.push(reason);
            self.submission.finish_sequence(index);
        }
        Some(Ok((index, delta)))
    }

    /// Waits for all sequences to finish, and returns the deltas of each.
    pub async fn collect(&mut self) -> Result<Vec<Vec<Delta>>> {
        let mut outputs: Vec<_> = self.sequences.iter().map(|_| Vec::new()).collect();
        while let Some(next) = self.next().await {
            let (index, delta) = next?;
            let reserved = self.output_memory.grow(delta.token.buffered_bytes());
            reserved.inspect_err(|error| self.submission.fail(error))?;
            outputs[index].push(delta);
        }
        Ok(outputs)
    }

    /// Returns the queue in which to build a response from the prompts and the collected deltas.
    pub fn response_work(&self) -> Work {
        let num_buffered_bytes = self.prompt_memory.bytes() + self.output_memory.bytes();
        let num_tokens = self.num_prompt_tokens() * self.n;
        Work::for_output(num_tokens + num_buffered_bytes / BUFFERED_BYTES_PER_JSON_BYTE)
    }

    /// Returns the first sequence of each prompt.
    pub fn first_sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.sequences.iter().step_by(self.n)
    }

    pub fn num_prompt_tokens(&self) -> usize {
        self.first_sequences().map(|sequence| sequence.prompt.token_ids.len()).sum()
    }

    pub fn num_generated_tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.num_generated_tokens).sum()
    }
}

impl Drop for GenerationStream {
    fn drop(&mut self) {
        record_finish_reasons(self.submission.request_span(), &self.finish_reasons);
    }
}
