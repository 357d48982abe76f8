//! Linear attention, which updates a request's recurrent state in place, token by token.

use super::{Op, Step, Threads};
use crate::cpu::Scratch;
use crate::math::{self, sigmoid};
use crate::matmul::{CACHE_LINE, Prefetcher};
use crate::simd::{LANES, Simd, vectorized, with_simd};
use crate::{TokenChunk, View};
use std::ops::Range;

/// How a token changes a head's state.
#[derive(Clone, Copy, PartialEq)]
pub enum Recurrence {
    /// Corrects the value that the state recalls for the token's key. Queries and keys have unit
    /// length.
    GatedDelta,
    /// Adds the token's key and value, weighted by its time step.
    Mamba2,
}

/// A short causal convolution, and then a recurrence over each head's state.
pub struct LinearAttention {
    pub recurrence: Recurrence,
    /// All query heads, then the key heads, then the value heads. It is overwritten.
    pub qkv: View<f32>,
    /// Each value head's logit of its time step. With the delta rule, the logits of beta come first.
    pub gates: View<f32>,
    pub num_k_heads: usize,
    pub head_k_dim: usize,
    /// A row for each token that the convolution sees, oldest first.
    pub convolution: View<f32>,
    pub convolution_bias: Option<View<f32>>,
    pub decay_rates: View<f32>,
    pub dt_bias: View<f32>,
    /// For each value head, the weight with which a token's value is added to its output.
    pub skip: Option<View<f32>>,
    /// A row per block: the convolution's history, and then each head's state in strips.
    pub cache: View<f32>,
    pub cache_group: usize,
    pub out: View<f32>,
}

impl Op for LinearAttention {
    fn run(&self, step: &Step, threads: &Threads) {
        let chunks = &step.batch.chunks;
        let num_v_heads = self.decay_rates.columns;
        assert_eq!(self.qkv.columns, 2 * self.num_k_heads * self.head_k_dim + self.out.columns);
        assert!(num_v_heads.is_multiple_of(self.num_k_heads));
        let gates_per_head = if self.recurrence == Recurrence::GatedDelta { 2 } else { 1 };
        assert_eq!(self.gates.columns, gates_per_head * num_v_heads);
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
            Scratch::with(2 * rows.len() + self.head_k_dim * LANES, |mut scratch| {
                with_simd!(
                    step.isa,
                    S,
                    S::run(
                        step.isa,
                        #[inline(always)]
                        // SAFETY: as above, and `run` checks the instruction set.
                        || unsafe { self.recurrent_update::<S>(rows, chunk, head, &mut scratch) }
                    )
                )
            });
        });
    }
}

impl LinearAttention {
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

    /// Applies the convolution and SiLU in place. The delta rule then normalises queries and keys.
    #[inline(always)]
    unsafe fn convolve(&self, rows: Range<usize>, chunk: &TokenChunk, head: usize) {
        let columns = self.head(head);
        let history_length = self.convolution.rows - 1;
        let weights = self.convolution.take_columns(columns.clone());
        let bias = self.convolution_bias.map(|bias| bias.take_columns(columns.clone()));
        let size = columns.len();
        // SAFETY: the caller has this head of the chunk to itself.
        let history =
            unsafe { self.state(chunk, history_length * columns.start, history_length * size) };
        // The history is a ring, in which each input replaces the oldest.
        let mut oldest = 0;
        for row in rows {
            // SAFETY: as above.
            let x = unsafe { self.qkv.take_columns(columns.clone()).row_mut(row) };
            let taps = weights.row(0).iter().zip(weights.row(history_length));
            for ((x, old), (first, last)) in
                x.iter_mut().zip(&mut history[oldest * size..]).zip(taps)
            {
                (*x, *old) = (*old * first + *x * last, *x);
            }
            let after = |index: usize| if index + 1 == history_length { 0 } else { index + 1 };
            oldest = after(oldest);
            let mut index = oldest;
            for tap in 1..history_length {
                for ((x, input), weight) in
                    x.iter_mut().zip(&history[index * size..]).zip(weights.row(tap))
                {
                    *x += input * weight;
                }
                index = after(index);
            }
            if let Some(bias) = &bias {
                math::add(x, bias.row(0));
            }
            x.iter_mut().for_each(|x| *x *= sigmoid(*x));
            if self.recurrence == Recurrence::GatedDelta && head < 2 * self.num_k_heads {
                let scale = 1.0 / (math::sum_of(x, |x| x * x) + 1e-6).sqrt();
                x.iter_mut().for_each(|x| *x *= scale);
            }
        }
        history.rotate_left(oldest * size);
    }

    /// Returns the factor by which a token decays a head's state, and the weight of its update.
    #[inline(always)]
    fn rates(&self, row: usize, head: usize) -> [f32; 2] {
        let gates = self.gates.row(row);
        let logit = gates[gates.len() - self.dt_bias.columns + head] + self.dt_bias.row(0)[head];
        let time_step = logit.max(0.0) + (-logit.abs()).exp().ln_1p();
        // A decay that is any stronger would make denormal numbers, which are slow.
        let decay = math::exp((-self.decay_rates.row(0)[head] * time_step).max(-40.0));
        match self.recurrence {
            Recurrence::GatedDelta => [decay, sigmoid(gates[head])],
            Recurrence::Mamba2 => [decay, time_step],
        }
    }

    /// Runs the recurrence for one value head of one chunk.
    #[inline(always)]
    unsafe fn recurrent_update<S: Simd>(
        &self,
        rows: Range<usize>,
        chunk: &TokenChunk,
        head: usize,
        scratch: &mut Scratch,
    ) {
        let rates = scratch.matrix(rows.len(), 2);
        let num_v_heads = self.decay_rates.columns;
        let head_v_dim = self.head_v_dim();
        let key_head = head / (num_v_heads / self.num_k_heads);
        let head_view = |index| self.qkv.slice(rows.clone(), self.head(index));
        let tokens = HeadInputs {
            recurrence: self.recurrence,
            queries: head_view(key_head),
            keys: head_view(self.num_k_heads + key_head),
            values: head_view(2 * self.num_k_heads + head),
            rates,
            skip: self.skip.map(|skip| skip.row(0)[head]),
            out: self.out.slice(rows.clone(), head * head_v_dim..(head + 1) * head_v_dim),
        };
        for (token, row) in rows.enumerate() {
            // SAFETY: the caller has `rates` to itself.
            unsafe { rates.row_mut(token) }.copy_from_slice(&self.rates(row, head));
        }

        let histories = (self.convolution.rows - 1) * self.qkv.columns;
        let length = self.head_k_dim * head_v_dim;
        // SAFETY: the caller has this head of the chunk to itself, in the state and in `out`.
        unsafe {
            let state = self.state(chunk, histories + head * length, length);
            for (index, strip) in state.chunks_mut(LANES * self.head_k_dim).enumerate() {
                let width = strip.len() / self.head_k_dim;
                let columns = index * LANES..index * LANES + width;
                if width == LANES {
                    tokens.update::<S>(strip.as_chunks_mut().0, columns);
                    continue;
                }
                // The last strip may be narrower than a vector, and is then updated in a copy.
                let padded = scratch.matrix::<[f32; LANES]>(1, self.head_k_dim).row_mut(0);
                for (padded, row) in padded.iter_mut().zip(strip.chunks(width)) {
                    *padded = pad(row);
                }
                tokens.update::<S>(padded, columns);
                for (padded, row) in padded.iter().zip(strip.chunks_mut(width)) {
                    row.copy_from_slice(&padded[..width]);
                }
            }
        }
    }
}

/// The inputs and the output of one head, for one chunk.
struct HeadInputs {
    recurrence: Recurrence,
    queries: View<f32>,
    keys: View<f32>,
    values: View<f32>,
    /// Each token's decay, and the weight of its update.
    rates: View<f32>,
    skip: Option<f32>,
    out: View<f32>,
}

impl HeadInputs {
    /// Takes a *strip* of the state through all tokens. The state's columns are independent, and a
    /// vector of them fits the L1 cache. The caller has `out` to itself.
    #[inline(always)]
    unsafe fn update<S: Simd>(&self, strip: &mut [[f32; LANES]], columns: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.recurrence {
                Recurrence::GatedDelta => self.gated_delta::<S>(strip, columns),
                Recurrence::Mamba2 => self.mamba2::<S>(strip, columns),
            }
        }
    }

    /// One pass over the strip applies a token's update, and reads the result with that token's query
    /// and the next token's key.
    #[inline(always)]
    unsafe fn gated_delta<S: Simd>(&self, strip: &mut [[f32; LANES]], columns: Range<usize>) {
        let scale = (strip.len() as f32).sqrt().recip();
        let last_token = self.out.rows - 1;
        // The first two passes fetch the next strip.
        let mut prefetcher = Prefetcher::after(strip);
        // SAFETY: each vector is a whole array, and the caller has `out` to itself.
        unsafe {
            let mut recalled = S::zero();
            for (row, &key) in strip.iter().zip(self.keys.row(0)) {
                prefetcher.advance(CACHE_LINE / 2);
                recalled = S::mul_add(S::load(row.as_ptr()), S::splat(key), recalled);
            }
            for token in 0..=last_token {
                let [decay, beta] = [self.rates.row(token)[0], self.rates.row(token)[1]];
                let value = S::load(pad(&self.values.row(token)[columns.clone()]).as_ptr());
                let delta = S::mul(S::mul_add(recalled, S::splat(-decay), value), S::splat(beta));
                let decay = S::splat(decay);
                let next_keys = self.keys.row(last_token.min(token + 1));
                let factors =
                    self.keys.row(token).iter().zip(self.queries.row(token)).zip(next_keys);
                let pace = if token == 0 { CACHE_LINE / 2 } else { 0 };
                let mut out = S::zero();
                recalled = S::zero();
                for (row, ((&key, &query), &next_key)) in strip.iter_mut().zip(factors) {
                    prefetcher.advance(pace);
                    let state =
                        S::mul_add(S::splat(key), delta, S::mul(S::load(row.as_ptr()), decay));
                    S::store(state, row.as_mut_ptr());
                    out = S::mul_add(state, S::splat(query), out);
                    recalled = S::mul_add(state, S::splat(next_key), recalled);
                }
                self.write::<S>(token, &columns, S::mul(out, S::splat(scale)), value);
            }
        }
    }

    /// One pass over the strip applies a token's update, and reads the result with its query.
    #[inline(always)]
    unsafe fn mamba2<S: Simd>(&self, strip: &mut [[f32; LANES]], columns: Range<usize>) {
        // The first pass fetches the next strip.
        let mut prefetcher = Prefetcher::after(strip);
        // SAFETY: each vector is a whole array, and the caller has `out` to itself.
        unsafe {
            for token in 0..self.out.rows {
                let decay = S::splat(self.rates.row(token)[0]);
                let value = S::load(pad(&self.values.row(token)[columns.clone()]).as_ptr());
                let update = S::mul(value, S::splat(self.rates.row(token)[1]));
                let factors = self.keys.row(token).iter().zip(self.queries.row(token));
                // Two sums take turns, so that a row does not wait for the addition before it.
                let mut sums = [S::zero(); 2];
                for (row, (&key, &query)) in strip.iter_mut().zip(factors) {
                    if token == 0 {
                        prefetcher.advance(CACHE_LINE);
                    }
                    let state =
                        S::mul_add(S::splat(key), update, S::mul(S::load(row.as_ptr()), decay));
                    S::store(state, row.as_mut_ptr());
                    sums = [sums[1], S::mul_add(state, S::splat(query), sums[0])];
                }
                self.write::<S>(token, &columns, S::add(sums[0], sums[1]), value);
            }
        }
    }

    /// Adds the skip connection to what a token read from the state, and writes the output.
    #[inline(always)]
    unsafe fn write<S: Simd>(
        &self,
        token: usize,
        columns: &Range<usize>,
        mut output: S::Vector,
        value: S::Vector,
    ) {
        let mut lanes = [0.0; LANES];
        // SAFETY: `lanes` is a whole vector, and the caller has `out` to itself.
        let out = unsafe {
            if let Some(skip) = self.skip {
                output = S::mul_add(value, S::splat(skip), output);
            }
            S::store(output, lanes.as_mut_ptr());
            &mut self.out.row_mut(token)[columns.clone()]
        };
        match out.as_mut_array() {
            Some(out) => *out = lanes,
            None => out.copy_from_slice(&lanes[..columns.len()]),
        }
    }
}

#[inline(always)]
fn pad(values: &[f32]) -> [f32; LANES] {
    values
        .try_into()
        .unwrap_or_else(|_| std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0)))
}
