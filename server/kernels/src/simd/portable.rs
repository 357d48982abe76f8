//! Plain arrays, for any other processor.
#![allow(unsafe_op_in_unsafe_fn, reason = "the methods only use pointers, under `Simd`'s contract")]

use super::{Integers, Isa, LANES, Simd};
use crate::Element;
use std::array::from_fn;

pub struct Portable;

impl Simd for Portable {
    // These are AVX-512's tiles, so that the tests cover those shapes on every processor.
    const TILE_ROWS: usize = 8;
    const TILE_PANELS: usize = 2;
    const DOT_TILE: usize = 4;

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
    unsafe fn splat(value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn store(vector: Self::Vector, to: *mut f32) {
        to.cast::<Self::Vector>().write_unaligned(vector)
    }

    #[inline(always)]
    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    #[inline(always)]
    unsafe fn max(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    unsafe fn total(vector: Self::Vector) -> f32 {
        vector.iter().sum()
    }

    #[inline(always)]
    unsafe fn largest(vector: Self::Vector) -> f32 {
        vector.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    unsafe fn shift_to_exponent(vector: Self::Vector) -> Self::Vector {
        vector.map(|lane| f32::from_bits(lane.to_bits() << 23))
    }

    #[inline(always)]
    unsafe fn store_rounded(vector: Self::Vector, to: *mut i16) {
        to.cast::<[i16; LANES]>().write_unaligned(vector.map(i16::narrow))
    }

    #[inline(always)]
    unsafe fn dot_pairs(sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| {
            let a = a[lane].to_bits() as i32;
            let b = b[lane].to_bits() as i32;
            let products =
                (i32::from(a as i16) * i32::from(b as i16)).wrapping_add((a >> 16) * (b >> 16));
            f32::from_bits(sums[lane].to_bits().wrapping_add_signed(products))
        })
    }

    #[inline(always)]
    unsafe fn convert(sums: Self::Vector) -> Self::Vector {
        sums.map(|lane| lane.to_bits() as i32 as f32)
    }
}

impl Integers for Portable {
    const LANES: usize = 1;

    type Bytes = [u8; 4];
    type Sums = i32;
    type Floats = f32;

    #[inline(never)]
    fn run<R>(_: Isa, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const u8) -> [u8; 4] {
        from.cast::<[u8; 4]>().read()
    }

    #[inline(always)]
    unsafe fn nibbles(bytes: [u8; 4]) -> [[u8; 4]; 2] {
        [bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)]
    }

    #[inline(always)]
    unsafe fn look_up(table: &[u8; 16], nibbles: [u8; 4]) -> [u8; 4] {
        nibbles.map(|nibble| table[usize::from(nibble & 15)])
    }

    #[inline(always)]
    unsafe fn add_bits(bytes: [u8; 4], bits: [u8; 4], shift: i32, mask: u8) -> [u8; 4] {
        from_fn(|byte| bytes[byte] | bits[byte].rotate_left(shift.cast_unsigned()) & mask)
    }

    #[inline(always)]
    unsafe fn splat_quad(x: &[i8; 4]) -> [u8; 4] {
        x.map(i8::cast_unsigned)
    }

    #[inline(always)]
    unsafe fn zero_sums() -> i32 {
        0
    }

    #[inline(always)]
    unsafe fn dot_bytes<const WIDE: bool>(sums: i32, weights: [u8; 4], x: [u8; 4]) -> i32 {
        let product = |input: usize| i32::from(weights[input]) * i32::from(x[input].cast_signed());
        sums + (0..4).map(product).sum::<i32>()
    }

    #[inline(always)]
    unsafe fn finish<const WIDE: bool>(sums: i32, _: &[[i8; 4]]) -> f32 {
        sums as f32
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Floats {
        from.read_unaligned()
    }

    #[inline(always)]
    unsafe fn store(floats: Self::Floats, to: *mut f32) {
        to.write_unaligned(floats)
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Floats {
        value
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        a * b
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        a * b + c
    }
}
