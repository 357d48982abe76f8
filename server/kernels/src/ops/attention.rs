use super::{Op, Step, Threads};
use crate::matmul::{Ahead, Write, multiply, panel_index, panel_shape};
use crate::simd::{LANES, vectorized};
use crate::step::Scratch;
use crate::{Element, Isa, Span, View, math};
use std::mem::replace;
use std::ops::Range;

/// Tokens per KV block: as wide as the widest tile of a matrix product.
pub const BLOCK_SIZE: usize = 64;
/// Queries (tokens times the heads that share a key) per task.
const TASK_QUERIES: usize = 24;
/// A context is attended to in *partitions* of this many positions, whose results are joined in
/// order. As they are fixed, nothing depends on chunks or on which thread takes which.
const PARTITION: usize = 8 * BLOCK_SIZE;

/// Rotates and stores the step's keys and values, then attends over the paged cache.
pub struct Attention<T> {
    /// All query heads, then the key heads, then the value heads. A layer that reads another's
    /// cache has only the queries.
    pub qkv: View<f32>,
    pub kv_heads: usize,
    pub head_size: usize,
    pub scale: f32,
    /// How many tokens a query sees, its own included.
    pub window: usize,
    /// Otherwise a query sees all positions up to its span's end.
    pub is_causal: bool,
    /// Scores are squashed to within this.
    pub cap: Option<f32>,
    /// For each query head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<View<f32>>,
    /// For each position, the cosines and then the sines of its angles. If it is narrower than a
    /// head, the rest of the head stays as it is.
    pub rotary: Option<View<f32>>,
    /// A row per block. For each head it holds the keys and then the values, both as panels, so
    /// that attention is two plain matrix products per block.
    pub cache: View<T>,
    pub cache_group: usize,
    pub out: View<T>,
}

impl<T: Element> Op for Attention<T> {
    fn run(&self, step: &Step, threads: &Threads) {
        let stores = self.qkv.columns != self.out.columns;
        assert!(
            !stores || self.qkv.columns == self.out.columns + 2 * self.kv_heads * self.head_size
        );
        let (isa, tokens_per_task) = (step.isa, TASK_QUERIES.div_ceil(self.group()));
        // Queries that can attend in the task that stores their keys, and those that must wait.
        let (mut first_job, mut tiles, mut split) = (Vec::new(), Vec::new(), Vec::new());
        for (first_row, span) in &step.batch.spans {
            let (count, first_row) = (span.tokens.len(), *first_row);
            for head in 0..self.kv_heads {
                let tile = |tokens| Tile { first_row, span, tokens, head };
                let is_short = count <= tokens_per_task;
                if is_short && self.partitions(&tile(0..count)).len() == 1 {
                    first_job.push((tile(0..count), true));
                    continue;
                }
                let ends =
                    (1..=count).filter(|&end| end == count || (span.start + end) % BLOCK_SIZE == 0);
                let mut start = 0;
                first_job.extend(ends.map(|end| (tile(replace(&mut start, end)..end), false)));
                let runs = (0..count).step_by(tokens_per_task);
                let list = if is_short { &mut split } else { &mut tiles };
                list.extend(runs.map(|token| tile(token..count.min(token + tokens_per_task))));
            }
        }
        threads.each(first_job.len(), |task| {
            let (tile, attends) = &first_job[task];
            if stores {
                self.store(isa, tile);
            }
            if *attends {
                self.attend(isa, tile);
            }
        });

        // A decode has too few queries for several threads, so they share its context.
        let room = |tile| self.partitions(tile).len() * (self.partial_elements(tile) + LANES);
        Scratch::with(split.iter().map(room).sum(), |mut scratch| {
            let mut partials = |tile| {
                Vec::from_iter(self.partitions(tile).map(|_| self.partial(tile, &mut scratch)))
            };
            let partials: Vec<_> = split.iter().map(&mut partials).collect();
            let pieces = split.iter().zip(&partials).flat_map(|(tile, own)| {
                self.partitions(tile).zip(own).map(move |(partition, out)| (tile, partition, *out))
            });
            let pieces: Vec<_> = pieces.collect();
            threads.each(tiles.len() + pieces.len(), |task| match task.checked_sub(tiles.len()) {
                None => self.attend(isa, &tiles[task]),
                Some(task) => {
                    self.attend_within(isa, pieces[task].0, pieces[task].1, pieces[task].2)
                }
            });
            threads.each(split.len(), |task| {
                let (whole, rest) = (partials[task][0], &partials[task][1..]);
                rest.iter().for_each(|next| self.join(isa, whole, *next));
                self.conclude(isa, &split[task], whole);
            });
        });
    }
}

/// Some of a span's tokens, and the query heads that share one key head.
struct Tile<'a> {
    first_row: usize,
    span: &'a Span,
    tokens: Range<usize>,
    head: usize,
}

impl<T: Element> Attention<T> {
    /// The elements that one head takes in a block.
    pub fn head_elements(head_size: usize) -> usize {
        let [keys, values] = Self::panel_shapes(head_size);
        keys[0] * keys[1] + values[0] * values[1]
    }

    fn panel_shapes(head_size: usize) -> [[usize; 2]; 2] {
        [panel_shape::<T>(BLOCK_SIZE, head_size), panel_shape::<T>(head_size, BLOCK_SIZE)]
    }

    /// The query heads that share one key head.
    fn group(&self) -> usize {
        self.out.columns / (self.kv_heads * self.head_size)
    }

    fn keys_and_values(&self, block: usize, head: usize) -> (View<T>, View<T>) {
        let [keys, values] = Self::panel_shapes(self.head_size);
        let start = head * Self::head_elements(self.head_size);
        (
            self.cache.reshape(block, start, keys),
            self.cache.reshape(block, start + keys[0] * keys[1], values),
        )
    }

    /// Head number `index` of a row of `qkv`.
    #[inline(always)]
    fn head(&self, row: usize, index: usize) -> &[f32] {
        &self.qkv.row(row)[index * self.head_size..][..self.head_size]
    }

    #[inline(always)]
    fn rotate(&self, x: &[f32], position: usize, out: &mut [T]) {
        let Some(rotary) = self.rotary else { return math::narrow_scaled(x, 1.0, out) };
        let half = rotary.columns / 2;
        let (cos, sin) = rotary.row(position).split_at(half);
        let ((x, x_rest), (out, rest)) = (x.split_at(2 * half), out.split_at_mut(2 * half));
        math::narrow_scaled(x_rest, 1.0, rest);
        let ((x_low, x_high), (low, high)) = (x.split_at(half), out.split_at_mut(half));
        assert!(sin.len() == half && x_high.len() == half && high.len() == half);
        for i in 0..half {
            low[i] = T::narrow(x_low[i] * cos[i] - x_high[i] * sin[i]);
            high[i] = T::narrow(x_high[i] * cos[i] + x_low[i] * sin[i]);
        }
    }

    fn store(&self, isa: Isa, &Tile { first_row, span, ref tokens, head }: &Tile) {
        let key_head = self.group() * self.kv_heads + head;
        Scratch::with(2 * self.head_size, |mut scratch| {
            let narrowed = scratch.matrix::<T>(2, self.head_size);
            for (row, position) in
                tokens.clone().map(|token| (first_row + token, span.start + token))
            {
                let block = span.blocks[self.cache_group][position / BLOCK_SIZE];
                let (keys, values) = self.keys_and_values(block, head);
                let token = position % BLOCK_SIZE;
                // SAFETY: the scratch is this task's own, and so is this head of the blocks that
                // the tile writes.
                unsafe {
                    let (key, value) = (narrowed.row_mut(0), narrowed.row_mut(1));
                    vectorized!(isa, {
                        self.rotate(self.head(row, key_head), position + span.rotary_shift, key);
                        math::narrow_scaled(self.head(row, key_head + self.kv_heads), 1.0, value);
                    });
                    let panel = keys.row_mut(token / LANES);
                    for (input, key) in key.iter().enumerate() {
                        panel[panel_index::<T>(token, input)] = *key;
                    }
                    for (index, value) in value.chunks(LANES).enumerate() {
                        let lanes = values.row_mut(index)
                            [panel_index::<T>(0, token / T::PER_LANE * T::PER_LANE)..]
                            .chunks_exact_mut(T::PER_LANE);
                        for (lane, value) in lanes.zip(value) {
                            // The rest of the lane is multiplied by zero, so it must be finite: an
                            // earlier request may have left anything there.
                            lane[token % T::PER_LANE..].fill(*value);
                        }
                    }
                }
            }
        });
    }

    /// The positions that any of its queries sees.
    fn context(&self, Tile { span, tokens, .. }: &Tile) -> Range<usize> {
        self.visible(span, tokens.start).start..self.visible(span, tokens.end - 1).end
    }

    /// The positions that one of a span's tokens sees.
    #[inline(always)]
    fn visible(&self, span: &Span, token: usize) -> Range<usize> {
        let (position, last) = (span.start + token, span.start + span.tokens.len());
        let run = span.bidirectional.iter().find(|run| run.contains(&position));
        let end = if self.is_causal { run.map_or(position + 1, |run| run.end) } else { last };
        (position + 1).saturating_sub(self.window)..end.min(last)
    }

    fn partitions(&self, tile: &Tile) -> Range<usize> {
        let context = self.context(tile);
        context.start / PARTITION..context.end.div_ceil(PARTITION)
    }

    /// Query number `query` is one head of one token.
    #[inline(always)]
    fn locate(&self, tile: &Tile, query: usize) -> (usize, usize) {
        let group = self.group();
        (tile.tokens.start + query / group, tile.head * group + query % group)
    }

    fn partial_elements(&self, tile: &Tile) -> usize {
        tile.tokens.len() * self.group() * (self.head_size + LANES)
    }

    /// For each query the weighted sum of some values, the highest score and the weights' total.
    fn partial(&self, tile: &Tile, scratch: &mut Scratch) -> View<f32> {
        scratch.matrix(tile.tokens.len() * self.group(), self.head_size + LANES)
    }

    fn attend(&self, isa: Isa, tile: &Tile) {
        Scratch::with(2 * self.partial_elements(tile), |mut scratch| {
            let (whole, next) =
                (self.partial(tile, &mut scratch), self.partial(tile, &mut scratch));
            let partitions = self.partitions(tile);
            self.attend_within(isa, tile, partitions.start, whole);
            for partition in partitions.skip(1) {
                self.attend_within(isa, tile, partition, next);
                self.join(isa, whole, next);
            }
            self.conclude(isa, tile, whole);
        });
    }

    fn attend_within(&self, isa: Isa, tile: &Tile, partition: usize, partial: View<f32>) {
        let (&Tile { first_row, span, head, .. }, context) = (tile, self.context(tile));
        let (count, size) = (partial.rows, self.head_size);
        // Keys are counted from the first block that it reaches.
        let first = (partition * PARTITION).max(context.start / BLOCK_SIZE * BLOCK_SIZE);
        let length = context.end.min((partition + 1) * PARTITION) - first;
        let padded = length.next_multiple_of(BLOCK_SIZE);
        let blocks = &span.blocks[self.cache_group][first / BLOCK_SIZE..][..padded / BLOCK_SIZE];
        let blocks = blocks.iter().zip((0..).step_by(BLOCK_SIZE));
        // The extra vector keeps rows out of each other's cache sets.
        let stride = padded + 2 * LANES;
        Scratch::with(count * (size + 2 * stride), |mut scratch| {
            let queries = scratch.matrix::<T>(count, size);
            let (scores, weights) =
                (scratch.matrix::<f32>(count, stride), scratch.matrix::<T>(count, stride));
            // SAFETY: the scratch is this task's own, and so is `partial`.
            unsafe {
                vectorized!(
                    isa,
                    for query in 0..count {
                        let (token, index) = self.locate(tile, query);
                        self.rotate(
                            self.head(first_row + token, index),
                            span.start + token + span.rotary_shift,
                            queries.row_mut(query),
                        );
                    }
                );
                for (&block, start) in blocks.clone() {
                    let (keys, values) = self.keys_and_values(block, head);
                    let scores = scores.take_columns(start..start + BLOCK_SIZE);
                    multiply(isa, queries, keys, scores, Write::Replace, Ahead::at(values));
                }
                vectorized!(
                    isa,
                    for query in 0..count {
                        let visible = self.visible(span, self.locate(tile, query).0);
                        let [start, end] = [visible.start, visible.end]
                            .map(|position| position.saturating_sub(first).min(length));
                        let scores = &mut scores.row_mut(query)[..padded];
                        if let Some(cap) = self.cap {
                            math::cap(scores, cap / self.scale);
                        }
                        let sums = softmax(scores, start..end, self.scale, weights.row_mut(query));
                        partial.row_mut(query)[size..size + 2].copy_from_slice(&sums);
                    }
                );
                for (&block, start) in blocks {
                    let values = self.keys_and_values(block, head).1;
                    let weights = weights.take_columns(start..length.min(start + BLOCK_SIZE));
                    let write = if start == 0 { Write::Replace } else { Write::Add };
                    let mixed = partial.take_columns(0..size);
                    multiply(isa, weights, values, mixed, write, Ahead::after(values));
                }
            }
        });
    }

    /// A partition of which a query sees nothing changes no bit of its result.
    fn join(&self, isa: Isa, whole: View<f32>, next: View<f32>) {
        let size = self.head_size;
        vectorized!(
            isa,
            for query in 0..whole.rows {
                // SAFETY: `whole` is this task's own.
                let (whole, next) = (unsafe { whole.row_mut(query) }, next.row(query));
                if whole[size + 1] == 0.0 {
                    whole.copy_from_slice(next);
                } else if next[size + 1] != 0.0 {
                    let max = whole[size].max(next[size]);
                    let [old, new] =
                        [whole[size], next[size]].map(|own| math::exp((own - max) * self.scale));
                    for (whole, next) in whole[..size + 2].iter_mut().zip(next) {
                        *whole = *whole * old + next * new;
                    }
                    whole[size] = max;
                }
            }
        );
    }

    fn conclude(&self, isa: Isa, tile: &Tile, whole: View<f32>) {
        let size = self.head_size;
        vectorized!(
            isa,
            for query in 0..whole.rows {
                let ((token, index), whole) = (self.locate(tile, query), whole.row(query));
                let sink = |all: View<f32>| math::exp(all.row(0)[index] - whole[size] * self.scale);
                let total = whole[size + 1] + self.sinks.map_or(0.0, sink);
                let out = self.out.take_columns(index * size..(index + 1) * size);
                // SAFETY: these heads of these rows of `out` are this task's own.
                math::narrow_scaled(&whole[..size], 1.0 / total, unsafe {
                    out.row_mut(tile.first_row + token)
                });
            }
        );
    }
}

/// Writes the unnormalised weights of the `visible` scores, and zeros elsewhere. Returns the highest
/// of those scores, and the weights' total.
#[inline(always)]
fn softmax<T: Element>(
    scores: &mut [f32],
    visible: Range<usize>,
    scale: f32,
    weights: &mut [T],
) -> [f32; 2] {
    // Padding instead of slicing leaves only whole vectors.
    fill_outside(scores, &visible, f32::NEG_INFINITY);
    let max = math::max(scores);
    for score in scores.iter_mut() {
        *score = math::exp((*score - max) * scale);
    }
    fill_outside(scores, &visible, 0.0);
    math::narrow_scaled(scores, 1.0, weights);
    [max, math::sum_of(scores, |weight| weight)]
}

#[inline(always)]
fn fill_outside(values: &mut [f32], range: &Range<usize>, filling: f32) {
    values[..range.start].fill(filling);
    values[range.end..].fill(filling);
}
