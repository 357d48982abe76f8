//! Finds stop strings in text that arrives in pieces.

use crate::error::{Result, require};
use std::sync::Arc;

const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Default)]
pub struct Stops {
    strings: Arc<[String]>,
    /// Whether the stop string stays in the output. If so, nothing need be held back.
    pub inclusive: bool,
    /// The longest end of the text that could begin a stop string.
    tail: String,
}

impl Stops {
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
        Ok(Self { strings: strings.into(), inclusive, tail: String::new() })
    }

    /// The text that may go out, and whether a stop string has ended it.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        let already_out = if self.inclusive { self.tail.len() } else { 0 };
        let text = std::mem::take(&mut self.tail) + piece;
        let matches = self
            .strings
            .iter()
            // A search first reads all of its needle.
            .filter(|stop| stop.len() <= text.len())
            .filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((end, start)) = matches.min() {
            return (text[already_out..if self.inclusive { end } else { start }].to_owned(), true);
        }
        let could_begin_stop =
            |start: &usize| self.strings.iter().any(|stop| stop.starts_with(&text[*start..]));
        let start = text
            .char_indices()
            .map(|(start, _)| start)
            .find(could_begin_stop)
            .unwrap_or(text.len());
        self.tail = text[start..].to_owned();
        (text[already_out..if self.inclusive { text.len() } else { start }].to_owned(), false)
    }

    /// What was held back for a stop string that never came.
    pub fn flush(&mut self) -> String {
        if self.inclusive { String::new() } else { std::mem::take(&mut self.tail) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(2000))]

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

            let (mut stops, mut out) = (Stops::new(strings.clone(), inclusive, 4).unwrap(), String::new());
            let stopped = pieces.iter().any(|piece| {
                let (text, stopped) = stops.push(piece);
                out += &text;
                stopped
            });
            prop_assert_eq!((stopped, out + &stops.flush()), (expected.is_some(), expected.unwrap_or(&whole).to_owned()));
        }
    }
}
