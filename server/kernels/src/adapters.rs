//! Reads the adapter pool and its table. `lorabay/ops/patch.py` describes the format.

use crate::matmul::panel_shape;
use crate::{Element, View};

const FIELDS: usize = 12;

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
    /// The ascending indices of the weight's rows that are replaced, and their replacements.
    pub replaced_rows: Option<(&'static [u32], View<T>)>,
}

pub(crate) struct Lora<T> {
    pub scale: f32,
    /// `[rank, inputs]` for a linear layer, `[inputs, rank]` for an embedding.
    pub a: View<T>,
    /// `[outputs, rank]`, stored in panels.
    pub b: View<T>,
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
        let [outputs, rank, scale, num_replaced, a_stride, b_stride, offsets @ ..] =
            entry.map(|field| field as usize);
        let [mut a, mut b, gain, bias, row_ids, rows] = offsets;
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
        let vector =
            |offset| (offset != 0).then(|| self.memory.reshape(0, offset, [1, outputs]).row(0));
        Some(Patch {
            outputs,
            lora: (rank != 0).then(|| Lora {
                scale: f32::from_bits(scale as u32),
                a: self.memory.reshape(0, a, a_shape),
                b: self.memory.reshape(0, b, panel_shape::<T>(outputs, rank)),
            }),
            gain: vector(gain),
            bias: vector(bias),
            replaced_rows: (num_replaced != 0).then(|| {
                let ids = self.memory.reshape(0, row_ids, [1, num_replaced]).row(0);
                (ids, self.memory.reshape(0, rows, [num_replaced, row_length]))
            }),
        })
    }
}
