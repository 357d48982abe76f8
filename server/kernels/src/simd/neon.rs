//! NEON, which every 64-bit Arm processor has. A vector is four registers.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Integers, Isa, Simd};
use crate::Element;
use std::arch::aarch64::*;
use std::array::from_fn;
use std::mem::transmute;

pub fn detected_with_dot() -> bool {
    std::arch::is_aarch64_feature_detected!("dotprod")
}

#[inline(never)]
#[target_feature(enable = "dotprod")]
fn enabled_with_dot<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Runs the `sdot` instruction, whose intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    std::arch::asm!(
        "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
        inout(vreg) sums, in(vreg) a, in(vreg) b,
        options(pure, nomem, nostack),
    );
    sums
}

pub struct Neon;

/// In fixed point, an operand has the first factors of lanes 0 to 7 in one register, and their second
/// factors in the next. Lanes 8 to 15 follow likewise.
type Pairs = [int16x8x2_t; 2];

impl Simd for Neon {
    const TILE_ROWS: usize = 5;
    const DOT_TILE: usize = 2;

    type Vector = [float32x4_t; 4];

    #[inline(never)]
    fn run<R>(_: Isa, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Vector {
        from.cast::<Self::Vector>().read_unaligned()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Vector {
        [vdupq_n_f32(value); 4]
    }

    #[inline(always)]
    unsafe fn store(vector: Self::Vector, to: *mut f32) {
        to.cast::<Self::Vector>().write_unaligned(vector)
    }

    #[inline(always)]
    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|index| vaddq_f32(a[index], b[index]))
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|index| vmulq_f32(a[index], b[index]))
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        from_fn(|index| vfmaq_f32(c[index], a[index], b[index]))
    }

    #[inline(always)]
    unsafe fn max(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|index| vmaxq_f32(a[index], b[index]))
    }

    #[inline(always)]
    unsafe fn total([a, b, c, d]: Self::Vector) -> f32 {
        vaddvq_f32(vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d)))
    }

    #[inline(always)]
    unsafe fn largest([a, b, c, d]: Self::Vector) -> f32 {
        vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d)))
    }

    #[inline(always)]
    unsafe fn shift_to_exponent(vector: Self::Vector) -> Self::Vector {
        vector.map(|lanes| vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(lanes))))
    }

    #[inline(always)]
    unsafe fn store_rounded(vector: Self::Vector, to: *mut i16) {
        for (index, lanes) in vector.into_iter().enumerate() {
            vst1_s16(to.add(4 * index), vqmovn_s32(vcvtnq_s32_f32(lanes)));
        }
    }

    #[inline(always)]
    unsafe fn load_factors<T: Element>(from: *const T) -> Self::Vector {
        if !T::IS_FIXED_POINT {
            return Self::load(from.cast());
        }
        transmute::<Pairs, Self::Vector>([vld2q_s16(from.cast()), vld2q_s16(from.add(16).cast())])
    }

    #[inline(always)]
    unsafe fn splat_factors<T: Element>(from: *const T) -> Self::Vector {
        if !T::IS_FIXED_POINT {
            return Self::splat(from.cast::<f32>().read_unaligned());
        }
        transmute::<Pairs, Self::Vector>([vld2q_dup_s16(from.cast()); 2])
    }

    #[inline(always)]
    unsafe fn dot_pairs(sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let mut sums = transmute::<Self::Vector, [[int32x4_t; 2]; 2]>(sums);
        let a = transmute::<Self::Vector, Pairs>(a);
        let b = transmute::<Self::Vector, Pairs>(b);
        for (half, [low, high]) in sums.iter_mut().enumerate() {
            for (a, b) in [(a[half].0, b[half].0), (a[half].1, b[half].1)] {
                *low = vmlal_s16(*low, vget_low_s16(a), vget_low_s16(b));
                *high = vmlal_high_s16(*high, a, b);
            }
        }
        transmute::<[[int32x4_t; 2]; 2], Self::Vector>(sums)
    }

    #[inline(always)]
    unsafe fn convert(sums: Self::Vector) -> Self::Vector {
        sums.map(|lanes| vcvtq_f32_s32(vreinterpretq_s32_f32(lanes)))
    }
}

/// Returns what weights lose before they are multiplied.
const fn excess(are_wide: bool) -> u8 {
    if are_wide { 128 } else { 0 }
}

pub struct Quadword<const DOT: bool>;

impl<const DOT: bool> Integers for Quadword<DOT> {
    const LANES: usize = 4;

    type Bytes = uint8x16_t;
    /// Without `dotprod`, each half has two sums for each of two lanes.
    type Sums = [int32x4_t; 2];
    type Floats = float32x4_t;

    #[inline(always)]
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
        assert!(isa.has_dot == DOT);
        // SAFETY: such an `Isa` exists only where it was detected.
        if DOT { unsafe { enabled_with_dot(body) } } else { Neon::run(isa, body) }
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const u8) -> uint8x16_t {
        vld1q_u8(from)
    }

    #[inline(always)]
    unsafe fn nibbles(bytes: uint8x16_t) -> [uint8x16_t; 2] {
        [vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes)]
    }

    #[inline(always)]
    unsafe fn look_up(table: &[u8; 16], nibbles: uint8x16_t) -> uint8x16_t {
        vqtbl1q_u8(vld1q_u8(table.as_ptr()), nibbles)
    }

    #[inline(always)]
    unsafe fn add_bits(bytes: uint8x16_t, bits: uint8x16_t, shift: i32, mask: u8) -> uint8x16_t {
        vorrq_u8(bytes, vandq_u8(vshlq_u8(bits, vdupq_n_s8(shift as i8)), vdupq_n_u8(mask)))
    }

    #[inline(always)]
    unsafe fn splat_quad(x: &[i8; 4]) -> uint8x16_t {
        vreinterpretq_u8_u32(vdupq_n_u32(x.as_ptr().cast::<u32>().read_unaligned()))
    }

    #[inline(always)]
    unsafe fn zero_sums() -> Self::Sums {
        [vdupq_n_s32(0); 2]
    }

    /// Both factors are signed here, so weights that may pass 127 first lose 128.
    #[inline(always)]
    unsafe fn dot_bytes<const WIDE: bool>(
        [low, high]: Self::Sums,
        weights: uint8x16_t,
        x: uint8x16_t,
    ) -> Self::Sums {
        let weights = vreinterpretq_s8_u8(veorq_u8(weights, vdupq_n_u8(excess(WIDE))));
        let x = vreinterpretq_s8_u8(x);
        if DOT {
            return [sdot(low, weights, x), high];
        }
        [
            vpadalq_s16(low, vmull_s8(vget_low_s8(weights), vget_low_s8(x))),
            vpadalq_s16(high, vmull_high_s8(weights, x)),
        ]
    }

    #[inline(always)]
    unsafe fn finish<const WIDE: bool>([low, high]: Self::Sums, x: &[[i8; 4]]) -> float32x4_t {
        let total: i32 = x.as_flattened().iter().map(|&x| i32::from(x)).sum();
        let sums = if DOT { low } else { vpaddq_s32(low, high) };
        vcvtq_f32_s32(vaddq_s32(sums, vdupq_n_s32(i32::from(excess(WIDE)) * total)))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Floats {
        vld1q_f32(from)
    }

    #[inline(always)]
    unsafe fn store(floats: Self::Floats, to: *mut f32) {
        vst1q_f32(to, floats)
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Floats {
        vdupq_n_f32(value)
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        vmulq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        vfmaq_f32(c, a, b)
    }
}
