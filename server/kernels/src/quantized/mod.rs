//! Quantised weights, and their two matmuls. `lorabay/ops/quantized_matrix.py` describes the
//! layout.
//!
//! [`dequantized`] works with the weights' exact values, and serves float32 models and FP8. [`integer`]
//! is faster, and quantises the activations to 8 bits.

pub mod activations;
pub mod dequantized;
pub mod integer;
mod levels;
#[cfg(test)]
mod tests;

use crate::{Bf16, View};
use levels::Levels;
use std::array::from_fn;
use std::ops::Range;

/// The outputs in a panel.
pub const PANEL: usize = 32;
/// The bytes in one row of a panel, which has a 32-bit word for each output.
const WORD_ROW_BYTES: usize = 4 * PANEL;

/// What a code stands for, before its scale.
#[derive(Clone, Copy)]
pub enum CodeValues {
    /// The code minus the group's zero point, which by default is the middle code.
    Integer,
    Table([f32; 16]),
    E4m3,
}

#[derive(Clone, Copy)]
pub struct QuantizedLayout {
    /// The size of a code: 4 or 8.
    pub bits: usize,
    pub values: CodeValues,
    /// The low bits of a float32 weight that the format's own library rounds away.
    pub rounded_bits: u32,
    /// Whether blocks have 16 activations even where 32 would fit a group.
    pub small_blocks: bool,
    /// The inputs that share a scale, which is a multiple of 16.
    pub group_size: usize,
    /// 2 for bfloat16, or 4.
    pub scale_bytes: usize,
    pub has_zeros: bool,
    pub has_divisors: bool,
}

impl QuantizedLayout {
    fn divisor_bytes(&self) -> usize {
        if self.has_divisors { WORD_ROW_BYTES } else { 0 }
    }

    fn header_bytes(&self) -> usize {
        PANEL * (self.scale_bytes + if self.has_zeros { size_of::<Bf16>() } else { 0 })
    }

    fn group_bytes(&self) -> usize {
        self.header_bytes() + PANEL * self.group_size * self.bits / 8
    }
}

/// A quantised matrix in panels.
pub struct QuantizedMatrix {
    /// A row for each panel. Each expert's panels follow the previous expert's.
    panels: View<u8>,
    /// For each expert, the input at each stored position. One that is out of range is padding.
    order: Option<View<u32>>,
    layout: QuantizedLayout,
    levels: Option<Levels>,
}

impl QuantizedMatrix {
    /// Returns `None` if the layout is invalid, or the shapes do not fit it.
    pub fn new(
        panels: View<u8>,
        order: Option<View<u32>>,
        layout: QuantizedLayout,
    ) -> Option<Self> {
        let has_bits = match layout.values {
            CodeValues::Integer => layout.bits == 4 || layout.bits == 8,
            CodeValues::Table(_) => layout.bits == 4 && !layout.has_zeros,
            CodeValues::E4m3 => layout.bits == 8 && !layout.has_zeros,
        };
        let is_valid = has_bits
            && layout.rounded_bits < 23
            && (layout.group_size > 0 && layout.group_size.is_multiple_of(16))
            && (layout.scale_bytes == 2 || layout.scale_bytes == 4)
            && panels.columns > layout.divisor_bytes()
            && (panels.columns - layout.divisor_bytes()).is_multiple_of(layout.group_bytes());
        let packed = is_valid.then(|| Self { panels, order, layout, levels: Levels::of(&layout) });
        packed.filter(|packed| order.is_none_or(|order| order.columns == packed.positions()))
    }

    pub(crate) fn panels(&self) -> View<u8> {
        self.panels
    }

    /// Returns the number of stored inputs, padding included.
    pub(crate) fn positions(&self) -> usize {
        let layout = &self.layout;
        (self.panels.columns - layout.divisor_bytes()) / layout.group_bytes() * layout.group_size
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
        let QuantizedLayout { bits, values, rounded_bits, group_size, .. } = self.layout;
        let divisors = self.divisors(panel);
        let mut first = positions.start;
        while first < positions.end {
            let group = self.group(panel, first / group_size);
            let scales = group.scales();
            let zeros = group.zeros();
            let scales: [f32; PANEL] = from_fn(|lane| scales[lane] / divisors[lane]);
            let end = positions.end.min((first + 1).next_multiple_of(group_size));
            for first in (first..end).step_by(4) {
                let bit = first % group_size * bits;
                let words =
                    group.codes()[bit / 32 * WORD_ROW_BYTES..][..WORD_ROW_BYTES].as_chunks::<4>().0;
                let mut quad = [[0.0; PANEL]; 4];
                for (byte, weights) in quad.iter_mut().enumerate() {
                    let shift = 8 * byte + bit % 32 / 4;
                    let mask = (1 << bits) - 1;
                    let code = |lane: usize| u32::from_le_bytes(words[lane]) >> shift & mask;
                    for lane in 0..PANEL {
                        let value = match &values {
                            CodeValues::Integer => code(lane) as i32 as f32 - zeros[lane],
                            CodeValues::Table(table) => table[code(lane) as usize % 16],
                            CodeValues::E4m3 => e4m3(code(lane)),
                        };
                        weights[lane] = rounded(value * scales[lane], rounded_bits);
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
        let size = self.layout.group_bytes();
        Group {
            layout,
            bytes: &self.panels.row(panel)[layout.divisor_bytes() + index * size..][..size],
        }
    }
}

/// The inputs of a panel that share their scales.
struct Group<'a> {
    layout: &'a QuantizedLayout,
    bytes: &'a [u8],
}

impl Group<'_> {
    #[inline(always)]
    fn scales(&self) -> [f32; PANEL] {
        if self.layout.scale_bytes == 4 { floats(self.bytes) } else { bfloats(self.bytes) }
    }

    #[inline(always)]
    fn zeros(&self) -> [f32; PANEL] {
        match self.layout.has_zeros {
            true => bfloats(&self.bytes[PANEL * self.layout.scale_bytes..]),
            false => [(1 << (self.layout.bits - 1)) as f32; PANEL],
        }
    }

    #[inline(always)]
    fn codes(&self) -> &[u8] {
        &self.bytes[self.layout.header_bytes()..]
    }
}

#[inline(always)]
fn floats(bytes: &[u8]) -> [f32; PANEL] {
    let lanes = &bytes.as_chunks().0[..PANEL];
    from_fn(|lane| f32::from_le_bytes(lanes[lane]))
}

#[inline(always)]
fn bfloats(bytes: &[u8]) -> [f32; PANEL] {
    let lanes = &bytes.as_chunks().0[..PANEL];
    from_fn(|lane| f32::from_bits(u32::from(u16::from_le_bytes(lanes[lane])) << 16))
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
