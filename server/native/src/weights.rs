//! Reads the weights that `lorabay.ops.cpu` passes to an op.

use crate::buffers::Buffers;
use lorabay_kernels::ops::{Piece, Weight};
use lorabay_kernels::{self as kernels, CodeValues, Element, QuantizedMatrix, ScaleType};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// One piece of a matrix.
#[derive(FromPyObject)]
pub struct Panels<'py> {
    data: Bound<'py, PyAny>,
    outputs: usize,
    /// `None` unless the weights are quantised.
    layout: Option<Layout>,
    order: Option<Bound<'py, PyAny>>,
}

#[derive(FromPyObject)]
struct Layout {
    encoding: Encoding,
    group_size: usize,
    scale_dtype_name: String,
    superblock_groups: usize,
    has_zeros: bool,
    has_mins: bool,
    has_divisors: bool,
}

#[derive(FromPyObject)]
struct Encoding {
    bits: usize,
    table: Option<[f32; 16]>,
    is_float: bool,
    rounded_bits: u32,
    small_blocks: bool,
}

impl Layout {
    fn for_kernels(&self) -> PyResult<kernels::QuantizedLayout> {
        let Encoding { bits, table, is_float, rounded_bits, small_blocks } = self.encoding;
        let values = table.map_or(
            if is_float { CodeValues::E4m3 } else { CodeValues::Integer },
            CodeValues::Table,
        );
        let scale_type = match self.scale_dtype_name.as_str() {
            "float32" => ScaleType::Float32,
            "bfloat16" => ScaleType::Bfloat16,
            "float16" => ScaleType::Float16,
            "int8" => ScaleType::Int8,
            other => return Err(PyValueError::new_err(format!("scales cannot be {other}"))),
        };
        Ok(kernels::QuantizedLayout {
            bits,
            values,
            rounded_bits,
            small_blocks,
            group_size: self.group_size,
            scale_type,
            superblock_groups: self.superblock_groups,
            has_zeros: self.has_zeros,
            has_mins: self.has_mins,
            has_divisors: self.has_divisors,
        })
    }
}

impl Panels<'_> {
    pub fn weight<T: Element>(&self, buffers: &mut Buffers) -> PyResult<Weight<T>> {
        let Some(layout) = &self.layout else {
            return Ok(Weight::Dense(kernels::Panels::with_scales(buffers.view(&self.data)?)));
        };
        let panels = buffers.view(&self.data)?;
        let order = buffers.optional(self.order.as_ref())?;
        let matrix = QuantizedMatrix::new(panels, order, layout.for_kernels()?);
        matrix
            .map(Weight::Quantized)
            .ok_or_else(|| PyValueError::new_err("weights do not fit their layout"))
    }
}

pub fn pieces<T: Element>(pieces: &[Panels], buffers: &mut Buffers) -> PyResult<Vec<Piece<T>>> {
    let mut end = 0;
    let piece = |panels: &Panels| {
        end += panels.outputs;
        Ok(Piece { weight: panels.weight(buffers)?, columns: end - panels.outputs..end })
    };
    pieces.iter().map(piece).collect()
}
