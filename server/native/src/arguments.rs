//! The plain fields of what `lorabay.ops` passes to an op. Its tensors come apart, as arrays.

use lorabay_kernels::View;
use lorabay_kernels::ops::{Function, Part};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[derive(FromPyObject)]
pub struct Span {
    tokens: Vec<usize>,
    start: usize,
    slot: Option<usize>,
    blocks: Vec<Vec<usize>>,
    rotary_shift: usize,
    bidirectional: Vec<(usize, usize)>,
}

impl From<Span> for lorabay_kernels::Span {
    fn from(Span { tokens, start, slot, blocks, rotary_shift, bidirectional }: Span) -> Self {
        let bidirectional = bidirectional.into_iter().map(|(start, end)| start..end).collect();
        Self { tokens, start, slot, blocks, rotary_shift, bidirectional }
    }
}

#[derive(FromPyObject)]
pub struct Norm {
    kind: String,
    pub epsilon: f32,
    pub site: usize,
}

impl Norm {
    pub fn is_centred(&self) -> PyResult<bool> {
        match self.kind.as_str() {
            "layer" => Ok(true),
            "rms" => Ok(false),
            kind => Err(PyValueError::new_err(format!("unknown norm {kind}"))),
        }
    }
}

#[derive(FromPyObject)]
pub struct Heads {
    pub num_kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    pub window: Option<usize>,
    pub cap: Option<f32>,
    pub is_causal: bool,
}

#[derive(FromPyObject)]
pub struct DeltaHeads {
    pub num_k_heads: usize,
    pub head_k_dim: usize,
}

#[derive(FromPyObject)]
pub struct Experts {
    pub top_k: usize,
    pub renormalize: bool,
    pub activation: Activation,
    pub site: usize,
}

#[derive(FromPyObject)]
pub enum Activation {
    Named(String),
    SwigluOai { alpha: f32, limit: f32 },
}

impl Activation {
    pub fn function(&self) -> PyResult<Function> {
        match *self {
            Self::SwigluOai { alpha, limit } => Ok(Function::SwigluOai { alpha, limit }),
            Self::Named(ref name) => match name.as_str() {
                "silu" => Ok(Function::Silu),
                "gelu" => Ok(Function::Gelu),
                "gelu_tanh" => Ok(Function::GeluTanh),
                "sigmoid" => Ok(Function::Sigmoid),
                _ => Err(PyValueError::new_err(format!("unknown activation {name}"))),
            },
        }
    }
}

/// From the site, the first column and the end column of each fused projection.
pub fn parts(parts: &[(usize, usize, usize)], bias: Option<View<f32>>) -> Vec<Part> {
    parts.iter().map(|&(site, start, end)| Part { site, columns: start..end, bias }).collect()
}
