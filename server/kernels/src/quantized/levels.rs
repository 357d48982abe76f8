//! The unsigned bytes, or *levels*, that stand for a format's values in the integer matmul.

use super::{CodeValues, QuantizedLayout};

/// A value is `(level - zero) · unit`.
#[derive(Clone, Copy)]
pub struct Levels {
    /// Each code's level. Without a table, a code is its own level.
    pub table: Option<[u8; 16]>,
    pub zero: f32,
    pub unit: f32,
    pub highest: u8,
}

impl Levels {
    /// Returns `None` if the values cannot be approximated by a few levels.
    pub fn of(layout: &QuantizedLayout) -> Option<Self> {
        match layout.values {
            CodeValues::Integer => {
                let zero = 1u8 << (layout.bits - 1);
                Some(Self { table: None, zero: zero.into(), unit: 1.0, highest: zero - 1 + zero })
            }
            CodeValues::Table(values) => Self::exact(&values).or_else(|| Self::nearest(&values)),
            CodeValues::E4m3 => None,
        }
    }

    /// Takes a table of signed bytes as it is, such as that of GGUF's IQ4 types.
    fn exact(values: &[f32; 16]) -> Option<Self> {
        let are_bytes = values.iter().all(|&value| f32::from(value as i8) == value);
        let zero = -values.iter().copied().fold(0.0, f32::min);
        let table = values.map(|value| (value + zero) as u8);
        let highest = table.into_iter().fold(1, u8::max);
        are_bytes.then_some(Self { table: Some(table), zero, unit: 1.0, highest })
    }

    /// Fits evenly spaced levels to a table. Fewer levels leave more bits to the activations. FP4's
    /// values fit 31, and NF4's fit 127 to within 0.9% of the largest. With 255, quantising the
    /// activations would cost more than that.
    fn nearest(values: &[f32; 16]) -> Option<Self> {
        const TOLERANCE: f32 = 0.009;
        let largest =
            values.iter().fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
        let errors = |unit: f32| values.map(|value| value - (value / unit).round() * unit);
        let best = |zero: u8| {
            let units = (16..=16 * u16::from(zero)).map(|steps| largest * 16.0 / f32::from(steps));
            let cost = |unit: &f32| errors(*unit).iter().map(|error| error * error).sum::<f32>();
            (zero, units.min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or(largest))
        };
        let is_close = |unit| errors(unit).iter().all(|error| error.abs() <= TOLERANCE * largest);
        let (zero, unit) = [15, 63].map(best).into_iter().find(|fit| is_close(fit.1))?;
        let table = values.map(|value| ((value / unit).round() + f32::from(zero)) as u8);
        Some(Self { table: Some(table), zero: zero.into(), unit, highest: 2 * zero })
    }

    /// Returns whether the levels are so large that products must be widened after each quad.
    pub fn are_wide(&self) -> bool {
        self.highest > i8::MAX.cast_unsigned()
    }

    /// Returns the most that a chain's positive activations, or its negative ones, may add up to.
    pub fn max_chain_sum(&self) -> f32 {
        f32::from(i16::MAX / i16::from(self.highest))
    }
}

/// Without levels, a format falls back to the floating-point matmul, at a fraction of the speed.
#[test]
fn the_tables_of_published_formats_have_levels() {
    let nf4 = [
        -1.0, -0.696193, -0.525073, -0.394917, -0.284441, -0.184773, -0.091050, 0.0, 0.079580,
        0.160930, 0.246112, 0.337915, 0.440710, 0.562617, 0.722957, 1.0,
    ];
    let signed =
        |half: [f32; 8]| std::array::from_fn(|code| half[code % 8] * [1.0, -1.0][code / 8]);
    let e2m1 = signed([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]);
    let bitsandbytes_fp4 = signed([0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0]);
    let highest = |values| Levels::nearest(&values).map(|levels| levels.highest);
    assert_eq!([nf4, e2m1, bitsandbytes_fp4].map(highest), [126, 30, 30].map(Some));
}
