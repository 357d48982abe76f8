//! Divides the base matmul among the threads. A thread always starts on the same outputs, and so
//! reads the same weights.

use crate::batch::Segment;
use crate::cpu::{Scratch, Threads};
use crate::matmul::{Backlog, Blocks, MAX_ROWS, Panels, WriteMode, multiply};
use crate::quantized::{PANEL, QuantizedMatrix, activations, dequantized, integer};
use crate::simd::LANES;
use crate::{Element, Isa, View};
use std::ops::Range;

const TASK_OUTPUTS: usize = 64;
/// The activations of one task stay in the L2 cache while the weights stream past.
const TASK_INPUT_BYTES: usize = 256 << 10;
/// With fewer rows, reading the weights again would cost more than activations in the L3 cache do.
const MIN_TASK_ROWS: usize = 64;
/// The number of activations that one task quantises.
const TASK_QUANTIZED_ELEMENTS: usize = 4096;
/// The number of activations that one task puts into blocks.
const TASK_BLOCK_ELEMENTS: usize = 16384;

/// A matrix in panels. Each expert's panels follow the previous expert's.
pub enum Weight<T> {
    Dense(Panels<T>),
    Quantized(QuantizedMatrix),
}

/// Some of a layer's outputs. Projections that are quantised the same way form one piece.
pub struct Piece<T> {
    pub weight: Weight<T>,
    pub columns: Range<usize>,
}

/// A layer's input, with a row for each token of the segments.
#[derive(Clone, Copy)]
pub(super) struct Input<'a, T> {
    pub floats: View<f32>,
    /// The same, if a piece is dense.
    pub blocks: Blocks<T>,
    pub segments: &'a [Segment],
}

/// Stores `x` in `blocks`.
pub(super) fn set_blocks<T: Element>(isa: Isa, threads: &Threads, x: View<f32>, blocks: Blocks<T>) {
    let per_task = TASK_BLOCK_ELEMENTS.div_ceil(x.columns);
    threads.run(x.rows.div_ceil(per_task), |task| {
        let rows = task * per_task..x.rows.min((task + 1) * per_task);
        // SAFETY: each row belongs to one task.
        unsafe { blocks.take_rows(rows.clone()).set(isa, x.take_rows(rows)) };
    });
}

/// Rows that are multiplied by the same expert's weights.
struct RowBlock {
    rows: Range<usize>,
    expert: usize,
}

struct Task<'a> {
    block: usize,
    panels: Range<usize>,
    columns: Range<usize>,
    backlog: Backlog<'a>,
}

/// Further tasks, which run at the end of the same job.
#[derive(Clone, Copy)]
pub(super) struct ExtraTasks<'a> {
    pub count: usize,
    pub run: &'a (dyn Fn(usize) + Sync),
    /// The addresses of the weights that they and the next job read, which the matmul prefetches.
    pub reads: &'a [Range<usize>],
}

impl<T: Element> Piece<T> {
    pub(super) fn multiply(
        &self,
        isa: Isa,
        threads: &Threads,
        input: Input<T>,
        out: View<f32>,
        extra: ExtraTasks,
    ) {
        let Input { floats: x, blocks, segments } = input;
        let matmul = Matmul { piece: self, isa, threads, x, segments, out, extra };
        match &self.weight {
            Weight::Dense(panels) => matmul.dense(blocks, *panels),
            Weight::Quantized(weights) => match weights.block_quads().filter(|_| T::IS_FIXED_POINT)
            {
                Some(8) => matmul.integer::<8>(weights),
                Some(_) => matmul.integer::<4>(weights),
                None => matmul.dequantized(weights),
            },
        }
    }

    pub(super) fn is_dense(&self) -> bool {
        matches!(self.weight, Weight::Dense(_))
    }

    pub(super) fn place(&self, threads: &Threads) {
        let bytes = match &self.weight {
            Weight::Dense(panels) => panels.view.bytes(),
            Weight::Quantized(weights) => weights.panels(),
        };
        for thread in 0..threads.count() {
            let share = self.share(thread, threads);
            for first in (0..bytes.rows).step_by(self.panel_count()) {
                threads.place(thread, bytes.take_rows(first + share.start..first + share.end));
            }
        }
    }

    fn panel_width(&self) -> usize {
        if self.is_dense() { LANES } else { PANEL }
    }

    /// Returns the number of panels of one expert.
    fn panel_count(&self) -> usize {
        self.columns.len().div_ceil(self.panel_width())
    }

    /// Returns the panels that a thread starts on.
    fn share(&self, thread: usize, threads: &Threads) -> Range<usize> {
        let bound = |thread: usize| (self.panel_count() * thread).div_ceil(threads.count());
        bound(thread)..bound(thread + 1)
    }
}

struct Matmul<'a, T> {
    piece: &'a Piece<T>,
    isa: Isa,
    threads: &'a Threads<'a>,
    x: View<f32>,
    segments: &'a [Segment],
    out: View<f32>,
    extra: ExtraTasks<'a>,
}

impl<T: Element> Matmul<'_, T> {
    fn dense(&self, x: Blocks<T>, panels: Panels<T>) {
        let isa = self.isa;
        let out = self.out;
        let blocks = self.blocks(x.inputs * size_of::<T>());
        self.for_each_task(&blocks, |task| {
            let rows = blocks[task.block].rows.clone();
            let x = x.take_rows(rows.clone());
            let out = out.slice(rows, task.columns.clone());
            let panels = panels.take_panels(task.panels.clone());
            // SAFETY: each block of `out` belongs to one task.
            unsafe {
                multiply(
                    isa,
                    x,
                    panels,
                    out,
                    WriteMode::Replace,
                    panels.prefetcher(isa),
                    task.backlog,
                )
            };
        });
    }

    fn integer<const QUADS: usize>(&self, weights: &QuantizedMatrix) {
        let isa = self.isa;
        let x = self.x;
        let out = self.out;
        let count = weights.positions() / (4 * QUADS);
        let row_bytes = count * size_of::<activations::Block<QUADS>>();
        let blocks = self.blocks(row_bytes);
        let scratch_size =
            blocks.iter().map(|block| block.rows.len() * row_bytes / 4 + LANES).sum();
        Scratch::with(scratch_size, |mut scratch| {
            let quantized_x: Vec<_> =
                blocks.iter().map(|b| scratch.matrix(count, b.rows.len())).collect();
            let runs = (blocks[0].rows.len() * weights.positions())
                .div_ceil(TASK_QUANTIZED_ELEMENTS)
                .min(count);
            self.threads.run(blocks.len() * runs, |task| {
                let RowBlock { rows, expert } = &blocks[task / runs];
                let run = task % runs;
                let x = x.take_rows(rows.clone());
                let block_range = count * run / runs..count * (run + 1) / runs;
                // SAFETY: each run of a block belongs to one task.
                unsafe {
                    activations::quantize::<QUADS>(
                        isa,
                        x,
                        weights,
                        *expert,
                        block_range,
                        quantized_x[task / runs],
                    )
                };
            });
            self.for_each_task(&blocks, |task| {
                let out = out.slice(blocks[task.block].rows.clone(), task.columns.clone());
                // SAFETY: each block of `out` belongs to one task.
                unsafe {
                    integer::multiply(
                        isa,
                        quantized_x[task.block],
                        weights,
                        task.panels.start,
                        out,
                        task.backlog,
                    )
                };
            });
        });
    }

    fn dequantized(&self, weights: &QuantizedMatrix) {
        let isa = self.isa;
        let out = self.out;
        let rows = self.x.rows;
        let inputs = if weights.order(0).is_some() { weights.positions() } else { self.x.columns };
        assert!(self.x.columns <= weights.positions());
        let blocks = self.blocks(inputs * size_of::<f32>());
        Scratch::with(Blocks::<f32>::scratch_size(rows, inputs) + rows * inputs, |mut scratch| {
            let x = Blocks::new(&mut scratch, rows, inputs);
            let mut ordered = self.x;
            if weights.order(0).is_some() {
                ordered = scratch.matrix(rows, inputs);
                let unordered = self.x;
                self.threads.for_all_rows(ordered, |row, ordered| {
                    let expert =
                        blocks[blocks.partition_point(|block| block.rows.end <= row)].expert;
                    weights.gather(expert, unordered.row(row), 0, ordered);
                });
            }
            set_blocks(isa, self.threads, ordered, x);
            self.for_each_task(&blocks, |task| {
                let rows = blocks[task.block].rows.clone();
                let x = x.take_rows(rows.clone());
                let out = out.slice(rows, task.columns.clone());
                // SAFETY: each block of `out` belongs to one task.
                unsafe { dequantized::multiply(isa, x, weights, task.panels.start, out) };
            });
        });
    }

    /// Cuts each expert's rows into blocks of about equal size that fit the L2 cache.
    fn blocks(&self, row_bytes: usize) -> Vec<RowBlock> {
        let max_rows = (TASK_INPUT_BYTES / row_bytes).clamp(MIN_TASK_ROWS, MAX_ROWS);
        let mut blocks = Vec::new();
        for expert_segments in self.segments.chunk_by(|a, b| a.expert == b.expert) {
            let start = expert_segments[0].rows.start;
            let expert = expert_segments[0].expert;
            let rows = expert_segments[expert_segments.len() - 1].rows.end - start;
            let count = rows.div_ceil(max_rows);
            let bound = |block: usize| start + rows * block / count;
            blocks.extend((0..count).map(|n| RowBlock { rows: bound(n)..bound(n + 1), expert }));
        }
        blocks
    }

    /// Calls `job` with each task.
    fn for_each_task(&self, blocks: &[RowBlock], job: impl Fn(&Task) + Sync) {
        let Self { piece, threads, extra, .. } = *self;
        let width = piece.panel_width();
        let count = threads.count();
        let panels = piece.panel_count();
        let shares: Vec<_> = (0..count).map(|thread| piece.share(thread, threads)).collect();
        let per_block = shares[0].len().div_ceil(TASK_OUTPUTS / width);
        let matmul_tasks = blocks.len() * per_block;
        let extras_per_thread = extra.count.div_ceil(count);
        let locate = |thread: usize, index: usize| {
            let share = &shares[thread];
            let block = index / per_block;
            let start = share.start + index % per_block * (TASK_OUTPUTS / width);
            let end = share.end.min(start + TASK_OUTPUTS / width);
            let first = blocks.get(block).filter(|_| start < end)?.expert * panels;
            let columns = start * width..piece.columns.len().min(end * width);
            let backlog =
                Backlog::share(extra.reads, thread * matmul_tasks + index, count * matmul_tasks);
            Some(Task { block, panels: first + start..first + end, columns, backlog })
        };
        threads.run(count * (matmul_tasks + extras_per_thread), |task| {
            let thread = task / (matmul_tasks + extras_per_thread);
            let index = task % (matmul_tasks + extras_per_thread);
            if let Some(index) = index.checked_sub(matmul_tasks) {
                let task = thread * extras_per_thread + index;
                (task < extra.count).then(|| (extra.run)(task));
            } else if let Some(task) = locate(thread, index) {
                job(&task);
            }
        });
    }
}
