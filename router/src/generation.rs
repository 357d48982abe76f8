//! The one request that every HTTP dialect translates into, and its way from prompt to text.

use crate::App;
use crate::driver::{Lease, Replies};
use crate::error::{Kind, Result, require};
use crate::naming::Selector;
use crate::proto::{self, Sampling, Scoring};
use crate::scheduler::{Generated, Request};
use crate::text::{Detokenizer, Stops, Vocabulary};
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Generation {
    pub selector: Selector,
    pub prompt: Prompt,
    /// At least one. By default, as many as fit.
    pub max_new_tokens: Option<usize>,
    pub ignore_eos: bool,
    pub stops: Stops,
    pub sampling: Sampling,
    pub scoring: Scoring,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Finish {
    Length,
    Eos,
    Stop,
}

pub struct Token {
    pub id: u32,
    /// What it adds to the text, or its own name if it is special.
    pub text: String,
    pub logprob: Option<f32>,
    pub special: bool,
    pub alternatives: Vec<(String, f32)>,
}

pub struct Piece {
    pub token: Token,
    /// The output that this token releases, after stop strings.
    pub text: String,
    pub finish: Option<Finish>,
}

/// A request that has produced its first token. Dropping it cancels the rest.
pub struct Running {
    pub prompt: Vec<u32>,
    pub cached_tokens: usize,
    pub digest: Option<Arc<str>>,
    pub generated: usize,
    vocabulary: Vocabulary,
    prompt_scores: Vec<proto::Token>,
    max_new_tokens: usize,
    eos_ids: Vec<u32>,
    detokenizer: Detokenizer,
    stops: Stops,
    first: Option<Generated>,
    /// Given up with the last token, so that a slow reader holds nothing.
    claims: Option<(Replies, Option<Lease>, OwnedSemaphorePermit)>,
}

impl Generation {
    /// Waits for the first token, so that any error before it can have a real HTTP status.
    pub async fn start(self, app: &App) -> Result<Running> {
        check_sampling(&self.sampling)?;
        let permit = app.permits.clone().try_acquire_owned().map_err(|_| {
            Kind::Overloaded.error(format!(
                "Model is overloaded: --max-concurrent-requests is {}",
                app.config.max_concurrent_requests
            ))
        })?;
        let lease = app.names.resolve(self.selector).await?;
        let vocabulary = lease.as_ref().map_or(&app.vocabulary, |lease| &lease.vocabulary).clone();
        let prompt = tokenize(self.prompt, &vocabulary).await?;
        let max_new_tokens = check_lengths(app, prompt.len(), self.max_new_tokens)?;
        let eos_ids = if self.ignore_eos { Vec::new() } else { vocabulary.eos_ids.clone() };
        let mut replies = app.driver.submit(Request {
            adapter: lease.as_ref().map(|lease| lease.handle),
            tokens: prompt.clone(),
            tokens_left: max_new_tokens,
            eos_ids: eos_ids.clone(),
            sampling: self.sampling,
            scoring: self.scoring,
        });
        let mut first = replies.next().await?;
        Ok(Running {
            detokenizer: Detokenizer::new(vocabulary.tokenizer.clone(), &prompt),
            prompt,
            cached_tokens: first.cached,
            digest: lease.as_ref().map(|lease| lease.digest.clone()),
            generated: 0,
            vocabulary,
            prompt_scores: std::mem::take(&mut first.prompt),
            max_new_tokens,
            eos_ids,
            stops: self.stops,
            first: Some(first),
            claims: Some((replies, lease, permit)),
        })
    }
}

impl Running {
    /// `None` after the last piece or an error.
    pub async fn next(&mut self) -> Option<Result<Piece>> {
        let generated = match self.first.take() {
            Some(first) => Ok(first),
            None => self.claims.as_mut()?.0.next().await,
        };
        let piece = generated.map(|generated| self.piece(generated));
        if !piece.as_ref().is_ok_and(|piece| piece.finish.is_none()) {
            self.claims = None;
        }
        Some(piece)
    }

    pub async fn collect(&mut self) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        while let Some(piece) = self.next().await {
            pieces.push(piece?);
        }
        Ok(pieces)
    }

    /// With scores if the request asked for them. The first token never has one.
    pub fn prompt_tokens(&self) -> Vec<Token> {
        let mut detokenizer = Detokenizer::new(self.vocabulary.tokenizer.clone(), &[]);
        let scores = std::iter::once(None)
            .chain(self.prompt_scores.iter().map(Some))
            .chain(std::iter::repeat(None));
        let mut tokens: Vec<_> = self
            .prompt
            .iter()
            .zip(scores)
            .map(|(id, score)| read(&mut detokenizer, *id, score, false))
            .collect();
        if let Some(last) = tokens.last_mut() {
            last.text += &detokenizer.flush();
        }
        tokens
    }

    fn piece(&mut self, Generated { token, is_last, .. }: Generated) -> Piece {
        self.generated += 1;
        let is_eos = self.eos_ids.contains(&token.id);
        let mut token = read(&mut self.detokenizer, token.id, Some(&token), is_eos);
        let mut added = if token.special { String::new() } else { token.text.clone() };
        if is_last {
            added += &self.detokenizer.flush();
        }
        let (mut text, stopped) = self.stops.push(&added);
        if is_last {
            text += &self.stops.flush();
        }
        if !token.special {
            token.text = added;
        }
        let finish = match () {
            () if stopped => Some(Finish::Stop),
            () if is_eos => Some(Finish::Eos),
            () => is_last.then_some(Finish::Length),
        };
        Piece { token, text, finish }
    }

    pub fn is_at_limit(&self) -> bool {
        self.generated == self.max_new_tokens
    }
}

fn read(
    detokenizer: &mut Detokenizer,
    id: u32,
    score: Option<&proto::Token>,
    is_eos: bool,
) -> Token {
    let others = score.iter().flat_map(|score| &score.alternatives).filter(|other| other.id != id);
    let alternatives = others.map(|other| (detokenizer.preview(other.id), other.logprob)).collect();
    let special = is_eos || detokenizer.is_special(id);
    let text = if special { detokenizer.literal(id) } else { detokenizer.push(id) };
    Token { id, text, logprob: score.map(|score| score.logprob), special, alternatives }
}

async fn tokenize(prompt: Prompt, vocabulary: &Vocabulary) -> Result<Vec<u32>> {
    let tokens = match prompt {
        Prompt::Tokens(tokens) => tokens,
        Prompt::Text(text) => {
            let tokenizer = vocabulary.tokenizer.clone();
            let encoded =
                tokio::task::spawn_blocking(move || tokenizer.encode_fast(text, true)).await;
            let encoded = encoded.unwrap_or_else(|panic| Err(panic.into()));
            encoded
                .map_err(|error| {
                    Kind::Invalid.error(format!("cannot tokenize the prompt: {error}"))
                })?
                .get_ids()
                .to_vec()
        }
    };
    let largest = tokens.iter().max().ok_or_else(|| Kind::Invalid.error("the prompt is empty"))?;
    require!(
        *largest < vocabulary.size,
        "token {largest} is outside the vocabulary of {}",
        vocabulary.size
    );
    Ok(tokens)
}

/// Returns how many tokens may be generated.
fn check_lengths(app: &App, prompt: usize, wanted: Option<usize>) -> Result<usize> {
    let (max_input, max_total) = (app.max_input_length, app.shard.max_total_tokens as usize);
    require!(
        prompt <= max_input,
        "the prompt has {prompt} tokens, but the limit is {max_input} (--max-input-length)"
    );
    let new = wanted.unwrap_or(max_total - prompt);
    require!(
        new <= max_total - prompt,
        "{prompt} prompt tokens and {new} new ones exceed the limit of {max_total} (--max-total-tokens)"
    );
    Ok(new)
}

fn check_sampling(sampling: &Sampling) -> Result<()> {
    require!(
        (0.0..f32::INFINITY).contains(&sampling.temperature),
        "`temperature` must be 0 or more, and finite"
    );
    require!(sampling.top_k != Some(0), "`top_k` must be above 0");
    require!(
        sampling.top_p.is_none_or(|p| p > 0.0 && p <= 1.0),
        "`top_p` must be above 0 and at most 1"
    );
    let penalty = sampling.repetition_penalty.unwrap_or(1.0);
    require!(
        penalty > 0.0 && penalty.is_finite(),
        "`repetition_penalty` must be above 0, and finite"
    );
    Ok(())
}
