//! NEON, which every 64-bit Arm processor has. A vector is four registers.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Integers, Isa, Simd};
use crate::Element;
use std::arch::aarch64::*;
use std::array::from_fn;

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

impl Simd for Neon {
    const TILE_SUMS: usize = 5;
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
    unsafe fn splat(from: *const f32) -> Self::Vector {
        [vdupq_n_f32(from.read_unaligned()); 4]
    }

    #[inline(always)]
    unsafe fn store(vector: Self::Vector, to: *mut f32) {
        to.cast::<Self::Vector>().write_unaligned(vector)
    }

    #[inline(always)]
    unsafe fn total([a, b, c, d]: Self::Vector) -> f32 {
        vaddvq_f32(vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d)))
    }

    #[inline(always)]
    unsafe fn widen(pairs: Self::Vector, second: bool) -> Self::Vector {
        from_fn(|index| {
            let bits = vreinterpretq_u32_f32(pairs[index]);
            let mask = vdupq_n_u32(!0xffff);
            vreinterpretq_f32_u32(if second {
                vandq_u32(bits, mask)
            } else {
                vshlq_n_u32::<16>(bits)
            })
        })
    }

    #[inline(always)]
    unsafe fn dot<T: Element>(
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector {
        from_fn(|index| vfmaq_f32(sums[index], a[index], b[index]))
    }
}

pub struct Quadword<const DOT: bool>;

impl<const DOT: bool> Integers for Quadword<DOT> {
    const LANES: usize = 4;
    const COLUMNS: usize = 2;

    type Bytes = uint8x16_t;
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

    /// Both factors are signed here, so weights that may pass 127 first lose 128.
    #[inline(always)]
    unsafe fn dot_bytes<const CHAIN: usize, const QUADS: usize>(
        weights: &[uint8x16_t; QUADS],
        x: &[[i8; 4]; QUADS],
    ) -> float32x4_t {
        let excess = if CHAIN == 1 { 128 } else { 0 };
        let total: i32 = x.as_flattened().iter().map(|&x| i32::from(x)).sum();
        let mut low = vdupq_n_s32(0);
        let mut high = vdupq_n_s32(0);
        for quad in 0..QUADS {
            let weights = vreinterpretq_s8_u8(veorq_u8(weights[quad], vdupq_n_u8(excess)));
            let x = vdupq_n_s32(x[quad].as_ptr().cast::<i32>().read_unaligned());
            let x = vreinterpretq_s8_s32(x);
            if DOT {
                low = sdot(low, weights, x);
            } else {
                low = vpadalq_s16(low, vmull_s8(vget_low_s8(weights), vget_low_s8(x)));
                high = vpadalq_s16(high, vmull_high_s8(weights, x));
            }
        }
        let sums = if DOT { low } else { vpaddq_s32(low, high) };
        vcvtq_f32_s32(vaddq_s32(sums, vdupq_n_s32(i32::from(excess) * total)))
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
