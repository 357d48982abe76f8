//! The instruction sets, of which the fastest is chosen at run time.
//!
//! `LORABAY_KERNELS` names another:
//!
//! - `avx512vnni` and `avxvnni` differ from `avx512` and `avx2` only in the instructions with which
//!   they multiply integers.
//! - `neondot` and `neon` are NEON with and without `dotprod`. They have run only this crate's
//!   tests, under qemu-user: never a whole model, and never on an Arm processor.
//! - `portable` is plain Rust.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
mod integers;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

pub use integers::Integers;
pub(crate) use integers::with_integers;

use crate::element::{Element, ROUND};

/// The `f32` values in one vector, whatever the width of the registers.
pub const LANES: usize = 16;

/// What the dense matmuls and attention need from an instruction set.
///
/// A vector has 16 lanes of 32 bits. A lane holds an `f32`, or in fixed point a pair of `i16`
/// factors or an `i32` sum.
///
/// # Safety
/// The processor must have the instruction set, and each pointer must be valid for one vector
/// (`splat_factors`: for one lane). No alignment is needed.
pub trait Simd {
    /// The most rows of a tile whose sums stay in registers.
    const TILE_ROWS: usize;
    /// The vectors in each row of such a tile: 1 or 2.
    const TILE_PANELS: usize = 1;
    /// The side of the largest square tile of dot products that stays in registers.
    const DOT_TILE: usize;

    type Vector: Copy;

    /// Runs `body`, and compiles what is inlined into it for this instruction set.
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R;

    unsafe fn load(from: *const f32) -> Self::Vector;
    unsafe fn splat(value: f32) -> Self::Vector;
    unsafe fn store(vector: Self::Vector, to: *mut f32);
    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Computes `a · b + c`.
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Returns the larger of each two lanes, or NaN if `b` is NaN.
    unsafe fn max(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Returns the sum of the lanes.
    unsafe fn total(vector: Self::Vector) -> f32;
    /// Returns the largest lane.
    unsafe fn largest(vector: Self::Vector) -> f32;
    /// Moves each lane's low bits into the exponent.
    unsafe fn shift_to_exponent(vector: Self::Vector) -> Self::Vector;

    /// Rounds the lanes to the nearest `i16`, and stores those 32 bytes.
    unsafe fn store_rounded(vector: Self::Vector, to: *mut i16);
    /// Adds to each lane of `i32` sums the products of both of its `i16` factors.
    unsafe fn dot_pairs(sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Converts lanes of `i32` to `f32`.
    unsafe fn convert(sums: Self::Vector) -> Self::Vector;

    /// Loads an operand of [`dot`](Self::dot).
    #[inline(always)]
    unsafe fn load_factors<T: Element>(from: *const T) -> Self::Vector {
        // SAFETY: the trait's contract.
        unsafe { Self::load(from.cast()) }
    }

    /// Loads an operand of [`dot`](Self::dot) that has the same factors in each lane.
    #[inline(always)]
    unsafe fn splat_factors<T: Element>(from: *const T) -> Self::Vector {
        // SAFETY: the trait's contract.
        unsafe { Self::splat(from.cast::<f32>().read_unaligned()) }
    }

    /// Adds to each lane the products of its factors.
    #[inline(always)]
    unsafe fn dot<T: Element>(
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector {
        // SAFETY: the trait's contract.
        unsafe {
            if T::IS_FIXED_POINT { Self::dot_pairs(sums, a, b) } else { Self::mul_add(a, b, sums) }
        }
    }

    /// Returns the sums of [`dot`](Self::dot) as `f32`, without their scale.
    #[inline(always)]
    unsafe fn floats<T: Element>(sums: Self::Vector) -> Self::Vector {
        // SAFETY: the trait's contract.
        if T::IS_FIXED_POINT { unsafe { Self::convert(sums) } } else { sums }
    }

    /// Returns zeros, which have the same bits in every type.
    #[inline(always)]
    unsafe fn zero() -> Self::Vector {
        // SAFETY: the trait's contract.
        unsafe { Self::splat(0.0) }
    }

    /// Computes 2^x to within 2e-7, for x from -126 to 127. It keeps NaN.
    #[inline(always)]
    unsafe fn exp2(x: Self::Vector) -> Self::Vector {
        /// The minimax polynomial on [-0.5, 0.5], without its leading coefficient.
        #[allow(clippy::approx_constant, reason = "the fit differs from ln 2")]
        const COEFFICIENTS: [f32; 5] = [0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];
        /// Adding this rounds to an integer, and leaves its biased exponent in the low bits.
        const BIASED: f32 = ROUND + 127.0;
        // SAFETY: the trait's contract.
        unsafe {
            let shifted = Self::add(x, Self::splat(BIASED));
            let minus_power = Self::mul_add(shifted, Self::splat(-1.0), Self::splat(BIASED));
            let fraction = Self::add(x, minus_power);
            let mut series = Self::splat(0.001_326_472_7);
            for coefficient in COEFFICIENTS {
                series = Self::mul_add(series, fraction, Self::splat(coefficient));
            }
            Self::mul(series, Self::shift_to_exponent(shifted))
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Isa {
    pub name: &'static str,
    pub(crate) kind: Kind,
    /// Whether one instruction sums products of integers: VNNI, or Arm's `dotprod`.
    pub(crate) has_dot: bool,
}

impl Isa {
    /// Lists this processor's instruction sets, fastest first.
    pub fn available() -> Vec<Isa> {
        #[cfg(target_arch = "x86_64")]
        let native = [
            ("avx512vnni", Kind::Avx512, true, avx512::detected_with_vnni()),
            ("avx512", Kind::Avx512, false, avx512::detected()),
            ("avxvnni", Kind::Avx2, true, avx2::detected_with_vnni()),
            ("avx2", Kind::Avx2, false, avx2::detected()),
        ];
        #[cfg(target_arch = "aarch64")]
        let native = [
            ("neondot", Kind::Neon, true, neon::detected_with_dot()),
            ("neon", Kind::Neon, false, true),
        ];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let native = [];
        let all = native.into_iter().chain([("portable", Kind::Portable, false, true)]);
        all.filter(|isa| isa.3)
            .map(|(name, kind, has_dot, _)| Isa { name, kind, has_dot })
            .collect()
    }
}

/// Evaluates `$body` with `$simd` naming the [`Simd`] type of `$isa`. With `dot:` in front, that
/// type uses VNNI if the processor has it, at the price of more copies of `$body`.
macro_rules! with_simd {
    (dot: $isa:expr, $simd:ident, $body:expr) => {
        $crate::simd::with_simd!(@match $isa, $simd, $body,
            #[cfg(target_arch = "x86_64")] (Avx512, true) => $crate::simd::avx512::Avx512<true>,
            #[cfg(target_arch = "x86_64")] (Avx512, false) => $crate::simd::avx512::Avx512<false>,
            #[cfg(target_arch = "x86_64")] (Avx2, true) => $crate::simd::avx2::Avx2<true>,
            #[cfg(target_arch = "x86_64")] (Avx2, false) => $crate::simd::avx2::Avx2<false>,
            #[cfg(target_arch = "aarch64")] (Neon, _) => $crate::simd::neon::Neon,
            (Portable, _) => $crate::simd::portable::Portable
        )
    };
    (@match $isa:expr, $simd:ident, $body:expr, $($(#[$only:meta])? ($kind:ident, $dot:pat) => $type:ty),+) => {
        match ($isa.kind, $isa.has_dot) {
            $($(#[$only])? ($crate::simd::Kind::$kind, $dot) => {
                type $simd = $type;
                $body
            })+
        }
    };
    ($isa:expr, $simd:ident, $body:expr) => {
        $crate::simd::with_simd!(@match $isa, $simd, $body,
            #[cfg(target_arch = "x86_64")] (Avx512, _) => $crate::simd::avx512::Avx512<false>,
            #[cfg(target_arch = "x86_64")] (Avx2, _) => $crate::simd::avx2::Avx2<false>,
            #[cfg(target_arch = "aarch64")] (Neon, _) => $crate::simd::neon::Neon,
            (Portable, _) => $crate::simd::portable::Portable
        )
    };
}

/// Compiles `$body` once for each instruction set and runs the copy for `$isa`. Plain loops in it
/// vectorise, as far as they are inlined.
macro_rules! vectorized {
    ($isa:expr, $body:expr) => {
        $crate::simd::with_simd!(
            $isa,
            S,
            <S as $crate::simd::Simd>::run(
                $isa,
                #[inline(always)]
                || $body
            )
        )
    };
}
pub(crate) use {vectorized, with_simd};

/// Asks for a cache line that is needed next, in the L1 cache. Any address will do.
#[inline(always)]
pub fn prefetch_near(_address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}

/// Asks for a cache line that is needed soon. Any address will do.
#[inline(always)]
pub fn prefetch(_address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
    // SAFETY: likewise on Arm.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, readonly));
    }
}
