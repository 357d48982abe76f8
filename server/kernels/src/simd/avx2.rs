//! AVX2 with FMA, with or without AVX-VNNI. A vector is two registers.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Integers, Isa, Kind, Simd};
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

/// Adds the products of pairs of `i16` to `sums`. It is assembly, because the compiler would reorder
/// the additions of an unrolled loop, and then run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn multiply_and_add(
    [mut low, mut high]: [__m256i; 2],
    a: [__m256i; 2],
    b: [__m256i; 2],
) -> [__m256i; 2] {
    let (_low_products, _high_products): (__m256i, __m256i);
    std::arch::asm!(
        "vpmaddwd {p}, {a0}, {b0}",
        "vpmaddwd {q}, {a1}, {b1}",
        "vpaddd {low}, {low}, {p}",
        "vpaddd {high}, {high}, {q}",
        low = inout(ymm_reg) low, high = inout(ymm_reg) high,
        p = out(ymm_reg) _low_products, q = lateout(ymm_reg) _high_products,
        a0 = in(ymm_reg) a[0], a1 = in(ymm_reg) a[1], b0 = in(ymm_reg) b[0], b1 = in(ymm_reg) b[1],
        options(pure, nomem, nostack, preserves_flags),
    );
    [low, high]
}

#[inline(always)]
unsafe fn shift_to_exponent(lanes: __m256) -> __m256 {
    _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(lanes)))
}

pub struct Avx2<const VNNI: bool>;

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    /// Without VNNI, products need registers of their own.
    const TILE_ROWS: usize = if VNNI { 5 } else { 4 };
    const DOT_TILE: usize = 2;

    type Vector = [__m256; 2];

    #[inline(always)]
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
        assert!(isa.kind == Kind::Avx2 && (isa.has_dot || !VNNI));
        // SAFETY: such an `Isa` exists only where it was detected.
        unsafe { if VNNI { enabled_with_vnni(body) } else { enabled(body) } }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Vector {
        [_mm256_loadu_ps(from), _mm256_loadu_ps(from.add(8))]
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Vector {
        [_mm256_set1_ps(value); 2]
    }

    #[inline(always)]
    unsafe fn store(vector: Self::Vector, to: *mut f32) {
        _mm256_storeu_ps(to, vector[0]);
        _mm256_storeu_ps(to.add(8), vector[1]);
    }

    #[inline(always)]
    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])]
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        [_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])]
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])]
    }

    #[inline(always)]
    unsafe fn max(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        [_mm256_max_ps(a[0], b[0]), _mm256_max_ps(a[1], b[1])]
    }

    #[inline(always)]
    unsafe fn total(vector: Self::Vector) -> f32 {
        let eight = _mm256_add_ps(vector[0], vector[1]);
        let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn largest(vector: Self::Vector) -> f32 {
        let eight = _mm256_max_ps(vector[0], vector[1]);
        let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn shift_to_exponent(vector: Self::Vector) -> Self::Vector {
        [shift_to_exponent(vector[0]), shift_to_exponent(vector[1])]
    }

    #[inline(always)]
    unsafe fn store_rounded(vector: Self::Vector, to: *mut i16) {
        let packed =
            _mm256_packs_epi32(_mm256_cvtps_epi32(vector[0]), _mm256_cvtps_epi32(vector[1]));
        // Packing interleaves the registers' halves.
        _mm256_storeu_si256(to.cast(), _mm256_permute4x64_epi64::<0b11_01_10_00>(packed));
    }

    #[inline(always)]
    unsafe fn dot_pairs(sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let sums = [_mm256_castps_si256(sums[0]), _mm256_castps_si256(sums[1])];
        let a = [_mm256_castps_si256(a[0]), _mm256_castps_si256(a[1])];
        let b = [_mm256_castps_si256(b[0]), _mm256_castps_si256(b[1])];
        let sums = if VNNI {
            [
                _mm256_dpwssd_avx_epi32(sums[0], a[0], b[0]),
                _mm256_dpwssd_avx_epi32(sums[1], a[1], b[1]),
            ]
        } else {
            multiply_and_add(sums, a, b)
        };
        [_mm256_castsi256_ps(sums[0]), _mm256_castsi256_ps(sums[1])]
    }

    #[inline(always)]
    unsafe fn convert(sums: Self::Vector) -> Self::Vector {
        [
            _mm256_cvtepi32_ps(_mm256_castps_si256(sums[0])),
            _mm256_cvtepi32_ps(_mm256_castps_si256(sums[1])),
        ]
    }
}

/// Hides how a sum came about, so that the compiler keeps the order of the additions.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn in_order(mut sums: __m256i) -> __m256i {
    std::arch::asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags));
    sums
}

pub struct Ymm<const VNNI: bool>;

impl<const VNNI: bool> Integers for Ymm<VNNI> {
    const LANES: usize = 8;

    type Bytes = __m256i;
    type Sums = __m256i;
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
    unsafe fn add_bits(bytes: __m256i, bits: __m256i, shift: i32, mask: u8) -> __m256i {
        let count = _mm_cvtsi32_si128(shift.abs());
        let shifted =
            if shift < 0 { _mm256_srl_epi32(bits, count) } else { _mm256_sll_epi32(bits, count) };
        _mm256_or_si256(bytes, _mm256_and_si256(shifted, _mm256_set1_epi8(mask.cast_signed())))
    }

    #[inline(always)]
    unsafe fn splat_quad(x: &[i8; 4]) -> __m256i {
        _mm256_set1_epi32(x.as_ptr().cast::<i32>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn zero_sums() -> __m256i {
        _mm256_setzero_si256()
    }

    #[inline(always)]
    unsafe fn dot_bytes<const WIDE: bool>(sums: __m256i, weights: __m256i, x: __m256i) -> __m256i {
        if VNNI {
            return _mm256_dpbusd_avx_epi32(sums, weights, x);
        }
        let pairs = _mm256_maddubs_epi16(weights, x);
        in_order(match WIDE {
            true => _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))),
            false => _mm256_add_epi16(sums, pairs),
        })
    }

    #[inline(always)]
    unsafe fn finish<const WIDE: bool>(sums: __m256i, _: &[[i8; 4]]) -> Self::Floats {
        let is_wide = VNNI || WIDE;
        _mm256_cvtepi32_ps(if is_wide {
            sums
        } else {
            _mm256_madd_epi16(sums, _mm256_set1_epi16(1))
        })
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
