//! The instruction sets, of which one is chosen at run time.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod portable;

use crate::Element;

/// The `f32` values in one vector, whatever the width of the registers.
pub const LANES: usize = 16;

/// What a matrix product needs of an instruction set.
///
/// # Safety
/// The processor must have the instruction set, and each pointer must be valid for one vector
/// (`splat`: for one lane). No alignment is needed.
pub trait Simd {
    /// The rows and the vectors per row of the largest tile of sums that stays in registers.
    const TILE: (usize, usize);
    /// The side of the largest square tile of dot products that stays in registers.
    const DOT_TILE: usize;

    type Sums: Copy;
    /// One vector of weights or activations: [`Element::PER_LANE`] of them in each lane.
    type Factors: Copy;

    unsafe fn load(from: *const f32) -> Self::Sums;
    unsafe fn store(sums: Self::Sums, to: *mut f32);
    unsafe fn total(sums: Self::Sums) -> f32;
    unsafe fn factors<T: Element>(from: *const T) -> Self::Factors;
    /// One lane's factors, repeated in all lanes.
    unsafe fn splat<T: Element>(from: *const T) -> Self::Factors;
    /// Adds to each lane the products of its factors.
    unsafe fn dot<T: Element>(sums: Self::Sums, a: Self::Factors, b: Self::Factors) -> Self::Sums;
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Isa {
    pub name: &'static str,
    pub(crate) kind: Kind,
}

impl Isa {
    /// The fastest comes first.
    pub fn available() -> Vec<Isa> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            ("avx512", Kind::Avx512, avx512::detected()),
            #[cfg(target_arch = "x86_64")]
            ("avx2", Kind::Avx2, avx2::detected()),
            ("portable", Kind::Portable, true),
        ];
        all.into_iter().filter(|isa| isa.2).map(|(name, kind, _)| Isa { name, kind }).collect()
    }
}

/// Compiles `$body` once for each instruction set and runs the copy for `$isa`. Plain loops in it
/// vectorise, as far as they are inlined. `$simd` names the set's [`Simd`] type.
macro_rules! vectorized {
    ($isa:expr, $body:expr) => {
        $crate::simd::vectorized!($isa, _Simd, $body)
    };
    ($isa:expr, $simd:ident, $body:expr) => {
        match $isa.kind {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::Avx512 => {
                type $simd = $crate::simd::avx512::Avx512;
                $crate::simd::avx512::run(
                    $isa,
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::Avx2 => {
                type $simd = $crate::simd::avx2::Avx2;
                $crate::simd::avx2::run(
                    $isa,
                    #[inline(always)]
                    || $body,
                )
            }
            $crate::simd::Kind::Portable => {
                type $simd = $crate::simd::portable::Portable;
                $body
            }
        }
    };
}
pub(crate) use vectorized;

/// Asks for a cache line that is needed soon. Any address will do.
#[inline(always)]
pub fn prefetch(_address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
}
