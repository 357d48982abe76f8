//! N-gram speculative decoding. Draft tokens come from the request's own context, from its
//! predicted output and from its adapter's earlier outputs. The shard samples as usual, and accepts
//! a draft token only if it samples the same one.

mod acceptance;
mod cursor;
mod history;
#[cfg(test)]
mod tests;

pub use history::{Histories, Scope};

use acceptance::{Evidence, Source};
use cursor::{Cursor, PREDICTED, START, Text};
use history::{History, SharedHistory};
use lorabay_types::{Draft, DraftToken};
use std::sync::Arc;

/// Bounds the search of a long context.
const MAX_CONTEXT_TOKENS: usize = 32 << 10;

/// Proposes draft tokens for one sequence, and adds its output to the history when it is dropped.
pub struct Drafter {
    history: SharedHistory,
    prediction: Arc<[u32]>,
    is_sampled: bool,
    /// The output so far, in the form in which the history holds it.
    output: Vec<u32>,
    /// One cursor for each of `Source::ALL`.
    cursors: [Cursor; 3],
}

impl Drafter {
    pub fn new(history: SharedHistory, prediction: Arc<[u32]>, is_sampled: bool) -> Self {
        let cursors = [Cursor::default(), Cursor::at_start(), Cursor::default()];
        Self { history, prediction, is_sampled, output: vec![START], cursors }
    }

    /// Takes in the new token at the end of the request's `tokens`. It records whether each source
    /// predicted that token even if no draft was sent, so learning the rates costs the shard
    /// nothing.
    pub fn follow(&mut self, tokens: &[u32]) {
        let [earlier @ .., token] = tokens else { return };
        let mut history = self.history.lock();
        let mut flag = 0;
        for (source, cursor) in Source::ALL.into_iter().zip(self.cursors) {
            if let Some((predicted, evidence)) = self.predict(source, cursor, earlier, &history) {
                history.acceptance.add(evidence, predicted == *token);
                if source == Source::History && predicted == *token {
                    flag = PREDICTED;
                }
            }
        }
        self.output.push(token | flag);
        self.cursors = Source::ALL.map(|source| {
            self.cursors[source as usize].follow(self.text(source, tokens, &history), &self.output)
        });
    }

    /// Fills a draft with the most likely source's token at each position. It stops before any of
    /// `eos_token_ids`.
    pub fn propose(&self, tokens: &[u32], eos_token_ids: &[u32], mut draft: Draft) -> Draft {
        let history = self.history.lock();
        let mut cursors = self.cursors;
        loop {
            let proposals = Source::ALL
                .map(|source| self.predict(source, cursors[source as usize], tokens, &history));
            let candidates = proposals.iter().flatten().map(|&(token, evidence)| DraftToken {
                id: token,
                acceptance_rate: history.acceptance.rate(evidence),
                grammar_bitmask: Vec::new(),
            });
            let best = candidates.max_by(|a, b| a.acceptance_rate.total_cmp(&b.acceptance_rate));
            let Some(best) = best.filter(|token| {
                draft.is_worth_extending(token.acceptance_rate)
                    && !eos_token_ids.contains(&token.id)
            }) else {
                return draft;
            };
            for (cursor, proposal) in cursors.iter_mut().zip(proposals) {
                let agrees = proposal.is_some_and(|(token, _)| token == best.id);
                *cursor = if agrees { cursor.next() } else { Cursor::default() };
            }
            draft.tokens.push(best);
        }
    }

    fn predict(
        &self,
        source: Source,
        cursor: Cursor,
        tokens: &[u32],
        history: &History,
    ) -> Option<(u32, Evidence)> {
        let (token, was_predicted) = cursor.predict(self.text(source, tokens, history))?;
        Some((
            token,
            Evidence { source, is_sampled: self.is_sampled, length: cursor.length, was_predicted },
        ))
    }

    fn text<'a>(&'a self, source: Source, tokens: &'a [u32], history: &'a History) -> Text<'a> {
        let first = tokens.len().saturating_sub(MAX_CONTEXT_TOKENS);
        match source {
            Source::Context => Text { tokens: &tokens[first..], first },
            Source::Prediction => Text { tokens: &self.prediction, first: 0 },
            Source::History => history.text(),
        }
    }
}

impl Drop for Drafter {
    fn drop(&mut self) {
        if self.output.len() > 1 {
            self.history.lock().add(&self.output);
        }
    }
}
