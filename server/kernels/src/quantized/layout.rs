//! What a panel holds, and the reading of a group's header.

use super::{PANEL, WORD_ROW_BYTES};
use crate::{Bf16, F16, StoredFloat};
use std::array::from_fn;

/// What a code stands for, before its scale.
#[derive(Clone, Copy)]
pub enum CodeValues {
    /// The code minus the group's zero point. By default that is the middle code, or 0 with mins.
    Integer,
    Table([f32; 16]),
    E4m3,
}

/// How a group's scales and mins are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum ScaleType {
    Float32,
    Bfloat16,
    Float16,
    /// Multiples of the super-block's own scale or min.
    Int8,
}

impl ScaleType {
    #[inline(always)]
    fn row_bytes(self) -> usize {
        match self {
            Self::Float32 => 4 * PANEL,
            Self::Bfloat16 | Self::Float16 => 2 * PANEL,
            Self::Int8 => PANEL,
        }
    }
}

#[derive(Clone, Copy)]
pub struct QuantizedLayout {
    /// The size of a code: 4, 5, 6 or 8.
    pub bits: usize,
    pub values: CodeValues,
    /// The low bits of a float32 weight that the format's own library rounds away.
    pub rounded_bits: u32,
    /// Whether blocks have 16 activations even where 32 would fit a group.
    pub small_blocks: bool,
    /// The inputs that share a scale, which is a multiple of 16, or with 5 bits of 32.
    pub group_size: usize,
    pub scale_type: ScaleType,
    /// The groups in a super-block, which is a power of two. It is 1 unless scales are `Int8`.
    pub superblock_groups: usize,
    pub has_zeros: bool,
    /// Whether each group has a min, which is subtracted from its scaled codes.
    pub has_mins: bool,
    pub has_divisors: bool,
}

impl QuantizedLayout {
    pub(super) fn is_valid(&self) -> bool {
        let has_bits = match self.values {
            CodeValues::Integer => matches!(self.bits, 4 | 5 | 6 | 8),
            CodeValues::Table(_) => self.bits == 4 && !self.has_offsets(),
            CodeValues::E4m3 => self.bits == 8 && !self.has_offsets(),
        };
        has_bits
            && self.rounded_bits < 23
            && self.group_size > 0
            && self.group_size.is_multiple_of(if self.bits == 5 { 32 } else { 16 })
            && self.superblock_groups.is_power_of_two()
            && !(self.has_mins && (self.has_zeros || self.has_divisors))
    }

    /// Returns the number of groups in a panel of this size, if any fits.
    pub(super) fn group_count(&self, panel_bytes: usize) -> Option<usize> {
        let size = self.superblock_header_bytes() + self.superblock_groups * self.group_bytes();
        let bytes = panel_bytes.checked_sub(self.divisor_bytes())?;
        (bytes > 0 && bytes.is_multiple_of(size)).then(|| bytes / size * self.superblock_groups)
    }

    /// Returns whether groups differ in what they subtract from their codes.
    #[inline(always)]
    pub(super) fn has_offsets(&self) -> bool {
        self.has_zeros || self.has_mins
    }

    /// Returns the bits of a code that are stored apart from its low nibble.
    #[inline(always)]
    pub(super) fn high_bits(&self) -> usize {
        self.bits % 4
    }

    /// Returns the bits of a code that the first rows of words hold.
    #[inline(always)]
    pub(super) fn low_bits(&self) -> usize {
        self.bits - self.high_bits()
    }

    #[inline(always)]
    pub(super) fn divisor_bytes(&self) -> usize {
        if self.has_divisors { WORD_ROW_BYTES } else { 0 }
    }

    #[inline(always)]
    pub(super) fn superblock_header_bytes(&self) -> usize {
        let rows = 1 + usize::from(self.has_mins);
        if self.scale_type == ScaleType::Int8 { rows * WORD_ROW_BYTES } else { 0 }
    }

    #[inline(always)]
    fn group_header_bytes(&self) -> usize {
        let zero_bytes = if self.has_zeros { PANEL * size_of::<Bf16>() } else { 0 };
        self.scale_type.row_bytes() * (1 + usize::from(self.has_mins)) + zero_bytes
    }

    #[inline(always)]
    pub(super) fn group_bytes(&self) -> usize {
        self.group_header_bytes() + PANEL * self.group_size * self.bits / 8
    }
}

/// The inputs of a panel that share their scales.
pub(super) struct Group<'a> {
    pub layout: &'a QuantizedLayout,
    pub bytes: &'a [u8],
    /// The scales and mins of its super-block, if it is in one.
    pub superblock_header: &'a [u8],
}

impl Group<'_> {
    #[inline(always)]
    pub fn scales(&self) -> [f32; PANEL] {
        self.header_row(0)
    }

    #[inline(always)]
    pub fn mins(&self) -> [f32; PANEL] {
        if self.layout.has_mins { self.header_row(1) } else { [0.0; PANEL] }
    }

    #[inline(always)]
    pub fn zeros(&self) -> [f32; PANEL] {
        let layout = self.layout;
        if layout.has_zeros {
            return bfloats(&self.bytes[layout.scale_type.row_bytes()..]);
        }
        [if layout.has_mins { 0.0 } else { (1 << (layout.bits - 1)) as f32 }; PANEL]
    }

    /// Returns what each output subtracts from its codes, once they are multiplied by `scales`.
    #[inline(always)]
    pub fn offsets(&self, scales: &[f32; PANEL]) -> [f32; PANEL] {
        if self.layout.has_mins { self.mins() } else { product(&self.zeros(), scales) }
    }

    /// Returns the rows of words with the codes' low bits, and those with their high bits.
    #[inline(always)]
    pub fn codes(&self) -> (&[u8], &[u8]) {
        let layout = self.layout;
        let low_bytes = PANEL * layout.group_size * layout.low_bits() / 8;
        self.bytes[layout.group_header_bytes()..].split_at(low_bytes)
    }

    #[inline(always)]
    fn header_row(&self, row: usize) -> [f32; PANEL] {
        let scale_type = self.layout.scale_type;
        let bytes = &self.bytes[row * scale_type.row_bytes()..];
        match scale_type {
            ScaleType::Float32 => floats(bytes),
            ScaleType::Bfloat16 => bfloats(bytes),
            ScaleType::Float16 => widen(
                bytes,
                #[inline(always)]
                |lane| F16(u16::from_le_bytes(lane)).to_f32(),
            ),
            ScaleType::Int8 => {
                let multiples = widen(bytes, |lane| i8::from_le_bytes(lane).into());
                product(&multiples, &floats(&self.superblock_header[row * WORD_ROW_BYTES..]))
            }
        }
    }
}

#[inline(always)]
pub(super) fn floats(bytes: &[u8]) -> [f32; PANEL] {
    widen(bytes, f32::from_le_bytes)
}

#[inline(always)]
fn bfloats(bytes: &[u8]) -> [f32; PANEL] {
    widen(bytes, |lane| f32::from_bits(u32::from(u16::from_le_bytes(lane)) << 16))
}

/// Reads a row that has a number of `SIZE` bytes for each output.
#[inline(always)]
fn widen<const SIZE: usize>(bytes: &[u8], to_f32: impl Fn([u8; SIZE]) -> f32) -> [f32; PANEL] {
    let mut row = [0.0; PANEL];
    for (value, &lane) in row.iter_mut().zip(&bytes.as_chunks().0[..PANEL]) {
        *value = to_f32(lane);
    }
    row
}

#[inline(always)]
fn product(a: &[f32; PANEL], b: &[f32; PANEL]) -> [f32; PANEL] {
    from_fn(|lane| a[lane] * b[lane])
}
