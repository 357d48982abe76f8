//! Decides what a request's outputs cost. The result equals the `usage` of its response.

use crate::usage::{Meter, TokenDemand};
use lorabay_scheduler::{PrefillProgress, SchedulerRequest, TokenOutput};

/// How a request's sequences relate to its response.
#[derive(Clone, Copy)]
pub struct RequestShape {
    /// The number of consecutive sequences that share a prompt.
    pub n: usize,
    pub output: OutputKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum OutputKind {
    /// The response has no generated tokens, as when a prompt is pooled or only scored.
    NoTokens,
    /// The request or its route sets a maximum length.
    Bounded,
    /// A sequence may fill the context.
    OpenEnded,
}

impl RequestShape {
    pub(super) fn demand(self, requests: &[SchedulerRequest]) -> TokenDemand {
        let prompts = requests.iter().step_by(self.n);
        let outputs = requests.iter().filter(|_| self.output != OutputKind::NoTokens);
        let is_open_ended = self.output == OutputKind::OpenEnded;
        TokenDemand {
            num_prompt_tokens: prompts.map(|request| request.token_ids.len() as u64).sum(),
            max_output_tokens: outputs.map(|request| request.num_remaining_tokens as u64).sum(),
            num_open_ended_sequences: if is_open_ended { requests.len() as u64 } else { 0 },
        }
    }
}

pub(super) struct Bill {
    pub meter: Meter,
    shape: RequestShape,
    prompts: Vec<Prompt>,
}

/// A prompt is billed once for all its sequences, with the cache hits of the first.
struct Prompt {
    num_tokens: usize,
    /// Whether any of its sequences has had an output.
    is_computed: bool,
    is_billed: bool,
}

impl Bill {
    pub fn new(meter: Meter, shape: RequestShape, requests: &[SchedulerRequest]) -> Self {
        let prompts = requests.iter().step_by(shape.n).map(|request| Prompt {
            num_tokens: request.token_ids.len(),
            is_computed: false,
            is_billed: false,
        });
        Self { meter, shape, prompts: prompts.collect() }
    }

    pub fn num_prompts(&self) -> usize {
        self.prompts.len()
    }

    pub fn add_output(&mut self, sequence_index: usize, output: &TokenOutput) {
        let prompt = &mut self.prompts[sequence_index / self.shape.n];
        prompt.is_computed = true;
        if sequence_index.is_multiple_of(self.shape.n) && !prompt.is_billed {
            prompt.is_billed = true;
            self.meter.add_prompt(prompt.num_tokens, output.admission.num_cached_tokens);
        }
        if self.shape.output != OutputKind::NoTokens {
            self.meter.add_generated_token();
        }
    }

    /// Bills what has been computed of an aborted sequence's prompt. Call this after the last
    /// [`Self::add_output`].
    pub fn add_aborted(&mut self, sequence_index: usize, progress: PrefillProgress) {
        let prompt = &self.prompts[sequence_index / self.shape.n];
        if sequence_index.is_multiple_of(self.shape.n) && !prompt.is_billed {
            let num_tokens =
                if prompt.is_computed { prompt.num_tokens } else { progress.num_tokens };
            self.meter.add_prompt(num_tokens, progress.num_cached_tokens);
        }
    }
}
