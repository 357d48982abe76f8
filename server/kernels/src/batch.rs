//! The tokens of one step. Every activation has one row per token.

use std::ops::Range;

/// Longer runs of one adapter are split, so that threads can share them.
const MAX_SEGMENT_ROWS: usize = 48;

/// The consecutive tokens of one request that a step computes.
pub struct TokenChunk {
    pub token_ids: Vec<usize>,
    /// The first token's position, which is also the number of tokens in the KV cache.
    pub start: usize,
    /// The adapter's row in the adapter table.
    pub slot: Option<usize>,
    /// The request's block table for each cache group.
    pub block_tables: Vec<Vec<usize>>,
    /// Added to a position, this gives its row in the rotary table.
    pub rotary_shift: usize,
    /// Spans of positions that attend to each other, even where attention is causal.
    pub bidirectional: Vec<Range<usize>>,
}

pub(crate) struct BatchToken {
    pub token_id: usize,
    pub position: usize,
    pub slot: Option<usize>,
}

/// Adjacent rows that share an adapter and an expert. A dense layer is expert 0.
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
    /// Each chunk, after the index of its first row.
    pub(crate) chunks: Vec<(usize, TokenChunk)>,
    pub(crate) tokens: Vec<BatchToken>,
    pub(crate) segments: Vec<Segment>,
}

impl Batch {
    pub fn new(chunks: impl IntoIterator<Item = TokenChunk>) -> Self {
        let mut batch = Self::default();
        for chunk in chunks {
            let first_row = batch.tokens.len();
            for (&token_id, position) in chunk.token_ids.iter().zip(chunk.start..) {
                batch.tokens.push(BatchToken { token_id, position, slot: chunk.slot });
                Segment::push(&mut batch.segments, chunk.slot, 0);
            }
            batch.chunks.push((first_row, chunk));
        }
        batch
    }
}
