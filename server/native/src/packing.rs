//! Rounds Python's weights to fixed point, without the GIL.

use crate::buffers::{Array, Buffers};
use lorabay_kernels::{Bf16, F16, Isa, packing};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Evaluates `$body` with `$weights` as a view of the dtype that `$dtype` names.
macro_rules! with_dtype {
    ($dtype:expr, $buffers:ident, $weights:ident, $body:expr) => {
        with_dtype!($dtype, $buffers, $weights, $body, "float32" => f32, "bfloat16" => Bf16, "float16" => F16)
    };
    ($dtype:expr, $buffers:ident, $weights:ident, $body:expr, $($name:literal => $type:ty),+) => {
        match $dtype {
            $($name => {
                let $weights = $buffers.view::<$type>($weights)?;
                Ok($body)
            })+
            other => Err(PyValueError::new_err(format!("cannot pack {other}"))),
        }
    };
}

/// Every instruction set packs to the same bits.
fn fastest() -> Isa {
    Isa::available()[0]
}

/// Writes a base matrix, with a scale for each output and block, into zeroed panels.
#[pyfunction]
pub fn pack_base_matrix(py: Python, weights: Array, dtype: &str, out: Array) -> PyResult<()> {
    let mut buffers = Buffers::default();
    let out = buffers.view(out)?;
    with_dtype!(
        dtype,
        buffers,
        weights,
        // SAFETY: the caller hands over `out`.
        py.detach(|| unsafe { packing::pack_base_matrix(fastest(), weights, out) })
    )
}

/// Returns the one scale that suits all of an adapter's matrix. It is not finite if a weight is not.
#[pyfunction]
pub fn adapter_matrix_scale(py: Python, weights: Array, dtype: &str) -> PyResult<f32> {
    let mut buffers = Buffers::default();
    with_dtype!(
        dtype,
        buffers,
        weights,
        py.detach(|| packing::adapter_matrix_scale(fastest(), weights))
    )
}

/// Writes an adapter's matrix in multiples of `scale`, as plain rows or into zeroed panels.
#[pyfunction]
pub fn pack_adapter_matrix(
    py: Python,
    weights: Array,
    dtype: &str,
    scale: f32,
    in_panels: bool,
    out: Array,
) -> PyResult<()> {
    let mut buffers = Buffers::default();
    let out = buffers.view(out)?;
    with_dtype!(
        dtype,
        buffers,
        weights,
        // SAFETY: the caller hands over `out`.
        py.detach(|| unsafe {
            packing::pack_adapter_matrix(fastest(), weights, scale, in_panels, out)
        })
    )
}
