//! AVX-512, with or without VNNI.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Integers, Isa, Kind, Simd};
use std::arch::x86_64::*;

pub fn detected() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

pub fn detected_with_vnni() -> bool {
    detected() && is_x86_feature_detected!("avx512vnni")
}

#[inline(never)]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline(never)]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
fn enabled_with_vnni<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Adds the products of pairs of `i16` to `sums`. It is assembly, because the compiler would reorder
/// the additions of an unrolled loop, and then run out of registers.
#[inline]
#[target_feature(enable = "avx512bw")]
unsafe fn multiply_and_add(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    let _products: __m512i;
    std::arch::asm!(
        "vpmaddwd {products}, {a}, {b}",
        "vpaddd {sums}, {sums}, {products}",
        sums = inout(zmm_reg) sums, products = out(zmm_reg) _products, a = in(zmm_reg) a, b = in(zmm_reg) b,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}

pub struct Avx512<const VNNI: bool>;

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const TILE_ROWS: usize = 8;
    const TILE_PANELS: usize = 2;
    const DOT_TILE: usize = 4;

    type Vector = __m512;

    #[inline(always)]
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
        assert!(isa.kind == Kind::Avx512 && (isa.has_dot || !VNNI));
        // SAFETY: such an `Isa` exists only where it was detected.
        unsafe { if VNNI { enabled_with_vnni(body) } else { enabled(body) } }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> __m512 {
        _mm512_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> __m512 {
        _mm512_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn store(vector: __m512, to: *mut f32) {
        _mm512_storeu_ps(to, vector)
    }

    #[inline(always)]
    unsafe fn add(a: __m512, b: __m512) -> __m512 {
        _mm512_add_ps(a, b)
    }

    #[inline(always)]
    unsafe fn mul(a: __m512, b: __m512) -> __m512 {
        _mm512_mul_ps(a, b)
    }

    #[inline(always)]
    unsafe fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 {
        _mm512_fmadd_ps(a, b, c)
    }

    #[inline(always)]
    unsafe fn max(a: __m512, b: __m512) -> __m512 {
        _mm512_max_ps(a, b)
    }

    #[inline(always)]
    unsafe fn total(vector: __m512) -> f32 {
        _mm512_reduce_add_ps(vector)
    }

    #[inline(always)]
    unsafe fn largest(vector: __m512) -> f32 {
        _mm512_reduce_max_ps(vector)
    }

    #[inline(always)]
    unsafe fn shift_to_exponent(vector: __m512) -> __m512 {
        _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector)))
    }

    #[inline(always)]
    unsafe fn store_rounded(vector: __m512, to: *mut i16) {
        _mm256_storeu_si256(to.cast(), _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(vector)));
    }

    #[inline(always)]
    unsafe fn dot_pairs(sums: __m512, a: __m512, b: __m512) -> __m512 {
        let sums = _mm512_castps_si512(sums);
        let a = _mm512_castps_si512(a);
        let b = _mm512_castps_si512(b);
        let sums =
            if VNNI { _mm512_dpwssd_epi32(sums, a, b) } else { multiply_and_add(sums, a, b) };
        _mm512_castsi512_ps(sums)
    }

    #[inline(always)]
    unsafe fn convert(sums: __m512) -> __m512 {
        _mm512_cvtepi32_ps(_mm512_castps_si512(sums))
    }
}

/// Hides how a sum came about, so that the compiler keeps the order of the additions.
#[inline]
#[target_feature(enable = "avx512bw")]
unsafe fn in_order(mut sums: __m512i) -> __m512i {
    std::arch::asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags));
    sums
}

pub struct Zmm<const VNNI: bool>;

impl<const VNNI: bool> Integers for Zmm<VNNI> {
    const LANES: usize = 16;

    type Bytes = __m512i;
    type Sums = __m512i;
    type Floats = __m512;

    #[inline(always)]
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
        assert!(isa.kind == Kind::Avx512 && isa.has_dot == VNNI);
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
    unsafe fn add_bits(bytes: __m512i, bits: __m512i, shift: i32, mask: u8) -> __m512i {
        let count = _mm_cvtsi32_si128(shift.abs());
        let shifted =
            if shift < 0 { _mm512_srl_epi32(bits, count) } else { _mm512_sll_epi32(bits, count) };
        _mm512_or_si512(bytes, _mm512_and_si512(shifted, _mm512_set1_epi8(mask.cast_signed())))
    }

    #[inline(always)]
    unsafe fn splat_quad(x: &[i8; 4]) -> __m512i {
        _mm512_set1_epi32(x.as_ptr().cast::<i32>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn zero_sums() -> __m512i {
        _mm512_setzero_si512()
    }

    #[inline(always)]
    unsafe fn dot_bytes<const WIDE: bool>(sums: __m512i, weights: __m512i, x: __m512i) -> __m512i {
        if VNNI {
            return _mm512_dpbusd_epi32(sums, weights, x);
        }
        let pairs = _mm512_maddubs_epi16(weights, x);
        in_order(match WIDE {
            true => _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))),
            false => _mm512_add_epi16(sums, pairs),
        })
    }

    #[inline(always)]
    unsafe fn finish<const WIDE: bool>(sums: __m512i, _: &[[i8; 4]]) -> Self::Floats {
        let is_wide = VNNI || WIDE;
        _mm512_cvtepi32_ps(if is_wide {
            sums
        } else {
            _mm512_madd_epi16(sums, _mm512_set1_epi16(1))
        })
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
