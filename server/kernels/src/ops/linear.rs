use super::{Op, Step, Threads};
use crate::adapters::{Layer, Lora};
use crate::batch::Segment;
use crate::matmul::{Ahead, Write, dots, multiply};
use crate::simd::{LANES, vectorized};
use crate::step::Scratch;
use crate::{Element, Isa, View, math};
use std::ops::Range;

const TASK_PANELS: usize = 4;
/// The activations of one task stay in the second-level cache while weights stream past.
const TASK_INPUT_BYTES: usize = 400 << 10;

/// One of the projections that a linear layer fuses.
pub struct Part {
    pub site: usize,
    pub columns: Range<usize>,
}

/// The base product over all rows at once, then each segment's own adapter.
pub struct Linear<T> {
    pub x: View<T>,
    /// In panels.
    pub weight: View<T>,
    pub bias: Option<View<f32>>,
    pub parts: Vec<Part>,
    /// May be wider than the parts, for adapters with a larger vocabulary.
    pub out: View<f32>,
}

impl<T: Element> Op for Linear<T> {
    fn run(&self, step: &Step, threads: &Threads) {
        self.multiply_base(step, threads);
        let segments = &step.batch.segments;
        if self.bias.is_some() || segments.iter().any(|segment| segment.slot.is_some()) {
            let parts = self.parts.len();
            threads.each(segments.len() * parts, |task| {
                self.finish(step, &segments[task / parts], task % parts)
            });
        }
    }
}

impl<T: Element> Linear<T> {
    fn multiply_base(&self, step: &Step, threads: &Threads) {
        let rows = step.batch.rows.len();
        let width = self.parts.last().map_or(0, |part| part.columns.end);
        let panels = width.div_ceil(LANES);
        // Each thread has an equal share of the panels, even where they make few tasks.
        let share = panels.div_ceil(threads.count());
        let share_tasks = share.div_ceil(TASK_PANELS);
        let column_tasks = share_tasks * threads.count();
        let start =
            |task| panels.min(task / share_tasks * share + task % share_tasks * TASK_PANELS);
        let row_tasks =
            (rows * self.x.columns * size_of::<T>()).div_ceil(TASK_INPUT_BYTES).min(rows);
        threads.each(row_tasks * column_tasks, |task| {
            let (block, task) = (task / column_tasks, task % column_tasks);
            let (first, end) = (start(task), start(task + 1));
            if first == end {
                return;
            }
            let rows = rows * block / row_tasks..rows * (block + 1) / row_tasks;
            let out = self.out.slice(rows.clone(), first * LANES..width.min(end * LANES));
            let (x, weight) = (self.x.take_rows(rows), self.weight.take_rows(first..end));
            // What follows a share is another thread's, and would be fetched twice.
            let is_last = (task + 1) % share_tasks == 0;
            let ahead = if is_last { Ahead::at(weight) } else { Ahead::after(weight) };
            // SAFETY: each block of `out` belongs to one task.
            unsafe { multiply(step.isa, x, weight, out, Write::Replace, ahead) };
        });
    }

    /// Applies the adapter and the bias to one part of one segment.
    fn finish(&self, step: &Step, segment: &Segment, part: usize) {
        let Part { site, columns } = &self.parts[part];
        let x = self.x.take_rows(segment.rows.clone());
        let mut out = self.out.slice(segment.rows.clone(), columns.clone());
        let mut bias = self.bias.map(|bias| &bias.row(0)[columns.clone()]);
        let mut gain = None;
        if let Some(patch) =
            step.adapters.patch(segment.slot, *site, Layer::Linear { inputs: x.columns })
        {
            assert!(patch.outputs == columns.len() || self.parts.len() == 1);
            out =
                self.out.slice(segment.rows.clone(), columns.start..columns.start + patch.outputs);
            (gain, bias) = (patch.gain, patch.bias.or(bias));
            // SAFETY: each part of a segment belongs to one task.
            unsafe {
                if let Some((ids, rows)) = patch.replaced {
                    replace_outputs(step.isa, x, ids, rows, out);
                }
                if let Some(lora) = &patch.lora {
                    add_lora(step.isa, x, lora, out);
                }
            }
        }
        if gain.is_some() || bias.is_some() {
            for row in 0..out.rows {
                // SAFETY: as above.
                let out = unsafe { out.row_mut(row) };
                vectorized!(step.isa, {
                    math::scale(out, gain.unwrap_or_default());
                    math::add(out, bias.unwrap_or_default());
                });
            }
        }
    }
}

/// `out += scale · x Aᵀ Bᵀ`. The caller has `out` to itself.
unsafe fn add_lora<T: Element>(isa: Isa, x: View<T>, lora: &Lora<T>, out: View<f32>) {
    let rank = lora.a.rows;
    Scratch::with(2 * x.rows * rank, |mut scratch| {
        let (shrunk, scaled) = (scratch.matrix(x.rows, rank), scratch.matrix(x.rows, rank));
        // SAFETY: the scratch and `out` are this task's own.
        unsafe {
            dots(isa, x, lora.a, shrunk);
            vectorized!(
                isa,
                for row in 0..x.rows {
                    math::narrow_scaled(shrunk.row(row), lora.scale, scaled.row_mut(row));
                }
            );
            multiply(isa, scaled, lora.b, out, Write::Add, Ahead::within(lora.b));
        }
    });
}

/// Computes the outputs `ids` again from the adapter's own `rows`. The caller has `out` to itself.
unsafe fn replace_outputs<T: Element>(
    isa: Isa,
    x: View<T>,
    ids: &[u32],
    rows: View<T>,
    out: View<f32>,
) {
    let mut done = 0;
    for run in ids.chunk_by(|a, b| a + 1 == *b) {
        let first = run[0] as usize;
        // SAFETY: the caller's promise.
        unsafe {
            dots(
                isa,
                x,
                rows.take_rows(done..done + run.len()),
                out.take_columns(first..first + run.len()),
            )
        };
        done += run.len();
    }
}
