//! What LoRAX's clients get.

use crate::generation::{Finish, Piece, Running, Sequence, Token, likeliest_first};
use crate::http::reply::Provenance;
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
    finish_reason: FinishReason,
    prompt_tokens: usize,
    generated_tokens: usize,
    /// Null if the output is greedy.
    seed: Option<u64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FinishReason {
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

/// What the request asked to see.
pub struct Shown {
    /// Comes before the generated text.
    pub prefix: String,
    pub details: bool,
    pub prefill: bool,
    pub alternatives: bool,
}

impl Shown {
    pub fn reply(&self, running: &Running, mut outputs: Vec<Vec<Piece>>) -> GenerateReply {
        let order = likeliest_first(&outputs).into_iter();
        let mut others: Vec<_> = order
            .map(|index| self.candidate(&running.sequences[index], take(&mut outputs[index])))
            .collect();
        let Candidate { generated_text, output } = others.remove(0);
        let best_of_sequences = (!others.is_empty()).then_some(others);
        let skipped_tokens = output.tokens.iter().filter(|token| token.skipped).count();
        let details = Details { output, skipped_tokens, best_of_sequences };
        GenerateReply {
            generated_text,
            details: self.details.then_some(details),
            provenance: Provenance::of(running.adapter.as_ref()),
        }
    }

    /// `text` gathers the output.
    pub fn event(&self, running: &Running, piece: Piece, text: &mut String) -> StreamEvent {
        *text += &piece.text;
        let sequence = &running.sequences[0];
        StreamEvent {
            provenance: Provenance::of(running.adapter.as_ref()),
            generated_text: piece.finish.map(|_| take(text)),
            details: piece.finish.filter(|_| self.details).map(|finish| summary(sequence, finish)),
            token: self.token(piece),
        }
    }

    fn candidate(&self, sequence: &Sequence, pieces: Vec<Piece>) -> Candidate {
        let finish = pieces.last().and_then(|piece| piece.finish).unwrap_or(Finish::Length);
        let prefill = self.prefill.then(|| sequence.prompt_tokens());
        Candidate {
            generated_text: pieces
                .iter()
                .fold(self.prefix.clone(), |text, piece| text + &piece.text),
            output: OutputDetails {
                summary: summary(sequence, finish),
                prefill: prefill.into_iter().flatten().map(scored).collect(),
                tokens: pieces.into_iter().map(|piece| self.token(piece)).collect(),
            },
        }
    }

    fn token(&self, Piece { mut token, was_drafted, text, .. }: Piece) -> OutputToken {
        let alternatives = take(&mut token.alternatives).into_iter().map(scored);
        if !token.special {
            token.text = text;
        }
        OutputToken {
            special: token.special,
            skipped: was_drafted,
            alternative_tokens: self.alternatives.then(|| alternatives.collect()),
            token: scored(token),
        }
    }
}

fn scored(Token { id, text, logprob, .. }: Token) -> ScoredToken {
    ScoredToken { id, text, logprob }
}

fn summary(sequence: &Sequence, finish: Finish) -> Summary {
    Summary {
        finish_reason: match finish {
            Finish::Eos if !sequence.is_at_limit() => FinishReason::EosToken,
            Finish::Stop if !sequence.is_at_limit() => FinishReason::StopSequence,
            _ => FinishReason::Length,
        },
        prompt_tokens: sequence.prompt.ids.len(),
        generated_tokens: sequence.generated,
        seed: sequence.seed,
    }
}
