//! One output, read token by token.

use super::Ending;
use super::prompt::Encoded;
use crate::chat::{CallPart, CallReader};
use crate::proto;
use crate::scheduler::{Generated, Request};
use crate::text::{Detokenizer, Stops};
use std::sync::Arc;
use tokenizers::Tokenizer;

#[derive(Clone, Copy, PartialEq)]
pub enum Finish {
    Length,
    /// An end-of-sequence token, or one of the request's stop tokens.
    Eos,
    Stop,
}

pub struct Token {
    pub id: u32,
    /// What it adds to the text, or its own name if it is special.
    pub text: String,
    pub special: bool,
    pub logprob: Option<f32>,
    pub rank: u32,
    /// The likeliest tokens at its position, best first. It may be among them.
    pub alternatives: Vec<Token>,
}

pub struct Piece {
    pub token: Token,
    /// The output that this token releases, after stop strings and without tool calls.
    pub text: String,
    pub calls: Vec<CallPart>,
    pub finish: Option<Finish>,
}

/// How all outputs of a request are read.
pub(super) struct Reading {
    pub tokenizer: Arc<Tokenizer>,
    pub skips_special: bool,
    pub ending: Ending,
    /// The tokens that end an output wherever they come.
    pub final_ids: Vec<u32>,
    pub min_tokens: usize,
    pub calls: Option<CallReader>,
}

pub struct Sequence {
    pub prompt: Arc<Encoded>,
    /// `None` if it is greedy.
    pub seed: Option<u64>,
    pub cached_tokens: usize,
    pub generated: usize,
    max_new_tokens: usize,
    prompt_scores: Vec<proto::Token>,
    reading: Arc<Reading>,
    detokenizer: Detokenizer,
    stops: Stops,
    calls: Option<CallReader>,
}

impl Sequence {
    pub(super) fn new(reading: Arc<Reading>, prompt: Arc<Encoded>, request: &Request) -> Self {
        Self {
            seed: (request.sampling.temperature != 0.0).then_some(request.sampling.seed),
            cached_tokens: 0,
            generated: 0,
            max_new_tokens: request.tokens_left,
            prompt_scores: Vec::new(),
            detokenizer: Detokenizer::new(
                reading.tokenizer.clone(),
                &prompt.ids,
                reading.skips_special,
            ),
            stops: reading.ending.stops.clone(),
            calls: reading.calls.clone(),
            prompt,
            reading,
        }
    }

    pub fn is_at_limit(&self) -> bool {
        self.generated == self.max_new_tokens
    }

    pub fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| calls.count > 0)
    }

    /// With scores if the request asked for them. The first token never has one.
    pub fn prompt_tokens(&self) -> Vec<Token> {
        let mut detokenizer = Detokenizer::new(self.reading.tokenizer.clone(), &[], true);
        let scores = std::iter::once(None)
            .chain(self.prompt_scores.iter().map(Some))
            .chain(std::iter::repeat(None));
        let last = self.prompt.ids.len() - 1;
        let tokens = self.prompt.ids.iter().zip(scores).enumerate();
        tokens
            .map(|(index, (id, score))| read(&mut detokenizer, *id, score, false, index == last).0)
            .collect()
    }

    pub(super) fn read(&mut self, generated: Generated) -> Piece {
        let (Generated { token, is_last, .. }, reading) = (&generated, &self.reading);
        self.generated += 1;
        let is_in_call = self.calls.as_ref().is_some_and(CallReader::has_begun);
        let is_stop_id = !is_in_call && reading.ending.stop_ids.contains(&token.id);
        let is_ending = is_stop_id || reading.final_ids.contains(&token.id);
        let (is_hidden, is_last) =
            (is_ending && !(is_stop_id && self.stops.inclusive), is_ending || *is_last);
        let (token, added) = read(&mut self.detokenizer, token.id, Some(token), is_hidden, is_last);
        let (added, calls) = match &mut self.calls {
            Some(calls) => calls.push(&added, is_last),
            None => (added, Vec::new()),
        };
        let (mut text, stopped) = if self.generated > reading.min_tokens {
            self.stops.push(&added)
        } else {
            (added, false)
        };
        let finish = match () {
            () if stopped => Some(Finish::Stop),
            () if is_ending => Some(Finish::Eos),
            () => is_last.then_some(Finish::Length),
        };
        if finish.is_some() || !calls.is_empty() {
            text += &self.stops.flush();
        }
        if self.generated == 1 {
            (self.cached_tokens, self.prompt_scores) =
                (generated.admission.cached, generated.prompt);
        }
        Piece { token, text, calls, finish }
    }
}

/// Also returns what the token adds to the text.
fn read(
    detokenizer: &mut Detokenizer,
    id: u32,
    score: Option<&proto::Token>,
    is_hidden: bool,
    is_last: bool,
) -> (Token, String) {
    let describe = |detokenizer: &Detokenizer, id, score: Option<&proto::Token>, text| Token {
        id,
        text,
        special: detokenizer.is_special(id),
        logprob: score.map(|score| score.logprob),
        rank: score.map_or(0, |score| score.rank),
        alternatives: Vec::new(),
    };
    // A filter or a grammar may leave fewer tokens than were asked for.
    let possible = score
        .iter()
        .flat_map(|score| &score.alternatives)
        .filter(|other| other.logprob.is_finite());
    let mut alternatives: Vec<_> = possible
        .map(|other| describe(detokenizer, other.id, Some(other), detokenizer.preview(other.id)))
        .collect();

    let mut added = if is_hidden { String::new() } else { detokenizer.push(id) };
    if is_last {
        added += &detokenizer.flush();
    }
    let special = is_hidden || detokenizer.is_special(id);
    let text = if special { detokenizer.literal(id) } else { added.clone() };
    alternatives
        .iter_mut()
        .filter(|other| other.id == id)
        .for_each(|same| same.text = text.clone());
    (Token { special, alternatives, ..describe(detokenizer, id, score, text) }, added)
}

/// The indices of scored outputs, by their mean log-probability.
pub fn likeliest_first(outputs: &[Vec<Piece>]) -> Vec<usize> {
    let mean = |pieces: &Vec<Piece>| {
        pieces.iter().filter_map(|piece| piece.token.logprob).sum::<f32>() / pieces.len() as f32
    };
    let (means, mut order): (Vec<_>, Vec<_>) = outputs.iter().map(mean).zip(0..).unzip();
    order.sort_by(|a: &usize, b: &usize| means[*b].total_cmp(&means[*a]));
    order
}
