//! Plain arrays, which the compiler turns into NEON on Arm and SSE2 on older x86.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods only use pointers, under `Simd`'s contract")]

use super::{LANES, Simd};
use crate::Element;

pub struct Portable;

impl Simd for Portable {
    const TILE: (usize, usize) = (4, 1);
    const DOT_TILE: usize = 2;

    type Sums = [f32; LANES];
    type Factors = [[f32; LANES]; 2];

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Sums {
        from.cast::<Self::Sums>().read_unaligned()
    }

    #[inline(always)]
    unsafe fn store(sums: Self::Sums, to: *mut f32) {
        to.cast::<Self::Sums>().write_unaligned(sums)
    }

    #[inline(always)]
    unsafe fn total(sums: Self::Sums) -> f32 {
        sums.iter().sum()
    }

    #[inline(always)]
    unsafe fn factors<T: Element>(from: *const T) -> Self::Factors {
        let lanes = Self::load(from.cast());
        if T::PER_LANE == 1 {
            return [lanes; 2];
        }
        let first = lanes.map(|lane| f32::from_bits(lane.to_bits() << 16));
        let second = lanes.map(|lane| f32::from_bits(lane.to_bits() & !0xffff));
        [first, second]
    }

    #[inline(always)]
    unsafe fn splat<T: Element>(from: *const T) -> Self::Factors {
        [[from.read().widen(); LANES], [from.add(T::PER_LANE - 1).read().widen(); LANES]]
    }

    #[inline(always)]
    unsafe fn dot<T: Element>(
        mut sums: Self::Sums,
        a: Self::Factors,
        b: Self::Factors,
    ) -> Self::Sums {
        for (a, b) in a.iter().zip(&b).take(T::PER_LANE) {
            for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
                // Without an FMA instruction, `mul_add` is a slow library call.
                *sum =
                    if cfg!(target_arch = "aarch64") { a.mul_add(*b, *sum) } else { a * b + *sum };
            }
        }
        sums
    }
}
