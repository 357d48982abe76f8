//! Plain arrays, for any other processor.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods only use pointers, under `Simd`'s contract")]

use super::{Isa, LANES, Simd};
use crate::Element;
use std::array::from_fn;

pub struct Portable;

impl Simd for Portable {
    const TILE_SUMS: usize = 2;
    const TILE_ROWS: usize = 2;
    const DOT_TILE: usize = 2;
    /// No faster, but so the tests take this way on every processor.
    const HAS_PAIRS: bool = true;

    type Vector = [f32; LANES];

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
        [from.read_unaligned(); LANES]
    }

    #[inline(always)]
    unsafe fn store(vector: Self::Vector, to: *mut f32) {
        to.cast::<Self::Vector>().write_unaligned(vector)
    }

    #[inline(always)]
    unsafe fn total(vector: Self::Vector) -> f32 {
        vector.iter().sum()
    }

    #[inline(always)]
    unsafe fn widen(pairs: Self::Vector, second: bool) -> Self::Vector {
        let bits = |lane: usize| pairs[lane].to_bits();
        from_fn(|lane| f32::from_bits(if second { bits(lane) & !0xffff } else { bits(lane) << 16 }))
    }

    #[inline(always)]
    unsafe fn dot<T: Element>(
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector {
        if T::PER_LANE == 1 {
            return from_fn(|lane| a[lane] * b[lane] + sums[lane]);
        }
        let sums = Self::dot::<f32>(sums, Self::widen(a, false), Self::widen(b, false));
        Self::dot::<f32>(sums, Self::widen(a, true), Self::widen(b, true))
    }
}
