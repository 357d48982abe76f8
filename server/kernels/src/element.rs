//! The number types in which matmuls and the KV cache work.

/// `f32`, or `i16` for fixed point, in which each number counts multiples of a scale.
pub trait Element: Copy + Default + Send + Sync + 'static {
    /// How many elements share a 32-bit vector lane.
    const PER_LANE: usize = 4 / size_of::<Self>();
    const IS_FIXED_POINT: bool = Self::PER_LANE == 2;

    /// Converts to `f32`, without any scale.
    fn widen(self) -> f32;
    /// Converts from `f32`. An integer is the nearest one, which must be within its range.
    fn narrow(value: f32) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Element for i16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        (value + ROUND).to_bits() as i16
    }
}

/// Adding this rounds an `f32` to an integer, which is left in the low bits.
pub const ROUND: f32 = 12_582_912.0;

/// A type in which checkpoints and adapters store their weights.
pub trait StoredFloat: Copy + Send + Sync + 'static {
    /// Converts to `f32`, without branches, so that loops over it vectorise.
    fn to_f32(self) -> f32;
}

impl StoredFloat for f32 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bf16(u16);

impl StoredFloat for Bf16 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct F16(pub(crate) u16);

impl StoredFloat for F16 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        let sign = u32::from(self.0 & 0x8000) << 16;
        let rest = u32::from(self.0 & 0x7fff);
        let magnitude = match rest {
            ..0x0400 => rest as i32 as f32 * (1.0 / 16_777_216.0),
            0x7c00.. => f32::from_bits((rest << 13) | 0x7f80_0000),
            _ => f32::from_bits((rest << 13) + ((127 - 15) << 23)),
        };
        f32::from_bits(magnitude.to_bits() | sign)
    }
}

#[test]
fn float16_is_widened_exactly() {
    let cases = [
        (0x3c00, 1.0),
        (0xc100, -2.5),
        (0x7bff, 65504.0),
        (0x0400, 2f32.powi(-14)),
        (0x8003, -3.0 * 2f32.powi(-24)),
        (0x7c00, f32::INFINITY),
    ];
    for (bits, value) in cases {
        assert_eq!(F16(bits).to_f32(), value);
    }
    assert!(F16(0x7e00).to_f32().is_nan());
}
