//! Paged attention, as two matmuls and an online softmax for each KV block.

mod kv_block;
mod softmax;

pub use kv_block::BLOCK_SIZE;

use super::{Op, Step, Threads};
use crate::cpu::Scratch;
use crate::matmul::{Backlog, Blocks, Prefetcher, WriteMode, multiply};
use crate::simd::{LANES, Simd, vectorized, with_simd};
use crate::{Element, Isa, TokenChunk, View, math};
use kv_block::KvBlock;
use softmax::{Partial, State, weight_of};
use std::f32::consts::LOG2_E;
use std::mem::replace;
use std::ops::Range;

/// The queries (tokens times the heads that share a KV head) in one task.
const TASK_QUERIES: usize = 40;
/// A context is attended to in *partitions* of this many positions, whose results are merged in
/// order. They are fixed, so no result depends on chunking or on which thread takes which.
const PARTITION: usize = 8 * BLOCK_SIZE;

/// Applies RoPE, stores the step's keys and values, and attends over the paged cache.
pub struct Attention<T> {
    /// All query heads, then the key heads, then the value heads. A layer that shares another
    /// layer's KV cache has only the queries.
    pub qkv: View<f32>,
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// The sliding window, which includes the query's own token.
    pub sliding_window: usize,
    /// If false, a query also attends ahead, to its chunk's end or as far as the window reaches.
    pub is_causal: bool,
    /// The soft cap of the scores.
    pub cap: Option<f32>,
    /// For each query head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<View<f32>>,
    /// ALiBi: for each query head, how much a score falls for each position that its key lies back.
    pub alibi_slopes: Option<Vec<f32>>,
    /// For each position, the cosines and then the sines of its angles. If it is narrower than a
    /// head, the rest of the head stays as it is.
    pub rotary: Option<View<f32>>,
    /// A row for each block, which holds a [`KvBlock`] for each head.
    pub cache: View<T>,
    pub cache_group: usize,
    /// If false, an earlier op has stored the keys and values.
    pub stores: bool,
    /// Without this, the op only stores.
    pub out: Option<View<f32>>,
}

impl<T: Element> Op for Attention<T> {
    fn run(&self, step: &Step, threads: &Threads) {
        let has_keys = self.qkv.columns != self.num_heads * self.head_dim;
        assert!(
            !has_keys
                || self.qkv.columns == (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        );
        let stores = self.stores && has_keys;
        let isa = step.isa;
        let tokens_per_task = (TASK_QUERIES / self.group_size()).max(1);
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
            if *attends && self.out.is_some() {
                self.attend(isa, tile);
            }
        });
        if self.out.is_none() {
            return;
        }

        // A decode has too few queries for several threads, so the threads split its context.
        let scratch_size = |tile| self.partitions(tile).len() * self.partial_elements(tile);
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
                    Some(task) => {
                        let (tile, partition, partial) = partition_tasks[task];
                        self.with_workspace(isa, tile, |workspace| {
                            self.attend_partition(isa, tile, partition, workspace, partial)
                        });
                    }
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
        KvBlock::<T>::elements(head_dim)
    }

    /// Returns the number of query heads that share one KV head.
    fn group_size(&self) -> usize {
        self.num_heads / self.num_kv_heads
    }

    /// Returns the tile's KV head in the block that holds a position.
    #[inline(always)]
    fn kv_block(&self, tile: &Tile, position: usize) -> KvBlock<T> {
        let block = tile.chunk.block_tables[self.cache_group][position / BLOCK_SIZE];
        KvBlock::new(self.cache, block, tile.head, self.head_dim)
    }

    /// Returns head number `index` of a row of `qkv`.
    #[inline(always)]
    fn head(&self, row: usize, index: usize) -> &[f32] {
        &self.qkv.row(row)[index * self.head_dim..][..self.head_dim]
    }

    /// Applies RoPE to head number `index` of one of the tile's tokens, and scales it by `factor`.
    #[inline(always)]
    fn rotate(&self, tile: &Tile, token: usize, index: usize, factor: f32, out: &mut [f32]) {
        let x = self.head(tile.first_row + token, index);
        let Some(rotary) = self.rotary else { return math::narrow_scaled(x, factor, out) };
        let half = rotary.columns / 2;
        let (cos, sin) =
            rotary.row(tile.chunk.start + token + tile.chunk.rotary_shift).split_at(half);
        let (x, x_rest) = x.split_at(2 * half);
        let (out, rest) = out.split_at_mut(2 * half);
        math::narrow_scaled(x_rest, factor, rest);
        let (x_low, x_high) = x.split_at(half);
        let (low, high) = out.split_at_mut(half);
        assert!(sin.len() == half && x_high.len() == half && high.len() == half);
        for i in 0..half {
            low[i] = (x_low[i] * cos[i] - x_high[i] * sin[i]) * factor;
            high[i] = (x_high[i] * cos[i] + x_low[i] * sin[i]) * factor;
        }
    }

    /// Writes the tile's keys, after RoPE, and its values to the cache. They lie in one block, or
    /// belong to a short chunk.
    fn store(&self, isa: Isa, tile: &Tile) {
        let key_head = self.num_heads + tile.head;
        Scratch::with(self.head_dim, |mut scratch| {
            // SAFETY: the scratch is this task's own.
            let key = unsafe { scratch.matrix::<f32>(1, self.head_dim).row_mut(0) };
            vectorized!(
                isa,
                for token in tile.tokens.clone() {
                    let position = tile.chunk.start + token;
                    self.rotate(tile, token, key_head, 1.0, key);
                    let value = self.head(tile.first_row + token, key_head + self.num_kv_heads);
                    // SAFETY: this head of the blocks that the tile writes is this task's own.
                    unsafe {
                        self.kv_block(tile, position).write(position % BLOCK_SIZE, key, value)
                    };
                }
            );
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
        let end = if self.is_causal {
            run.map_or(position + 1, |run| run.end)
        } else {
            position.saturating_add(self.sliding_window)
        };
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

    fn num_queries(&self, tile: &Tile) -> usize {
        tile.tokens.len() * self.group_size()
    }

    /// Returns the number of elements that [`partial`](Self::partial) takes from a [`Scratch`].
    fn partial_elements(&self, tile: &Tile) -> usize {
        self.num_queries(tile) * (self.head_dim + size_of::<State>() / size_of::<f32>()) + LANES
    }

    fn partial(&self, tile: &Tile, scratch: &mut Scratch) -> Partial {
        let count = self.num_queries(tile);
        Partial { values: scratch.matrix(count, self.head_dim), states: scratch.matrix(1, count) }
    }

    /// Attends over all of the tile's partitions, in one task.
    fn attend(&self, isa: Isa, tile: &Tile) {
        Scratch::with(2 * self.partial_elements(tile), |mut scratch| {
            let merged = self.partial(tile, &mut scratch);
            let next = self.partial(tile, &mut scratch);
            let partitions = self.partitions(tile);
            self.with_workspace(isa, tile, |workspace| {
                self.attend_partition(isa, tile, partitions.start, workspace, merged);
                for partition in partitions.skip(1) {
                    self.attend_partition(isa, tile, partition, workspace, next);
                    self.merge(isa, merged, next);
                }
            });
            self.write_output(isa, tile, merged);
        });
    }

    /// Prepares the tile's queries, such that their scores come out in base 2.
    fn with_workspace(&self, isa: Isa, tile: &Tile, job: impl FnOnce(&Workspace<T>)) {
        let count = self.num_queries(tile);
        let size = Blocks::<T>::scratch_size(count, self.head_dim)
            + Blocks::<T, BLOCK_SIZE>::scratch_size(count, BLOCK_SIZE)
            + count * (BLOCK_SIZE + size_of::<Range<usize>>() / size_of::<f32>())
            + self.head_dim;
        Scratch::with(size, |mut scratch| {
            let workspace = Workspace {
                queries: Blocks::new(&mut scratch, count, self.head_dim),
                visible: scratch.matrix(1, count),
                scores: scratch.matrix(count, BLOCK_SIZE),
                weights: Blocks::new(&mut scratch, count, BLOCK_SIZE),
            };
            let rotated = scratch.matrix::<f32>(1, self.head_dim);
            with_simd!(
                isa,
                S,
                S::run(
                    isa,
                    #[inline(always)]
                    // SAFETY: the scratch is this task's own, and `run` checks the instruction set.
                    || unsafe {
                        for query in 0..count {
                            let (token, index) = self.locate(tile, query);
                            self.rotate(
                                tile,
                                token,
                                index,
                                self.scale * LOG2_E,
                                rotated.row_mut(0),
                            );
                            workspace.queries.set_row::<S>(query, rotated.row(0));
                            let visible = self.visible(tile.chunk, token);
                            workspace.visible.row_mut(0)[query] = [visible.start, visible.end];
                        }
                    }
                )
            );
            job(&workspace);
        });
    }

    /// Attends over one partition, and writes a partial result. A block that a query does not attend
    /// to changes no bit of its result.
    fn attend_partition(
        &self,
        isa: Isa,
        tile: &Tile,
        partition: usize,
        workspace: &Workspace<T>,
        partial: Partial,
    ) {
        let context = self.context(tile);
        let start = (partition * PARTITION).max(context.start / BLOCK_SIZE * BLOCK_SIZE);
        let end = context.end.min((partition + 1) * PARTITION);
        // SAFETY: the workspace is this task's own, and so is `partial`.
        unsafe {
            partial.values.flatten::<f32>().row_mut(0).fill(0.0);
            partial.states.row_mut(0).fill(State::EMPTY);
            let mut block = self.kv_block(tile, start);
            for first in (start..end).step_by(BLOCK_SIZE) {
                let length = (end - first).min(BLOCK_SIZE);
                let next = self.kv_block(tile, (first + BLOCK_SIZE).min(context.end - 1));
                let scores = workspace.scores.take_columns(0..length.next_multiple_of(LANES));
                let values = Prefetcher::at(block.values.view);
                multiply(
                    isa,
                    workspace.queries,
                    block.keys,
                    scores,
                    WriteMode::Replace,
                    values,
                    Backlog::EMPTY,
                );
                if let Some(slopes) = &self.alibi_slopes {
                    self.add_alibi(isa, slopes, tile, first, scores);
                }
                with_simd!(
                    isa,
                    S,
                    S::run(
                        isa,
                        #[inline(always)]
                        || { self.softmax::<S>(workspace, first, &block, partial) }
                    )
                );
                let weights = workspace.weights.take_inputs(length);
                let next_keys = Prefetcher::at(next.keys.view);
                multiply(
                    isa,
                    weights,
                    block.values,
                    partial.values,
                    WriteMode::Add,
                    next_keys,
                    Backlog::EMPTY,
                );
                block = next;
            }
        }
    }

    /// Adds ALiBi's bias to the scores of the block at position `first`.
    ///
    /// # Safety
    /// The caller must have the scores to itself.
    unsafe fn add_alibi(
        &self,
        isa: Isa,
        slopes: &[f32],
        tile: &Tile,
        first: usize,
        scores: View<f32>,
    ) {
        vectorized!(
            isa,
            for query in 0..self.num_queries(tile) {
                let (token, head) = self.locate(tile, query);
                let slope = slopes[head] * LOG2_E;
                let first_offset = first as i32 - (tile.chunk.start + token) as i32;
                // SAFETY: the caller has the scores to itself.
                for (key, score) in (0..).zip(unsafe { scores.row_mut(query) }) {
                    *score += slope * (first_offset + key) as f32;
                }
            }
        );
    }

    /// Turns the scores of the block at position `first` into weights. Each pass takes all queries,
    /// so that the processor can overlap their long chains of arithmetic.
    #[inline(always)]
    unsafe fn softmax<S: Simd>(
        &self,
        workspace: &Workspace<T>,
        first: usize,
        block: &KvBlock<T>,
        partial: Partial,
    ) {
        let in_block = |[start, end]: [usize; 2]| {
            start.saturating_sub(first).min(BLOCK_SIZE)..end.saturating_sub(first).min(BLOCK_SIZE)
        };
        let visible = workspace.visible.row(0);
        // SAFETY: the caller has the workspace and `partial` to itself.
        unsafe {
            let states = partial.states.row_mut(0);
            let scores = workspace.scores.flatten::<f32>().row_mut(0);
            if let Some(cap) = self.cap {
                math::cap(scores, cap * LOG2_E);
            }
            let scores = scores.as_chunks_mut::<BLOCK_SIZE>().0;
            for (query, (state, scores)) in states.iter_mut().zip(&mut *scores).enumerate() {
                state.observe::<S>(
                    scores,
                    &in_block(visible[query]),
                    partial.values.row_mut(query),
                );
            }
            for (query, (state, scores)) in states.iter_mut().zip(&mut *scores).enumerate() {
                state.weigh::<S, T>(scores, &in_block(visible[query]), block.value_scales);
            }
            for (query, weights) in scores.iter().enumerate() {
                workspace.weights.set_row::<S>(query, weights);
            }
        }
    }

    /// Merges `next` into `merged`. A partition that a query does not attend to changes no bit of
    /// its result.
    fn merge(&self, isa: Isa, merged: Partial, next: Partial) {
        vectorized!(
            isa,
            for (query, other) in next.states.row(0).iter().enumerate() {
                // SAFETY: `merged` is this task's own.
                let (state, values) =
                    unsafe { (&mut merged.states.row_mut(0)[query], merged.values.row_mut(query)) };
                if state.is_empty() {
                    *state = *other;
                    values.copy_from_slice(next.values.row(query));
                } else if !other.is_empty() {
                    state.merge(values, other, next.values.row(query));
                }
            }
        );
    }

    /// Divides by the softmax's denominator, with any sink, and writes the output.
    fn write_output(&self, isa: Isa, tile: &Tile, merged: Partial) {
        let Some(out) = self.out else { return };
        let size = self.head_dim;
        vectorized!(
            isa,
            for (query, state) in merged.states.row(0).iter().enumerate() {
                let (token, index) = self.locate(tile, query);
                let sink = |sinks: View<f32>| weight_of(sinks.row(0)[index] * LOG2_E - state.max);
                let total = state.total() + self.sinks.map_or(0.0, sink);
                let out = out.take_columns(index * size..(index + 1) * size);
                // SAFETY: these heads of these rows of `out` are this task's own.
                let out = unsafe { out.row_mut(tile.first_row + token) };
                math::narrow_scaled(merged.values.row(query), 1.0 / total, out);
            }
        );
    }
}

/// A tile's queries, and the buffers for one block's scores and weights.
struct Workspace<T> {
    queries: Blocks<T>,
    /// One row, with the start and the end of the positions that each query attends to.
    visible: View<[usize; 2]>,
    scores: View<f32>,
    weights: Blocks<T, BLOCK_SIZE>,
}
