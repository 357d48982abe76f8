//! Guesses a request's next tokens from its own text, its prediction and its adapter's earlier
//! outputs. The shard samples as usual, and keeps a guess only if it draws the same token.

mod cursor;
mod history;
mod record;
#[cfg(test)]
mod tests;

pub use history::{Histories, Scope};

use cursor::{Cursor, FORESEEN, START, Text};
use history::{History, Shared};
use lorabay_types::{Draft, DraftToken};
use record::{Evidence, Source};
use std::sync::Arc;

/// Bounds the search of a long context.
const OWN_TOKENS: usize = 32 << 10;

/// Follows one output, and adds it to the history when it is dropped.
pub struct Drafter {
    history: Shared,
    prediction: Arc<[u32]>,
    is_sampled: bool,
    /// As the history will hold it.
    output: Vec<u32>,
    /// For each of `Source::ALL`.
    cursors: [Cursor; 3],
}

impl Drafter {
    pub fn new(history: Shared, prediction: Arc<[u32]>, is_sampled: bool) -> Self {
        let cursors = [Cursor::default(), Cursor::at_start(), Cursor::default()];
        Self { history, prediction, is_sampled, output: vec![START], cursors }
    }

    /// `tokens` are the request's, and end with a new one. Whether each source had it right is
    /// recorded even if no draft was sent, so finding out costs the shard nothing.
    pub fn follow(&mut self, tokens: &[u32]) {
        let [earlier @ .., token] = tokens else { return };
        let (mut history, mut flag) = (self.history.lock(), 0);
        for (source, cursor) in Source::ALL.into_iter().zip(self.cursors) {
            if let Some((guess, evidence)) = self.guess(source, cursor, earlier, &history) {
                history.record.add(evidence, guess == *token);
                flag |= if source == Source::History && guess == *token { FORESEEN } else { 0 };
            }
        }
        self.output.push(token | flag);
        self.cursors = Source::ALL.map(|source| {
            self.cursors[source as usize].follow(self.text(source, tokens, &history), &self.output)
        });
    }

    /// Fills a draft with the likeliest source's guesses. It stops before any of `endings`.
    pub fn propose(&self, tokens: &[u32], endings: &[u32], mut draft: Draft) -> Draft {
        let (history, mut cursors) = (self.history.lock(), self.cursors);
        loop {
            let guesses = Source::ALL
                .map(|source| self.guess(source, cursors[source as usize], tokens, &history));
            let chances = guesses.iter().flatten().map(|&(token, evidence)| DraftToken {
                id: token,
                acceptance_rate: history.record.chance(evidence),
                grammar_bitmask: Vec::new(),
            });
            let best =
                chances.max_by(|one, other| one.acceptance_rate.total_cmp(&other.acceptance_rate));
            let Some(best) = best.filter(|it| {
                draft.is_worth_extending(it.acceptance_rate) && !endings.contains(&it.id)
            }) else {
                return draft;
            };
            for (cursor, guess) in cursors.iter_mut().zip(guesses) {
                let agrees = guess.is_some_and(|(token, _)| token == best.id);
                *cursor = if agrees { cursor.next() } else { Cursor::default() };
            }
            draft.tokens.push(best);
        }
    }

    fn guess(
        &self,
        source: Source,
        cursor: Cursor,
        tokens: &[u32],
        history: &History,
    ) -> Option<(u32, Evidence)> {
        let (token, was_foreseen) = cursor.guess(self.text(source, tokens, history))?;
        let (length, is_sampled) = (cursor.length, self.is_sampled);
        Some((token, Evidence { source, is_sampled, length, was_foreseen }))
    }

    fn text<'a>(&'a self, source: Source, tokens: &'a [u32], history: &'a History) -> Text<'a> {
        let first = tokens.len().saturating_sub(OWN_TOKENS);
        match source {
            Source::Own => Text { tokens: &tokens[first..], first },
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
