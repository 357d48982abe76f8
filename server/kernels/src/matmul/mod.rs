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
mod multiply;
mod panels;
mod prefetch;
mod row_major;
#[cfg(test)]
mod tests;
mod tile;

pub use blocks::{BLOCK_INPUTS, Block, Blocks};
pub use multiply::{MAX_ROWS, WriteMode, multiply};
pub use panels::{MAX_WEIGHT_NORM, Panels, panel_index, weight_scale};
pub use prefetch::{Backlog, CACHE_LINE, Prefetcher};
pub use row_major::multiply_row_major;
