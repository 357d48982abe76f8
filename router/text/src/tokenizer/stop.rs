//! Finds stop strings in streamed text.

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
    /// How many bytes of the tail have been returned already.
    num_emitted: usize,
    /// The ranges of the tail that hold skipped tokens, which are returned only as part of a stop
    /// string.
    hidden: Vec<Range<usize>>,
    /// The index of the string that has ended the output.
    matched: Option<usize>,
}

impl StopStrings {
    pub fn new(strings: Vec<String>, include_in_output: bool, max_count: usize) -> Result<Self> {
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
        Ok(Self { strings: strings.into(), include_in_output, ..Self::default() })
    }

    /// Returns the stop string that has ended the output, if one has.
    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.strings[index].as_str())
    }

    /// Ends the output at a tag that is no part of its text, and returns true, if that tag is a stop
    /// string.
    pub fn match_tag(&mut self, tag: &str) -> bool {
        self.matched = self.strings.iter().position(|stop| stop.trim() == tag);
        self.matched.is_some()
    }

    /// Adds a chunk. Returns the text that can be sent, and whether a stop string has ended the
    /// output.
    pub fn push(&mut self, chunk: &str) -> (String, bool) {
        self.tail += chunk;
        let text = &self.tail;
        let matches = self
            .strings
            .iter()
            .enumerate()
            // A search first reads all of its needle.
            .filter(|(_, stop)| stop.len() <= text.len())
            .filter_map(|(index, stop)| {
                text.find(stop).map(|start| (start + stop.len(), start, index))
            });
        if let Some((end, start, index)) = matches.min() {
            self.matched = Some(index);
            let mut output = self.emit_until(start);
            if self.include_in_output {
                output += &self.tail[self.num_emitted..end];
            }
            self.discard(self.tail.len());
            return (output, true);
        }
        let could_begin_stop =
            |start: &usize| self.strings.iter().any(|stop| stop.starts_with(&text[*start..]));
        let mut starts = text.char_indices().map(|(start, _)| start);
        let start = starts.find(could_begin_stop).unwrap_or(text.len());
        let undecided = self.hidden.iter().map(|part| part.start).find(|part| *part >= start);
        let output = self.emit_until(if self.include_in_output {
            undecided.unwrap_or(text.len())
        } else {
            start
        });
        self.discard(start);
        (output, false)
    }

    /// Adds a special token that the output skips. It counts only if a stop string contains it.
    pub fn push_skipped_token(&mut self, token: &str) -> (String, bool) {
        if !self.strings.iter().any(|stop| stop.contains(token)) {
            return (String::new(), false);
        }
        self.hidden.push(self.tail.len()..self.tail.len() + token.len());
        self.push(token)
    }

    /// Returns the text that was held back for a stop string that never completed.
    pub fn flush(&mut self) -> String {
        let output = self.emit_until(self.tail.len());
        self.discard(self.tail.len());
        output
    }

    fn emit_until(&mut self, end: usize) -> String {
        let is_new = |offset: &usize| {
            *offset >= self.num_emitted && !self.hidden.iter().any(|part| part.contains(offset))
        };
        let characters = self.tail[..end].char_indices().filter(|(offset, _)| is_new(offset));
        let output = characters.map(|(_, character)| character).collect();
        self.num_emitted = self.num_emitted.max(end);
        output
    }

    fn discard(&mut self, count: usize) {
        self.tail.drain(..count);
        self.num_emitted = self.num_emitted.saturating_sub(count);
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
        fn streaming_stops_where_the_whole_text_would(
            chunks in prop::collection::vec("[abé]{0,3}", 0..8),
            strings in prop::collection::vec("[abé]{1,4}", 0..3),
            include_in_output: bool,
        ) {
            let whole = chunks.concat();
            let expected = (0..=whole.len()).filter_map(|end| whole.get(..end)).find_map(|text| {
                let stop = strings.iter().filter(|stop| text.ends_with(*stop)).map(String::len).max()?;
                Some(&text[..text.len() - if include_in_output { 0 } else { stop }])
            });

            let mut stops = StopStrings::new(strings.clone(), include_in_output, 4).unwrap();
            let mut output = String::new();
            let stopped = chunks.iter().any(|chunk| {
                let (text, stopped) = stops.push(chunk);
                output += &text;
                stopped
            });
            prop_assert_eq!(stops.matched().is_some(), stopped);
            if let Some(stop) = stops.matched() {
                prop_assert!(if include_in_output { output.ends_with(stop) } else { whole[output.len()..].starts_with(stop) }, "{stop}");
            }
            prop_assert_eq!((stopped, output + &stops.flush()), (expected.is_some(), expected.unwrap_or(&whole).to_owned()));
        }
    }

    #[test]
    fn a_skipped_token_shows_only_within_the_stop_string() {
        for (include_in_output, expected) in [(false, "a\nbc"), (true, "a\nbc\n<s>x")] {
            let mut stops =
                StopStrings::new(vec!["\n<s>x".into(), "eos".into()], include_in_output, 4)
                    .unwrap();
            let pushed = ["a\n", "<s>", "b", "<eos>", "<s>", "c\n", "<s>", "xy"].map(|chunk| {
                if chunk.starts_with('<') {
                    stops.push_skipped_token(chunk)
                } else {
                    stops.push(chunk)
                }
            });
            assert_eq!(pushed.iter().position(|(_, stopped)| *stopped), Some(7));
            assert_eq!(pushed.map(|(text, _)| text).concat(), expected);
        }
    }
}
