//! Runs the router's work beside the steps: off the thread that drives them, in turns among the
//! tenants, and on threads that yield the cores to the shards.

use super::{Capacity, Demand, FairQueue, Permit, Requester};
use crate::Result;
use std::sync::{LazyLock, OnceLock};

/// Where a step and other work both want a core, the step gets three quarters of it.
const NICENESS: i32 = 5;

/// Each kind has its own queue, so a slow job delays only its own tenant's jobs of that kind.
#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// Parsing, rendering, tokenizing or serializing a short text.
    ShortText,
    /// Parsing, rendering or tokenizing a long request, or parsing an adapter's tokenizer.
    LongInput,
    /// Building a long response. That includes `/tokenize`, which takes texts of any length.
    LongOutput,
    /// Serializing a list, such as that of a tenant's adapters.
    Listing,
    /// Reading and adding up usage records, which waits for the registry.
    Usage,
    /// Running an adapter's own chat template in a sandbox.
    Template,
    /// Checking a new grammar in a sandbox. Its turn lasts until it has been compiled.
    GrammarCheck,
    /// Compiling a grammar that has passed its check.
    Grammar,
    /// Computing a grammar's next token bitmask.
    Bitmask,
    /// Having the shard fetch and encode an image.
    Image,
}

impl Work {
    /// The longest text that takes only a few milliseconds to parse, tokenize or serialize.
    pub const MAX_SHORT_BYTES: usize = 16 << 10;

    pub fn for_input(num_bytes: usize) -> Self {
        if num_bytes <= Self::MAX_SHORT_BYTES { Self::ShortText } else { Self::LongInput }
    }

    pub fn for_output(num_bytes: usize) -> Self {
        if num_bytes <= Self::MAX_SHORT_BYTES { Self::ShortText } else { Self::LongOutput }
    }

    /// Waits for the requester's turn, and runs `job` on a blocking thread.
    pub async fn run<T: Send + 'static>(
        self,
        requester: Requester,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.acquire(requester).await.run(job).await
    }

    /// Waits for the requester's turn, which lasts until the permit is dropped.
    pub async fn acquire(self, requester: Requester) -> Permit {
        const NUM_KINDS: usize = Work::Image as usize + 1;
        static QUEUES: [OnceLock<FairQueue>; NUM_KINDS] = [const { OnceLock::new() }; NUM_KINDS];
        let queue = QUEUES[self as usize].get_or_init(|| FairQueue::new(self.capacity()));
        queue.acquire(requester, Demand::ONE_JOB).await
    }

    fn capacity(self) -> Capacity {
        // With at least two, one slow job delays no other. More would take cores from the shards.
        static TEXT_THREADS: LazyLock<usize> = LazyLock::new(|| {
            (std::thread::available_parallelism().map_or(1, usize::from) / 2).clamp(2, 8)
        });
        Capacity::jobs(match self {
            Self::ShortText | Self::LongInput => *TEXT_THREADS,
            Self::LongOutput
            | Self::Listing
            | Self::Usage
            | Self::Template
            | Self::GrammarCheck
            | Self::Grammar => 2,
            Self::Bitmask => 4,
            // The shard encodes one at a time. The others are being fetched, or wait in its memory.
            Self::Image => 8,
        })
    }
}

impl Permit {
    /// Runs `job` on a blocking thread. A thread cannot be stopped, so the permit lasts until the
    /// job ends, even if its caller has left.
    pub async fn run<T: Send + 'static>(
        self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let run = move || {
            let _permit = self;
            job()
        };
        tokio::task::spawn_blocking(run).await?
    }
}

/// Makes the calling thread yield to the steps for the rest of its life. The threads and processes
/// that it starts inherit that.
pub fn lower_thread_priority() {
    // Elsewhere than on Linux, niceness belongs to the whole process.
    if cfg!(target_os = "linux") {
        // SAFETY: `nice` takes no pointer. If it fails, the thread only keeps its priority.
        unsafe { libc::nice(NICENESS) };
    }
}

#[tokio::test]
async fn a_panic_off_the_thread_is_the_servers_fault() {
    let job = Work::ShortText.run::<()>(Requester::default(), || panic!("a secret prompt"));
    assert_eq!(job.await.unwrap_err(), crate::Error::panicked());
}
