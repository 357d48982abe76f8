//! Rounds weights to fixed point, and writes them in the layouts of the matmuls.

use crate::cpu::Scratch;
use crate::matmul::{BLOCK_INPUTS, Panels, weight_scale};
use crate::simd::{LANES, Simd, vectorized, with_simd};
use crate::{Element, Isa, StoredFloat, View};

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
    Scratch::with(weights.columns + LANES, |mut scratch| {
        // SAFETY: the scratch is this call's own.
        let floats = unsafe { scratch.matrix::<f32>(1, weights.columns).row_mut(0) };
        vectorized!(
            isa,
            for output in 0..weights.rows {
                for (float, weight) in floats.iter_mut().zip(weights.row(output)) {
                    *float = weight.to_f32();
                }
                // SAFETY: the caller's promise.
                unsafe { panels.write_output(output, floats) };
            }
        );
    });
}

/// Returns the one scale that suits all of an adapter's matrix. It is not finite if a weight is not.
///
/// That is the largest [`weight_scale`] of any block. It comes from the largest weight or from the
/// block with the largest norm, which are far quicker to find when the rows are as short as B's.
pub fn adapter_matrix_scale<F: StoredFloat>(isa: Isa, weights: View<F>) -> f32 {
    let all = weights.flatten::<F>().row(0);
    // These bits sort like the magnitudes, with NaN above all.
    let magnitudes = all.iter().map(|weight| weight.to_f32().abs().to_bits());
    let largest = f32::from_bits(vectorized!(isa, magnitudes.fold(0, u32::max)));
    let block = with_simd!(
        isa,
        S,
        S::run(
            isa,
            #[inline(always)]
            // SAFETY: `run` checks the instruction set.
            || unsafe { block_with_largest_norm::<S, F>(weights) }
        )
    );
    let by_norm = weight_scale(&Vec::from_iter(block.iter().map(|weight| weight.to_f32())));
    let by_largest = weight_scale(&[largest]);
    if by_norm > by_largest { by_norm } else { by_largest }
}

/// # Safety
/// The processor must have the instruction set.
#[inline(always)]
unsafe fn block_with_largest_norm<'a, S: Simd, F: StoredFloat>(weights: View<F>) -> &'a [F] {
    let mut largest_block: &[F] = &[];
    let mut largest_squares = 0.0;
    for row in 0..weights.rows {
        for block in weights.row(row).chunks(BLOCK_INPUTS) {
            // SAFETY: the caller's promise.
            let squares = unsafe { sum_of_squares::<S, F>(block) };
            if squares > largest_squares {
                largest_squares = squares;
                largest_block = block;
            }
        }
    }
    largest_block
}

/// Rounds and adds in the same way on every instruction set, unlike `mul_add` and `total`.
///
/// # Safety
/// The processor must have the instruction set.
#[inline(always)]
unsafe fn sum_of_squares<S: Simd, F: StoredFloat>(weights: &[F]) -> f32 {
    let (vectors, rest) = weights.as_chunks::<LANES>();
    let mut total = 0.0;
    if !vectors.is_empty() {
        let mut lanes = [0.0; LANES];
        // SAFETY: the caller's promise, and `lanes` holds one vector.
        unsafe {
            let mut sums = S::zero();
            for vector in vectors {
                for (lane, weight) in lanes.iter_mut().zip(vector) {
                    *lane = weight.to_f32();
                }
                let floats = S::load(lanes.as_ptr());
                sums = S::add(sums, S::mul(floats, floats));
            }
            S::store(sums, lanes.as_mut_ptr());
        }
        for width in [8, 4, 2, 1] {
            for lane in 0..width {
                lanes[lane] += lanes[lane + width];
            }
        }
        total = lanes[0];
    }
    for weight in rest {
        total += weight.to_f32() * weight.to_f32();
    }
    total
}

/// Writes an adapter's matrix in multiples of `scale`, as plain rows or as panels.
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
    let inverse = 1.0 / scale;
    if !in_panels {
        // SAFETY: the caller's promise.
        let out = unsafe { out.flatten().row_mut(0) };
        return vectorized!(isa, round_rows(weights, inverse, out, weights.columns));
    }
    let pairs = weights.columns.div_ceil(2);
    let mut rounded = vec![[0i16; 2]; LANES * pairs];
    vectorized!(
        isa,
        for panel in 0..out.rows {
            let rows = weights.take_rows(panel * LANES..weights.rows.min((panel + 1) * LANES));
            rounded[rows.rows * pairs..].fill([0; 2]);
            round_rows(rows, inverse, rounded.as_flattened_mut(), 2 * pairs);
            // SAFETY: the caller's promise.
            let (lanes, _) = unsafe { out.row_mut(panel) }.as_chunks_mut::<2>();
            transpose(&rounded, lanes.as_chunks_mut().0);
        }
    );
}

/// Writes contiguous rows of weights, times `factor`, into rows that are `stride` apart.
#[inline(always)]
fn round_rows<F: StoredFloat>(weights: View<F>, factor: f32, out: &mut [i16], stride: usize) {
    // Short rows vectorise only if they are taken as one.
    let runs = if stride == weights.columns { weights.flatten::<F>() } else { weights };
    for run in 0..runs.rows {
        for (out, weight) in out[run * stride..].iter_mut().zip(runs.row(run)) {
            *out = i16::narrow(weight.to_f32() * factor);
        }
    }
}

/// Turns [`LANES`] rows into vectors, each of which has one element of every row.
#[inline(always)]
fn transpose<T: Copy>(rows: &[T], vectors: &mut [[T; LANES]]) {
    for (lane, row) in rows.chunks_exact(vectors.len().max(1)).enumerate().take(LANES) {
        for (vector, element) in vectors.iter_mut().zip(row) {
            vector[lane] = *element;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matmul::panel_index;

    #[test]
    fn an_adapter_packs_as_defined_on_every_instruction_set() {
        for (rows, columns) in [(1usize, 1usize), (40, 3), (33, 8), (16, 20), (50, 64), (3, 601)] {
            let mut values = Vec::from_iter((0..rows * columns).map(|n| (n as f32 + 0.5).sin()));
            // SAFETY: the vector outlives the view.
            let weights = unsafe { View::new(values.as_mut_ptr(), rows, columns) };
            let blocks = (0..rows).flat_map(|row| weights.row(row).chunks(BLOCK_INPUTS));
            let scale = adapter_matrix_scale(Isa::available()[0], weights);
            assert!((scale / blocks.map(weight_scale).fold(0.0, f32::max) - 1.0).abs() < 1e-6);

            let [num_panels, length] = Panels::<i16>::plain_shape(rows, columns);
            let round = |value: &f32| (value * (1.0 / scale)).round_ties_even() as i16;
            let plain = Vec::from_iter(weights.flatten::<f32>().row(0).iter().map(round));
            let mut panels = vec![0; num_panels * length];
            for (index, &code) in plain.iter().enumerate() {
                let row = index / columns;
                panels[row / LANES * length + panel_index::<i16>(row, index % columns)] = code;
            }
            for isa in Isa::available() {
                assert_eq!(adapter_matrix_scale(isa, weights), scale);
                for (in_panels, expected) in [(false, &plain), (true, &panels)] {
                    let width = if in_panels { length } else { columns };
                    let mut packed = vec![0; expected.len()];
                    // SAFETY: the vector outlives the view, and nothing else uses it meanwhile.
                    unsafe {
                        let out = View::new(packed.as_mut_ptr(), expected.len() / width, width);
                        pack_adapter_matrix(isa, weights, scale, in_panels, out);
                    }
                    assert_eq!(&packed, expected, "{} {rows}x{columns}", isa.name);
                }
            }
        }
    }

    #[test]
    fn a_weight_that_is_not_finite_shows_in_the_scale() {
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            let mut values = [1f32; 60];
            values[37] = bad;
            // SAFETY: the array outlives the view.
            let weights = unsafe { View::new(values.as_mut_ptr(), 6, 10) };
            for isa in Isa::available() {
                assert!(!adapter_matrix_scale(isa, weights).is_finite());
            }
        }
    }
}
