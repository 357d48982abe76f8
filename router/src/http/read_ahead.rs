//! Reads a stream at the model's pace, whatever its client's. A slow client so holds neither a
//! place in the scheduler nor an adapter, only a bounded number of bytes.

use futures_util::{Stream, StreamExt};
use lorabay_engine::MemoryReservation;
use lorabay_types::{Error, ErrorKind};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use tokio::sync::mpsc::unbounded_channel;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tracing::{Instrument, warn};

/// Past `limit` unread bytes, or what `memory` allows, `lines` is dropped and `last_words` end the
/// stream. They also end it if `lines` panics.
pub fn read_ahead<T: Send + 'static>(
    lines: impl Stream<Item = T> + Send + 'static,
    bytes: fn(&T) -> usize,
    limit: usize,
    memory: MemoryReservation,
    error_events: fn(Error) -> Vec<T>,
) -> impl Stream<Item = T> {
    let ((sender, receiver), unread) = (unbounded_channel(), Arc::new(Mutex::new(memory)));
    let queued = unread.clone();
    let make_room = move |line: &T| {
        let mut queued = queued.lock().unwrap_or_else(PoisonError::into_inner);
        if queued.bytes() > limit {
            let cause = format!("the client left over {limit} bytes unread (--max-unread-size)");
            return Err(ErrorKind::PayloadTooLarge.error(cause));
        }
        queued.grow(bytes(line))
    };
    let read = async move {
        let mut lines = pin!(AssertUnwindSafe(lines).catch_unwind().take_until(sender.closed()));
        while let Some(line) = lines.next().await {
            let line = line.map_err(|_| Error::panicked());
            match line.and_then(|line| make_room(&line).map(|()| line)) {
                Ok(line) => _ = sender.send(line),
                Err(error) => {
                    warn!(cause = error.message, "Request failed");
                    return error_events(error).into_iter().for_each(|line| _ = sender.send(line));
                }
            }
        }
    };
    tokio::spawn(read.in_current_span());
    UnboundedReceiverStream::new(receiver).inspect(move |line| {
        let mut unread = unread.lock().unwrap_or_else(PoisonError::into_inner);
        let left = unread.bytes().saturating_sub(bytes(line));
        unread.shrink_to(left);
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::stream;
    use lorabay_engine::MemoryBudget;
    use tokio::sync::oneshot;

    /// Lines of ten bytes, of which the client takes none until their source has been dropped.
    async fn read_late(count: usize, memory: usize) -> Vec<String> {
        let (alive, dropped) = oneshot::channel::<()>();
        let lines = stream::repeat("0123456789".to_owned()).take(count).inspect(move |_| {
            let _held = &alive;
        });
        let lines = read_ahead(
            lines,
            String::len,
            100,
            MemoryBudget::new(memory).empty_reservation(),
            |error| vec![error.message],
        );
        _ = dropped.await;
        lines.collect().await
    }

    #[tokio::test]
    async fn a_client_that_does_not_read_holds_only_the_limit() {
        assert_eq!(read_late(11, 1000).await, ["0123456789"; 11]);
        let cut = read_late(usize::MAX, 1000).await;
        assert_eq!(cut.len(), 12);
        assert!(cut[11].contains("--max-unread-size"));
        assert!(read_late(usize::MAX, 100).await[5].contains("--max-reply-memory"));
    }

    #[tokio::test]
    async fn a_panic_ends_the_stream_with_an_error() {
        let lines = stream::iter([Some("first"), None]).map(|line| line.unwrap().to_owned());
        let lines = read_ahead(
            lines,
            String::len,
            100,
            MemoryBudget::new(100).empty_reservation(),
            |error| vec![error.message],
        );
        assert_eq!(
            lines.collect::<Vec<_>>().await,
            ["first".to_owned(), Error::panicked().message]
        );
    }
}
