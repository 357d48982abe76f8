//! Builds LoRAX's generation responses and stream events.

use crate::http::response::Provenance;
use lorabay_engine::{
    DecodedToken, Delta, FinishReason, GenerationStream, Sequence, rank_by_mean_logprob,
};
use serde::Serialize;
use std::mem::take;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct GenerateReply {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
    #[serde(flatten)]
    provenance: Provenance,
}

#[derive(Serialize, ToSchema)]
pub struct StreamEvent {
    token: OutputToken,
    /// In the last event.
    generated_text: Option<String>,
    details: Option<Summary>,
    #[serde(flatten)]
    provenance: Provenance,
}

#[derive(Serialize, ToSchema)]
struct Summary {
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
    /// The tokens that a draft had right, and that so took no step of their own.
    skipped_tokens: usize,
    /// The candidates that lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    best_of_sequences: Option<Vec<Candidate>>,
}

#[derive(Serialize, ToSchema)]
struct Candidate {
    generated_text: String,
    #[serde(flatten)]
    output: OutputDetails,
}

#[derive(Serialize, ToSchema)]
struct OutputDetails {
    #[serde(flatten)]
    summary: Summary,
    prefill: Vec<ScoredToken>,
    tokens: Vec<OutputToken>,
}

#[derive(Serialize, ToSchema)]
struct ScoredToken {
    id: u32,
    text: String,
    /// Null for the first token of the prompt.
    logprob: Option<f32>,
}

#[derive(Serialize, ToSchema)]
struct OutputToken {
    #[serde(flatten)]
    token: ScoredToken,
    special: bool,
    skipped: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    alternative_tokens: Option<Vec<ScoredToken>>,
}

/// The parts that a request wants in its response.
pub struct ResponseOptions {
    /// The text that precedes the generated text, which is the prompt for `return_full_text`.
    pub prefix: String,
    pub details: bool,
    pub prefill: bool,
    pub top_logprobs: bool,
}

impl ResponseOptions {
    pub fn response(
        &self,
        generation: &GenerationStream,
        mut outputs: Vec<Vec<Delta>>,
    ) -> GenerateReply {
        let order = rank_by_mean_logprob(&outputs).into_iter();
        let mut candidates: Vec<_> = order
            .map(|index| self.candidate(&generation.sequences[index], take(&mut outputs[index])))
            .collect();
        let Candidate { generated_text, output } = candidates.remove(0);
        let best_of_sequences = (!candidates.is_empty()).then_some(candidates);
        let skipped_tokens = output.tokens.iter().filter(|token| token.skipped).count();
        let details = Details { output, skipped_tokens, best_of_sequences };
        GenerateReply {
            generated_text,
            details: self.details.then_some(details),
            provenance: Provenance::of(generation.adapter.as_ref()),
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
            provenance: Provenance::of(generation.adapter.as_ref()),
            generated_text: delta.finish_reason.map(|_| take(text)),
            details: delta
                .finish_reason
                .filter(|_| self.details)
                .map(|finish_reason| summary(sequence, finish_reason)),
            token: self.token(delta),
        }
    }

    fn candidate(&self, sequence: &Sequence, deltas: Vec<Delta>) -> Candidate {
        let finish_reason =
            deltas.last().and_then(|delta| delta.finish_reason).unwrap_or(FinishReason::Length);
        let prefill = self.prefill.then(|| sequence.prompt_tokens());
        Candidate {
            generated_text: deltas
                .iter()
                .fold(self.prefix.clone(), |text, delta| text + &delta.text),
            output: OutputDetails {
                summary: summary(sequence, finish_reason),
                prefill: prefill.into_iter().flatten().map(scored_token).collect(),
                tokens: deltas.into_iter().map(|delta| self.token(delta)).collect(),
            },
        }
    }

    fn token(&self, Delta { mut token, is_accepted_draft, text, .. }: Delta) -> OutputToken {
        let top_logprobs = take(&mut token.top_logprobs).into_iter().map(scored_token);
        if !token.special {
            token.text = text;
        }
        OutputToken {
            special: token.special,
            skipped: is_accepted_draft,
            alternative_tokens: self.top_logprobs.then(|| top_logprobs.collect()),
            token: scored_token(token),
        }
    }
}

fn scored_token(DecodedToken { id, text, logprob, .. }: DecodedToken) -> ScoredToken {
    ScoredToken { id, text, logprob }
}

fn summary(sequence: &Sequence, finish_reason: FinishReason) -> Summary {
    Summary {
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
