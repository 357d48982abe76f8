//! AVX-512 with its bfloat16 dot product.
#![allow(unsafe_op_in_unsafe_fn, reason = "each method is one intrinsic, under `Simd`'s contract")]

use super::{Isa, Kind, Simd};
use crate::Element;
use std::arch::x86_64::*;
use std::mem::transmute;

pub fn detected() -> bool {
    is_x86_feature_detected!("avx512bf16")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

#[inline(always)]
pub fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
    #[target_feature(enable = "avx512bf16,avx512bw,avx512dq,avx512vl")]
    fn enabled<R>(body: impl FnOnce() -> R) -> R {
        body()
    }
    assert!(matches!(isa.kind, Kind::Avx512));
    // SAFETY: an `Isa` of this kind exists only where `detected` holds.
    unsafe { enabled(body) }
}

pub struct Avx512;

impl Simd for Avx512 {
    const TILE: (usize, usize) = (6, 4);
    const DOT_TILE: usize = 4;

    type Sums = __m512;
    type Factors = __m512;

    #[inline(always)]
    unsafe fn load(from: *const f32) -> __m512 {
        _mm512_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn store(sums: __m512, to: *mut f32) {
        _mm512_storeu_ps(to, sums)
    }

    #[inline(always)]
    unsafe fn total(sums: __m512) -> f32 {
        _mm512_reduce_add_ps(sums)
    }

    #[inline(always)]
    unsafe fn factors<T: Element>(from: *const T) -> __m512 {
        _mm512_loadu_ps(from.cast())
    }

    #[inline(always)]
    unsafe fn splat<T: Element>(from: *const T) -> __m512 {
        _mm512_set1_ps(from.cast::<f32>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn dot<T: Element>(sums: __m512, a: __m512, b: __m512) -> __m512 {
        if T::PER_LANE == 1 {
            return _mm512_fmadd_ps(a, b, sums);
        }
        _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
    }
}
