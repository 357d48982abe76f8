//! What the integer matmul needs from an instruction set.

use super::Isa;

/// Registers here have their natural width. A lane has one output: its sum, or its weights for
/// four inputs.
///
/// # Safety
/// The processor must have the instruction set, and each pointer must be valid for one register
/// (`splat`: for one lane). No alignment is needed.
pub trait Integers {
    const LANES: usize;
    /// How many registers of outputs are summed side by side: 1 or 2.
    const COLUMNS: usize;

    type Bytes: Copy;
    type Floats: Copy;

    /// Runs `body`, and compiles what is inlined into it for this instruction set.
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R;

    unsafe fn load_bytes(from: *const u8) -> Self::Bytes;
    /// Splits each byte into its low half and its high half.
    unsafe fn nibbles(bytes: Self::Bytes) -> [Self::Bytes; 2];
    unsafe fn look_up(table: &[u8; 16], nibbles: Self::Bytes) -> Self::Bytes;
    /// Computes for each lane the exact sum of its unsigned weights times the signed `x`.
    ///
    /// A *chain* is the products of the first two inputs, or the last two, of `CHAIN` quads in a
    /// row. Each must add up within 16 bits.
    unsafe fn dot_bytes<const CHAIN: usize, const QUADS: usize>(
        weights: &[Self::Bytes; QUADS],
        x: &[[i8; 4]; QUADS],
    ) -> Self::Floats;

    unsafe fn load(from: *const f32) -> Self::Floats;
    unsafe fn store(floats: Self::Floats, to: *mut f32);
    unsafe fn splat(value: f32) -> Self::Floats;
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Computes `a · b + c`.
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
}

/// Evaluates `$body` with `$simd` naming the [`Integers`] type of `$isa`.
macro_rules! with_integers {
    ($isa:expr, $simd:ident, $body:expr) => {
        $crate::simd::with_simd!(@match $isa, $simd, $body,
            #[cfg(target_arch = "x86_64")] (Avx512, true) => $crate::simd::avx512::Zmm<true>,
            #[cfg(target_arch = "x86_64")] (Avx512, false) => $crate::simd::avx512::Zmm<false>,
            #[cfg(target_arch = "x86_64")] (Avx2, true) => $crate::simd::avx2::Ymm<true>,
            #[cfg(target_arch = "x86_64")] (Avx2, false) => $crate::simd::avx2::Ymm<false>,
            #[cfg(target_arch = "aarch64")] (Neon, true) => $crate::simd::neon::Quadword<true>,
            #[cfg(target_arch = "aarch64")] (Neon, false) => $crate::simd::neon::Quadword<false>,
            (Portable, _) => $crate::simd::portable::Portable
        )
    };
}
pub(crate) use with_integers;
