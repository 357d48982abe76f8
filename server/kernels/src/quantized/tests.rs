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

/// Scales and mins are powers of two, which every `ScaleType` holds.
fn scale(output: usize, group: usize) -> f32 {
    [4.0, -1.0, 2.0][(output + group) % 3]
}

fn min(output: usize, group: usize) -> f32 {
    [-2.0, 8.0, 1.0, 16.0, 4.0][(output + 2 * group) % 5]
}

/// Returns what multiplies the scales of a group (`row` 0), or its mins.
fn super_scale(layout: &QuantizedLayout, row: usize, output: usize, group: usize) -> f32 {
    let factor = (1 + row + output + group / layout.superblock_groups) as f32 / 8.0;
    if layout.scale_type == ScaleType::Int8 { factor } else { 1.0 }
}

fn zero(layout: &QuantizedLayout, output: usize, group: usize) -> f32 {
    let fixed = if layout.has_mins { 0 } else { 1 << (layout.bits - 1) };
    (if layout.has_zeros { (output * 7 + group) % 16 } else { fixed }) as f32
}

/// The first output has only the highest code.
fn code(layout: &QuantizedLayout, output: usize, input: usize) -> usize {
    (if output == 0 { 255 } else { (output * 31 + input).pow(2) % 1009 }) % (1 << layout.bits)
}

fn encode(value: f32, scale_type: ScaleType) -> Vec<u8> {
    match scale_type {
        ScaleType::Float32 => value.to_le_bytes().to_vec(),
        ScaleType::Bfloat16 => value.to_le_bytes()[2..].to_vec(),
        ScaleType::Float16 => {
            let sign = if value < 0.0 { 0x8000 } else { 0 };
            (sign | (15 + value.abs().log2() as u16) << 10).to_le_bytes().to_vec()
        }
        ScaleType::Int8 => (value as i8).to_le_bytes().to_vec(),
    }
}

fn pack_panel(layout: &QuantizedLayout, outputs: Range<usize>) -> Vec<u8> {
    let row = |scale_type, value: &dyn Fn(usize) -> f32| {
        Vec::from_iter(outputs.clone().flat_map(|output| encode(value(output), scale_type)))
    };
    let groups = 0..INPUTS / layout.group_size;
    let mut bytes = if layout.has_divisors { row(ScaleType::Float32, &|_| 4.0) } else { vec![] };
    if layout.scale_type == ScaleType::Int8 {
        for group in groups.clone().step_by(layout.superblock_groups) {
            for index in 0..=usize::from(layout.has_mins) {
                bytes.extend(row(ScaleType::Float32, &|o| super_scale(layout, index, o, group)));
            }
        }
    }
    for group in groups {
        bytes.extend(row(layout.scale_type, &|output| scale(output, group)));
        if layout.has_mins {
            bytes.extend(row(layout.scale_type, &|output| min(output, group)));
        }
        if layout.has_zeros {
            bytes.extend(row(ScaleType::Bfloat16, &|output| zero(layout, output, group)));
        }
        let planes = [(0, layout.low_bits()), (4, layout.high_bits())];
        for (shift, bits) in planes.into_iter().filter(|plane| plane.1 > 0) {
            let inputs = group * layout.group_size..(group + 1) * layout.group_size;
            for first in inputs.step_by(32 / bits) {
                for (output, byte) in outputs.clone().flat_map(|o| (0..4).map(move |b| (o, b))) {
                    let code = |quad: usize| code(layout, output, first + 4 * quad + byte);
                    let field = |quad| ((code(quad) >> shift) % (1 << bits)) << (quad * bits);
                    bytes.push((0..8 / bits).map(field).sum::<usize>() as u8);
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
    let scaled = value * scale(output, group) * super_scale(layout, 0, output, group);
    match layout.has_mins {
        true => scaled - min(output, group) * super_scale(layout, 1, output, group),
        false => scaled / 4.0,
    }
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
    let mut bytes = [0..PANEL, PANEL..2 * PANEL].map(|rows| pack_panel(&layout, rows)).concat();
    let weights = QuantizedMatrix::new(view(&mut bytes, 2), None, layout).unwrap();
    let mut x: Vec<_> = (0..rows * INPUTS).map(|i| activation(i / INPUTS, i % INPUTS)).collect();
    let x = view(&mut x, rows);
    let mut out = vec![f32::NAN; rows * OUTPUTS];
    let out = view(&mut out, rows);
    let compare = |matmul: &str| {
        for (row, output) in (0..rows).flat_map(|row| (0..OUTPUTS).map(move |o| (row, o))) {
            // In `f32`, the rounding errors of adding many equal terms would all have one sign.
            let term = |input: usize| f64::from(x.row(row)[input] * weight(&layout, output, input));
            let terms = (0..INPUTS).map(term);
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), t| (sum + t, size + t.abs()));
            let name = isa.name;
            let bits = layout.bits;
            let actual = f64::from(out.row(row)[output]);
            assert!(
                (actual - sum).abs() <= 1e-6 * size,
                "{matmul}, {name}, {bits}: {actual} {sum}"
            );
        }
    };
    // SAFETY: `out` is this test's own.
    Scratch::with(Blocks::<f32>::scratch_size(rows, INPUTS), |mut scratch| unsafe {
        let blocks = Blocks::new(&mut scratch, rows, INPUTS);
        blocks.set(isa, x);
        dequantized::multiply(isa, blocks, &weights, 0, out);
    });
    compare("dequantized");
    // SAFETY: likewise.
    (0..rows).for_each(|row| unsafe { out.row_mut(row) }.fill(f32::NAN));
    match weights.block_quads() {
        Some(8) => in_integers::<8>(isa, x, &weights, out),
        _ => in_integers::<4>(isa, x, &weights, out),
    }
    compare("integer");
}

#[test]
fn both_matmuls_are_right_on_every_instruction_set() {
    // The bits, the values, and whether groups have zero points and mins.
    let kinds = [
        (4, CodeValues::Integer, false, false),
        (4, CodeValues::Integer, true, false),
        (4, CodeValues::Integer, false, true),
        (5, CodeValues::Integer, false, false),
        (5, CodeValues::Integer, false, true),
        (6, CodeValues::Integer, false, false),
        (8, CodeValues::Integer, false, false),
        (8, CodeValues::Integer, true, false),
        (4, CodeValues::Table(FP4), false, false),
        (4, table(63.0), false, false),
        (4, table(127.0), false, false),
    ];
    // The size of a group, the type of its scales, and the number of tokens.
    let cases = [
        (16, ScaleType::Bfloat16, 3),
        (16, ScaleType::Int8, 1),
        (32, ScaleType::Float16, 1),
        (32, ScaleType::Int8, 6),
        (64, ScaleType::Bfloat16, 2),
        (96, ScaleType::Float32, 21),
    ];
    for isa in Isa::available() {
        for (bits, values, has_zeros, has_mins) in kinds {
            for (group_size, scale_type, rows) in cases {
                let layout = QuantizedLayout {
                    bits,
                    values,
                    rounded_bits: 0,
                    small_blocks: group_size == 64,
                    group_size: if bits == 5 { group_size.max(32) } else { group_size },
                    scale_type,
                    superblock_groups: if scale_type == ScaleType::Int8 { 2 } else { 1 },
                    has_zeros,
                    has_mins,
                    has_divisors: !has_mins,
                };
                check(isa, layout, rows);
            }
        }
    }
}
