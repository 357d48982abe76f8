//! A linear layer, with each token's adapter applied.
//!
//! Once its input is in blocks, it takes two jobs. The first runs the base matmul once for all tokens, and LoRA's shrink, `A x`,
//! for each segment of tokens that share an adapter. The second runs the expand, which adds `B`
//! times that, then applies the gain and the bias, and lastly any activation.

mod base;
mod lora;

pub use base::{Piece, Weight};

use super::{Activate, Op, Step, Threads};
use crate::adapters::ModuleKind;
use crate::batch::Segment;
use crate::cpu::Scratch;
use crate::matmul::Blocks;
use crate::simd::{LANES, vectorized};
use crate::{Element, View, math};
use base::{ExtraTasks, Input, set_blocks};
use lora::LoraUpdate;
use std::ops::Range;

/// With several tasks each, threads that finish early can help the others.
const TASKS_PER_THREAD: usize = 4;
const MIN_TASK_COLUMNS: usize = 256;

/// The output columns of one projection in a fused linear layer, such as k in qkv.
pub struct OutputSlice {
    pub module_index: usize,
    pub columns: Range<usize>,
    /// A row for each expert, with the columns of the whole layer.
    pub bias: Option<View<f32>>,
}

pub struct Linear<T> {
    pub x: View<f32>,
    pub pieces: Vec<Piece<T>>,
    pub slices: Vec<OutputSlice>,
    /// This may be wider than the slices, for adapters with a larger vocabulary.
    pub out: View<f32>,
    /// An activation of `out`, which is fused into the second job.
    pub activate: Option<Activate>,
}

impl<T: Element> Op for Linear<T> {
    fn run(&self, step: &Step, threads: &Threads) {
        self.apply(step, threads, &step.batch.segments);
    }

    fn place(&self, threads: &Threads) {
        self.pieces.iter().for_each(|piece| piece.place(threads));
    }
}

impl<T: Element> Linear<T> {
    /// Runs the layer on the rows of these segments.
    pub(super) fn apply(&self, step: &Step, threads: &Threads, segments: &[Segment]) {
        let rows = segments.last().map_or(0, |segment| segment.rows.end);
        let floats = self.x.take_rows(0..rows);
        Scratch::with(Blocks::<T>::scratch_size(rows, floats.columns), |mut scratch| {
            let blocks = Blocks::new(&mut scratch, rows, floats.columns);
            let mut updates = self.updates(step, segments, blocks);
            let has_updates = updates.iter().any(Option::is_some);
            if has_updates || self.pieces.iter().any(Piece::is_dense) {
                set_blocks(step.isa, threads, floats, blocks);
            }
            let shrunk_size = updates.iter().flatten().map(LoraUpdate::scratch_size).sum();
            Scratch::with(shrunk_size, |mut scratch| {
                updates.iter_mut().flatten().for_each(|update| update.reserve(&mut scratch));
                self.multiply_and_shrink(
                    step,
                    threads,
                    Input { floats, blocks, segments },
                    &updates,
                );
                let has_bias = self.slices.iter().any(|output_slice| output_slice.bias.is_some());
                if has_bias || self.activate.is_some() || has_updates {
                    self.expand_and_activate(step, threads, segments, &updates);
                }
            });
        });
    }

    /// Runs the first job, or one for each piece.
    fn multiply_and_shrink(
        &self,
        step: &Step,
        threads: &Threads,
        input: Input<T>,
        updates: &[Option<LoraUpdate<T>>],
    ) {
        let tasks = Vec::from_iter(updates.iter().flatten().flat_map(LoraUpdate::shrink_tasks));
        let shrink = |task: usize| {
            let (update, first_rank) = tasks[task];
            // SAFETY: each run of ranks belongs to one task.
            unsafe { update.shrink(step.isa, first_rank) }
        };
        let mut reads: Vec<Range<usize>> = Vec::new();
        for range in updates.iter().flatten().flat_map(LoraUpdate::addresses) {
            match reads.last_mut() {
                Some(last) if (last.start..=last.end).contains(&range.start) => {
                    last.end = last.end.max(range.end)
                }
                _ => reads.push(range),
            }
        }
        let mut extra = ExtraTasks { count: tasks.len(), run: &shrink, reads: &reads };
        for piece in &self.pieces {
            let out = self.out.take_columns(piece.columns.clone());
            piece.multiply(step.isa, threads, input, out, extra);
            extra = ExtraTasks { count: 0, reads: &[], ..extra };
        }
    }

    /// Looks up the adapter's update for each slice of each segment.
    fn updates(
        &self,
        step: &Step,
        segments: &[Segment],
        x: Blocks<T>,
    ) -> Vec<Option<LoraUpdate<T>>> {
        let update =
            |segment: &Segment, OutputSlice { module_index, columns, .. }: &OutputSlice| {
                let kind = ModuleKind::Linear { inputs: self.x.columns, expert: segment.expert };
                let patch = step.adapters.patch(segment.slot, *module_index, kind)?;
                assert!(patch.outputs == columns.len() || self.slices.len() == 1);
                let out = self
                    .out
                    .slice(segment.rows.clone(), columns.start..columns.start + patch.outputs);
                Some(LoraUpdate::new(patch, x.take_rows(segment.rows.clone()), out))
            };
        segments
            .iter()
            .flat_map(|segment| {
                self.slices.iter().map(|output_slice| update(segment, output_slice))
            })
            .collect()
    }

    /// Runs the second job.
    fn expand_and_activate(
        &self,
        step: &Step,
        threads: &Threads,
        segments: &[Segment],
        updates: &[Option<LoraUpdate<T>>],
    ) {
        // A task that activates a gate also finishes the columns that it is multiplied by.
        let width =
            self.activate.as_ref().map_or(self.out.columns, |activate| activate.out.columns);
        assert!(self.out.columns.is_multiple_of(width));
        let tasks_per_segment =
            (TASKS_PER_THREAD * threads.count()).div_ceil(segments.len().max(1));
        let length =
            width.div_ceil(tasks_per_segment).max(MIN_TASK_COLUMNS).next_multiple_of(4 * LANES);
        let runs = width.div_ceil(length);
        threads.run(segments.len() * runs, |task| {
            let index = task / runs;
            let start = task % runs * length;
            let segment = &segments[index];
            let end = width.min(start + length);
            let updates = &updates[index * self.slices.len()..];
            // SAFETY: these columns of the segment belong to this task.
            unsafe {
                for shift in (0..self.out.columns).step_by(width) {
                    for (output_slice, update) in self.slices.iter().zip(updates) {
                        self.finish_slice(
                            step,
                            segment,
                            output_slice,
                            update,
                            start + shift..end + shift,
                        );
                    }
                }
                if let Some(activate) = &self.activate {
                    activate.apply(step.isa, segment.rows.clone(), start..end);
                }
            }
        });
    }

    /// Applies the expand, the gain and the bias to those of `columns` that are in one slice. The
    /// caller must have these columns of the segment to itself.
    unsafe fn finish_slice(
        &self,
        step: &Step,
        segment: &Segment,
        output_slice: &OutputSlice,
        update: &Option<LoraUpdate<T>>,
        columns: Range<usize>,
    ) {
        let first = output_slice.columns.start;
        let outputs =
            update.as_ref().map_or(output_slice.columns.len(), |update| update.patch.outputs);
        let outputs_in_slice =
            columns.start.saturating_sub(first)..outputs.min(columns.end.saturating_sub(first));
        if outputs_in_slice.is_empty() {
            return;
        }
        let mut bias =
            output_slice.bias.map(|bias| &bias.row(segment.expert)[output_slice.columns.clone()]);
        let mut gain = None;
        if let Some(update) = update {
            (gain, bias) = (update.patch.gain, update.patch.bias.or(bias));
            // SAFETY: the caller's promise.
            unsafe { update.expand(step.isa, outputs_in_slice.clone()) };
        }
        if gain.is_some() || bias.is_some() {
            let out = self.out.slice(
                segment.rows.clone(),
                first + outputs_in_slice.start..first + outputs_in_slice.end,
            );
            let [gain, bias] = [gain, bias].map(|vector| {
                vector.and_then(|vector| vector.get(outputs_in_slice.start..)).unwrap_or_default()
            });
            vectorized!(
                step.isa,
                for row in 0..out.rows {
                    // SAFETY: as above.
                    let out = unsafe { out.row_mut(row) };
                    math::scale(out, gain);
                    math::add(out, bias);
                }
            );
        }
    }
}
