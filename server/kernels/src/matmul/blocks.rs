//! The form in which the matmuls read activations.

use crate::cpu::Scratch;
use crate::simd::{LANES, Simd, with_simd};
use crate::{Element, Isa, View};
use std::ops::Range;

/// The inputs that share a scale in a linear layer. Their weights in one panel fit the L1 cache.
pub const BLOCK_INPUTS: usize = 256;
/// The L2 norm of a block in fixed point. Times `MAX_WEIGHT_NORM`, it leaves room for rounding.
const NORM: f32 = 32_750.0;
/// The squares of smaller activations underflow, so their norm cannot be trusted.
const MIN_SCALE: f32 = 1e-20;

/// At most `N` consecutive activations of one token, padded with zeros to a whole vector.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Block<T, const N: usize> {
    pub(super) values: [T; N],
    /// What 1 stands for, in fixed point. It is NaN or infinite if an activation is.
    pub(super) scale: f32,
}

impl<T: Element, const N: usize> Block<T, N> {
    #[inline(always)]
    pub(super) fn scale(&self) -> f32 {
        if T::IS_FIXED_POINT { self.scale } else { 1.0 }
    }

    /// Stores `x`, and in fixed point rounds it.
    ///
    /// # Safety
    /// The processor must have the instruction set.
    #[inline(always)]
    pub unsafe fn set<S: Simd>(&mut self, x: &[f32]) {
        assert!(x.len() <= N && N.is_multiple_of(LANES));
        let (vectors, rest) = x.as_chunks::<LANES>();
        let mut padded = [0.0; LANES];
        if !rest.is_empty() {
            padded[..rest.len()].copy_from_slice(rest);
        }
        let last = (!rest.is_empty()).then_some(&padded);
        // SAFETY: each load reads a whole array, and `values` has room for all of them.
        unsafe {
            let mut inverse = S::zero();
            if T::IS_FIXED_POINT {
                let mut squares = S::zero();
                for vector in vectors {
                    squares =
                        S::mul_add(S::load(vector.as_ptr()), S::load(vector.as_ptr()), squares);
                }
                if let Some(vector) = last {
                    squares =
                        S::mul_add(S::load(vector.as_ptr()), S::load(vector.as_ptr()), squares);
                }
                self.scale = S::total(squares).sqrt() * (1.0 / NORM);
                inverse = S::splat(1.0 / self.scale.max(MIN_SCALE));
            }
            let mut to = self.values.as_mut_ptr();
            for vector in vectors {
                store::<S, T>(S::load(vector.as_ptr()), inverse, to);
                to = to.add(LANES);
            }
            if let Some(vector) = last {
                store::<S, T>(S::load(vector.as_ptr()), inverse, to);
            }
        }
    }
}

#[inline(always)]
unsafe fn store<S: Simd, T: Element>(values: S::Vector, inverse_scale: S::Vector, to: *mut T) {
    // SAFETY: the caller has room for a vector's elements.
    unsafe {
        if T::IS_FIXED_POINT {
            S::store_rounded(S::mul(values, inverse_scale), to.cast());
        } else {
            S::store(values, to.cast());
        }
    }
}

/// A matrix of activations. All tokens' blocks of the same inputs are adjacent, because a matmul
/// takes all tokens through one block of weights before it reads the next.
#[derive(Clone, Copy)]
pub struct Blocks<T, const N: usize = BLOCK_INPUTS> {
    /// A row for each run of `N` inputs, and a column for each token.
    pub(super) view: View<Block<T, N>>,
    pub inputs: usize,
}

impl<T: Element, const N: usize> Blocks<T, N> {
    /// Returns the number of elements that [`new`](Self::new) takes from a [`Scratch`].
    pub fn scratch_size(rows: usize, inputs: usize) -> usize {
        rows * inputs.div_ceil(N) * size_of::<Block<T, N>>() / size_of::<f32>()
    }

    pub fn new(scratch: &mut Scratch, rows: usize, inputs: usize) -> Self {
        Self { view: scratch.matrix(inputs.div_ceil(N), rows), inputs }
    }

    pub fn num_tokens(&self) -> usize {
        self.view.columns
    }

    pub fn take_rows(self, rows: Range<usize>) -> Self {
        Self { view: self.view.take_columns(rows), ..self }
    }

    /// Drops all but the first `inputs`.
    pub fn take_inputs(self, inputs: usize) -> Self {
        assert!(inputs <= self.inputs);
        Self { view: self.view.take_rows(0..inputs.div_ceil(N)), inputs }
    }

    /// Returns only one run of `N` inputs.
    pub fn take_block(self, index: usize) -> Self {
        Self {
            view: self.view.take_rows(index..index + 1),
            inputs: (self.inputs - index * N).min(N),
        }
    }

    /// Stores one token's activations.
    ///
    /// # Safety
    /// The caller must have that row to itself, and the processor the instruction set.
    #[inline(always)]
    pub unsafe fn set_row<S: Simd>(&self, row: usize, x: &[f32]) {
        assert_eq!(x.len(), self.inputs);
        let blocks = self.view.take_columns(row..row + 1);
        for (index, x) in x.chunks(N).enumerate() {
            // SAFETY: the caller's promise.
            unsafe { blocks.row_mut(index)[0].set::<S>(x) };
        }
    }

    /// Stores all tokens' activations.
    ///
    /// # Safety
    /// The caller must have these rows to itself.
    pub unsafe fn set(&self, isa: Isa, x: View<f32>) {
        with_simd!(
            isa,
            S,
            S::run(
                isa,
                #[inline(always)]
                || for row in 0..self.num_tokens() {
                    // SAFETY: the caller's promise, and `run` checks the instruction set.
                    unsafe { self.set_row::<S>(row, x.row(row)) };
                }
            )
        )
    }
}
