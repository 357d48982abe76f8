//! These tests need no Python, so they also run under an emulator. Small integers make every order
//! of summation exact.

use super::*;
use crate::{Bf16, Isa};

const HEIGHTS: [usize; 14] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 29];
const SHAPES: [(usize, usize); 5] = [(1, 1), (16, 8), (50, 33), (117, 193), (64, 801)];

fn numbers<T: Element>(count: usize, seed: usize) -> Vec<T> {
    (0..count).map(|index| T::narrow(((index + seed).pow(2) % 1009 % 15) as f32 - 7.0)).collect()
}

fn view<T>(values: &mut [T], rows: usize) -> View<T> {
    // SAFETY: each vector outlives its views, and nothing else uses it meanwhile.
    unsafe { View::new(values.as_mut_ptr(), rows, values.len() / rows) }
}

fn check<T: Element>(isa: Isa, rows: usize, outputs: usize, inputs: usize) {
    let mut x = numbers::<T>(rows * inputs, 1);
    let mut weights = numbers::<T>(outputs * inputs, 99);
    let [count, length] = panel_shape::<T>(outputs, inputs);
    let mut panels = vec![T::default(); count * length];
    for (index, weight) in weights.iter().enumerate() {
        let output = index / inputs;
        let input = index % inputs;
        panels[output / LANES * length + panel_index::<T>(output, input)] = *weight;
    }
    let dot = |x: &[T], w: &[T]| x.iter().zip(w).map(|(x, w)| x.widen() * w.widen()).sum();
    let expected: Vec<f32> =
        x.chunks(inputs).flat_map(|x| weights.chunks(inputs).map(move |w| dot(x, w))).collect();

    let x = view(&mut x, rows);
    let weights = view(&mut weights, outputs);
    let panels = view(&mut panels, count);
    let mut out = vec![f32::NAN; rows * outputs];
    let case = format!("{} with {rows} rows, {outputs} outputs and {inputs} inputs", isa.name);
    for (write, times) in [(WriteMode::Replace, 1.0), (WriteMode::Add, 2.0)] {
        // SAFETY: `out` is this test's own.
        unsafe { multiply(isa, x, panels, view(&mut out, rows), write, Prefetcher::after(panels)) };
        assert!(out.iter().zip(&expected).all(|(out, sum)| *out == times * sum), "{case}");
    }
    // SAFETY: as above.
    unsafe { multiply_row_major(isa, x, weights, view(&mut out, rows)) };
    assert!(out == expected, "{case}");
}

#[test]
fn both_matmuls_are_exact_on_every_instruction_set() {
    for isa in Isa::available() {
        for rows in HEIGHTS {
            for (outputs, inputs) in SHAPES {
                check::<f32>(isa, rows, outputs, inputs);
                check::<Bf16>(isa, rows, outputs, inputs);
            }
        }
    }
}
