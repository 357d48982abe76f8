//! Runs a list of ops over a batch.

use crate::ops::Op;
use crate::thread_pool::ThreadPool;
use crate::{Adapters, Batch, Core, Isa, View, affinity};
use std::cell::RefCell;
use std::time::Duration;

/// Below this many elements, sharing a row-wise op costs more than it saves.
const MIN_TASK_ELEMENTS: usize = 8192;

/// The threads and the instruction set that ops run on.
pub struct Cpu {
    pub(crate) isa: Isa,
    pub(crate) pool: ThreadPool,
    cores: Vec<Core>,
}

impl Cpu {
    /// Starts the threads. `cores` has a core to pin each thread to, or is empty.
    pub fn new(isa: Isa, threads: usize, cores: Vec<Core>) -> Self {
        Self { isa, pool: ThreadPool::new(threads, &cores), cores }
    }

    /// Returns the total time spent in jobs that the threads shared.
    pub fn parallel_time(&self) -> Duration {
        self.pool.parallel_time.get()
    }

    /// Moves the ops' weights near the threads that will read them.
    pub fn place(&self, ops: &[Box<dyn Op>]) {
        if !self.cores.is_empty() && affinity::has_several_nodes() {
            ops.iter().for_each(|op| op.place(&Threads(self)));
        }
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// Runs the ops in order on one batch.
    ///
    /// # Panics
    /// If the batch or an adapter reaches outside a buffer.
    pub fn run(&mut self, ops: &[Box<dyn Op>], adapters: Adapters, batch: &Batch) {
        let step = Step { isa: self.isa, adapters, batch };
        for op in ops {
            op.run(&step, &Threads(self));
        }
    }
}

/// What the tasks of an op read besides the op's own buffers.
pub struct Step<'a> {
    pub(crate) isa: Isa,
    pub(crate) adapters: Adapters,
    pub(crate) batch: &'a Batch,
}

/// The thread pool, as an op uses it.
pub struct Threads<'a>(&'a Cpu);

impl Threads<'_> {
    pub(crate) fn count(&self) -> usize {
        self.0.threads()
    }

    /// Calls `job` in parallel, once with each number below `tasks`.
    pub(crate) fn run(&self, tasks: usize, job: impl Fn(usize) + Sync) {
        self.0.pool.run(tasks, &job);
    }

    /// Moves whole rows to the memory that is nearest to a thread.
    pub(crate) fn place(&self, thread: usize, rows: View<u8>) {
        if rows.rows > 0 {
            self.0.cores[thread].move_pages_here(rows.pointer(0), rows.rows * rows.stride);
        }
    }

    /// Hands each of the step's rows of `out` to one call of `job`.
    pub(crate) fn for_each_token<T: Sync>(
        &self,
        step: &Step,
        out: View<T>,
        job: impl Fn(usize, &mut [T]) + Sync,
    ) {
        self.for_all_rows(out.take_rows(0..step.batch.tokens.len()), job);
    }

    /// Hands every row of `out` to one call of `job`.
    pub(crate) fn for_all_rows<T: Sync>(&self, out: View<T>, job: impl Fn(usize, &mut [T]) + Sync) {
        let rows = out.rows;
        let per_task = MIN_TASK_ELEMENTS.div_ceil(out.columns);
        self.run(rows.div_ceil(per_task), |task| {
            for row in task * per_task..rows.min((task + 1) * per_task) {
                // SAFETY: each row belongs to one task.
                job(row, unsafe { out.row_mut(row) });
            }
        });
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[allow(dead_code, reason = "read through views")] [u8; 64]);

/// Memory for a task's intermediate matrices, handed out in order.
pub(crate) struct Scratch {
    bytes: View<u8>,
    used: usize,
}

impl Scratch {
    /// Runs `task` with room for a few matrices of `elements` numbers in all.
    pub fn with(elements: usize, task: impl FnOnce(Scratch)) {
        // A thread keeps several buffers, because an op holds one while its tasks take theirs.
        thread_local!(static UNUSED: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) });
        /// Each matrix starts on a cache line.
        const SPARE_LINES: usize = 8;
        let mut lines = UNUSED.with_borrow_mut(Vec::pop).unwrap_or_default();
        let needed = elements * size_of::<f32>() / size_of::<CacheLine>() + SPARE_LINES;
        lines.resize(needed.max(lines.len()), CacheLine([0; _]));
        // SAFETY: the lines are this call's own until the task returns.
        let bytes = unsafe { View::new(lines.as_mut_ptr().cast(), 1, size_of_val(&lines[..])) };
        task(Scratch { bytes, used: 0 });
        UNUSED.with_borrow_mut(|unused| unused.push(lines));
    }

    pub fn matrix<T>(&mut self, rows: usize, columns: usize) -> View<T> {
        let matrix = self.bytes.reshape(0, self.used, [rows, columns]);
        self.used += (rows * columns * size_of::<T>()).next_multiple_of(size_of::<CacheLine>());
        matrix
    }
}
