//! Writes stderr on a thread of its own. A pipe that nobody reads costs log lines, and no request.

use lorabay_engine::DROPPED_LOG_LINES;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::mpsc::{Sender, SyncSender, channel, sync_channel};
use std::time::Duration;

const WAITING_LINES: usize = 4096;
/// How long the exit waits for the last lines.
const LAST_LINES: Duration = Duration::from_secs(2);

enum Message {
    Line(Vec<u8>),
    /// Dropped once all before it are written.
    Mark(Sender<()>),
}

static QUEUE: LazyLock<SyncSender<Message>> = LazyLock::new(|| {
    let (queue, messages) = sync_channel(WAITING_LINES);
    std::thread::spawn(move || {
        let mut reported = 0;
        for message in messages {
            match message {
                Message::Mark(mark) => drop(mark),
                Message::Line(line) if io::stderr().write_all(&line).is_err() => {
                    DROPPED_LOG_LINES.inc()
                }
                Message::Line(_) => reported = report_drops(reported),
            }
        }
    });
    queue
});

fn report_drops(reported: u64) -> u64 {
    let dropped = DROPPED_LOG_LINES.get();
    if dropped > reported {
        tracing::warn!("Dropped {} log lines that stderr did not take", dropped - reported);
    }
    dropped
}

pub fn print(line: Vec<u8>) {
    if QUEUE.try_send(Message::Line(line)).is_err() {
        DROPPED_LOG_LINES.inc();
    }
}

pub fn flush() {
    let (mark, dropped) = channel();
    if QUEUE.try_send(Message::Mark(mark)).is_ok() {
        _ = dropped.recv_timeout(LAST_LINES);
    }
}

/// For `tracing_subscriber`, which writes each line in one call.
pub struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        print(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
