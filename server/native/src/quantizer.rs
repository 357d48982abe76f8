//! Quantises Python's weights, without the GIL.

use crate::buffers::{Array, Buffers};
use lorabay_kernels::{Bf16, F16, Isa, quantizer};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Quantises a matrix to codes of 4 or 8 bits, with a scale for each group of inputs.
#[pyfunction]
pub fn quantize(
    py: Python,
    weights: Array,
    dtype: &str,
    bits: usize,
    threads: usize,
    codes: Array,
    scales: Array,
) -> PyResult<()> {
    let mut buffers = Buffers::default();
    let codes = buffers.view(codes)?;
    let scales = buffers.view(scales)?;
    let isa = Isa::available()[0];
    with_dtype!(
        dtype,
        buffers,
        weights,
        // SAFETY: the caller hands over `codes` and `scales`.
        py.detach(|| unsafe { quantizer::quantize(isa, threads, weights, bits, codes, scales) })
    )
}
