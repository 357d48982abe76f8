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
    /// For each group of caches, the request's blocks in order.
    pub blocks: Vec<Vec<usize>>,
    /// Added to a position, it gives the row of the rotary table.
    pub rotary_shift: usize,
    /// Runs of positions that see each other, even where attention is causal.
    pub bidirectional: Vec<Range<usize>>,
}

pub(crate) struct BatchToken {
    pub token: usize,
    pub position: usize,
    pub slot: Option<usize>,
}

/// Neighbouring rows that share an adapter and an expert. A dense layer is expert 0.
pub(crate) struct Segment {
    pub rows: Range<usize>,
    pub slot: Option<usize>,
    pub expert: usize,
}

impl Segment {
    /// Adds the next row to the last segment, or to a new one.
    pub fn push(segments: &mut Vec<Segment>, slot: Option<usize>, expert: usize) {
        let row = segments.last().map_or(0, |last| last.rows.end);
        match segments.last_mut().filter(|last| last.rows.len() < MAX_SEGMENT_ROWS) {
            Some(last) if (last.slot, last.expert) == (slot, expert) => last.rows.end += 1,
            _ => segments.push(Segment { rows: row..row + 1, slot, expert }),
        }
    }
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
                batch.rows.push(BatchToken { token, position, slot: span.slot });
                Segment::push(&mut batch.segments, span.slot, 0);
            }
            batch.spans.push((first_row, span));
        }
        batch
    }
}
