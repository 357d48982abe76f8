//! Builds LoRAX's generation responses and stream events.

use crate::http::response::AdapterVersionFields;
use lorabay_engine::{
    DecodedToken, Delta, FinishReason, GenerationStream, Sequence, rank_by_mean_logprob,
};
use serde::Serialize;
use std::mem::take;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
#[schema(as = GenerateReply)]
pub struct GenerateResponse {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
    #[serde(flatten)]
    adapter_version: AdapterVersionFields,
}

#[derive(Serialize, ToSchema)]
pub struct StreamEvent {
    token: OutputToken,
    /// The whole output. Only the last event has it.
    generated_text: Option<String>,
    details: Option<SequenceSummary>,
    #[serde(flatten)]
    adapter_version: AdapterVersionFields,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Summary)]
struct SequenceSummary {
    finish_reason: LoraxFinishReason,
    prompt_tokens: usize,
    generated_tokens: usize,
    /// Null if the output is greedy.
    seed: Option<u64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = FinishReason)]
enum LoraxFinishReason {
    Length,
    EosToken,
    StopSequence,
}

#[derive(Serialize, ToSchema)]
struct Details {
    #[serde(flatten)]
    output: OutputDetails,
    /// The number of accepted draft tokens.
    skipped_tokens: usize,
    /// With `best_of`, the other sequences.
    #[serde(skip_serializing_if = "Option::is_none")]
    best_of_sequences: Option<Vec<SequenceOutput>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Candidate)]
struct SequenceOutput {
    generated_text: String,
    #[serde(flatten)]
    output: OutputDetails,
}

#[derive(Serialize, ToSchema)]
struct OutputDetails {
    #[serde(flatten)]
    summary: SequenceSummary,
    prefill: Vec<TokenWithLogprob>,
    tokens: Vec<OutputToken>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ScoredToken)]
struct TokenWithLogprob {
    id: u32,
    text: String,
    /// Null for the first token of the prompt.
    logprob: Option<f32>,
}

#[derive(Serialize, ToSchema)]
struct OutputToken {
    #[serde(flatten)]
    token: TokenWithLogprob,
    special: bool,
    skipped: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    alternative_tokens: Option<Vec<TokenWithLogprob>>,
}

/// The parts that a request wants in its response.
pub struct ResponseOptions {
    /// The text that precedes the generated text, which is the prompt for `return_full_text`.
    pub prefix: String,
    pub details: bool,
    pub prompt_logprobs: bool,
    pub top_logprobs: bool,
}

impl ResponseOptions {
    pub fn response(
        &self,
        generation: &GenerationStream,
        mut outputs: Vec<Vec<Delta>>,
    ) -> GenerateResponse {
        let order = rank_by_mean_logprob(&outputs).into_iter();
        let mut sequences: Vec<_> = order
            .map(|index| {
                self.sequence_output(&generation.sequences[index], take(&mut outputs[index]))
            })
            .collect();
        let SequenceOutput { generated_text, output } = sequences.remove(0);
        let best_of_sequences = (!sequences.is_empty()).then_some(sequences);
        let skipped_tokens = output.tokens.iter().filter(|token| token.skipped).count();
        let details = Details { output, skipped_tokens, best_of_sequences };
        GenerateResponse {
            generated_text,
            details: self.details.then_some(details),
            adapter_version: AdapterVersionFields::new(generation.adapter.as_ref()),
        }
    }

    /// Builds the event for one token. `text` accumulates the output for the last event.
    pub fn event(
        &self,
        generation: &GenerationStream,
        delta: Delta,
        text: &mut String,
    ) -> StreamEvent {
        *text += &delta.text;
        let sequence = &generation.sequences[0];
        StreamEvent {
            adapter_version: AdapterVersionFields::new(generation.adapter.as_ref()),
            generated_text: delta.finish_reason.map(|_| take(text)),
            details: delta
                .finish_reason
                .filter(|_| self.details)
                .map(|finish_reason| summary(sequence, finish_reason)),
            token: self.token(delta),
        }
    }

    fn sequence_output(&self, sequence: &Sequence, deltas: Vec<Delta>) -> SequenceOutput {
        let finish_reason =
            deltas.last().and_then(|delta| delta.finish_reason).unwrap_or(FinishReason::Length);
        let prefill = self.prompt_logprobs.then(|| sequence.prompt_tokens());
        SequenceOutput {
            generated_text: deltas
                .iter()
                .fold(self.prefix.clone(), |text, delta| text + &delta.text),
            output: OutputDetails {
                summary: summary(sequence, finish_reason),
                prefill: prefill.into_iter().flatten().map(token_with_logprob).collect(),
                tokens: deltas.into_iter().map(|delta| self.token(delta)).collect(),
            },
        }
    }

    fn token(&self, Delta { mut token, is_accepted_draft, text, .. }: Delta) -> OutputToken {
        let top_logprobs = take(&mut token.top_logprobs).into_iter().map(token_with_logprob);
        if !token.special {
            token.text = text;
        }
        OutputToken {
            special: token.special,
            skipped: is_accepted_draft,
            alternative_tokens: self.top_logprobs.then(|| top_logprobs.collect()),
            token: token_with_logprob(token),
        }
    }
}

fn token_with_logprob(DecodedToken { id, text, logprob, .. }: DecodedToken) -> TokenWithLogprob {
    TokenWithLogprob { id, text, logprob }
}

fn summary(sequence: &Sequence, finish_reason: FinishReason) -> SequenceSummary {
    SequenceSummary {
        finish_reason: match finish_reason {
            FinishReason::Eos if !sequence.has_reached_max_tokens() => LoraxFinishReason::EosToken,
            FinishReason::Stop if !sequence.has_reached_max_tokens() => {
                LoraxFinishReason::StopSequence
            }
            _ => LoraxFinishReason::Length,
        },
        prompt_tokens: sequence.prompt.token_ids.len(),
        generated_tokens: sequence.num_generated_tokens,
        seed: sequence.seed,
    }
}
