//! The plain fields of the objects that `lorabay.ops` passes to an op. Their tensors are passed
//! separately, as arrays.

use lorabay_kernels::View;
use lorabay_kernels::ops::{ActivationFn, OutputSlice, Recurrence};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[derive(FromPyObject)]
pub struct TokenChunk {
    tokens: Vec<usize>,
    start: usize,
    slot: Option<usize>,
    blocks: Vec<Vec<usize>>,
    rotary_shift: usize,
    bidirectional: Vec<(usize, usize)>,
}

impl From<TokenChunk> for lorabay_kernels::TokenChunk {
    fn from(
        TokenChunk { tokens, start, slot, blocks, rotary_shift, bidirectional }: TokenChunk,
    ) -> Self {
        let bidirectional = bidirectional.into_iter().map(|(start, end)| start..end).collect();
        Self { token_ids: tokens, start, slot, block_tables: blocks, rotary_shift, bidirectional }
    }
}

#[derive(FromPyObject)]
pub struct Norm {
    kind: String,
    pub epsilon: f32,
    pub module_index: usize,
}

impl Norm {
    pub fn is_layer_norm(&self) -> PyResult<bool> {
        match self.kind.as_str() {
            "layer" => Ok(true),
            "rms" => Ok(false),
            kind => Err(PyValueError::new_err(format!("unknown norm {kind}"))),
        }
    }
}

#[derive(FromPyObject)]
pub struct AttentionConfig {
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    #[pyo3(attribute("window"))]
    pub sliding_window: Option<usize>,
    pub cap: Option<f32>,
    pub is_causal: bool,
    pub alibi_slopes: Option<Vec<f32>>,
}

#[derive(FromPyObject)]
pub struct LinearAttentionConfig {
    recurrence: String,
    pub num_k_heads: usize,
    pub head_k_dim: usize,
}

impl LinearAttentionConfig {
    pub fn recurrence(&self) -> PyResult<Recurrence> {
        match self.recurrence.as_str() {
            "gated_delta" => Ok(Recurrence::GatedDelta),
            "mamba2" => Ok(Recurrence::Mamba2),
            name => Err(PyValueError::new_err(format!("unknown recurrence {name}"))),
        }
    }
}

#[derive(FromPyObject)]
pub struct FusedExperts {
    pub top_k: usize,
    pub renormalize: bool,
    pub activation: Activation,
    pub module_index: usize,
}

#[derive(FromPyObject)]
pub enum Activation {
    Named(String),
    SwigluOai { alpha: f32, limit: f32 },
}

impl Activation {
    pub fn function(&self) -> PyResult<ActivationFn> {
        match *self {
            Self::SwigluOai { alpha, limit } => Ok(ActivationFn::SwigluOai { alpha, limit }),
            Self::Named(ref name) => match name.as_str() {
                "silu" => Ok(ActivationFn::Silu),
                "gelu" => Ok(ActivationFn::Gelu),
                "gelu_tanh" => Ok(ActivationFn::GeluTanh),
                "sigmoid" => Ok(ActivationFn::Sigmoid),
                _ => Err(PyValueError::new_err(format!("unknown activation {name}"))),
            },
        }
    }
}

/// Builds the slices from each fused projection's module index, first column and end column.
pub fn output_slices(
    slices: &[(usize, usize, usize)],
    bias: Option<View<f32>>,
) -> Vec<OutputSlice> {
    slices
        .iter()
        .map(|&(module_index, start, end)| OutputSlice { module_index, columns: start..end, bias })
        .collect()
}
