//! Reads a stream at the model's pace, whatever its client's. A slow client so holds neither a
//! place in the scheduler nor an adapter, only a bounded number of bytes.

use crate::error::{Error, Kind};
use futures_util::{Stream, StreamExt};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tokio::sync::mpsc::unbounded_channel;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tracing::{Instrument, warn};

/// Past `limit` unread bytes, `lines` is dropped and `last_words` end the stream.
pub fn read_ahead(
    lines: impl Stream<Item = String> + Send + 'static,
    limit: usize,
    last_words: fn(Error) -> Vec<String>,
) -> impl Stream<Item = String> {
    let ((sender, receiver), unread) = (unbounded_channel(), Arc::new(AtomicUsize::new(0)));
    let queued = unread.clone();
    let read = async move {
        let mut lines = pin!(lines.take_until(sender.closed()));
        let send = |line: String| {
            queued.fetch_add(line.len(), Relaxed);
            _ = sender.send(line);
        };
        while let Some(line) = lines.next().await {
            if queued.load(Relaxed) > limit {
                let cause =
                    format!("the client left over {limit} bytes unread (--max-unread-size)");
                warn!(cause, "Request failed");
                return last_words(Kind::TooLong.error(cause)).into_iter().for_each(send);
            }
            send(line);
        }
    };
    tokio::spawn(read.in_current_span());
    UnboundedReceiverStream::new(receiver)
        .inspect(move |line| _ = unread.fetch_sub(line.len(), Relaxed))
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::stream;
    use tokio::sync::oneshot;

    /// Lines of ten bytes, of which the client takes none until their source has been dropped.
    async fn read_late(count: usize) -> Vec<String> {
        let (alive, dropped) = oneshot::channel::<()>();
        let lines = stream::repeat("0123456789".to_owned()).take(count).inspect(move |_| {
            let _held = &alive;
        });
        let lines = read_ahead(lines, 100, |error| vec![error.message]);
        _ = dropped.await;
        lines.collect().await
    }

    #[tokio::test]
    async fn a_client_that_does_not_read_holds_only_the_limit() {
        assert_eq!(read_late(11).await, ["0123456789"; 11]);
        let cut = read_late(usize::MAX).await;
        assert_eq!(cut.len(), 12);
        assert!(cut[11].contains("--max-unread-size"));
    }
}
