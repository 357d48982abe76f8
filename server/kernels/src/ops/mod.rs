//! The ops of a forward pass. `lorabay/ops/reference.py` states the arithmetic of each.
//!
//! Buffers have a row per token. What feeds a matrix product has the type of the weights, `T`;
//! everything else is `f32`.

mod attention;
mod elementwise;
mod embed;
mod linear;
mod norm;

pub use attention::{Attention, BLOCK_SIZE};
pub use elementwise::{Activate, Add, Cap, Function, Narrow, Scale};
pub use embed::Embed;
pub use linear::{Linear, Part};
pub use norm::{Norm, NormGroups};

use crate::step::{Step, Threads};

pub trait Op: Send + Sync {
    fn run(&self, step: &Step, threads: &Threads);
}
