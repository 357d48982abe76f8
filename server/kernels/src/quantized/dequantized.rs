//! The matmul with the weights' exact values. It dequantises a small piece at a time into the
//! cache, and runs the floating-point matmul on that.

use super::{PANEL, QuantizedMatrix};
use crate::cpu::Scratch;
use crate::matmul::{self, Prefetcher, WriteMode, panel_index};
use crate::simd::{LANES, vectorized};
use crate::{Element, Isa, View};

/// The inputs in a piece, which stays in the L1 cache.
const DEPTH: usize = 192;

/// Computes `out = x · Wᵀ` for the outputs from panel `first` on. `x` is in the stored order.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn multiply<T: Element>(
    isa: Isa,
    x: View<T>,
    weights: &QuantizedMatrix,
    first: usize,
    out: View<f32>,
) {
    Scratch::with(PANEL * DEPTH, |mut scratch| {
        let piece = scratch.matrix::<T>(PANEL / LANES, DEPTH * LANES);
        for (panel, column) in (first..).zip((0..out.columns).step_by(PANEL)) {
            let out = out.take_columns(column..out.columns.min(column + PANEL));
            for start in (0..x.columns).step_by(DEPTH) {
                let end = x.columns.min(start + DEPTH);
                let write = if start == 0 { WriteMode::Replace } else { WriteMode::Add };
                // SAFETY: the scratch and `out` are this task's own.
                unsafe {
                    vectorized!(
                        isa,
                        weights.decode(
                            panel,
                            start..end.next_multiple_of(16),
                            #[inline(always)]
                            |position, quad| put(quad, position - start, piece)
                        )
                    );
                    let x = x.take_columns(start..end);
                    matmul::multiply(isa, x, piece, out, write, Prefetcher::at(piece));
                }
            }
        }
    });
}

/// Writes the weights of four inputs into a piece's floating-point panels.
#[inline(always)]
unsafe fn put<T: Element>(quad: &[[f32; PANEL]; 4], input: usize, piece: View<T>) {
    for half in 0..PANEL / LANES {
        // SAFETY: the caller has `piece` to itself.
        let out = unsafe { &mut piece.row_mut(half)[input * LANES..][..4 * LANES] };
        for first in (0..4).step_by(T::PER_LANE) {
            for lane in 0..LANES {
                for input in first..first + T::PER_LANE {
                    out[panel_index::<T>(lane, input)] =
                        T::narrow(quad[input][half * LANES + lane]);
                }
            }
        }
    }
}
