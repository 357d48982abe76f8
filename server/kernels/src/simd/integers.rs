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

    type Bytes: Copy;
    /// Sums of products, in whatever form is quickest.
    type Sums: Copy;
    type Floats: Copy;

    /// Runs `body`, and compiles what is inlined into it for this instruction set.
    fn run<R>(isa: Isa, body: impl FnOnce() -> R) -> R;

    unsafe fn load_bytes(from: *const u8) -> Self::Bytes;
    /// Splits each byte into its low half and its high half.
    unsafe fn nibbles(bytes: Self::Bytes) -> [Self::Bytes; 2];
    unsafe fn look_up(table: &[u8; 16], nibbles: Self::Bytes) -> Self::Bytes;
    /// Shifts each byte of `bits` left, or right if `shift` is negative, and sets in `bytes` the
    /// resulting bits that `mask` selects. It may select none that was shifted in.
    unsafe fn add_bits(bytes: Self::Bytes, bits: Self::Bytes, shift: i32, mask: u8) -> Self::Bytes;
    /// Puts four signed activations into each lane.
    unsafe fn splat_quad(x: &[i8; 4]) -> Self::Bytes;

    unsafe fn zero_sums() -> Self::Sums;
    /// Adds to each lane its four unsigned weights times the signed `x`.
    ///
    /// A *chain* is the products of the first two inputs, or of the last two. With `WIDE` it
    /// spans one call. Otherwise it spans all calls for a block, and no weight may pass 127. Each
    /// chain must add up within 16 bits.
    unsafe fn dot_bytes<const WIDE: bool>(
        sums: Self::Sums,
        weights: Self::Bytes,
        x: Self::Bytes,
    ) -> Self::Sums;
    /// Returns each lane's exact sum, once all quads of `x` have been added.
    unsafe fn finish<const WIDE: bool>(sums: Self::Sums, x: &[[i8; 4]]) -> Self::Floats;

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
