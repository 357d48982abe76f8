//! Writes the log to stderr through a lossy queue, so that a pipe that nobody reads costs log lines
//! and never blocks a request. `lorabay_dropped_log_lines_total` counts the lines that are lost.

use lorabay_engine::DROPPED_LOG_LINES;
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

const MAX_QUEUED_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct LogQueue {
    writer: LogWriter,
    guard: WorkerGuard,
}

impl LogQueue {
    pub fn start() -> Self {
        let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES);
        let (queue, guard) = builder.finish(CountingStderr::default());
        Self { writer: LogWriter { queue, counted_drops: Arc::default() }, guard }
    }

    pub fn writer(&self) -> LogWriter {
        self.writer.clone()
    }

    /// Waits briefly for the queued lines to be written.
    pub fn flush(self) {
        // If the queue is full, the guard complains on stdout, which may be the same blocked pipe.
        // So it is dropped on a thread that the exit need not wait for.
        let (done, is_done) = mpsc::channel();
        std::thread::spawn(move || {
            drop(self.guard);
            _ = done.send(());
        });
        _ = is_done.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Queues each write as one line, and adds the lines that the queue drops to the metric.
#[derive(Clone)]
pub struct LogWriter {
    queue: NonBlocking,
    counted_drops: Arc<AtomicUsize>,
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let written = self.queue.write(line);
        let drops = self.queue.error_counter().dropped_lines();
        let counted = self.counted_drops.fetch_max(drops, Ordering::Relaxed);
        DROPPED_LOG_LINES.inc_by(drops.saturating_sub(counted) as u64);
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Counts the lines that stderr refuses, and logs a warning about all drops once it works again.
#[derive(Default)]
struct CountingStderr {
    reported_drops: u64,
}

impl Write for CountingStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(line).inspect_err(|_| DROPPED_LOG_LINES.inc())?;
        let new_drops = DROPPED_LOG_LINES.get() - self.reported_drops;
        if new_drops > 0 {
            self.reported_drops += new_drops;
            tracing::warn!("Dropped {new_drops} log lines that stderr did not take");
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
