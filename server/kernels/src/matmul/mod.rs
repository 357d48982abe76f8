//! The two floating-point matmuls that all heavy ops are built on.
//!
//! [`multiply`] takes its weights in *panels*. A panel holds [`LANES`] output columns: for each
//! input (for each pair of inputs, in bfloat16) one vector, with a lane per column. That is the
//! order in which a step reads them. Missing inputs and columns are zeros. A view of panels has one
//! panel per row. [`multiply_row_major`] takes row-major weights.
//!
//! Both prefetch the next weights while they compute, so that memory access and arithmetic overlap.

mod panels;
mod row_major;
#[cfg(test)]
mod tests;

pub use panels::{WriteMode, multiply};
pub use row_major::multiply_row_major;

use crate::simd::{LANES, prefetch};
use crate::{Element, View};

pub const CACHE_LINE: usize = 64;
/// This many bytes cover the latency of memory at its full bandwidth.
const PREFETCH_DISTANCE: usize = 4096;

/// Returns the number of panels for a matrix, and the number of elements in each.
pub fn panel_shape<T: Element>(outputs: usize, inputs: usize) -> [usize; 2] {
    [outputs.div_ceil(LANES), inputs.next_multiple_of(T::PER_LANE) * LANES]
}

/// Returns a weight's index within its panel, which is panel number `output / LANES`.
#[inline(always)]
pub fn panel_index<T: Element>(output: usize, input: usize) -> usize {
    (input / T::PER_LANE * LANES + output % LANES) * T::PER_LANE + input % T::PER_LANE
}

/// The next address to prefetch. A matmul advances it by as many bytes as its own weights have.
#[derive(Clone, Copy)]
pub struct Prefetcher(*const u8);

impl Prefetcher {
    pub fn at<T>(weights: View<T>) -> Self {
        Self(weights.pointer(0).cast())
    }

    pub fn after<T>(weights: View<T>) -> Self {
        Self(weights.pointer(0).wrapping_add(weights.rows * weights.stride).cast())
    }

    /// Prefetches just ahead of the reads, for weights that are read in order and not yet cached.
    pub fn within<T>(weights: View<T>) -> Self {
        Self(Self::at(weights).0.wrapping_add(PREFETCH_DISTANCE))
    }

    /// Works like `within`, from these bytes on.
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
