//! AVX-512, with or without its dot products of bytes and of bfloat16.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Integers, Isa, Kind, Simd};
use crate::Element;
use std::arch::x86_64::*;
use std::mem::transmute;

pub fn detected() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

pub fn detected_with_vnni() -> bool {
    detected() && is_x86_feature_detected!("avx512vnni")
}

pub fn detected_with_bf16() -> bool {
    detected_with_vnni() && is_x86_feature_detected!("avx512bf16")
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

#[inline(never)]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
fn enabled_with_vnni<R>(body: impl FnOnce() -> R) -> R {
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

pub struct Zmm<const VNNI: bool>;

impl<const VNNI: bool> Integers for Zmm<VNNI> {
    const LANES: usize = 16;
    const COLUMNS: usize = 2;

    type Bytes = __m512i;
    type Floats = __m512;

    #[inline(always)]
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
        assert!(matches!(isa.kind, Kind::Avx512 | Kind::Avx512Bf16) && isa.has_dot == VNNI);
        // SAFETY: such an `Isa` exists only where it was detected.
        unsafe { if VNNI { enabled_with_vnni(body) } else { enabled(body) } }
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const u8) -> __m512i {
        _mm512_loadu_si512(from.cast())
    }

    #[inline(always)]
    unsafe fn nibbles(bytes: __m512i) -> [__m512i; 2] {
        let low = _mm512_set1_epi8(15);
        [_mm512_and_si512(bytes, low), _mm512_and_si512(_mm512_srli_epi16::<4>(bytes), low)]
    }

    #[inline(always)]
    unsafe fn look_up(table: &[u8; 16], nibbles: __m512i) -> __m512i {
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), nibbles)
    }

    #[inline(always)]
    unsafe fn dot_bytes<const CHAIN: usize, const QUADS: usize>(
        weights: &[__m512i; QUADS],
        x: &[[i8; 4]; QUADS],
    ) -> __m512 {
        let mut sums = _mm512_setzero_si512();
        let mut pairs = _mm512_setzero_si512();
        for quad in 0..QUADS {
            let x = _mm512_set1_epi32(x[quad].as_ptr().cast::<i32>().read_unaligned());
            if VNNI {
                sums = _mm512_dpbusd_epi32(sums, weights[quad], x);
                continue;
            }
            pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(weights[quad], x));
            if (quad + 1) % CHAIN.min(QUADS) == 0 {
                sums = _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
                pairs = _mm512_setzero_si512();
            }
        }
        _mm512_cvtepi32_ps(sums)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Floats {
        _mm512_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn store(floats: Self::Floats, to: *mut f32) {
        _mm512_storeu_ps(to, floats)
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Floats {
        _mm512_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm512_mul_ps(a, b)
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        _mm512_fmadd_ps(a, b, c)
    }
}
