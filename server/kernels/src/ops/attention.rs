//! Paged attention, as two panel matmuls for each KV block.

use super::{Op, Step, Threads};
use crate::cpu::Scratch;
use crate::matmul::{Prefetcher, WriteMode, multiply, panel_index, panel_shape};
use crate::simd::{LANES, vectorized};
use crate::{Element, Isa, TokenChunk, View, math};
use std::mem::replace;
use std::ops::Range;

/// The tokens in a KV block, which is as wide as the widest tile of a matmul.
pub const BLOCK_SIZE: usize = 64;
/// The queries (tokens times the heads that share a KV head) in one task.
const TASK_QUERIES: usize = 24;
/// A context is attended to in *partitions* of this many positions, whose results are merged in
/// order. They are fixed, so no result depends on chunking or on which thread takes which.
const PARTITION: usize = 8 * BLOCK_SIZE;

/// Applies RoPE, stores the step's keys and values, and attends over the paged cache.
pub struct Attention<T> {
    /// All query heads, then the key heads, then the value heads. A layer that shares another
    /// layer's KV cache has only the queries.
    pub qkv: View<f32>,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// The sliding window, which includes the query's own token.
    pub sliding_window: usize,
    /// If false, a query attends to all positions up to its chunk's end.
    pub is_causal: bool,
    /// The soft cap of the scores.
    pub cap: Option<f32>,
    /// For each query head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<View<f32>>,
    /// For each position, the cosines and then the sines of its angles. If it is narrower than a
    /// head, the rest of the head stays as it is.
    pub rotary: Option<View<f32>>,
    /// A row per block. For each head it holds the keys and then the values, both as panels, so
    /// that attention is two plain matmuls per block.
    pub cache: View<T>,
    pub cache_group: usize,
    pub out: View<T>,
}

impl<T: Element> Op for Attention<T> {
    fn run(&self, step: &Step, threads: &Threads) {
        let stores = self.qkv.columns != self.out.columns;
        assert!(
            !stores || self.qkv.columns == self.out.columns + 2 * self.num_kv_heads * self.head_dim
        );
        let isa = step.isa;
        let tokens_per_task = TASK_QUERIES.div_ceil(self.group_size());
        // The first job stores keys and values, and a short chunk with one partition attends in it
        // too. All other queries wait for the second job.
        let mut store_tasks = Vec::new();
        let mut tiles = Vec::new();
        let mut split_tiles = Vec::new();
        for (first_row, chunk) in &step.batch.chunks {
            let count = chunk.token_ids.len();
            let first_row = *first_row;
            for head in 0..self.num_kv_heads {
                let tile = |tokens| Tile { first_row, chunk, tokens, head };
                let is_short = count <= tokens_per_task;
                if is_short && self.partitions(&tile(0..count)).len() == 1 {
                    store_tasks.push((tile(0..count), true));
                    continue;
                }
                let ends = (1..=count)
                    .filter(|&end| end == count || (chunk.start + end) % BLOCK_SIZE == 0);
                let mut start = 0;
                store_tasks.extend(ends.map(|end| (tile(replace(&mut start, end)..end), false)));
                let runs = (0..count).step_by(tokens_per_task);
                let list = if is_short { &mut split_tiles } else { &mut tiles };
                list.extend(runs.map(|token| tile(token..count.min(token + tokens_per_task))));
            }
        }
        threads.run(store_tasks.len(), |task| {
            let (tile, attends) = &store_tasks[task];
            if stores {
                self.store(isa, tile);
            }
            if *attends {
                self.attend(isa, tile);
            }
        });

        // A decode has too few queries for several threads, so the threads split its context.
        let scratch_size =
            |tile| self.partitions(tile).len() * (self.partial_elements(tile) + LANES);
        Scratch::with(split_tiles.iter().map(scratch_size).sum(), |mut scratch| {
            let mut partials = |tile| {
                Vec::from_iter(self.partitions(tile).map(|_| self.partial(tile, &mut scratch)))
            };
            let partials: Vec<_> = split_tiles.iter().map(&mut partials).collect();
            let partition_tasks = split_tiles.iter().zip(&partials).flat_map(|(tile, outs)| {
                self.partitions(tile).zip(outs).map(move |(partition, out)| (tile, partition, *out))
            });
            let partition_tasks: Vec<_> = partition_tasks.collect();
            threads.run(tiles.len() + partition_tasks.len(), |task| {
                match task.checked_sub(tiles.len()) {
                    None => self.attend(isa, &tiles[task]),
                    Some(task) => self.attend_partition(
                        isa,
                        partition_tasks[task].0,
                        partition_tasks[task].1,
                        partition_tasks[task].2,
                    ),
                }
            });
            threads.run(split_tiles.len(), |task| {
                let merged = partials[task][0];
                let rest = &partials[task][1..];
                rest.iter().for_each(|next| self.merge(isa, merged, *next));
                self.write_output(isa, &split_tiles[task], merged);
            });
        });
    }
}

/// Some of a chunk's tokens, and the query heads that share one KV head.
struct Tile<'a> {
    first_row: usize,
    chunk: &'a TokenChunk,
    tokens: Range<usize>,
    head: usize,
}

impl<T: Element> Attention<T> {
    /// Returns the number of elements that one KV head takes in a block.
    pub fn head_elements(head_dim: usize) -> usize {
        let [keys, values] = Self::panel_shapes(head_dim);
        keys[0] * keys[1] + values[0] * values[1]
    }

    fn panel_shapes(head_dim: usize) -> [[usize; 2]; 2] {
        [panel_shape::<T>(BLOCK_SIZE, head_dim), panel_shape::<T>(head_dim, BLOCK_SIZE)]
    }

    /// Returns the number of query heads that share one KV head.
    fn group_size(&self) -> usize {
        self.out.columns / (self.num_kv_heads * self.head_dim)
    }

    fn keys_and_values(&self, block: usize, head: usize) -> (View<T>, View<T>) {
        let [keys, values] = Self::panel_shapes(self.head_dim);
        let start = head * Self::head_elements(self.head_dim);
        (
            self.cache.reshape(block, start, keys),
            self.cache.reshape(block, start + keys[0] * keys[1], values),
        )
    }

    /// Returns head number `index` of a row of `qkv`.
    #[inline(always)]
    fn head(&self, row: usize, index: usize) -> &[f32] {
        &self.qkv.row(row)[index * self.head_dim..][..self.head_dim]
    }

    #[inline(always)]
    fn rotate(&self, x: &[f32], position: usize, out: &mut [T]) {
        let Some(rotary) = self.rotary else { return math::narrow_scaled(x, 1.0, out) };
        let half = rotary.columns / 2;
        let (cos, sin) = rotary.row(position).split_at(half);
        let (x, x_rest) = x.split_at(2 * half);
        let (out, rest) = out.split_at_mut(2 * half);
        math::narrow_scaled(x_rest, 1.0, rest);
        let (x_low, x_high) = x.split_at(half);
        let (low, high) = out.split_at_mut(half);
        assert!(sin.len() == half && x_high.len() == half && high.len() == half);
        for i in 0..half {
            low[i] = T::narrow(x_low[i] * cos[i] - x_high[i] * sin[i]);
            high[i] = T::narrow(x_high[i] * cos[i] + x_low[i] * sin[i]);
        }
    }

    /// Writes the tile's keys, after RoPE, and its values to the cache.
    fn store(&self, isa: Isa, &Tile { first_row, chunk, ref tokens, head }: &Tile) {
        let key_head = self.group_size() * self.num_kv_heads + head;
        Scratch::with(2 * self.head_dim, |mut scratch| {
            let key_and_value = scratch.matrix::<T>(2, self.head_dim);
            for (row, position) in
                tokens.clone().map(|token| (first_row + token, chunk.start + token))
            {
                let block = chunk.block_tables[self.cache_group][position / BLOCK_SIZE];
                let (keys, values) = self.keys_and_values(block, head);
                let token = position % BLOCK_SIZE;
                // SAFETY: the scratch is this task's own, and so is this head of the blocks that
                // the tile writes.
                unsafe {
                    let key = key_and_value.row_mut(0);
                    let value = key_and_value.row_mut(1);
                    vectorized!(isa, {
                        self.rotate(self.head(row, key_head), position + chunk.rotary_shift, key);
                        math::narrow_scaled(
                            self.head(row, key_head + self.num_kv_heads),
                            1.0,
                            value,
                        );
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

    /// Returns the positions that any of the tile's queries attends to.
    fn context(&self, Tile { chunk, tokens, .. }: &Tile) -> Range<usize> {
        self.visible(chunk, tokens.start).start..self.visible(chunk, tokens.end - 1).end
    }

    /// Returns the positions that one of a chunk's tokens attends to.
    #[inline(always)]
    fn visible(&self, chunk: &TokenChunk, token: usize) -> Range<usize> {
        let position = chunk.start + token;
        let last = chunk.start + chunk.token_ids.len();
        let run = chunk.bidirectional.iter().find(|run| run.contains(&position));
        let end = if self.is_causal { run.map_or(position + 1, |run| run.end) } else { last };
        (position + 1).saturating_sub(self.sliding_window)..end.min(last)
    }

    fn partitions(&self, tile: &Tile) -> Range<usize> {
        let context = self.context(tile);
        context.start / PARTITION..context.end.div_ceil(PARTITION)
    }

    /// Returns the token and the head of one of the tile's queries.
    #[inline(always)]
    fn locate(&self, tile: &Tile, query: usize) -> (usize, usize) {
        let group_size = self.group_size();
        (tile.tokens.start + query / group_size, tile.head * group_size + query % group_size)
    }

    fn partial_elements(&self, tile: &Tile) -> usize {
        tile.tokens.len() * self.group_size() * (self.head_dim + LANES)
    }

    /// Allocates a partial result. Each query's row holds the weighted sum of some values, then the
    /// maximum score, and then the sum of the weights.
    fn partial(&self, tile: &Tile, scratch: &mut Scratch) -> View<f32> {
        scratch.matrix(tile.tokens.len() * self.group_size(), self.head_dim + LANES)
    }

    /// Attends over all of the tile's partitions, in one task.
    fn attend(&self, isa: Isa, tile: &Tile) {
        Scratch::with(2 * self.partial_elements(tile), |mut scratch| {
            let merged = self.partial(tile, &mut scratch);
            let next = self.partial(tile, &mut scratch);
            let partitions = self.partitions(tile);
            self.attend_partition(isa, tile, partitions.start, merged);
            for partition in partitions.skip(1) {
                self.attend_partition(isa, tile, partition, next);
                self.merge(isa, merged, next);
            }
            self.write_output(isa, tile, merged);
        });
    }

    /// Attends over one partition, and writes a partial result.
    fn attend_partition(&self, isa: Isa, tile: &Tile, partition: usize, partial: View<f32>) {
        let &Tile { first_row, chunk, head, .. } = tile;
        let context = self.context(tile);
        let count = partial.rows;
        let size = self.head_dim;
        // Keys are counted from the first block that the tile attends to.
        let first = (partition * PARTITION).max(context.start / BLOCK_SIZE * BLOCK_SIZE);
        let length = context.end.min((partition + 1) * PARTITION) - first;
        let padded = length.next_multiple_of(BLOCK_SIZE);
        let blocks =
            &chunk.block_tables[self.cache_group][first / BLOCK_SIZE..][..padded / BLOCK_SIZE];
        let blocks = blocks.iter().zip((0..).step_by(BLOCK_SIZE));
        // The extra vector keeps rows out of each other's cache sets.
        let stride = padded + 2 * LANES;
        Scratch::with(count * (size + 2 * stride), |mut scratch| {
            let queries = scratch.matrix::<T>(count, size);
            let scores = scratch.matrix::<f32>(count, stride);
            let weights = scratch.matrix::<T>(count, stride);
            // SAFETY: the scratch is this task's own, and so is `partial`.
            unsafe {
                vectorized!(
                    isa,
                    for query in 0..count {
                        let (token, index) = self.locate(tile, query);
                        self.rotate(
                            self.head(first_row + token, index),
                            chunk.start + token + chunk.rotary_shift,
                            queries.row_mut(query),
                        );
                    }
                );
                for (&block, start) in blocks.clone() {
                    let (keys, values) = self.keys_and_values(block, head);
                    let scores = scores.take_columns(start..start + BLOCK_SIZE);
                    multiply(
                        isa,
                        queries,
                        keys,
                        scores,
                        WriteMode::Replace,
                        Prefetcher::at(values),
                    );
                }
                vectorized!(
                    isa,
                    for query in 0..count {
                        let visible = self.visible(chunk, self.locate(tile, query).0);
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
                    let write = if start == 0 { WriteMode::Replace } else { WriteMode::Add };
                    let weighted_values = partial.take_columns(0..size);
                    multiply(
                        isa,
                        weights,
                        values,
                        weighted_values,
                        write,
                        Prefetcher::after(values),
                    );
                }
            }
        });
    }

    /// Merges `next` into `merged`. A partition that a query does not attend to changes no bit of
    /// its result.
    fn merge(&self, isa: Isa, merged: View<f32>, next: View<f32>) {
        let size = self.head_dim;
        vectorized!(
            isa,
            for query in 0..merged.rows {
                // SAFETY: `merged` is this task's own.
                let merged = unsafe { merged.row_mut(query) };
                let next = next.row(query);
                if merged[size + 1] == 0.0 {
                    merged.copy_from_slice(next);
                } else if next[size + 1] != 0.0 {
                    let max = merged[size].max(next[size]);
                    let [old, new] = [merged[size], next[size]]
                        .map(|part_max| math::exp((part_max - max) * self.scale));
                    for (merged, next) in merged[..size + 2].iter_mut().zip(next) {
                        *merged = *merged * old + next * new;
                    }
                    merged[size] = max;
                }
            }
        );
    }

    /// Divides by the softmax's denominator, with any sink, and writes the output.
    fn write_output(&self, isa: Isa, tile: &Tile, merged: View<f32>) {
        let size = self.head_dim;
        vectorized!(
            isa,
            for query in 0..merged.rows {
                let (token, index) = self.locate(tile, query);
                let merged = merged.row(query);
                let sink =
                    |sinks: View<f32>| math::exp(sinks.row(0)[index] - merged[size] * self.scale);
                let total = merged[size + 1] + self.sinks.map_or(0.0, sink);
                let out = self.out.take_columns(index * size..(index + 1) * size);
                // SAFETY: these heads of these rows of `out` are this task's own.
                math::narrow_scaled(&merged[..size], 1.0 / total, unsafe {
                    out.row_mut(tile.first_row + token)
                });
            }
        );
    }
}

/// Writes the unnormalised weights of the `visible` scores, and zeros elsewhere. Returns the
/// maximum of those scores, and the sum of the weights.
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
fn fill_outside(values: &mut [f32], range: &Range<usize>, fill_value: f32) {
    values[..range.start].fill(fill_value);
    values[range.end..].fill(fill_value);
}
