//! Lends Python's arrays to the kernels.

use lorabay_kernels::View;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pub type Array<'a, 'py> = &'a Bound<'py, PyAny>;

/// Keeps the arrays behind its views alive. It must outlive those views.
#[derive(Default)]
pub struct Buffers(Vec<PyUntypedBuffer>);

impl Buffers {
    /// Views an array as a matrix. A vector becomes one row.
    pub fn view<T>(&mut self, array: Array) -> PyResult<View<T>> {
        let buffer = PyUntypedBuffer::get(array)?;
        let data = buffer.buf_ptr().cast::<T>();
        let usable = buffer.item_size() == size_of::<T>() && data.is_aligned();
        if !usable || !buffer.is_c_contiguous() || buffer.readonly() {
            let name = std::any::type_name::<T>();
            return Err(PyValueError::new_err(format!(
                "expected a contiguous, writable array of {name}"
            )));
        }
        let (rows, columns) = match *buffer.shape() {
            [columns] => (1, columns),
            [rows, columns] => (rows, columns),
            _ => return Err(PyValueError::new_err("expected a vector or a matrix")),
        };
        self.0.push(buffer);
        // SAFETY: the buffer pins the memory. The shard runs one program at a time, and the pool
        // changes no adapter that a running step uses.
        Ok(unsafe { View::new(data, rows, columns) })
    }

    pub fn optional<T>(&mut self, array: Option<Array>) -> PyResult<Option<View<T>>> {
        array.map(|array| self.view(array)).transpose()
    }
}
