//! These tests need no Python, so they also run under an emulator.

use super::*;
use crate::cpu::Scratch;
use crate::{Element, Isa, View};

const HEIGHTS: [usize; 12] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 29, MAX_ROWS + 3];
const SHAPES: [(usize, usize); 6] = [(1, 1), (16, 8), (50, 33), (35, 328), (117, 257), (64, 801)];

fn numbers(count: usize, seed: usize) -> Vec<f32> {
    (0..count).map(|index| ((index + seed).pow(2) % 1009 % 15) as f32 - 7.0).collect()
}

fn view<T>(values: &mut [T], rows: usize) -> View<T> {
    // SAFETY: each vector outlives its views, and nothing else uses it meanwhile.
    unsafe { View::new(values.as_mut_ptr(), rows, values.len() / rows) }
}

/// Runs `job` with `x` in blocks, and with a matrix for the outputs. Returns those.
fn with_blocks<T: Element>(
    isa: Isa,
    x: View<f32>,
    outputs: usize,
    job: impl FnOnce(Blocks<T>, View<f32>),
) -> Vec<f32> {
    let mut out = vec![f32::NAN; x.rows * outputs];
    Scratch::with(Blocks::<T>::scratch_size(x.rows, x.columns), |mut scratch| {
        let blocks = Blocks::new(&mut scratch, x.rows, x.columns);
        // SAFETY: the scratch is this test's own.
        unsafe { blocks.set(isa, x) };
        job(blocks, view(&mut out, x.rows));
    });
    out
}

/// Multiplies by weights in panels, and then adds the same product `additions` times.
fn through_panels<T: Element>(
    isa: Isa,
    x: View<f32>,
    weights: View<f32>,
    additions: usize,
) -> Vec<f32> {
    let [count, length] = Panels::<T>::shape_with_scales(weights.rows, weights.columns);
    let mut words = vec![0u32; count * length / T::PER_LANE];
    let panels = Panels::with_scales(view(&mut words, 1).reshape::<T>(0, 0, [count, length]));
    // SAFETY: the panels and the outputs are this test's own.
    with_blocks(isa, x, weights.rows, |x, out| unsafe {
        (0..weights.rows).for_each(|output| panels.write_output(output, weights.row(output)));
        multiply(isa, x, panels, out, WriteMode::Replace, panels.prefetcher(isa), Backlog::EMPTY);
        for _ in 0..additions {
            multiply(isa, x, panels, out, WriteMode::Add, panels.prefetcher(isa), Backlog::EMPTY);
        }
    })
}

/// Multiplies by rows of integers.
fn through_rows<T: Element>(isa: Isa, x: View<f32>, weights: View<f32>) -> Vec<f32> {
    let mut rows = Vec::from_iter(weights.flatten::<f32>().row(0).iter().map(|&w| T::narrow(w)));
    // SAFETY: the outputs are this test's own.
    with_blocks(isa, x, weights.rows, |x, out| unsafe {
        multiply_row_major(isa, x, view(&mut rows, weights.rows), 1.0, out)
    })
}

/// Checks each output to within `tolerance` times the product of its operands' norms.
fn assert_products(actual: &[f32], x: View<f32>, weights: View<f32>, times: f64, tolerance: f64) {
    let dot = |a: &[f32], b: &[f32]| -> f64 {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
    };
    for (index, &actual) in actual.iter().enumerate() {
        let x = x.row(index / weights.rows);
        let weights = weights.row(index % weights.rows);
        let error = (f64::from(actual) / times - dot(x, weights)).abs();
        let bound = tolerance * (dot(x, x) * dot(weights, weights)).sqrt();
        assert!(error <= bound, "output {index} of {} inputs is off by {error}", x.len());
    }
}

/// Small integers make every order of summation exact in `f32`.
fn check<T: Element>(tolerance: f64) {
    for isa in Isa::available() {
        for rows in HEIGHTS {
            for (outputs, inputs) in SHAPES {
                let mut x = numbers(rows * inputs, 1);
                let mut weights = numbers(outputs * inputs, 99);
                let x = view(&mut x, rows);
                let weights = view(&mut weights, outputs);
                assert_products(
                    &through_panels::<T>(isa, x, weights, 0),
                    x,
                    weights,
                    1.0,
                    tolerance,
                );
                assert_products(
                    &through_panels::<T>(isa, x, weights, 1),
                    x,
                    weights,
                    2.0,
                    tolerance,
                );
                assert_products(&through_rows::<T>(isa, x, weights), x, weights, 1.0, tolerance);
            }
        }
    }
}

#[test]
fn both_matmuls_are_exact_in_f32_on_every_instruction_set() {
    check::<f32>(0.0);
}

#[test]
fn both_matmuls_are_close_in_fixed_point_on_every_instruction_set() {
    check::<i16>(1e-4);
}

/// A dot product is largest if its operands are parallel, and rounding adds most if they are flat.
#[test]
fn no_sum_overflows_in_fixed_point() {
    for isa in Isa::available() {
        for nonzeros in 1..=BLOCK_INPUTS {
            let sizes = [1e-9, 1e-3, 0.3, 1.0, -1.0, -3.7, 55.0, 1e9];
            let row = |size| {
                (0..BLOCK_INPUTS).map(move |input| if input < nonzeros { size } else { 0.0 })
            };
            let mut rows = Vec::from_iter(sizes.into_iter().flat_map(row));
            let rows = view(&mut rows, sizes.len());
            assert_products(&through_panels::<i16>(isa, rows, rows, 0), rows, rows, 1.0, 4e-4);
        }
    }
}

#[test]
fn a_tokens_outputs_depend_on_no_other_token() {
    let mut x = numbers(13 * 304, 1);
    let mut weights = numbers(40 * 304, 99);
    x[304] = f32::NAN;
    x[2 * 304] = f32::INFINITY;
    let x = view(&mut x, 13);
    let weights = view(&mut weights, 40);
    for isa in Isa::available() {
        let together = through_panels::<i16>(isa, x, weights, 0);
        for (row, outputs) in together.chunks(40).enumerate() {
            if row == 1 || row == 2 {
                assert!(outputs.iter().all(|output| !output.is_finite()));
            } else {
                assert_eq!(
                    outputs,
                    through_panels::<i16>(isa, x.take_rows(row..row + 1), weights, 0)
                );
            }
        }
    }
}
