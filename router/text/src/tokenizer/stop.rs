//! Finds stop strings in text that arrives in pieces.

use lorabay_types::{Result, require};
use std::ops::Range;
use std::sync::Arc;

const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Default)]
pub struct StopStrings {
    strings: Arc<[String]>,
    /// Whether the stop string stays in the output. If so, only hidden text is held back.
    pub include_in_output: bool,
    /// The longest end of the text that could begin a stop string.
    tail: String,
    /// How much of it is out already.
    sent: usize,
    /// Its parts that go out only within a stop string.
    hidden: Vec<Range<usize>>,
}

impl StopStrings {
    pub fn new(strings: Vec<String>, inclusive: bool, max_count: usize) -> Result<Self> {
        require!(
            strings.len() <= max_count,
            "`stop` has {} strings, but the limit is {max_count} (--max-stop-sequences)",
            strings.len()
        );
        let has_valid_length = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
        require!(
            strings.iter().all(has_valid_length),
            "each `stop` string must have 1 to {MAX_STOP_BYTES} bytes"
        );
        Ok(Self { strings: strings.into(), include_in_output: inclusive, ..Self::default() })
    }

    pub fn contains(&self, string: &str) -> bool {
        self.strings.iter().any(|stop| stop.trim() == string)
    }

    /// The text that may go out, and whether a stop string has ended it.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        self.tail += piece;
        let text = &self.tail;
        let matches = self
            .strings
            .iter()
            // A search first reads all of its needle.
            .filter(|stop| stop.len() <= text.len())
            .filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((end, start)) = matches.min() {
            let mut out = self.send(start);
            if self.include_in_output {
                out += &self.tail[self.sent..end];
            }
            self.forget(self.tail.len());
            return (out, true);
        }
        let could_begin_stop =
            |start: &usize| self.strings.iter().any(|stop| stop.starts_with(&text[*start..]));
        let mut starts = text.char_indices().map(|(start, _)| start);
        let start = starts.find(could_begin_stop).unwrap_or(text.len());
        let undecided = self.hidden.iter().map(|part| part.start).find(|part| *part >= start);
        let out =
            self.send(if self.include_in_output { undecided.unwrap_or(text.len()) } else { start });
        self.forget(start);
        (out, false)
    }

    /// For a special token that the output skips. It counts if a stop string spells it out.
    pub fn push_skipped_token(&mut self, token: &str) -> (String, bool) {
        if !self.strings.iter().any(|stop| stop.contains(token)) {
            return (String::new(), false);
        }
        self.hidden.push(self.tail.len()..self.tail.len() + token.len());
        self.push(token)
    }

    /// What was held back for a stop string that never came.
    pub fn flush(&mut self) -> String {
        let out = self.send(self.tail.len());
        self.forget(self.tail.len());
        out
    }

    fn send(&mut self, end: usize) -> String {
        let is_new = |at: &usize| *at >= self.sent && !self.hidden.iter().any(|p| p.contains(at));
        let characters = self.tail[..end].char_indices().filter(|(at, _)| is_new(at));
        let out = characters.map(|(_, character)| character).collect();
        self.sent = self.sent.max(end);
        out
    }

    fn forget(&mut self, count: usize) {
        self.tail.drain(..count);
        self.sent = self.sent.saturating_sub(count);
        self.hidden.retain_mut(|part| {
            *part = part.start.saturating_sub(count)..part.end.saturating_sub(count);
            part.end > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(lorabay_types::seeded!(2000))]

        #[test]
        fn pieces_stop_where_the_whole_text_would(
            pieces in prop::collection::vec("[abé]{0,3}", 0..8),
            strings in prop::collection::vec("[abé]{1,4}", 0..3),
            inclusive: bool,
        ) {
            let whole = pieces.concat();
            let expected = (0..=whole.len()).filter_map(|end| whole.get(..end)).find_map(|text| {
                let stop = strings.iter().filter(|stop| text.ends_with(*stop)).map(String::len).max()?;
                Some(&text[..text.len() - if inclusive { 0 } else { stop }])
            });

            let (mut stops, mut out) = (StopStrings::new(strings.clone(), inclusive, 4).unwrap(), String::new());
            let stopped = pieces.iter().any(|piece| {
                let (text, stopped) = stops.push(piece);
                out += &text;
                stopped
            });
            prop_assert_eq!((stopped, out + &stops.flush()), (expected.is_some(), expected.unwrap_or(&whole).to_owned()));
        }
    }

    #[test]
    fn a_skipped_token_shows_only_within_the_stop_string() {
        for (inclusive, expected) in [(false, "a\nbc"), (true, "a\nbc\n<s>x")] {
            let mut stops =
                StopStrings::new(vec!["\n<s>x".into(), "eos".into()], inclusive, 4).unwrap();
            let pushed = ["a\n", "<s>", "b", "<eos>", "<s>", "c\n", "<s>", "xy"].map(|piece| {
                if piece.starts_with('<') {
                    stops.push_skipped_token(piece)
                } else {
                    stops.push(piece)
                }
            });
            assert_eq!(pushed.iter().position(|(_, stopped)| *stopped), Some(7));
            assert_eq!(pushed.map(|(text, _)| text).concat(), expected);
        }
    }
}
