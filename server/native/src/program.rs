//! Records ops from Python, and replays them without the GIL.

use crate::arguments::{self, Activation, DeltaHeads, Experts, Heads, Norm, Span};
use crate::buffers::{Array, Buffers};
use crate::cpu::Cpu;
use crate::weights::{self, Panels};
use lorabay_kernels::ops::{self, Op};
use lorabay_kernels::{Adapters, Batch, Bf16, View};
use pyo3::prelude::*;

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

/// The residual, and what is added to it first.
type Sum<'py> = (Bound<'py, PyAny>, Option<Bound<'py, PyAny>>);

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
        weight: Panels,
        by_position: bool,
        aliases: Option<Array>,
        scale: f32,
        site: usize,
        out: Array,
    ) -> PyResult<()> {
        record!(
            self,
            Embed {
                weight: weight.weight(&mut self.buffers)?,
                by_position,
                aliases: self.buffers.optional(aliases)?,
                scale,
                site,
                out: self.buffers.view(out)?
            }
        )
    }

    fn narrow(&mut self, x: Sum, out: Array) -> PyResult<()> {
        record!(self, Narrow { x: self.sum(x)?, out: self.buffers.view(out)? })
    }

    fn scale(&mut self, x: Array, factor: f32) -> PyResult<()> {
        self.ops.push(Box::new(ops::Scale { x: self.buffers.view(x)?, factor }));
        Ok(())
    }

    fn cap(&mut self, x: Array, limit: f32) -> PyResult<()> {
        self.ops.push(Box::new(ops::Cap { x: self.buffers.view(x)?, limit }));
        Ok(())
    }

    fn select(&mut self, x: Array, columns: Array, out: Array) -> PyResult<()> {
        let (x, columns) = (self.buffers.view(x)?, self.buffers.view(columns)?);
        self.ops.push(Box::new(ops::Select { x, columns, out: self.buffers.view(out)? }));
        Ok(())
    }

    fn norm_groups(
        &mut self,
        x: Array,
        columns: (usize, usize),
        norm: Norm,
        weight: Array,
        bias: Option<Array>,
    ) -> PyResult<()> {
        self.ops.push(Box::new(ops::NormGroups {
            is_centred: norm.is_centred()?,
            x: self.buffers.view(x)?,
            columns: columns.0..columns.1,
            weight: self.buffers.view(weight)?,
            bias: self.buffers.optional(bias)?,
            epsilon: norm.epsilon,
            site: norm.site,
        }));
        Ok(())
    }

    fn norm(
        &mut self,
        x: Sum,
        norm: Norm,
        weight: Array,
        bias: Option<Array>,
        out: Array,
    ) -> PyResult<()> {
        let (is_centred, Norm { epsilon, site, .. }) = (norm.is_centred()?, norm);
        let (x, weight, bias) =
            (self.sum(x)?, self.buffers.view(weight)?, self.buffers.optional(bias)?);
        record!(
            self,
            Norm { is_centred, x, weight, bias, epsilon, site, out: self.buffers.view(out)? }
        )
    }

    /// `activate` has the function and the output of an activation that follows.
    fn linear(
        &mut self,
        x: Array,
        weight: Vec<Panels>,
        bias: Option<Array>,
        parts: Vec<(usize, usize, usize)>,
        activate: Option<(Activation, Bound<PyAny>)>,
        out: Array,
    ) -> PyResult<()> {
        let buffers = &mut self.buffers;
        let (parts, out) = (arguments::parts(&parts, buffers.optional(bias)?), buffers.view(out)?);
        record!(
            self,
            Linear {
                x: buffers.view(x)?,
                pieces: weights::pieces(&weight, buffers)?,
                parts,
                out,
                activate: activate.map(|(f, to)| activation(out, &f, &to, buffers)).transpose()?
            }
        )
    }

    fn activate(&mut self, x: Array, activation: Activation, out: Array) -> PyResult<()> {
        let function = activation.function()?;
        record!(self, Activate { x: self.buffers.view(x)?, function, out: self.buffers.view(out)? })
    }

    /// `x` may be float32 in any program.
    fn gate(&mut self, x: Array, gates: Array, activation: Activation) -> PyResult<()> {
        let (gates, function) = (self.buffers.view(gates)?, activation.function()?);
        self.ops.push(match self.buffers.view::<f32>(x) {
            Ok(x) => Box::new(ops::Gate { x, gates, function }),
            Err(_) => Box::new(ops::Gate::<Bf16> { x: self.buffers.view(x)?, gates, function }),
        });
        Ok(())
    }

    /// `tables` are the sinks and the rotary table, and `cache` the blocks and their group.
    fn attention(
        &mut self,
        qkv: Array,
        heads: Heads,
        tables: [Option<Bound<PyAny>>; 2],
        cache: (Bound<PyAny>, usize),
        out: Array,
    ) -> PyResult<()> {
        let Heads { num_kv_heads, head_dim, scale, window, cap, is_causal } = heads;
        let [sinks, rotary] = tables.map(|table| self.buffers.optional(table.as_ref()));
        record!(
            self,
            Attention {
                qkv: self.buffers.view(qkv)?,
                kv_heads: num_kv_heads,
                head_size: head_dim,
                scale,
                window: window.unwrap_or(usize::MAX),
                is_causal,
                cap,
                sinks: sinks?,
                rotary: rotary?,
                cache: self.buffers.view(&cache.0)?,
                cache_group: cache.1,
                out: self.buffers.view(out)?
            }
        )
    }

    /// `arrays` are the op's views, in the order of its fields.
    fn gated_delta_rule(
        &mut self,
        heads: DeltaHeads,
        cache_group: usize,
        arrays: [Bound<PyAny>; 7],
    ) -> PyResult<()> {
        let [qkv, ba, convolution, decay_rates, dt_bias, cache, out] =
            arrays.map(|array| self.buffers.view(&array));
        self.ops.push(Box::new(ops::GatedDeltaRule {
            qkv: qkv?,
            ba: ba?,
            key_heads: heads.num_k_heads,
            key_size: heads.head_k_dim,
            convolution: convolution?,
            decay_rates: decay_rates?,
            dt_bias: dt_bias?,
            cache: cache?,
            cache_group,
            out: out?,
        }));
        Ok(())
    }

    /// `weights` and `vectors` are those of the two projections, the latter before the scales.
    /// `copies` have `top_k` rows for each token, and hold what each layer gets and gives.
    fn experts(
        &mut self,
        inputs: [Bound<PyAny>; 2],
        experts: Experts,
        weights: [Vec<Panels>; 2],
        vectors: [Option<Bound<PyAny>>; 3],
        copies: [Bound<PyAny>; 4],
        out: Array,
    ) -> PyResult<()> {
        let (Experts { top_k, renormalize, activation, site }, buffers) =
            (experts, &mut self.buffers);
        let [gate_up_bias, down_bias, scales] = vectors.map(|each| buffers.optional(each.as_ref()));
        let [hidden, gate_up, activated, down] = &copies;
        let (gate_up, down) = (buffers.view::<f32>(gate_up)?, buffers.view::<f32>(down)?);
        let (width, half) = (gate_up.columns, gate_up.columns / 2);
        let mut parts = arguments::parts(&[(site, 0, width)], gate_up_bias?);
        parts.extend(arguments::parts(&[(site + 1, 0, half), (site + 2, half, width)], None));
        record!(
            self,
            Experts {
                x: buffers.view(&inputs[0])?,
                router_logits: buffers.view(&inputs[1])?,
                top_k,
                renormalize,
                scales: scales?,
                gate_up: ops::Linear {
                    x: buffers.view(hidden)?,
                    pieces: weights::pieces(&weights[0], buffers)?,
                    parts,
                    out: gate_up,
                    activate: Some(self::activation(gate_up, &activation, activated, buffers)?)
                },
                down: ops::Linear {
                    x: buffers.view(activated)?,
                    pieces: weights::pieces(&weights[1], buffers)?,
                    parts: arguments::parts(&[(site + 3, 0, down.columns)], down_bias?),
                    out: down,
                    activate: None
                },
                out: buffers.view(out)?
            }
        )
    }

    fn place(&self, cpu: &Cpu) {
        cpu.lock().place(&self.ops);
    }

    fn run(&self, py: Python, cpu: &Cpu, spans: Vec<Span>) {
        let batch = Batch::new(spans.into_iter().map(Into::into));
        py.detach(|| cpu.lock().run(&self.ops, self.adapters, &batch));
    }
}

impl Program {
    fn sum(&mut self, (residual, hidden_states): Sum) -> PyResult<ops::Sum> {
        let hidden_states = self.buffers.optional(hidden_states.as_ref())?;
        Ok(ops::Sum { residual: self.buffers.view(&residual)?, hidden_states })
    }
}

fn activation<T>(
    x: View<f32>,
    activation: &Activation,
    out: Array,
    buffers: &mut Buffers,
) -> PyResult<ops::Activate<T>> {
    Ok(ops::Activate { x, function: activation.function()?, out: buffers.view(out)? })
}
