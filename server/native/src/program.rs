//! Records ops from Python, and replays them without the GIL.

use crate::buffers::{Array, Buffers};
use lorabay_kernels::ops::{self, Function, Op, Part};
use lorabay_kernels::{self as kernels, Adapters, Batch, Bf16, Isa};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The instruction sets of this processor, fastest first.
#[pyfunction]
pub fn instruction_sets() -> Vec<&'static str> {
    Isa::available().iter().map(|isa| isa.name).collect()
}

/// The tokens in a KV block, and the elements that one head takes in it.
#[pyfunction]
pub fn kv_block_shape(head_size: usize, bfloat16: bool) -> (usize, usize) {
    let elements = if bfloat16 {
        ops::Attention::<Bf16>::head_elements
    } else {
        ops::Attention::<f32>::head_elements
    };
    (ops::BLOCK_SIZE, elements(head_size))
}

#[pyclass(frozen)]
pub struct Cpu(Mutex<kernels::Cpu>);

#[pymethods]
impl Cpu {
    /// By default the shards share the cores that the process's affinity and cgroup allow.
    #[new]
    #[pyo3(signature = (instruction_set, threads=None, shards=1))]
    fn new(instruction_set: &str, threads: Option<usize>, shards: usize) -> PyResult<Self> {
        let isa = Isa::available().into_iter().find(|isa| isa.name == instruction_set);
        let isa = isa.ok_or_else(|| {
            PyValueError::new_err(format!("this processor has no {instruction_set}"))
        })?;
        let threads =
            threads.unwrap_or(std::thread::available_parallelism()?.get() / shards).max(1);
        Ok(Self(Mutex::new(kernels::Cpu::new(isa, threads))))
    }

    #[getter]
    fn threads(&self) -> usize {
        self.lock().threads()
    }

    fn stream(&self, memory: Array) -> PyResult<()> {
        let mut buffers = Buffers::default();
        self.lock().stream(buffers.view(memory)?);
        Ok(())
    }

    fn spin(&self, rounds: usize) -> usize {
        self.lock().spin(rounds)
    }
}

impl Cpu {
    fn lock(&self) -> MutexGuard<'_, kernels::Cpu> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(FromPyObject)]
pub struct Span {
    tokens: Vec<usize>,
    start: usize,
    slot: Option<usize>,
    blocks: Vec<usize>,
}

#[derive(FromPyObject)]
pub struct Norm {
    kind: String,
    epsilon: f32,
    site: usize,
}

#[derive(FromPyObject)]
pub struct Heads {
    num_kv_heads: usize,
    head_dim: usize,
    scale: f32,
    window: Option<usize>,
    cap: Option<f32>,
}

#[pyclass]
pub struct Program {
    bfloat16: bool,
    adapters: Adapters,
    ops: Vec<Box<dyn Op>>,
    buffers: Buffers,
}

/// Appends an op, built for the program's element type.
macro_rules! record {
    ($program:ident, $op:ident $fields:tt) => {{
        let op: Box<dyn Op> =
            if $program.bfloat16 { Box::new(ops::$op::<Bf16> $fields) } else { Box::new(ops::$op::<f32> $fields) };
        $program.ops.push(op);
        Ok(())
    }};
}

#[pymethods]
impl Program {
    #[new]
    fn new(bfloat16: bool, arena: Array, table: Array) -> PyResult<Self> {
        let mut buffers = Buffers::default();
        let adapters = Adapters { arena: buffers.view(arena)?, table: buffers.view(table)? };
        Ok(Self { bfloat16, adapters, ops: Vec::new(), buffers })
    }

    fn embed(
        &mut self,
        weight: Array,
        by_position: bool,
        scale: f32,
        site: usize,
        out: Array,
    ) -> PyResult<()> {
        record!(
            self,
            Embed {
                weight: self.buffers.view(weight)?,
                by_position,
                scale,
                site,
                out: self.buffers.view(out)?
            }
        )
    }

    fn add(&mut self, residual: Array, hidden_states: Array) -> PyResult<()> {
        let (residual, hidden_states) =
            (self.buffers.view(residual)?, self.buffers.view(hidden_states)?);
        self.ops.push(Box::new(ops::Add { residual, hidden_states }));
        Ok(())
    }

    fn narrow(&mut self, x: Array, out: Array) -> PyResult<()> {
        record!(self, Narrow { x: self.buffers.view(x)?, out: self.buffers.view(out)? })
    }

    fn scale(&mut self, x: Array, factor: f32) -> PyResult<()> {
        self.ops.push(Box::new(ops::Scale { x: self.buffers.view(x)?, factor }));
        Ok(())
    }

    fn cap(&mut self, x: Array, limit: f32) -> PyResult<()> {
        self.ops.push(Box::new(ops::Cap { x: self.buffers.view(x)?, limit }));
        Ok(())
    }

    fn norm_groups(
        &mut self,
        x: Array,
        columns: (usize, usize),
        weight: Array,
        epsilon: f32,
        site: usize,
    ) -> PyResult<()> {
        let (x, weight, columns) =
            (self.buffers.view(x)?, self.buffers.view(weight)?, columns.0..columns.1);
        self.ops.push(Box::new(ops::NormGroups { x, columns, weight, epsilon, site }));
        Ok(())
    }

    fn norm(
        &mut self,
        x: Array,
        norm: Norm,
        weight: Array,
        bias: Option<Array>,
        out: Array,
    ) -> PyResult<()> {
        let Norm { kind, epsilon, site } = norm;
        let is_centred = match kind.as_str() {
            "layer" => true,
            "rms" => false,
            _ => return Err(PyValueError::new_err(format!("unknown norm {kind}"))),
        };
        let (x, weight, bias) =
            (self.buffers.view(x)?, self.buffers.view(weight)?, self.buffers.optional(bias)?);
        record!(
            self,
            Norm { is_centred, x, weight, bias, epsilon, site, out: self.buffers.view(out)? }
        )
    }

    /// `parts` has the site, the first column and the end column of each fused projection.
    fn linear(
        &mut self,
        x: Array,
        weight: Array,
        bias: Option<Array>,
        parts: Vec<(usize, usize, usize)>,
        out: Array,
    ) -> PyResult<()> {
        if !parts.iter().flat_map(|part| [part.1, part.2]).is_sorted() {
            return Err(PyValueError::new_err("the parts of a linear layer overlap"));
        }
        let parts = parts
            .into_iter()
            .map(|(site, start, end)| Part { site, columns: start..end })
            .collect();
        let (bias, out) = (self.buffers.optional(bias)?, self.buffers.view(out)?);
        record!(
            self,
            Linear {
                x: self.buffers.view(x)?,
                weight: self.buffers.view(weight)?,
                bias,
                parts,
                out
            }
        )
    }

    fn activate(&mut self, x: Array, function: &str, out: Array) -> PyResult<()> {
        let function = match function {
            "silu" => Function::Silu,
            "gelu_tanh" => Function::GeluTanh,
            _ => return Err(PyValueError::new_err(format!("unknown activation {function}"))),
        };
        record!(self, Activate { x: self.buffers.view(x)?, function, out: self.buffers.view(out)? })
    }

    fn attention(
        &mut self,
        qkv: Array,
        heads: Heads,
        rotary: Option<Array>,
        cache: Array,
        out: Array,
    ) -> PyResult<()> {
        let Heads { num_kv_heads, head_dim, scale, window, cap } = heads;
        let (qkv, rotary) = (self.buffers.view(qkv)?, self.buffers.optional(rotary)?);
        record!(
            self,
            Attention {
                qkv,
                kv_heads: num_kv_heads,
                head_size: head_dim,
                scale,
                window: window.unwrap_or(usize::MAX),
                cap,
                rotary,
                cache: self.buffers.view(cache)?,
                out: self.buffers.view(out)?
            }
        )
    }

    fn run(&self, py: Python, cpu: &Cpu, spans: Vec<Span>) {
        let spans = spans.into_iter().map(|Span { tokens, start, slot, blocks }| kernels::Span {
            tokens,
            start,
            slot,
            blocks,
        });
        let batch = Batch::new(spans);
        py.detach(|| cpu.lock().run(&self.ops, self.adapters, &batch));
    }
}
