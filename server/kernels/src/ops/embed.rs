//! The embedding lookup, with each token's adapter applied.

use super::{Op, Step, Threads, Weight};
use crate::adapters::{ModuleKind, Patch};
use crate::matmul::panel_index;
use crate::simd::{LANES, vectorized};
use crate::{Element, View, math};

/// Looks up each token's id, or its position.
pub struct Embed<T> {
    /// The table is stored in panels, so that a tied LM head can share it.
    pub weight: Weight<T>,
    pub by_position: bool,
    /// Each row holds a token id, and the id to look up in its place.
    pub aliases: Option<View<u64>>,
    pub scale: f32,
    pub module_index: usize,
    pub out: View<f32>,
}

impl<T: Element> Op for Embed<T> {
    fn run(&self, step: &Step, threads: &Threads) {
        threads.for_each_token(step, self.out, |row, out| {
            let token = &step.batch.tokens[row];
            let id =
                if self.by_position { token.position } else { self.resolve_alias(token.token_id) };
            let patch =
                step.adapters.patch::<T>(token.slot, self.module_index, ModuleKind::Embedding);
            if let Some((row, scale)) = patch.as_ref().and_then(|patch| replaced_row(patch, id)) {
                out.iter_mut().zip(row).for_each(|(out, value)| *out = scale * value.widen());
            } else {
                vectorized!(
                    step.isa,
                    match &self.weight {
                        Weight::Dense(panels) => panels.read_output(id, out),
                        Weight::Quantized(packed) => packed.read_output(id, out),
                    }
                );
            }
            let (lora, gain) = patch.map_or((None, None), |patch| (patch.lora, patch.gain));
            if let Some(lora) = lora {
                for (column, out) in out.iter_mut().enumerate() {
                    let b = lora.b.view.row(column / LANES);
                    let terms = lora.a.row(id).iter().enumerate();
                    let sum: f32 = terms
                        .map(|(k, a)| a.widen() * b[panel_index::<T>(column, k)].widen())
                        .sum();
                    *out += lora.scale * sum;
                }
            }
            math::scale(out, gain.unwrap_or_default());
            out.iter_mut().for_each(|out| *out *= self.scale);
        });
    }
}

impl<T> Embed<T> {
    fn resolve_alias(&self, id: usize) -> usize {
        let mut pairs =
            self.aliases.iter().flat_map(|aliases| (0..aliases.rows).map(|row| aliases.row(row)));
        pairs.find(|pair| pair[0] == id as u64).map_or(id, |pair| pair[1] as usize)
    }
}

/// Returns the adapter's own embedding of a token, and what 1 stands for in it.
fn replaced_row<T>(patch: &Patch<T>, id: usize) -> Option<(&[T], f32)> {
    let replaced = patch.replaced_rows.as_ref()?;
    let index = replaced.ids.binary_search(&(id as u32)).ok()?;
    Some((replaced.rows.row(index), replaced.scale))
}
