//! AVX2 with FMA. A vector is two registers, and bfloat16 is widened by a shift or a mask.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Isa, Kind, Simd};
use crate::Element;
use std::arch::x86_64::*;

pub fn detected() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

#[inline(always)]
pub fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
    #[target_feature(enable = "avx2,fma")]
    fn enabled<R>(body: impl FnOnce() -> R) -> R {
        body()
    }
    assert!(matches!(isa.kind, Kind::Avx2));
    // SAFETY: an `Isa` of this kind exists only where `detected` holds.
    unsafe { enabled(body) }
}

/// The first and the second element of each lane, as `f32`.
#[inline(always)]
unsafe fn widen<T: Element>(lanes: __m256) -> [__m256; 2] {
    if T::PER_LANE == 1 {
        return [lanes; 2];
    }
    let bits = _mm256_castps_si256(lanes);
    let first = _mm256_slli_epi32::<16>(bits);
    let second = _mm256_and_si256(bits, _mm256_set1_epi32(!0xffff));
    [_mm256_castsi256_ps(first), _mm256_castsi256_ps(second)]
}

pub struct Avx2;

impl Simd for Avx2 {
    const TILE: (usize, usize) = (4, 1);
    const DOT_TILE: usize = 2;

    type Sums = [__m256; 2];
    type Factors = [[__m256; 2]; 2];

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Sums {
        [_mm256_loadu_ps(from), _mm256_loadu_ps(from.add(8))]
    }

    #[inline(always)]
    unsafe fn store(sums: Self::Sums, to: *mut f32) {
        _mm256_storeu_ps(to, sums[0]);
        _mm256_storeu_ps(to.add(8), sums[1]);
    }

    #[inline(always)]
    unsafe fn total(sums: Self::Sums) -> f32 {
        let eight = _mm256_add_ps(sums[0], sums[1]);
        let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn factors<T: Element>(from: *const T) -> Self::Factors {
        let [low, high] = Self::load(from.cast());
        [widen::<T>(low), widen::<T>(high)]
    }

    #[inline(always)]
    unsafe fn splat<T: Element>(from: *const T) -> Self::Factors {
        [widen::<T>(_mm256_set1_ps(from.cast::<f32>().read_unaligned())); 2]
    }

    #[inline(always)]
    unsafe fn dot<T: Element>(
        mut sums: Self::Sums,
        a: Self::Factors,
        b: Self::Factors,
    ) -> Self::Sums {
        for element in 0..T::PER_LANE {
            sums[0] = _mm256_fmadd_ps(a[0][element], b[0][element], sums[0]);
            sums[1] = _mm256_fmadd_ps(a[1][element], b[1][element], sums[1]);
        }
        sums
    }
}
