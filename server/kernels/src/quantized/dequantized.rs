//! The matmul with the weights' exact values. It dequantises one block of a panel at a time into the
//! cache, and runs the `f32` matmul on that.

use super::{PANEL, QuantizedMatrix};
use crate::cpu::Scratch;
use crate::matmul::{self, BLOCK_INPUTS, Backlog, Blocks, Panels, Prefetcher, WriteMode};
use crate::simd::{LANES, vectorized};
use crate::{Isa, View};

/// Computes `out = x · Wᵀ` for the outputs from panel `first` on. `x` is in the stored order.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn multiply(
    isa: Isa,
    x: Blocks<f32>,
    weights: &QuantizedMatrix,
    first: usize,
    out: View<f32>,
) {
    Scratch::with(PANEL * BLOCK_INPUTS, |mut scratch| {
        let piece = scratch.matrix::<f32>(PANEL / LANES, BLOCK_INPUTS * LANES);
        for (panel, column) in (first..).zip((0..out.columns).step_by(PANEL)) {
            let out = out.take_columns(column..out.columns.min(column + PANEL));
            for start in (0..x.inputs).step_by(BLOCK_INPUTS) {
                let end = x.inputs.min(start + BLOCK_INPUTS);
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
                    let x = x.take_block(start / BLOCK_INPUTS);
                    matmul::multiply(
                        isa,
                        x,
                        Panels::plain(piece),
                        out,
                        write,
                        Prefetcher::at(piece),
                        Backlog::EMPTY,
                    );
                }
            }
        }
    });
}

/// Writes the weights of four inputs into a piece's floating-point panels.
#[inline(always)]
unsafe fn put(quad: &[[f32; PANEL]; 4], input: usize, piece: View<f32>) {
    for half in 0..PANEL / LANES {
        // SAFETY: the caller has `piece` to itself.
        let out = unsafe { &mut piece.row_mut(half)[input * LANES..][..4 * LANES] };
        for (vector, weights) in out.chunks_exact_mut(LANES).zip(quad) {
            vector.copy_from_slice(&weights[half * LANES..][..LANES]);
        }
    }
}
