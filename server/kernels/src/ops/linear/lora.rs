//! Applies one adapter to one projection's outputs, for one segment of rows.

use crate::adapters::Patch;
use crate::cpu::Scratch;
use crate::matmul::{Prefetcher, WriteMode, multiply, multiply_row_major};
use crate::simd::{LANES, vectorized};
use crate::{Element, Isa, View, math};
use std::ops::Range;

const TASK_RANKS: usize = 16;

pub struct LoraUpdate<T> {
    pub patch: Patch<T>,
    x: View<T>,
    /// `scale · x Aᵀ`.
    shrunk: Option<View<T>>,
    out: View<f32>,
}

impl<T: Element> LoraUpdate<T> {
    pub fn new(patch: Patch<T>, x: View<T>, out: View<f32>) -> Self {
        Self { patch, x, shrunk: None, out }
    }

    fn rank(&self) -> usize {
        self.patch.lora.as_ref().map_or(0, |lora| lora.a.rows)
    }

    /// Returns the number of elements that `reserve` takes from a [`Scratch`].
    pub fn scratch_size(&self) -> usize {
        self.x.rows * self.rank() + LANES
    }

    pub fn reserve(&mut self, scratch: &mut Scratch) {
        self.shrunk = (self.rank() > 0).then(|| scratch.matrix(self.x.rows, self.rank()));
    }

    /// Lists the arguments of each call of [`shrink`](Self::shrink).
    pub fn shrink_tasks(&self) -> impl Iterator<Item = (&Self, usize)> {
        (0..self.rank()).step_by(TASK_RANKS).map(move |first| (self, first))
    }

    /// Computes `scale · x Aᵀ` for the ranks of one task, from `first` on.
    ///
    /// # Safety
    /// No other call may have the same `first` rank.
    pub unsafe fn shrink(&self, isa: Isa, first: usize) {
        let (Some(lora), Some(shrunk)) = (&self.patch.lora, self.shrunk) else { return };
        let ranks = first..lora.a.rows.min(first + TASK_RANKS);
        Scratch::with(self.x.rows * ranks.len(), |mut scratch| {
            let sums = scratch.matrix(self.x.rows, ranks.len());
            let shrunk = shrunk.take_columns(ranks.clone());
            // SAFETY: the scratch and these ranks are this task's own.
            unsafe {
                multiply_row_major(isa, self.x, lora.a.take_rows(ranks), sums);
                vectorized!(
                    isa,
                    for row in 0..sums.rows {
                        math::narrow_scaled(sums.row(row), lora.scale, shrunk.row_mut(row));
                    }
                );
            }
        });
    }

    /// Computes the replaced rows' outputs again, and adds the LoRA term.
    ///
    /// # Safety
    /// The caller must have those `outputs` to itself.
    pub unsafe fn expand(&self, isa: Isa, outputs: Range<usize>) {
        // SAFETY: the caller's promise. `edge` is this task's own.
        unsafe {
            self.apply_replaced_rows(isa, &outputs);
            let (Some(lora), Some(shrunk)) = (&self.patch.lora, self.shrunk) else { return };
            let add = |start: usize, out| {
                let b = lora.b.take_rows(start / LANES..lora.b.rows);
                multiply(isa, shrunk, b, out, WriteMode::Add, Prefetcher::within(b));
            };
            // A panel that begins before these outputs is summed in a copy.
            let aligned = outputs.start.next_multiple_of(LANES).min(outputs.end);
            if aligned > outputs.start {
                Scratch::with(self.x.rows * LANES, |mut scratch| {
                    let edge = scratch.matrix(self.x.rows, LANES);
                    let skipped = outputs.start % LANES;
                    let unaligned = self.out.take_columns(outputs.start..aligned);
                    let copy = edge.take_columns(skipped..skipped + unaligned.columns);
                    (0..edge.rows).for_each(|row| edge.row_mut(row).fill(0.0));
                    copy.copy_from(unaligned);
                    add(outputs.start, edge);
                    unaligned.copy_from(copy);
                });
            }
            if aligned < outputs.end {
                add(aligned, self.out.take_columns(aligned..outputs.end));
            }
        }
    }

    /// Overwrites the outputs whose rows of the weight the adapter replaces.
    unsafe fn apply_replaced_rows(&self, isa: Isa, outputs: &Range<usize>) {
        let Some((ids, rows)) = self.patch.replaced_rows else { return };
        let [mut done, end] = [outputs.start, outputs.end]
            .map(|bound| ids.partition_point(|&id| (id as usize) < bound));
        for run in ids[done..end].chunk_by(|a, b| a + 1 == *b) {
            let out = self.out.take_columns(run[0] as usize..run[0] as usize + run.len());
            // SAFETY: the caller has these outputs to itself.
            unsafe { multiply_row_major(isa, self.x, rows.take_rows(done..done + run.len()), out) };
            done += run.len();
        }
    }
}
