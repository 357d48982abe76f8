//! Rounds weights to fixed point, and writes them in the layouts of the matmuls.

use crate::cpu::Scratch;
use crate::matmul::{BLOCK_INPUTS, Panels, weight_scale};
use crate::simd::{LANES, vectorized};
use crate::{Isa, StoredFloat, View, math};

/// Writes a base matrix, with a scale for each output and block, into zeroed panels.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn pack_base_matrix<F: StoredFloat>(isa: Isa, weights: View<F>, out: View<i16>) {
    assert_eq!(
        [out.rows, out.columns],
        Panels::<i16>::shape_with_scales(weights.rows, weights.columns)
    );
    let panels = Panels::with_scales(out);
    for_each_row(
        isa,
        weights,
        1.0,
        #[inline(always)]
        |output, row| {
            // SAFETY: the caller's promise.
            unsafe { panels.write_output(output, row) }
        },
    );
}

/// Returns the one scale that suits all of an adapter's matrix. It is not finite if a weight is not.
pub fn adapter_matrix_scale<F: StoredFloat>(isa: Isa, weights: View<F>) -> f32 {
    let mut largest = 0f32;
    for_each_row(
        isa,
        weights,
        1.0,
        #[inline(always)]
        |_, row| {
            for block in row.chunks(BLOCK_INPUTS) {
                // These bits sort like the magnitudes, with NaN above all.
                let bits = weight_scale(block).abs().to_bits();
                largest = f32::from_bits(bits.max(largest.to_bits()));
            }
        },
    );
    largest
}

/// Writes an adapter's matrix in multiples of `scale`, as plain rows or into zeroed panels.
///
/// # Safety
/// The caller must have `out` to itself.
pub unsafe fn pack_adapter_matrix<F: StoredFloat>(
    isa: Isa,
    weights: View<F>,
    scale: f32,
    in_panels: bool,
    out: View<i16>,
) {
    let shape = [weights.rows, weights.columns];
    let shape = if in_panels { Panels::<i16>::plain_shape(shape[0], shape[1]) } else { shape };
    assert_eq!([out.rows, out.columns], shape);
    for_each_row(
        isa,
        weights,
        1.0 / scale,
        #[inline(always)]
        |output, row| {
            // SAFETY: the caller's promise.
            unsafe {
                if in_panels {
                    Panels::plain(out).write_output(output, row);
                } else {
                    math::narrow_scaled(row, 1.0, out.row_mut(output));
                }
            }
        },
    );
}

/// Calls `job` with each row's number, and with its weights times `factor`.
#[inline(always)]
fn for_each_row<F: StoredFloat>(
    isa: Isa,
    weights: View<F>,
    factor: f32,
    mut job: impl FnMut(usize, &[f32]),
) {
    Scratch::with(weights.columns + LANES, |mut scratch| {
        // SAFETY: the scratch is this call's own.
        let floats = unsafe { scratch.matrix::<f32>(1, weights.columns).row_mut(0) };
        vectorized!(
            isa,
            for row in 0..weights.rows {
                for (float, weight) in floats.iter_mut().zip(weights.row(row)) {
                    *float = weight.to_f32() * factor;
                }
                job(row, floats);
            }
        );
    });
}
