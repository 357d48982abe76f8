//! Quantised weights, and their two matmuls. `lorabay/ops/quantized_matrix.py` describes the
//! layout.
//!
//! [`dequantized`] works with the weights' exact values, and serves float32 models and FP8. [`integer`]
//! is faster, and quantises the activations to 8 bits.

pub mod activations;
pub mod dequantized;
pub mod integer;
mod layout;
mod levels;
#[cfg(test)]
mod tests;

pub use layout::{CodeValues, QuantizedLayout, ScaleType};

use crate::View;
use layout::{Group, floats};
use levels::Levels;
use std::array::from_fn;
use std::ops::Range;

/// The outputs in a panel.
pub const PANEL: usize = 32;
/// The bytes in one row of a panel, which has a 32-bit word for each output.
const WORD_ROW_BYTES: usize = 4 * PANEL;

/// A quantised matrix in panels.
pub struct QuantizedMatrix {
    /// A row for each panel. Each expert's panels follow the previous expert's.
    panels: View<u8>,
    /// For each expert, the input at each stored position. One that is out of range is padding.
    order: Option<View<u32>>,
    layout: QuantizedLayout,
    levels: Option<Levels>,
    /// The groups in a panel.
    group_count: usize,
    /// The bytes of a panel before its first group.
    header_bytes: usize,
}

impl QuantizedMatrix {
    /// Returns `None` if the layout is invalid, or the shapes do not fit it.
    pub fn new(
        panels: View<u8>,
        order: Option<View<u32>>,
        layout: QuantizedLayout,
    ) -> Option<Self> {
        let group_count = layout.is_valid().then(|| layout.group_count(panels.columns))??;
        let header_bytes = panels.columns - group_count * layout.group_bytes();
        let levels = Levels::of(&layout);
        let packed = Some(Self { panels, order, layout, levels, group_count, header_bytes });
        packed.filter(|packed| order.is_none_or(|order| order.columns == packed.positions()))
    }

    pub(crate) fn panels(&self) -> View<u8> {
        self.panels
    }

    /// Returns the number of stored inputs, padding included.
    pub(crate) fn positions(&self) -> usize {
        self.group_count * self.layout.group_size
    }

    pub(crate) fn order(&self, expert: usize) -> Option<&[u32]> {
        self.order.map(|order| order.row(expert))
    }

    /// Returns the inputs of `x` that belong at the stored positions from `start` on. They are
    /// copied to `out` unless they are contiguous.
    #[inline(always)]
    pub(crate) fn gather<'a>(
        &self,
        expert: usize,
        x: &'a [f32],
        start: usize,
        out: &'a mut [f32],
    ) -> &'a [f32] {
        let order = self.order(expert);
        if let (None, Some(x)) = (order, x.get(start..start + out.len())) {
            return x;
        }
        for (position, out) in (start..).zip(&mut *out) {
            let input = order.map_or(position, |order| order[position] as usize);
            *out = x.get(input).copied().unwrap_or_default();
        }
        out
    }

    /// Dequantises the weights of one output, for an embedding.
    #[inline(always)]
    pub(crate) fn read_output(&self, output: usize, out: &mut [f32]) {
        let order = self.order(0);
        self.decode(output / PANEL, 0..self.positions(), |first, quad| {
            for (position, weights) in (first..).zip(quad) {
                let input = order.map_or(position, |order| order[position] as usize);
                if let Some(out) = out.get_mut(input) {
                    *out = weights[output % PANEL];
                }
            }
        });
    }

    /// Hands `take` a panel's exact weights, four positions at a time. `positions` are whole
    /// runs of 16.
    #[inline(always)]
    fn decode(
        &self,
        panel: usize,
        positions: Range<usize>,
        mut take: impl FnMut(usize, &[[f32; PANEL]; 4]),
    ) {
        let QuantizedLayout { values, rounded_bits, group_size, .. } = self.layout;
        let low_bits = self.layout.low_bits();
        let high_bits = self.layout.high_bits();
        let divisors = self.divisors(panel);
        let mut first = positions.start;
        while first < positions.end {
            let group = self.group(panel, first / group_size);
            let (low_words, high_words) = group.codes();
            let scales = group.scales();
            let zeros = group.zeros();
            let mins = group.mins();
            let scales: [f32; PANEL] = from_fn(|lane| scales[lane] / divisors[lane]);
            let end = positions.end.min((first + 1).next_multiple_of(group_size));
            for first in (first..end).step_by(4) {
                let index = first % group_size / 4;
                let mut codes = quad_fields(low_words, index, low_bits);
                if high_bits > 0 {
                    let high = quad_fields(high_words, index, high_bits);
                    codes = from_fn(|lane| codes[lane] | high[lane] << 4);
                }
                let mut quad = [[0.0; PANEL]; 4];
                for (byte, weights) in quad.iter_mut().enumerate() {
                    for lane in 0..PANEL {
                        let code = codes[lane] >> (8 * byte) & 0xff;
                        let value = match &values {
                            CodeValues::Integer => code as i32 as f32 - zeros[lane],
                            CodeValues::Table(table) => table[code as usize % 16],
                            CodeValues::E4m3 => e4m3(code),
                        };
                        weights[lane] = rounded(value * scales[lane] - mins[lane], rounded_bits);
                    }
                }
                take(first, &quad);
            }
            first = end;
        }
    }

    #[inline(always)]
    fn divisors(&self, panel: usize) -> [f32; PANEL] {
        if self.layout.has_divisors { floats(self.panels.row(panel)) } else { [1.0; PANEL] }
    }

    #[inline(always)]
    fn group(&self, panel: usize, index: usize) -> Group<'_> {
        let layout = &self.layout;
        let size = layout.group_bytes();
        let (header, groups) = self.panels.row(panel).split_at(self.header_bytes);
        let superblock = index >> layout.superblock_groups.trailing_zeros();
        let superblock_start =
            layout.divisor_bytes() + superblock * layout.superblock_header_bytes();
        Group {
            layout,
            bytes: &groups[index * size..][..size],
            superblock_header: &header[superblock_start..],
        }
    }
}

/// Returns a word for each output, whose bytes hold the fields of one quad of inputs. `words` are
/// a group's rows with fields of that many `bits`.
#[inline(always)]
fn quad_fields(words: &[u8], quad: usize, bits: usize) -> [u32; PANEL] {
    let bit = quad * bits;
    let row = words[bit / 8 * WORD_ROW_BYTES..][..WORD_ROW_BYTES].as_chunks::<4>().0;
    let mask = u32::from_le_bytes([u8::MAX >> (8 - bits); 4]);
    from_fn(|lane| u32::from_le_bytes(row[lane]) >> (bit % 8) & mask)
}

/// Decodes FP8 without making a subnormal float32 on the way, as multiplying those is slow.
#[inline(always)]
fn e4m3(code: u32) -> f32 {
    let sign = (code & 0x80) << 24;
    let rest = code & 0x7f;
    let normal = f32::from_bits((rest << 20) + (120 << 23));
    let size = if rest < 8 { rest as i32 as f32 / 512.0 } else { normal };
    f32::from_bits(size.to_bits() | sign)
}

/// Rounds to the nearest value without those low bits, ties to even.
#[inline(always)]
fn rounded(value: f32, low_bits: u32) -> f32 {
    let bits = value.to_bits();
    let low = (1 << low_bits) - 1;
    f32::from_bits(bits.wrapping_add(low / 2 + (bits >> low_bits & low & 1)) & !low)
}
