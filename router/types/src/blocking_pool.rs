//! Runs file calls that may never return, as on a dead network mount.
//!
//! A thread cannot be stopped, so each mount gets a pool of only a few. They are not shared with
//! other work, since a busy pool would look like a dead mount.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tokio::sync::{Semaphore, oneshot};

const THREADS: usize = 2;

pub struct BlockingPool {
    threads: Arc<Semaphore>,
    /// A call has timed out, and none has returned since.
    is_stuck: Arc<AtomicBool>,
    timeout: Duration,
}

impl BlockingPool {
    pub fn new(timeout: Duration) -> Self {
        Self { threads: Arc::new(Semaphore::new(THREADS)), is_stuck: Arc::default(), timeout }
    }

    pub fn is_idle(&self) -> bool {
        self.threads.available_permits() == THREADS
    }

    /// Runs a job on a thread. Returns `None` if it times out, and from then on returns `None` at
    /// once until some job has finished.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if self.is_stuck.load(Relaxed) && !self.is_idle() {
            return None;
        }
        let is_stuck = self.is_stuck.clone();
        let work = async {
            let thread = self.threads.clone().acquire_owned().await.ok()?;
            let (sender, result) = oneshot::channel();
            let job = move || {
                let result = job();
                drop(thread);
                is_stuck.store(false, Relaxed);
                _ = sender.send(result);
            };
            std::thread::Builder::new().spawn(job).ok()?;
            result.await.ok()
        };
        let outcome = tokio::time::timeout(self.timeout, work).await;
        outcome.inspect_err(|_| self.is_stuck.store(true, Relaxed)).ok()?
    }
}

#[tokio::test]
async fn a_call_that_hangs_takes_no_further_threads_and_its_end_heals_the_mount() {
    let mut pool = BlockingPool::new(Duration::ZERO);
    let (revive, dead) = std::sync::mpsc::channel::<()>();
    assert_eq!(pool.run(move || _ = dead.recv()).await, None);
    pool.timeout = Duration::from_secs(600);
    assert_eq!(pool.run(|| 1).await, None);
    drop(revive);
    while pool.run(|| 1).await.is_none() {
        tokio::task::yield_now().await;
    }
}
