//! AVX2 with FMA, with or without AVX-VNNI. A vector is two registers.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Integers, Isa, Kind, Simd};
use crate::Element;
use std::arch::x86_64::*;

pub fn detected() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

pub fn detected_with_vnni() -> bool {
    detected() && is_x86_feature_detected!("avxvnni")
}

#[inline(never)]
#[target_feature(enable = "avx2,avxvnni,fma")]
fn enabled_with_vnni<R>(body: impl FnOnce() -> R) -> R {
    body()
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

pub struct Ymm<const VNNI: bool>;

impl<const VNNI: bool> Integers for Ymm<VNNI> {
    const LANES: usize = 8;
    const COLUMNS: usize = 1;

    type Bytes = __m256i;
    type Floats = __m256;

    #[inline(always)]
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
        assert!(isa.kind == Kind::Avx2 && isa.has_dot == VNNI);
        // SAFETY: such an `Isa` exists only where it was detected.
        unsafe { if VNNI { enabled_with_vnni(body) } else { enabled(body) } }
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const u8) -> __m256i {
        _mm256_loadu_si256(from.cast())
    }

    #[inline(always)]
    unsafe fn nibbles(bytes: __m256i) -> [__m256i; 2] {
        let low = _mm256_set1_epi8(15);
        [_mm256_and_si256(bytes, low), _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), low)]
    }

    #[inline(always)]
    unsafe fn look_up(table: &[u8; 16], nibbles: __m256i) -> __m256i {
        _mm256_shuffle_epi8(
            _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())),
            nibbles,
        )
    }

    #[inline(always)]
    unsafe fn dot_bytes<const CHAIN: usize, const QUADS: usize>(
        weights: &[__m256i; QUADS],
        x: &[[i8; 4]; QUADS],
    ) -> __m256 {
        let mut sums = _mm256_setzero_si256();
        let mut pairs = _mm256_setzero_si256();
        for quad in 0..QUADS {
            let x = _mm256_set1_epi32(x[quad].as_ptr().cast::<i32>().read_unaligned());
            if VNNI {
                sums = _mm256_dpbusd_avx_epi32(sums, weights[quad], x);
                continue;
            }
            pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(weights[quad], x));
            if (quad + 1) % CHAIN.min(QUADS) == 0 {
                sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                pairs = _mm256_setzero_si256();
            }
        }
        _mm256_cvtepi32_ps(sums)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Floats {
        _mm256_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn store(floats: Self::Floats, to: *mut f32) {
        _mm256_storeu_ps(to, floats)
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Floats {
        _mm256_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm256_mul_ps(a, b)
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        _mm256_fmadd_ps(a, b, c)
    }
}
