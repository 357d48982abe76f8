//! The dtypes of weights. Sums are always taken in `f32`.

pub trait Element: Copy + Default + Send + Sync + 'static {
    /// How many elements share a 32-bit vector lane.
    const PER_LANE: usize = 4 / size_of::<Self>();
    /// Whether a matmul with quantised weights must be exact, rather than fast.
    const IS_EXACT: bool = Self::PER_LANE == 1;

    /// Converts to `f32`.
    fn widen(self) -> f32;
    /// Converts from `f32`.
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

/// bfloat16, with conversions free of branches so that loops over them vectorise.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Bf16(u16);

impl Element for Bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    /// Rounds to the nearest value, ties to even.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
        Self(if value.is_nan() { 0x7fc0 } else { rounded as u16 })
    }
}
