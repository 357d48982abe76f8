//! AVX-512, with or without its bfloat16 dot product.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Isa, Kind, Simd};
use crate::Element;
use std::arch::x86_64::*;
use std::mem::transmute;

pub fn detected() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

pub fn detected_with_bf16() -> bool {
    detected() && is_x86_feature_detected!("avx512bf16")
}

#[inline(never)]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline(never)]
#[target_feature(enable = "avx512bf16,avx512bw,avx512dq,avx512vl")]
fn enabled_with_bf16<R>(body: impl FnOnce() -> R) -> R {
    body()
}

pub struct Avx512<const BF16: bool>;

impl<const BF16: bool> Simd for Avx512<BF16> {
    const TILE_SUMS: usize = 24;
    const TILE_ROWS: usize = if BF16 { 6 } else { 12 };
    const DOT_TILE: usize = 4;
    const HAS_PAIRS: bool = BF16;

    type Vector = __m512;

    #[inline(always)]
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
        assert!(isa.kind == if BF16 { Kind::Avx512Bf16 } else { Kind::Avx512 });
        // SAFETY: an `Isa` of this kind exists only where it was detected.
        unsafe { if BF16 { enabled_with_bf16(body) } else { enabled(body) } }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> __m512 {
        _mm512_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn splat(from: *const f32) -> __m512 {
        _mm512_set1_ps(from.read_unaligned())
    }

    #[inline(always)]
    unsafe fn store(vector: __m512, to: *mut f32) {
        _mm512_storeu_ps(to, vector)
    }

    #[inline(always)]
    unsafe fn total(vector: __m512) -> f32 {
        _mm512_reduce_add_ps(vector)
    }

    #[inline(always)]
    unsafe fn widen(pairs: __m512, second: bool) -> __m512 {
        let bits = _mm512_castps_si512(pairs);
        _mm512_castsi512_ps(if second {
            _mm512_and_si512(bits, _mm512_set1_epi32(!0xffff))
        } else {
            _mm512_slli_epi32::<16>(bits)
        })
    }

    #[inline(always)]
    unsafe fn dot<T: Element>(sums: __m512, a: __m512, b: __m512) -> __m512 {
        if BF16 && T::PER_LANE == 2 {
            let [a, b] = transmute::<[__m512; 2], [__m512bh; 2]>([a, b]);
            return _mm512_dpbf16_ps(sums, a, b);
        }
        _mm512_fmadd_ps(a, b, sums)
    }
}
