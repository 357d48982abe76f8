//! The rows of one step.

use std::ops::Range;

/// Longer runs of one adapter are split, so that threads can share them.
const MAX_SEGMENT_ROWS: usize = 48;

/// Consecutive tokens of one request.
pub struct Span {
    pub tokens: Vec<usize>,
    /// The position of the first token, and so the number already in the KV cache.
    pub start: usize,
    /// The adapter's row in the adapter table.
    pub slot: Option<usize>,
    /// The request's KV blocks, in order.
    pub blocks: Vec<usize>,
}

pub(crate) struct BatchToken {
    pub token: usize,
    pub position: usize,
    pub slot: Option<usize>,
}

/// Neighbouring rows that share an adapter.
pub(crate) struct Segment {
    pub rows: Range<usize>,
    pub slot: Option<usize>,
}

#[derive(Default)]
pub struct Batch {
    /// Each with the number of its first row.
    pub(crate) spans: Vec<(usize, Span)>,
    pub(crate) rows: Vec<BatchToken>,
    pub(crate) segments: Vec<Segment>,
}

impl Batch {
    pub fn new(spans: impl IntoIterator<Item = Span>) -> Self {
        let mut batch = Self::default();
        for span in spans {
            let first_row = batch.rows.len();
            for (&token, position) in span.tokens.iter().zip(span.start..) {
                batch.push(BatchToken { token, position, slot: span.slot });
            }
            batch.spans.push((first_row, span));
        }
        batch
    }

    fn push(&mut self, row: BatchToken) {
        let index = self.rows.len();
        match self.segments.last_mut() {
            Some(last) if last.slot == row.slot && last.rows.len() < MAX_SEGMENT_ROWS => {
                last.rows.end += 1
            }
            _ => self.segments.push(Segment { rows: index..index + 1, slot: row.slot }),
        }
        self.rows.push(row);
    }
}
