//! A work-stealing thread pool for jobs that last microseconds.
//!
//! Each thread starts on its own equal share of the tasks, so it reads memory in order, and then
//! steals from the far end of the others' shares. A job waits for its tasks and not for the
//! threads, so a worker that the OS has paused between tasks holds up nothing. Idle workers spin on
//! one counter, and then sleep.

use crate::Core;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};
use std::{cell::Cell, hint, thread};

/// How long a worker without work stays awake: longer than the gaps within a step.
const SPIN_TIME: Duration = Duration::from_micros(200);
const SPINS_PER_YIELD: usize = 256;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// One thread's unclaimed task numbers: the first in the low half, the end in the high half.
#[derive(Default)]
#[repr(align(128))]
struct TaskRange(AtomicU64);

impl TaskRange {
    fn claim(&self, from_front: bool) -> Option<usize> {
        let halves = |packed: u64| (packed & 0xffff_ffff, packed >> 32);
        let before = self.0.fetch_update(AcqRel, Acquire, |packed| {
            let (first, end) = halves(packed);
            (first < end).then(|| if from_front { packed + 1 } else { packed - (1 << 32) })
        });
        let (first, end) = halves(before.ok()?);
        Some(if from_front { first } else { end - 1 } as usize)
    }
}

/// The counters that an idle worker watches, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Epoch {
    jobs: AtomicUsize,
    sleepers: AtomicUsize,
}

#[derive(Default)]
struct Shared {
    tasks: Vec<TaskRange>,
    job: AtomicPtr<Job<'static>>,
    unfinished: AtomicUsize,
    epoch: Epoch,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Shared {
    /// Runs tasks until none is unclaimed.
    fn work(&self, thread: usize) {
        let mut done = 0;
        for offset in 0..self.tasks.len() {
            let tasks = &self.tasks[(thread + offset) % self.tasks.len()];
            while let Some(task) = tasks.claim(offset == 0) {
                // SAFETY: `ThreadPool::run` keeps the job alive until every claimed task is counted.
                let job = unsafe { *self.job.load(Acquire) };
                if catch_unwind(AssertUnwindSafe(|| job(task))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.unfinished.fetch_sub(done, Release);
        }
    }

    fn worker_loop(&self, thread: usize) {
        let Epoch { jobs, sleepers } = &self.epoch;
        let mut seen = 0;
        let mut last_work = Instant::now();
        while !self.closed.load(Acquire) {
            if spin_until(|| jobs.load(Relaxed) != seen) {
                seen = jobs.load(Acquire);
                self.work(thread);
                last_work = Instant::now();
            } else if last_work.elapsed() > SPIN_TIME {
                sleepers.fetch_add(1, SeqCst);
                if jobs.load(SeqCst) == seen {
                    thread::park();
                }
                sleepers.fetch_sub(1, SeqCst);
                last_work = Instant::now();
            }
        }
    }
}

/// Spins briefly. If that was not enough, it offers the core to the router and returns false.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_PER_YIELD {
        if ready() {
            return true;
        }
        hint::spin_loop();
    }
    thread::yield_now();
    false
}

/// The pool is not `Sync`, and so runs one job at a time.
pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<thread::Thread>,
    /// The total time spent in jobs of more than one task.
    pub parallel_time: Cell<Duration>,
}

impl ThreadPool {
    /// Starts the workers. `threads` counts the caller, which works too. The first core is left
    /// free for the caller, which is not pinned.
    pub fn new(threads: usize, cores: &[Core]) -> Self {
        let tasks = (0..threads.max(1)).map(|_| TaskRange::default()).collect();
        let shared = Arc::new(Shared { tasks, ..Shared::default() });
        let spawn = |index: usize| {
            let shared = shared.clone();
            let core = cores.get(index).cloned();
            let worker = thread::spawn(move || {
                core.inspect(Core::pin_thread);
                shared.worker_loop(index)
            });
            worker.thread().clone()
        };
        Self { workers: (1..threads).map(spawn).collect(), shared, parallel_time: Cell::default() }
    }

    pub fn threads(&self) -> usize {
        self.shared.tasks.len()
    }

    /// Calls `job` once with each number below `count`, and returns when all calls have.
    pub fn run(&self, count: usize, job: Job) {
        if count <= 1 {
            return (0..count).for_each(job);
        }
        assert!(u32::try_from(count).is_ok());
        let shared = &*self.shared;
        let start = Instant::now();
        shared.job.store((&raw const job).cast_mut().cast(), Release);
        shared.unfinished.store(count, Release);
        let bound = |thread: usize| (count * thread).div_ceil(shared.tasks.len()) as u64;
        for (thread, tasks) in shared.tasks.iter().enumerate() {
            tasks.0.store(bound(thread) | bound(thread + 1) << 32, Release);
        }
        shared.epoch.jobs.fetch_add(1, SeqCst);
        if shared.epoch.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(thread::Thread::unpark);
        }
        shared.work(0);
        while !spin_until(|| shared.unfinished.load(Acquire) == 0) {}
        self.parallel_time.update(|time| time + start.elapsed());
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel failed its checks");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        self.workers.iter().for_each(thread::Thread::unpark);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 5] {
            let pool = ThreadPool::new(threads, &[]);
            for count in (0..40).cycle().take(4000) {
                let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                pool.run(count, &|task| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = ThreadPool::new(3, &[]);
        let failing = || pool.run(9, &|task| assert_ne!(task, 7));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let sum = AtomicUsize::new(0);
        pool.run(5, &|task| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 10);
    }
}
