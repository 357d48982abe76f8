//! Records ops from Python, and replays them without the GIL.

use crate::arguments::{
    self, Activation, AttentionConfig, FusedExperts, LinearAttentionConfig, Norm, TokenChunk,
};
use crate::buffers::{Array, Buffers};
use crate::cpu::Cpu;
use crate::weights::{self, Panels};
use lorabay_kernels::ops::{self, Op};
use lorabay_kernels::{Adapters, Batch, View};
use pyo3::prelude::*;

/// Returns the number of tokens in a KV block, and the elements that one KV head takes in it.
#[pyfunction]
pub fn kv_block_shape(head_dim: usize, is_fixed_point: bool) -> (usize, usize) {
    let elements = if is_fixed_point {
        ops::Attention::<i16>::head_elements
    } else {
        ops::Attention::<f32>::head_elements
    };
    (ops::BLOCK_SIZE, elements(head_dim))
}

/// The residual, and what is added to it first.
type ResidualAdd<'py> = (Bound<'py, PyAny>, Option<Bound<'py, PyAny>>);

/// A list of ops that are bound to Python's arrays. Most methods append one op.
#[pyclass]
pub struct Program {
    is_fixed_point: bool,
    adapters: Adapters,
    ops: Vec<Box<dyn Op>>,
    buffers: Buffers,
}

/// Appends an op, built for the program's element type.
macro_rules! record {
    ($program:ident, $op:ident $fields:tt) => {{
        let op: Box<dyn Op> =
            if $program.is_fixed_point { Box::new(ops::$op::<i16> $fields) } else { Box::new(ops::$op::<f32> $fields) };
        $program.ops.push(op);
        Ok(())
    }};
}

#[pymethods]
impl Program {
    #[new]
    fn new(is_fixed_point: bool, pool_memory: Array, adapter_table: Array) -> PyResult<Self> {
        let mut buffers = Buffers::default();
        let adapters =
            Adapters { memory: buffers.view(pool_memory)?, table: buffers.view(adapter_table)? };
        Ok(Self { is_fixed_point, adapters, ops: Vec::new(), buffers })
    }

    fn embed(
        &mut self,
        weight: Panels,
        by_position: bool,
        aliases: Option<Array>,
        scale: f32,
        module_index: usize,
        out: Array,
    ) -> PyResult<()> {
        record!(
            self,
            Embed {
                weight: weight.weight(&mut self.buffers)?,
                by_position,
                aliases: self.buffers.optional(aliases)?,
                scale,
                module_index,
                out: self.buffers.view(out)?
            }
        )
    }

    fn add(&mut self, x: ResidualAdd, out: Array) -> PyResult<()> {
        let x = self.residual_add(x)?;
        self.ops.push(Box::new(ops::Add { x, out: self.buffers.view(out)? }));
        Ok(())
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
        let x = self.buffers.view(x)?;
        let columns = self.buffers.view(columns)?;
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
            is_layer_norm: norm.is_layer_norm()?,
            x: self.buffers.view(x)?,
            columns: columns.0..columns.1,
            weight: self.buffers.view(weight)?,
            bias: self.buffers.optional(bias)?,
            epsilon: norm.epsilon,
            module_index: norm.module_index,
        }));
        Ok(())
    }

    fn norm(
        &mut self,
        x: ResidualAdd,
        norm: Norm,
        weight: Array,
        bias: Option<Array>,
        out: Array,
    ) -> PyResult<()> {
        let x = self.residual_add(x)?;
        self.ops.push(Box::new(ops::Norm {
            is_layer_norm: norm.is_layer_norm()?,
            x,
            weight: self.buffers.view(weight)?,
            bias: self.buffers.optional(bias)?,
            epsilon: norm.epsilon,
            module_index: norm.module_index,
            out: self.buffers.view(out)?,
        }));
        Ok(())
    }

    /// `activate` holds an activation to fuse into the layer, and the array for its result.
    fn linear(
        &mut self,
        x: Array,
        weight: Vec<Panels>,
        bias: Option<Array>,
        slices: Vec<(usize, usize, usize)>,
        activate: Option<(Activation, Bound<PyAny>)>,
        out: Array,
    ) -> PyResult<()> {
        let buffers = &mut self.buffers;
        let slices = arguments::output_slices(&slices, buffers.optional(bias)?);
        let out = buffers.view(out)?;
        record!(
            self,
            Linear {
                x: buffers.view(x)?,
                pieces: weights::pieces(&weight, buffers)?,
                slices,
                out,
                activate: activate.map(|(f, to)| activation(out, &f, &to, buffers)).transpose()?
            }
        )
    }

    fn activate(&mut self, x: Array, activation: Activation, out: Array) -> PyResult<()> {
        let x = self.buffers.view(x)?;
        self.ops.push(Box::new(self::activation(x, &activation, out, &mut self.buffers)?));
        Ok(())
    }

    fn gate(&mut self, x: Array, gates: Array, activation: Activation) -> PyResult<()> {
        let x = self.buffers.view(x)?;
        let gates = self.buffers.view(gates)?;
        self.ops.push(Box::new(ops::Gate { x, gates, function: activation.function()? }));
        Ok(())
    }

    /// `cache` holds the KV blocks and their cache group.
    fn attention(
        &mut self,
        qkv: Array,
        config: AttentionConfig,
        sinks_and_rotary: [Option<Bound<PyAny>>; 2],
        cache: (Bound<PyAny>, usize),
        stores: bool,
        out: Option<Array>,
    ) -> PyResult<()> {
        let AttentionConfig {
            num_heads,
            num_kv_heads,
            head_dim,
            scale,
            sliding_window,
            cap,
            is_causal,
            alibi_slopes,
        } = config;
        let [sinks, rotary] = sinks_and_rotary.map(|table| self.buffers.optional(table.as_ref()));
        record!(
            self,
            Attention {
                qkv: self.buffers.view(qkv)?,
                num_heads,
                num_kv_heads,
                head_dim,
                scale,
                sliding_window: sliding_window.unwrap_or(usize::MAX),
                is_causal,
                cap,
                sinks: sinks?,
                alibi_slopes,
                rotary: rotary?,
                cache: self.buffers.view(&cache.0)?,
                cache_group: cache.1,
                stores,
                out: self.buffers.optional(out)?
            }
        )
    }

    /// `arrays` and `optional_arrays` are the op's views, each in the order of its fields.
    fn linear_attention(
        &mut self,
        config: LinearAttentionConfig,
        cache_group: usize,
        arrays: [Bound<PyAny>; 7],
        optional_arrays: [Option<Bound<PyAny>>; 2],
    ) -> PyResult<()> {
        let [qkv, gates, convolution, decay_rates, dt_bias, cache, out] =
            arrays.map(|array| self.buffers.view(&array));
        let [convolution_bias, skip] =
            optional_arrays.map(|array| self.buffers.optional(array.as_ref()));
        self.ops.push(Box::new(ops::LinearAttention {
            recurrence: config.recurrence()?,
            qkv: qkv?,
            gates: gates?,
            num_k_heads: config.num_k_heads,
            head_k_dim: config.head_k_dim,
            convolution: convolution?,
            convolution_bias: convolution_bias?,
            decay_rates: decay_rates?,
            dt_bias: dt_bias?,
            skip: skip?,
            cache: cache?,
            cache_group,
            out: out?,
        }));
        Ok(())
    }

    /// `inputs` are the hidden states and the router logits. `weights` are gate_up_proj and
    /// down_proj, and `vectors` are their biases and then the experts' scales. `intermediates` are each
    /// projection's input and output, with `top_k` rows for each token.
    fn experts(
        &mut self,
        inputs: [Bound<PyAny>; 2],
        experts: FusedExperts,
        weights: [Vec<Panels>; 2],
        vectors: [Option<Bound<PyAny>>; 3],
        intermediates: [Bound<PyAny>; 4],
        out: Array,
    ) -> PyResult<()> {
        let FusedExperts { top_k, renormalize, activation, module_index } = experts;
        let buffers = &mut self.buffers;
        let [gate_up_bias, down_bias, scales] =
            vectors.map(|vector| buffers.optional(vector.as_ref()));
        let [hidden, gate_up, activated, down] = &intermediates;
        let gate_up = buffers.view::<f32>(gate_up)?;
        let down = buffers.view::<f32>(down)?;
        let width = gate_up.columns;
        let half = gate_up.columns / 2;
        let mut slices = arguments::output_slices(&[(module_index, 0, width)], gate_up_bias?);
        slices.extend(arguments::output_slices(
            &[(module_index + 1, 0, half), (module_index + 2, half, width)],
            None,
        ));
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
                    slices,
                    out: gate_up,
                    activate: Some(self::activation(gate_up, &activation, activated, buffers)?)
                },
                down: ops::Linear {
                    x: buffers.view(activated)?,
                    pieces: weights::pieces(&weights[1], buffers)?,
                    slices: arguments::output_slices(
                        &[(module_index + 3, 0, down.columns)],
                        down_bias?
                    ),
                    out: down,
                    activate: None
                },
                out: buffers.view(out)?
            }
        )
    }

    /// Moves the weights to the NUMA nodes of the threads that will read them.
    fn place(&self, cpu: &Cpu) {
        cpu.lock().place(&self.ops);
    }

    /// Replays the ops on one batch.
    fn run(&self, py: Python, cpu: &Cpu, chunks: Vec<TokenChunk>) {
        let batch = Batch::new(chunks.into_iter().map(Into::into));
        py.detach(|| cpu.lock().run(&self.ops, self.adapters, &batch));
    }
}

impl Program {
    fn residual_add(
        &mut self,
        (residual, hidden_states): ResidualAdd,
    ) -> PyResult<ops::ResidualAdd> {
        let hidden_states = self.buffers.optional(hidden_states.as_ref())?;
        Ok(ops::ResidualAdd { residual: self.buffers.view(&residual)?, hidden_states })
    }
}

fn activation(
    x: View<f32>,
    activation: &Activation,
    out: Array,
    buffers: &mut Buffers,
) -> PyResult<ops::Activate> {
    Ok(ops::Activate { x, function: activation.function()?, out: buffers.view(out)? })
}
