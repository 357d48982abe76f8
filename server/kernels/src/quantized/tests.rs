//! These tests need no Python, so they also run under an emulator.

use super::activations::Block;
use super::*;
use crate::Isa;
use crate::cpu::Scratch;
use crate::matmul::{Backlog, Blocks};

const FP4: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
const OUTPUTS: usize = 40;
const INPUTS: usize = 192;

/// Returns a table of integers that need that many levels on either side of zero.
fn table(side: f32) -> CodeValues {
    CodeValues::Table(from_fn(
        |code| if code == 15 { side } else { (code * code) as f32 % side - side },
    ))
}

fn scale(output: usize, group: usize) -> f32 {
    [0.5, -1.0, 2.0][(output + group) % 3]
}

fn zero(layout: &QuantizedLayout, output: usize, group: usize) -> f32 {
    (if layout.has_zeros { (output * 7 + group) % 16 } else { 1 << (layout.bits - 1) }) as f32
}

/// The first output has only the highest code.
fn code(layout: &QuantizedLayout, output: usize, input: usize) -> usize {
    (if output == 0 { 255 } else { (output * 31 + input).pow(2) % 1009 }) % (1 << layout.bits)
}

fn pack(layout: &QuantizedLayout) -> Vec<u8> {
    let bfloat = |value: f32| value.to_le_bytes()[2..].to_vec();
    let mut bytes = Vec::new();
    for outputs in [0..PANEL, PANEL..2 * PANEL] {
        bytes.extend(outputs.clone().flat_map(|_| 4f32.to_le_bytes()));
        for group in 0..INPUTS / layout.group_size {
            let scales = outputs.clone().map(|output| scale(output, group).to_le_bytes());
            bytes.extend(scales.flat_map(|scale| scale[4 - layout.scale_bytes..].to_vec()));
            if layout.has_zeros {
                bytes
                    .extend(outputs.clone().flat_map(|output| bfloat(zero(layout, output, group))));
            }
            for first in (0..layout.group_size).step_by(32 / layout.bits) {
                for (output, byte) in outputs.clone().flat_map(|o| (0..4).map(move |b| (o, b))) {
                    let code =
                        |input| code(layout, output, group * layout.group_size + first + input);
                    let high = if layout.bits == 4 { code(byte + 4) << 4 } else { 0 };
                    bytes.push((code(byte) | high) as u8);
                }
            }
        }
    }
    bytes
}

fn weight(layout: &QuantizedLayout, output: usize, input: usize) -> f32 {
    let code = code(layout, output, input);
    let group = input / layout.group_size;
    let value = match layout.values {
        CodeValues::Table(table) => table[code],
        _ => code as f32 - zero(layout, output, group),
    };
    value * scale(output, group) / 4.0
}

/// With the first output's weights, those of the first two tokens would overflow if any could.
fn activation(token: usize, input: usize) -> f32 {
    match token {
        0 => 1.0,
        1 => -3.0,
        _ => ((token * 17 + input).pow(2) % 127) as f32 - 63.0,
    }
}

fn view<T>(values: &mut [T], rows: usize) -> View<T> {
    // SAFETY: each vector outlives its views, and nothing else uses it meanwhile.
    unsafe { View::new(values.as_mut_ptr(), rows, values.len() / rows) }
}

/// Runs the integer matmul, and replaces `x` with its quantised values.
fn in_integers<const QUADS: usize>(
    isa: Isa,
    x: View<f32>,
    weights: &QuantizedMatrix,
    out: View<f32>,
) {
    Scratch::with(2 * x.rows * INPUTS, |mut scratch| {
        let blocks = scratch.matrix::<Block<QUADS>>(INPUTS / (4 * QUADS), x.rows);
        // SAFETY: the buffers are this test's own.
        unsafe {
            activations::quantize(isa, x, weights, 0, 0..blocks.rows, blocks);
            integer::multiply(isa, blocks, weights, 0, out, Backlog::EMPTY);
            for row in 0..x.rows {
                let rounded = (0..blocks.rows).flat_map(|block| blocks.row(block)[row].values());
                let largest = x.row(row).iter().fold(0f32, |most, x| most.max(x.abs()));
                for (x, rounded) in x.row_mut(row).iter_mut().zip(rounded) {
                    assert!((*x - rounded).abs() < largest / 30.0);
                    *x = rounded;
                }
            }
        }
    });
}

fn check(isa: Isa, layout: QuantizedLayout, rows: usize) {
    let mut bytes = pack(&layout);
    let weights = QuantizedMatrix::new(view(&mut bytes, 2), None, layout).unwrap();
    let mut x: Vec<_> = (0..rows * INPUTS).map(|i| activation(i / INPUTS, i % INPUTS)).collect();
    let x = view(&mut x, rows);
    let mut out = vec![f32::NAN; rows * OUTPUTS];
    let out = view(&mut out, rows);
    let compare = |matmul: &str| {
        for (row, output) in (0..rows).flat_map(|row| (0..OUTPUTS).map(move |o| (row, o))) {
            let terms = (0..INPUTS).map(|input| x.row(row)[input] * weight(&layout, output, input));
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), t| (sum + t, size + t.abs()));
            let name = isa.name;
            let bits = layout.bits;
            let actual = out.row(row)[output];
            assert!(
                (actual - sum).abs() <= 1e-6 * size,
                "{matmul}, {name}, {bits}: {actual} {sum}"
            );
        }
    };
    match weights.block_quads() {
        Some(8) => in_integers::<8>(isa, x, &weights, out),
        _ => in_integers::<4>(isa, x, &weights, out),
    }
    compare("integer");
    // SAFETY: `out` is this test's own.
    Scratch::with(Blocks::<f32>::scratch_size(rows, INPUTS), |mut scratch| unsafe {
        let blocks = Blocks::new(&mut scratch, rows, INPUTS);
        blocks.set(isa, x);
        (0..rows).for_each(|row| out.row_mut(row).fill(f32::NAN));
        dequantized::multiply(isa, blocks, &weights, 0, out);
    });
    compare("dequantized");
}

#[test]
fn both_matmuls_are_right_on_every_instruction_set() {
    let kinds = [
        (4, CodeValues::Integer, false),
        (4, CodeValues::Integer, true),
        (8, CodeValues::Integer, false),
        (8, CodeValues::Integer, true),
        (4, CodeValues::Table(FP4), false),
        (4, table(63.0), false),
    ];
    for isa in Isa::available() {
        for (bits, values, has_zeros) in kinds {
            for (group_size, scale_bytes, rows) in
                [(16, 2, 3), (32, 2, 1), (64, 2, 2), (96, 4, 21), (32, 4, 6)]
            {
                let layout = QuantizedLayout {
                    bits,
                    values,
                    rounded_bits: 0,
                    small_blocks: group_size == 64,
                    group_size,
                    scale_bytes,
                    has_zeros,
                    has_divisors: true,
                };
                check(isa, layout, rows);
            }
        }
    }
}
