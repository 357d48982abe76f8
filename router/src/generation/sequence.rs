//! One output, read token by token.

use super::encoded::Encoded;
use super::token::Token;
use crate::chat::{CallPart, Format, Layout, Parts, Reader};
use crate::proto;
use crate::scheduler::{Generated, Request};
use crate::text::{Detokenizer, Spelling, Stops};
use std::sync::Arc;
use tokenizers::Tokenizer;

/// What ends an output before its limit.
#[derive(Default)]
pub struct Ending {
    pub ignore_eos: bool,
    pub stops: Stops,
    pub stop_ids: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Finish {
    Length,
    /// An end-of-sequence token, or one of the request's stop tokens.
    Eos,
    Stop,
}

pub struct Piece {
    pub token: Token,
    pub was_drafted: bool,
    /// What this token releases of a chat's thought.
    pub reasoning: String,
    /// The answer that it releases, after stop strings and without tool calls.
    pub text: String,
    pub calls: Vec<CallPart>,
    pub finish: Option<Finish>,
}

/// How all outputs of a request are read.
pub(super) struct Reading {
    pub tokenizer: Arc<Tokenizer>,
    pub skips_special: bool,
    /// The special tokens that the format reads as text.
    pub marker_ids: Vec<u32>,
    /// A chat's reply stands on its own, where a completion continues its prompt.
    pub is_new_text: bool,
    pub ending: Ending,
    /// The tokens that end an output wherever they come.
    pub final_ids: Vec<u32>,
    pub min_tokens: usize,
    pub format: Format,
}

impl Reading {
    fn detokenizer(&self, prompt: &[u32]) -> Detokenizer {
        let spelling = Spelling::new(self.tokenizer.clone());
        let is_blank = self.skips_special && prompt.iter().all(|id| spelling.is_special(*id));
        // The text must be what its grammar has seen, a leading space too.
        let is_start = (self.is_new_text || is_blank) && self.format.answer.is_none();
        Detokenizer::new(spelling, is_start)
    }
}

pub struct Sequence {
    pub prompt: Arc<Encoded>,
    /// `None` if it is greedy.
    pub seed: Option<u64>,
    pub cached_tokens: usize,
    pub generated: usize,
    /// Of the tokens in its drafts.
    pub accepted: usize,
    pub rejected: usize,
    pub reader: Reader,
    max_new_tokens: usize,
    prompt_scores: Vec<proto::Token>,
    reading: Arc<Reading>,
    detokenizer: Detokenizer,
    stops: Stops,
}

impl Sequence {
    pub(super) fn new(reading: Arc<Reading>, prompt: Arc<Encoded>, request: &Request) -> Self {
        Self {
            seed: (request.sampling.temperature != 0.0).then_some(request.sampling.seed),
            cached_tokens: 0,
            generated: 0,
            accepted: 0,
            rejected: 0,
            reader: reading.format.reader(),
            max_new_tokens: request.tokens_left,
            prompt_scores: Vec::new(),
            detokenizer: reading.detokenizer(&prompt.ids),
            stops: reading.ending.stops.clone(),
            prompt,
            reading,
        }
    }

    pub fn is_at_limit(&self) -> bool {
        self.generated == self.max_new_tokens
    }

    /// With scores if the request asked for them. The first token never has one.
    pub fn prompt_tokens(&self) -> impl Iterator<Item = Token> {
        let mut detokenizer = Detokenizer::new(Spelling::new(self.reading.tokenizer.clone()), true);
        let last = self.prompt.ids.len() - 1;
        self.prompt.ids.iter().enumerate().map(move |(index, id)| {
            let score = index.checked_sub(1).and_then(|index| self.prompt_scores.get(index));
            let is_hidden = detokenizer.is_special(*id);
            Token::read(&mut detokenizer, *id, score, is_hidden, index == last).0
        })
    }

    pub(super) fn read(&mut self, generated: Generated) -> Piece {
        let Generated { token: score, is_last, was_drafted, prompt, admission, .. } = generated;
        self.generated += 1;
        self.accepted += usize::from(was_drafted);
        self.rejected += generated.rejected;
        if self.generated == 1 {
            (self.cached_tokens, self.prompt_scores) = (admission.cached, prompt);
        }
        let (id, reading) = (score.id, self.reading.clone());
        let is_stop_id = !self.reader.is_calling() && reading.ending.stop_ids.contains(&id);
        let is_ending = is_stop_id || reading.final_ids.contains(&id);
        let is_skipped = reading.skips_special
            && self.detokenizer.is_special(id)
            && !reading.marker_ids.contains(&id);
        let is_hidden = is_skipped || (is_ending && !(is_stop_id && self.stops.inclusive));
        let is_last = is_last || is_ending;
        let (token, added) =
            Token::read(&mut self.detokenizer, id, Some(&score), is_hidden, is_last);
        let mut parts = self.reader.push(added, is_last || is_hidden);
        if is_last {
            self.reader.finish(&mut parts, is_ending);
        }
        let Parts { reasoning, text, calls } = parts;
        let (mut text, stopped) = self.stop(text, (is_skipped && !is_ending).then_some(&token));
        let finish = match () {
            () if stopped => Some(Finish::Stop),
            () if is_ending => Some(Finish::Eos),
            () => is_last.then_some(Finish::Length),
        };
        if finish.is_some() || self.reader.is_calling() {
            text += &self.stops.flush();
        }
        Piece { token, was_drafted, reasoning, text, calls, finish }
    }

    /// The text that may go out, and whether a stop string has ended it.
    fn stop(&mut self, text: String, skipped: Option<&Token>) -> (String, bool) {
        if self.generated <= self.reading.min_tokens || self.reader.is_thinking() {
            return (text, false);
        }
        // The answer's text never shows the tag that closes the thought.
        if let Layout::Thought(thought) = self.reading.format.layout
            && self.reader.thought_pieces == self.generated
            && self.stops.includes(thought.tags()[1])
        {
            return (String::new(), true);
        }
        match (self.stops.push(&text), skipped) {
            ((text, false), Some(token)) => {
                let (more, stopped) = self.stops.push_hidden(&token.text);
                (text + &more, stopped)
            }
            (pushed, _) => pushed,
        }
    }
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
