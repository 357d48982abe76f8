//! Hashes Python's arrays, without the GIL.

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Returns the BLAKE3 hash of an array of bytes, which nothing may write meanwhile.
#[pyfunction]
pub fn blake3_digest(py: Python, bytes: PyBuffer<u8>) -> PyResult<[u8; 32]> {
    if !bytes.is_c_contiguous() {
        return Err(PyValueError::new_err("expected a contiguous array"));
    }
    // SAFETY: the buffer pins the memory, and the caller leaves it unchanged.
    let content = unsafe { std::slice::from_raw_parts(bytes.buf_ptr().cast(), bytes.len_bytes()) };
    Ok(py.detach(|| blake3::hash(content).into()))
}
