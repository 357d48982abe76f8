//! The instruction sets, of which the fastest is chosen at run time.
//!
//! `LORABAY_KERNELS` names another:
//!
//! - `avx512bf16` is AVX-512 with VNNI and the bfloat16 dot product.
//! - `avx512vnni` and `avxvnni` differ from the next two only in their integer matmuls.
//! - `avx512` and `avx2` widen bfloat16 to `f32` before they multiply.
//! - `neondot` and `neon` are NEON with and without `dotprod`. They have run only this crate's
//!   tests, under qemu-user: never a whole model, and never on an Arm processor.
//! - `portable` is plain Rust. It stages pairs of bfloat16 as `avx512bf16` does.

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

use crate::Element;

/// The `f32` values in one vector, whatever the width of the registers.
pub const LANES: usize = 16;

/// What the floating-point matmuls need from an instruction set.
///
/// # Safety
/// The processor must have the instruction set, and each pointer must be valid for one vector
/// (`splat`: for one lane). No alignment is needed.
pub trait Simd {
    /// The vectors of sums that stay in registers while a tile is computed.
    const TILE_SUMS: usize;
    /// The most rows in a tile. Taller tiles widen each weight for more products.
    const TILE_ROWS: usize;
    /// The side of the largest square tile of dot products that stays in registers.
    const DOT_TILE: usize;
    /// Whether it multiplies pairs of bfloat16 as they are. Other sets widen them first.
    const HAS_PAIRS: bool = false;

    type Vector: Copy;

    /// Runs `body`, and compiles what is inlined into it for this instruction set.
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R;

    unsafe fn load(from: *const f32) -> Self::Vector;
    unsafe fn splat(from: *const f32) -> Self::Vector;
    unsafe fn store(vector: Self::Vector, to: *mut f32);
    unsafe fn total(vector: Self::Vector) -> f32;
    /// Converts the first or the second bfloat16 of each lane to `f32`.
    unsafe fn widen(pairs: Self::Vector, second: bool) -> Self::Vector;
    /// Adds to each lane the product of its [`factors`](Self::factors).
    unsafe fn dot<T: Element>(sums: Self::Vector, a: Self::Vector, b: Self::Vector)
    -> Self::Vector;

    /// Returns how many times [`dot`](Self::dot) must pass over a lane of `T`.
    #[inline(always)]
    fn passes<T: Element>() -> usize {
        if Self::HAS_PAIRS { 1 } else { T::PER_LANE }
    }

    /// Loads the operands that one pass multiplies from a vector of `T`.
    #[inline(always)]
    unsafe fn factors<T: Element>(from: *const T, pass: usize) -> Self::Vector {
        // SAFETY: the trait's contract.
        unsafe {
            let lanes = Self::load(from.cast());
            if Self::passes::<T>() == 1 { lanes } else { Self::widen(lanes, pass == 1) }
        }
    }

    #[inline(always)]
    unsafe fn zero() -> Self::Vector {
        // SAFETY: the trait's contract.
        unsafe { Self::splat(&0.0) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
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
    /// Whether one instruction sums the products of four bytes: VNNI, or Arm's `dotprod`.
    pub(crate) has_dot: bool,
}

impl Isa {
    /// Lists this processor's instruction sets, fastest first.
    pub fn available() -> Vec<Isa> {
        #[cfg(target_arch = "x86_64")]
        let own = [
            ("avx512bf16", Kind::Avx512Bf16, true, avx512::detected_with_bf16()),
            ("avx512vnni", Kind::Avx512, true, avx512::detected_with_vnni()),
            ("avx512", Kind::Avx512, false, avx512::detected()),
            ("avxvnni", Kind::Avx2, true, avx2::detected_with_vnni()),
            ("avx2", Kind::Avx2, false, avx2::detected()),
        ];
        #[cfg(target_arch = "aarch64")]
        let own = [
            ("neondot", Kind::Neon, true, neon::detected_with_dot()),
            ("neon", Kind::Neon, false, true),
        ];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let own = [];
        let all = own.into_iter().chain([("portable", Kind::Portable, false, true)]);
        all.filter(|isa| isa.3)
            .map(|(name, kind, has_dot, _)| Isa { name, kind, has_dot })
            .collect()
    }
}

/// Evaluates `$body` with `$simd` naming the [`Simd`] type of `$isa`.
macro_rules! with_simd {
    ($isa:expr, $simd:ident, $body:expr) => {
        $crate::simd::with_simd!($isa, $simd, $body,
            #[cfg(target_arch = "x86_64")] Avx512Bf16 => $crate::simd::avx512::Avx512<true>,
            #[cfg(target_arch = "x86_64")] Avx512 => $crate::simd::avx512::Avx512<false>,
            #[cfg(target_arch = "x86_64")] Avx2 => $crate::simd::avx2::Avx2,
            #[cfg(target_arch = "aarch64")] Neon => $crate::simd::neon::Neon,
            Portable => $crate::simd::portable::Portable
        )
    };
    ($isa:expr, $simd:ident, $body:expr, $($(#[$only:meta])? $kind:ident => $type:ty),+) => {
        match $isa.kind {
            $($(#[$only])? $crate::simd::Kind::$kind => {
                type $simd = $type;
                $body
            })+
        }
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
