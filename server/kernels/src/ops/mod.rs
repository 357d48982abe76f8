//! The ops of a forward pass. `lorabay/ops/reference.py` defines the arithmetic of each.
//!
//! Buffers have a row of `f32` for each token. Dense weights, adapters and the KV cache have the
//! element type `T`.

mod activation;
mod attention;
mod elementwise;
mod embed;
mod experts;
mod linear;
mod linear_attention;
mod norm;

pub use activation::{Activate, ActivationFn, Gate};
pub use attention::{Attention, BLOCK_SIZE};
pub use elementwise::{Add, Cap, ResidualAdd, Scale, Select};
pub use embed::Embed;
pub use experts::Experts;
pub use linear::{Linear, OutputSlice, Piece, Weight};
pub use linear_attention::{LinearAttention, Recurrence};
pub use norm::{Norm, NormGroups};

use crate::cpu::{Step, Threads};

/// An op that is bound to its buffers, and can be run on any batch.
pub trait Op: Send + Sync {
    fn run(&self, step: &Step, threads: &Threads);

    /// Moves the op's weights to the NUMA nodes of the threads that will read them.
    fn place(&self, _: &Threads) {}
}
