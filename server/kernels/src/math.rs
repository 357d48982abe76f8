//! Arithmetic on rows, written so that the compiler vectorises it inside `vectorized!`.

use crate::element::{Element, ROUND};
use crate::simd::LANES;

/// Folds `values` with one accumulator per lane, since floats may not be reordered otherwise.
#[inline(always)]
fn fold(
    values: &[f32],
    start: f32,
    map: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for vector in vectors {
        for (lane, value) in lanes.iter_mut().zip(vector) {
            *lane = join(*lane, map(*value));
        }
    }
    // Hidden from the optimiser, which would else split the vectors above to suit the sum below.
    let lanes = std::hint::black_box(lanes);
    rest.iter().map(|value| map(*value)).chain(lanes).fold(start, join)
}

#[inline(always)]
pub fn sum_of(values: &[f32], map: impl Fn(f32) -> f32) -> f32 {
    fold(values, 0.0, map, |a, b| a + b)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    a_rest.iter().zip(b_rest).map(|(a, b)| a * b).chain(std::hint::black_box(lanes)).sum()
}

#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, |value| value, |a, b| if a > b { a } else { b })
}

/// Returns the largest magnitude, or NaN if there is one.
#[inline(always)]
pub fn max_magnitude(values: &[f32]) -> f32 {
    // These bits sort like the magnitudes, with NaN above all.
    f32::from_bits(values.iter().map(|value| value.to_bits() & 0x7fff_ffff).fold(0, u32::max))
}

/// Computes e^x to within a few ULPs. It saturates below -87 and above 88, and keeps NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// ln 2 in two parts, of which the first multiplies small integers exactly.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let x = x.clamp(-87.0, 88.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let power = shifted - ROUND;
    let r = x - power * LN_2.0 - power * LN_2.1;
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * r + coefficient;
    }
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Computes the standard normal CDF, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2 * x.abs());
    let mut series = 1.061_405_4;
    for coefficient in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series * t + coefficient;
    }
    // Far out, the saturated `exp` would make the product subnormal, which is slow.
    let tail = 0.5 * series * t * exp(-0.5 * (x * x).min(128.0));
    if x > 0.0 { 1.0 - tail } else { tail }
}

/// Applies the soft cap `limit · tanh(x / limit)` in place.
#[inline(always)]
pub fn cap(values: &mut [f32], limit: f32) {
    for value in values {
        *value = limit - 2.0 * limit / (1.0 + exp(*value * (2.0 / limit)));
    }
}

/// Scales `from`, and converts it to `T`.
#[inline(always)]
pub fn narrow_scaled<T: Element>(from: &[f32], scale: f32, to: &mut [T]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = T::narrow(from * scale);
    }
}

#[inline(always)]
pub fn add(to: &mut [f32], terms: &[f32]) {
    for (to, term) in to.iter_mut().zip(terms) {
        *to += term;
    }
}

#[inline(always)]
pub fn scale(to: &mut [f32], factors: &[f32]) {
    for (to, factor) in to.iter_mut().zip(factors) {
        *to *= factor;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_agrees_with_the_standard_library() {
        for x in (-8700..8800).map(|step| step as f32 / 100.0) {
            let exact = f64::from(x).exp();
            assert!((f64::from(super::exp(x)) / exact - 1.0).abs() < 5e-7, "at {x}");
        }
        assert!(super::exp(f32::NAN).is_nan());
    }
}
