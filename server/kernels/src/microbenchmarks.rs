//! Workloads that saturate the memory or the arithmetic units. Benchmarks time them for a roofline.

use crate::simd::{LANES, Simd, prefetch, with_simd};
use crate::{Cpu, View};
use std::hint::black_box;

/// The most sums that any instruction set keeps in registers.
const MAX_CHAINS: usize = 16;

impl Cpu {
    /// Reads all of `memory`, a row per task.
    pub fn stream(&self, memory: View<f32>) {
        let isa = self.isa;
        self.pool.run(memory.rows, &|task| {
            with_simd!(
                isa,
                S,
                S::run(
                    isa,
                    #[inline(always)]
                    || read::<S>(memory.row(task))
                )
            )
        });
    }

    /// Multiplies in fixed point within registers, and returns the number of operations.
    pub fn spin(&self, rounds: usize) -> usize {
        let isa = self.isa;
        with_simd!(dot: isa, S, {
            self.pool.run(self.threads(), &|_| {
                S::run(
                    isa,
                    #[inline(always)]
                    || multiply::<S>(rounds),
                )
            });
            2 * 2 * LANES * chains::<S>() * rounds * self.threads()
        })
    }
}

/// Returns the number of sums that fit the registers.
const fn chains<S: Simd>() -> usize {
    S::TILE_ROWS * S::TILE_PANELS
}

/// Reads `values` as several streams, which keeps more reads in flight on one core.
#[inline(always)]
fn read<S: Simd>(values: &[f32]) {
    const STREAMS: usize = 4;
    let length = values.len() / STREAMS / LANES * LANES;
    // SAFETY: each vector lies within `values`, and `run` checked the instruction set.
    unsafe {
        let mut sums = [S::zero(); STREAMS];
        for index in (0..length).step_by(LANES) {
            for (stream, sum) in sums.iter_mut().enumerate() {
                let from = values.as_ptr().add(stream * length + index);
                prefetch(from.wrapping_add(1024).cast());
                *sum = S::dot::<f32>(*sum, S::load(from), S::load(from));
            }
        }
        black_box(sums);
    }
}

#[inline(always)]
fn multiply<S: Simd>(rounds: usize) {
    // SAFETY: `run` checked the instruction set.
    unsafe {
        let (factor, mut sums) = black_box((S::splat(1.0), [S::zero(); MAX_CHAINS]));
        for _ in 0..rounds {
            for sum in &mut sums[..chains::<S>()] {
                *sum = S::dot_pairs(*sum, factor, factor);
            }
        }
        black_box(sums.map(|sum| sum));
    }
}
