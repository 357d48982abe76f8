//! Applies one adapter to one projection's outputs, for one segment of rows.

use crate::adapters::{Patch, ReplacedRows};
use crate::cpu::Scratch;
use crate::matmul::{Backlog, Blocks, WriteMode, multiply, multiply_row_major};
use crate::simd::LANES;
use crate::{Element, Isa, View};
use std::ops::Range;

const TASK_RANKS: usize = 16;
/// The ranks that share a scale in the expand.
const BLOCK_RANKS: usize = 64;

pub struct LoraUpdate<T> {
    pub patch: Patch<T>,
    x: Blocks<T>,
    /// `scale · x Aᵀ`.
    shrunk: Option<View<f32>>,
    out: View<f32>,
}

impl<T: Element> LoraUpdate<T> {
    pub fn new(patch: Patch<T>, x: Blocks<T>, out: View<f32>) -> Self {
        Self { patch, x, shrunk: None, out }
    }

    fn rank(&self) -> usize {
        self.patch.lora.as_ref().map_or(0, |lora| lora.a.rows)
    }

    /// Returns the number of elements that `reserve` takes from a [`Scratch`].
    pub fn scratch_size(&self) -> usize {
        self.out.rows * self.rank() + LANES
    }

    pub fn reserve(&mut self, scratch: &mut Scratch) {
        self.shrunk = (self.rank() > 0).then(|| scratch.matrix(self.out.rows, self.rank()));
    }

    /// Returns the addresses of A and of B.
    pub fn addresses(&self) -> impl Iterator<Item = Range<usize>> {
        self.patch.lora.iter().flat_map(|lora| [lora.a.addresses(), lora.b.view.addresses()])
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
        let a = lora.a.take_rows(ranks.clone());
        // SAFETY: these ranks are this task's own.
        unsafe { multiply_row_major(isa, self.x, a, lora.scale, shrunk.take_columns(ranks)) };
    }

    /// Computes the replaced rows' outputs again, and adds the LoRA term.
    ///
    /// # Safety
    /// The caller must have those `outputs` to itself.
    pub unsafe fn expand(&self, isa: Isa, outputs: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe { self.apply_replaced_rows(isa, &outputs) };
        let (Some(lora), Some(shrunk)) = (&self.patch.lora, self.shrunk) else { return };
        let rows = shrunk.rows;
        let blocks_size = Blocks::<T, BLOCK_RANKS>::scratch_size(rows, shrunk.columns);
        // SAFETY: the caller's promise, and the scratch is this task's own.
        Scratch::with(blocks_size + rows * LANES, |mut scratch| unsafe {
            let blocks = Blocks::<T, BLOCK_RANKS>::new(&mut scratch, rows, shrunk.columns);
            blocks.set(isa, shrunk);
            let add = |start: usize, out| {
                let b = lora.b.take_panels(start / LANES..lora.b.view.rows);
                multiply(isa, blocks, b, out, WriteMode::Add, b.prefetcher(isa), Backlog::EMPTY);
            };
            // A panel that begins before these outputs is summed in a copy.
            let aligned = outputs.start.next_multiple_of(LANES).min(outputs.end);
            if aligned > outputs.start {
                let edge = scratch.matrix(rows, LANES);
                let skipped = outputs.start % LANES;
                let unaligned = self.out.take_columns(outputs.start..aligned);
                let copy = edge.take_columns(skipped..skipped + unaligned.columns);
                (0..rows).for_each(|row| edge.row_mut(row).fill(0.0));
                copy.copy_from(unaligned);
                add(outputs.start, edge);
                unaligned.copy_from(copy);
            }
            if aligned < outputs.end {
                add(aligned, self.out.take_columns(aligned..outputs.end));
            }
        });
    }

    /// Overwrites the outputs whose rows of the weight the adapter replaces.
    unsafe fn apply_replaced_rows(&self, isa: Isa, outputs: &Range<usize>) {
        let Some(ReplacedRows { ids, rows, scale }) = self.patch.replaced_rows else { return };
        let [mut done, end] = [outputs.start, outputs.end]
            .map(|bound| ids.partition_point(|&id| (id as usize) < bound));
        for run in ids[done..end].chunk_by(|a, b| a + 1 == *b) {
            let out = self.out.take_columns(run[0] as usize..run[0] as usize + run.len());
            // SAFETY: the caller has these outputs to itself.
            unsafe {
                multiply_row_major(isa, self.x, rows.take_rows(done..done + run.len()), scale, out)
            };
            done += run.len();
        }
    }
}
