//! The CPU kernels.
//!
//! Python records a model's forward pass once, as a list of [`ops`] that are bound to buffers which
//! it owns. [`Cpu::run`] then replays that list for each batch.
//!
//! Activations are `f32`, and no sum's order depends on the number of threads. Keep it so:
//! that is why batching and preemption do not change a seeded request's tokens.
//!
//! The tests run on every instruction set that the processor has. To run them for Arm, install
//! Debian's `qemu-user` and `gcc-aarch64-linux-gnu`, and Rust's target for Arm:
//!
//! ```sh
//! CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
//! CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" \
//! cargo test --release -p lorabay-kernels --lib --target aarch64-unknown-linux-gnu
//! ```

mod adapters;
mod affinity;
mod batch;
mod cpu;
mod element;
mod math;
mod matmul;
mod microbenchmarks;
pub mod ops;
pub mod packing;
mod quantized;
pub mod quantizer;
pub mod sampling;
mod simd;
mod thread_pool;
mod view;

pub use adapters::Adapters;
pub use affinity::Core;
pub use batch::{Batch, TokenChunk};
pub use cpu::Cpu;
pub use element::{Bf16, Element, F16, StoredFloat};
pub use matmul::Panels;
pub use quantized::{CodeValues, QuantizedLayout, QuantizedMatrix, ScaleType};
pub use simd::Isa;
pub use view::View;
