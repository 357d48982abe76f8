//! AVX2 with FMA. A vector is two registers.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Isa, Kind, Simd};
use crate::Element;
use std::arch::x86_64::*;

pub fn detected() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

#[inline(never)]
#[target_feature(enable = "avx2,fma")]
fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline(always)]
unsafe fn widen(pairs: __m256, second: bool) -> __m256 {
    let bits = _mm256_castps_si256(pairs);
    _mm256_castsi256_ps(if second {
        _mm256_and_si256(bits, _mm256_set1_epi32(!0xffff))
    } else {
        _mm256_slli_epi32::<16>(bits)
    })
}

pub struct Avx2;

impl Simd for Avx2 {
    const TILE_SUMS: usize = 5;
    const TILE_ROWS: usize = 5;
    const DOT_TILE: usize = 2;

    type Vector = [__m256; 2];

    #[inline(always)]
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
        assert!(isa.kind == Kind::Avx2);
        // SAFETY: an `Isa` of this kind exists only where it was detected.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Vector {
        [_mm256_loadu_ps(from), _mm256_loadu_ps(from.add(8))]
    }

    #[inline(always)]
    unsafe fn splat(from: *const f32) -> Self::Vector {
        [_mm256_set1_ps(from.read_unaligned()); 2]
    }

    #[inline(always)]
    unsafe fn store(vector: Self::Vector, to: *mut f32) {
        _mm256_storeu_ps(to, vector[0]);
        _mm256_storeu_ps(to.add(8), vector[1]);
    }

    #[inline(always)]
    unsafe fn total(vector: Self::Vector) -> f32 {
        let eight = _mm256_add_ps(vector[0], vector[1]);
        let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn widen(pairs: Self::Vector, second: bool) -> Self::Vector {
        [widen(pairs[0], second), widen(pairs[1], second)]
    }

    #[inline(always)]
    unsafe fn dot<T: Element>(
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector {
        [_mm256_fmadd_ps(a[0], b[0], sums[0]), _mm256_fmadd_ps(a[1], b[1], sums[1])]
    }
}
