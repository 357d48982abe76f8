//! The two dense matmuls, on which linear layers, LoRA and attention are built.
//!
//! [`multiply`] takes its weights in [`Panels`], and [`multiply_row_major`] takes plain rows. Both
//! take their activations in [`Blocks`], and work in `f32` or in 16-bit fixed point.
//!
//! In fixed point, one instruction multiplies twice as many numbers as in `f32`, and the results are
//! about ten times as exact as with bfloat16. Each run of at most 256 inputs has its own scale, for
//! each token and for each output. The scales bound the L2 norms of both runs, so that by
//! Cauchy–Schwarz their dot product fits an `i32`. It is exact, and so depends on no tile's shape.
//!
//! Both matmuls prefetch weights while they compute, so that memory access and arithmetic overlap.

mod blocks;
mod panels;
mod row_major;
#[cfg(test)]
mod tests;
mod tiles;

pub use blocks::{BLOCK_INPUTS, Block, Blocks};
pub use panels::{MAX_WEIGHT_NORM, Panels, panel_index, weight_scale};
pub use row_major::multiply_row_major;
pub use tiles::{MAX_ROWS, WriteMode, multiply};

use crate::View;
use crate::simd::prefetch;

pub const CACHE_LINE: usize = 64;
/// This many bytes cover the latency of memory at its full bandwidth.
const PREFETCH_DISTANCE: usize = 4096;

/// The next address to prefetch. A matmul advances it by as many bytes as its own weights have.
#[derive(Clone, Copy)]
pub struct Prefetcher(*const u8);

impl Prefetcher {
    /// Prefetches other weights, which are needed next.
    pub fn at<T>(weights: View<T>) -> Self {
        Self(weights.pointer(0).cast())
    }

    /// Prefetches whatever follows these values.
    #[inline(always)]
    pub fn after<T>(values: &[T]) -> Self {
        Self(values.as_ptr_range().end.cast())
    }

    /// Prefetches just ahead of the reads, for weights that are read in order and not yet cached.
    #[inline(always)]
    pub fn beyond(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr().wrapping_add(PREFETCH_DISTANCE))
    }

    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        prefetch(self.0);
        self.0 = self.0.wrapping_add(bytes);
    }
}
