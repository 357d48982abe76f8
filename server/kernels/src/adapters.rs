//! Reads the adapter pool and its table. `lorabay/ops/patch.py` describes the format.

use crate::matmul::Panels;
use crate::{Element, View};

const FIELDS: usize = 15;

/// The adapters that are resident in the pool.
#[derive(Clone, Copy)]
pub struct Adapters {
    /// The pool's memory, as one row of bytes.
    pub memory: View<u8>,
    /// One row per slot, with [`FIELDS`] numbers for each target module.
    pub table: View<u64>,
}

/// What one adapter changes in one target module.
pub(crate) struct Patch<T> {
    /// The module's outputs, which differ from the base model's if the vocabulary does.
    pub outputs: usize,
    pub lora: Option<Lora<T>>,
    pub gain: Option<&'static [f32]>,
    pub bias: Option<&'static [f32]>,
    pub replaced_rows: Option<ReplacedRows<T>>,
}

/// The rows of the base weight that an adapter replaces.
#[derive(Clone, Copy)]
pub(crate) struct ReplacedRows<T> {
    /// Their indices, ascending.
    pub ids: &'static [u32],
    pub rows: View<T>,
    /// What 1 stands for in `rows`.
    pub scale: f32,
}

pub(crate) struct Lora<T> {
    /// LoRA's scaling, times what 1 stands for in `a` and in `b`.
    pub scale: f32,
    /// `[rank, inputs]` for a linear layer, `[inputs, rank]` for an embedding.
    pub a: View<T>,
    /// `[outputs, rank]`.
    pub b: Panels<T>,
}

/// The kind of target module, which decides the shapes of a patch's tensors.
#[derive(Clone, Copy)]
pub(crate) enum ModuleKind {
    /// A dense layer is expert 0.
    Linear {
        inputs: usize,
        expert: usize,
    },
    Embedding,
    Norm,
}

impl Adapters {
    /// Returns what the adapter in `slot` changes in a module, or `None` if it changes nothing.
    pub(crate) fn patch<T: Element>(
        &self,
        slot: Option<usize>,
        module_index: usize,
        kind: ModuleKind,
    ) -> Option<Patch<T>> {
        let entry = &self.table.row(slot?).as_chunks::<FIELDS>().0[module_index];
        let [outputs, rank, scale, num_replaced, a_stride, b_stride, rest @ ..] =
            entry.map(|field| field as usize);
        let [mut a, mut b, gain, bias, row_ids, rows, a_scale, b_scale, rows_scale] = rest;
        if outputs == 0 {
            return None;
        }
        let (a_shape, row_length) = match kind {
            ModuleKind::Linear { inputs, expert } => {
                (a, b) = (a + expert * a_stride, b + expert * b_stride);
                ([rank, inputs], inputs)
            }
            // A is the last tensor before B, and has a row for each token that the adapter knows.
            ModuleKind::Embedding => {
                ([b.saturating_sub(a) / (rank * size_of::<T>()).max(1), rank], outputs)
            }
            ModuleKind::Norm => ([0, 0], 0),
        };
        let float = |bits: usize| f32::from_bits(bits as u32);
        let vector =
            |offset| (offset != 0).then(|| self.memory.reshape(0, offset, [1, outputs]).row(0));
        Some(Patch {
            outputs,
            lora: (rank != 0).then(|| Lora {
                scale: float(scale) * float(a_scale) * float(b_scale),
                a: self.memory.reshape(0, a, a_shape),
                b: Panels::plain(self.memory.reshape(
                    0,
                    b,
                    Panels::<T>::plain_shape(outputs, rank),
                )),
            }),
            gain: vector(gain),
            bias: vector(bias),
            replaced_rows: (num_replaced != 0).then(|| ReplacedRows {
                ids: self.memory.reshape(0, row_ids, [1, num_replaced]).row(0),
                rows: self.memory.reshape(0, rows, [num_replaced, row_length]),
                scale: float(rows_scale),
            }),
        })
    }
}
