//! NEON, which every 64-bit Arm processor has. A vector is four registers.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods are intrinsics, under `Simd`'s contract")]

use super::{Isa, Simd};
use crate::Element;
use std::arch::aarch64::*;
use std::array::from_fn;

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
