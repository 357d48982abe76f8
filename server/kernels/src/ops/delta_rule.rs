//! The gated delta rule, which updates a request's recurrent state in place, token by token.

use super::{Op, Step, Threads};
use crate::cpu::Scratch;
use crate::math::{self, sigmoid};
use crate::simd::{LANES, prefetch, vectorized};
use crate::{TokenChunk, View};
use std::ops::Range;

/// The columns of a state are independent. This many fit the L1 cache, and their sums fit the
/// registers, so they go through all of a chunk's tokens before the next ones do.
const STRIP: usize = 2 * LANES;

/// Qwen3.5's linear attention: a short convolution, then a recurrence over each head's state.
pub struct GatedDeltaRule {
    /// All query heads, then the key heads, then the value heads. It is overwritten.
    pub qkv: View<f32>,
    /// Each value head's logit of beta, and then each one's logit of decay.
    pub ba: View<f32>,
    pub num_k_heads: usize,
    pub head_k_dim: usize,
    /// A row for each token that the convolution sees, oldest first.
    pub convolution: View<f32>,
    pub decay_rates: View<f32>,
    pub dt_bias: View<f32>,
    /// A row per block: the convolution's history, and then each head's state in strips.
    pub cache: View<f32>,
    pub cache_group: usize,
    pub out: View<f32>,
}

impl Op for GatedDeltaRule {
    fn run(&self, step: &Step, threads: &Threads) {
        let chunks = &step.batch.chunks;
        let num_v_heads = self.decay_rates.columns;
        assert_eq!(self.qkv.columns, 2 * self.num_k_heads * self.head_k_dim + self.out.columns);
        assert!(num_v_heads.is_multiple_of(self.num_k_heads) && self.ba.columns == 2 * num_v_heads);
        let heads = 2 * self.num_k_heads + num_v_heads;
        threads.run(chunks.len() * heads, |task| {
            let (first_row, chunk) = &chunks[task / heads];
            let head = task % heads;
            let rows = *first_row..first_row + chunk.token_ids.len();
            // SAFETY: each head of a chunk belongs to one task, and no two chunks share a state.
            vectorized!(step.isa, unsafe { self.convolve(rows, chunk, head) });
        });
        threads.run(chunks.len() * num_v_heads, |task| {
            let (first_row, chunk) = &chunks[task / num_v_heads];
            let head = task % num_v_heads;
            let rows = *first_row..first_row + chunk.token_ids.len();
            Scratch::with(3 * rows.len(), |mut scratch| {
                let rates = scratch.matrix(rows.len(), 3);
                // SAFETY: as above, and the scratch is this task's own.
                vectorized!(step.isa, unsafe { self.recurrent_update(rows, chunk, head, rates) });
            });
        });
    }
}

impl GatedDeltaRule {
    fn head_v_dim(&self) -> usize {
        self.out.columns / self.decay_rates.columns
    }

    /// Returns the columns of head number `index` in `qkv`.
    #[inline(always)]
    fn head(&self, index: usize) -> Range<usize> {
        let (start, size) = match index.checked_sub(2 * self.num_k_heads) {
            None => (index * self.head_k_dim, self.head_k_dim),
            Some(value) => {
                let size = self.head_v_dim();
                (2 * self.num_k_heads * self.head_k_dim + value * size, size)
            }
        };
        start..start + size
    }

    /// Returns a part of the request's state, zeroed if the request is new. The caller must have it
    /// to itself.
    #[inline(always)]
    unsafe fn state<'a>(&self, chunk: &TokenChunk, start: usize, length: usize) -> &'a mut [f32] {
        let block = *chunk.block_tables[self.cache_group].last().expect("a request has a state");
        // SAFETY: the caller's promise.
        let state = unsafe { self.cache.reshape(block, start, [1, length]).row_mut(0) };
        if chunk.start == 0 {
            state.fill(0.0);
        }
        state
    }

    /// Applies the convolution and SiLU in place, and then L2-normalises queries and keys.
    #[inline(always)]
    unsafe fn convolve(&self, rows: Range<usize>, chunk: &TokenChunk, head: usize) {
        let columns = self.head(head);
        let history_length = self.convolution.rows - 1;
        let weights = self.convolution.take_columns(columns.clone());
        let size = columns.len();
        // SAFETY: the caller has this head of the chunk to itself.
        let history =
            unsafe { self.state(chunk, history_length * columns.start, history_length * size) };
        for row in rows {
            // SAFETY: as above.
            let x = unsafe { self.qkv.take_columns(columns.clone()).row_mut(row) };
            // Each input moves one place back, and `x` gathers the sum meanwhile.
            let (oldest, later) = history.split_at_mut(size);
            let taps = weights.row(0).iter().zip(weights.row(history_length));
            for ((x, old), (first, last)) in x.iter_mut().zip(oldest).zip(taps) {
                (*x, *old) = (*old * first + *x * last, *x);
            }
            for (tap, inputs) in later.chunks_exact(size).enumerate() {
                for ((x, input), weight) in x.iter_mut().zip(inputs).zip(weights.row(tap + 1)) {
                    *x += input * weight;
                }
            }
            history.rotate_left(size);
            x.iter_mut().for_each(|x| *x *= sigmoid(*x));
            if head < 2 * self.num_k_heads {
                let scale = 1.0 / (math::sum_of(x, |x| x * x) + 1e-6).sqrt();
                x.iter_mut().for_each(|x| *x *= scale);
            }
        }
    }

    /// Runs the recurrence for one value head of one chunk.
    #[inline(always)]
    unsafe fn recurrent_update(
        &self,
        rows: Range<usize>,
        chunk: &TokenChunk,
        head: usize,
        rates: View<f32>,
    ) {
        let num_v_heads = self.decay_rates.columns;
        let head_v_dim = self.head_v_dim();
        let key_head = head / (num_v_heads / self.num_k_heads);
        let head_view = |index| self.qkv.slice(rows.clone(), self.head(index));
        let tokens = HeadInputs {
            queries: head_view(key_head),
            keys: head_view(self.num_k_heads + key_head),
            values: head_view(2 * self.num_k_heads + head),
            rates,
            out: self.out.slice(rows.clone(), head * head_v_dim..(head + 1) * head_v_dim),
        };
        for (token, row) in rows.enumerate() {
            let b = self.ba.row(row)[head];
            let a = self.ba.row(row)[num_v_heads + head];
            let a = a + self.dt_bias.row(0)[head];
            let softplus = a.max(0.0) + (-a.abs()).exp().ln_1p();
            // A decay that is any stronger would make denormal numbers, which are slow.
            let decay = math::exp((-self.decay_rates.row(0)[head] * softplus).max(-40.0));
            let query_key = math::dot(tokens.queries.row(token), tokens.keys.row(token));
            // SAFETY: the caller has `rates` to itself.
            unsafe { rates.row_mut(token) }.copy_from_slice(&[decay, sigmoid(b), query_key]);
        }

        let histories = (self.convolution.rows - 1) * self.qkv.columns;
        let length = self.head_k_dim * head_v_dim;
        // SAFETY: the caller has this head of the chunk to itself, in the state and in `out`.
        unsafe {
            let state = self.state(chunk, histories + head * length, length);
            let whole = head_v_dim / STRIP * STRIP;
            let (strips, rest) = state.split_at_mut(whole * self.head_k_dim);
            for (index, strip) in strips.chunks_exact_mut(STRIP * self.head_k_dim).enumerate() {
                tokens.update::<STRIP>(strip.as_chunks_mut().0, index * STRIP);
            }
            for (index, column) in rest.chunks_exact_mut(self.head_k_dim).enumerate() {
                tokens.update::<1>(column.as_chunks_mut().0, whole + index);
            }
        }
    }
}

/// The inputs and the output of one head, for one chunk.
struct HeadInputs {
    queries: View<f32>,
    keys: View<f32>,
    values: View<f32>,
    /// Each token's decay, its beta, and the dot product of its query and key.
    rates: View<f32>,
    out: View<f32>,
}

impl HeadInputs {
    /// Takes `N` columns of the state through all tokens. The caller has `out` to itself.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    unsafe fn update<const N: usize>(&self, state: &mut [[f32; N]], column: usize) {
        let scale = (state.len() as f32).sqrt().recip();
        for token in 0..self.out.rows {
            let query = self.queries.row(token);
            let key = self.keys.row(token);
            let rates = self.rates.row(token);
            let decay = rates[0];
            let beta = rates[1];
            let query_key = rates[2];
            // The query reads the old state along with the key, and is corrected for the update.
            let mut query_state = [0.0; N];
            let mut key_state = [0.0; N];
            for ((row, query), key) in state.iter().zip(query).zip(key) {
                for i in 0..N {
                    query_state[i] += query * row[i];
                    key_state[i] += key * row[i];
                }
            }
            let value = &self.values.row(token)[column..][..N];
            // SAFETY: the caller's promise.
            let out = &mut unsafe { self.out.row_mut(token) }[column..][..N];
            let mut delta = [0.0; N];
            for i in 0..N {
                delta[i] = (value[i] - decay * key_state[i]) * beta;
                out[i] = (decay * query_state[i] + query_key * delta[i]) * scale;
            }
            let length = state.len();
            for (row, key) in state.iter_mut().zip(key) {
                for i in (0..N).step_by(LANES) {
                    prefetch(row.as_ptr().wrapping_add(length * N + i).cast());
                }
                for i in 0..N {
                    row[i] = decay * row[i] + key * delta[i];
                }
            }
        }
    }
}
