//! Buffers a stream at the model's pace, however slowly its client reads. A slow client then holds
//! neither a slot in the scheduler nor an adapter, but only a bounded number of bytes.

use futures_util::{Stream, StreamExt};
use lorabay_engine::MemoryReservation;
use lorabay_types::{Error, ErrorKind};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use tokio::sync::mpsc::unbounded_channel;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tracing::{Instrument, warn};

/// Reads `items` in a task of its own. If the unread items exceed `limit` bytes or what `memory`
/// allows, or if `items` panics, it is dropped, and the stream ends with `error_events`.
pub fn read_ahead<T: Send + 'static>(
    items: impl Stream<Item = T> + Send + 'static,
    size_of: fn(&T) -> usize,
    limit: usize,
    memory: MemoryReservation,
    error_events: fn(Error) -> Vec<T>,
) -> impl Stream<Item = T> {
    let (sender, receiver) = unbounded_channel();
    let unread = Arc::new(Mutex::new(memory));
    let buffered = unread.clone();
    let reserve = move |item: &T| {
        let mut buffered = buffered.lock().unwrap_or_else(PoisonError::into_inner);
        if buffered.bytes() > limit {
            let cause = format!("the client left over {limit} bytes unread (--max-unread-size)");
            return Err(ErrorKind::PayloadTooLarge.error(cause));
        }
        buffered.grow(size_of(item))
    };
    let read = async move {
        let mut items = pin!(AssertUnwindSafe(items).catch_unwind().take_until(sender.closed()));
        while let Some(item) = items.next().await {
            let item = item.map_err(|_| Error::panicked());
            match item.and_then(|item| reserve(&item).map(|()| item)) {
                Ok(item) => _ = sender.send(item),
                Err(error) => {
                    warn!(cause = error.message, "Request failed");
                    for item in error_events(error) {
                        _ = sender.send(item);
                    }
                    return;
                }
            }
        }
    };
    tokio::spawn(read.in_current_span());
    UnboundedReceiverStream::new(receiver).inspect(move |item| {
        let mut unread = unread.lock().unwrap_or_else(PoisonError::into_inner);
        let remaining = unread.bytes().saturating_sub(size_of(item));
        unread.shrink_to(remaining);
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::stream;
    use lorabay_engine::MemoryBudget;
    use tokio::sync::oneshot;

    /// Streams items of ten bytes to a client that reads nothing until their source is dropped.
    async fn read_late(count: usize, memory: usize) -> Vec<String> {
        let (alive, dropped) = oneshot::channel::<()>();
        let items = stream::repeat("0123456789".to_owned()).take(count).inspect(move |_| {
            let _held = &alive;
        });
        let items = read_ahead(
            items,
            String::len,
            100,
            MemoryBudget::new(memory, false).empty_reservation(Default::default()),
            |error| vec![error.message],
        );
        _ = dropped.await;
        items.collect().await
    }

    #[tokio::test]
    async fn a_client_that_does_not_read_holds_only_the_limit() {
        assert_eq!(read_late(11, 1000).await, ["0123456789"; 11]);
        let truncated = read_late(usize::MAX, 1000).await;
        assert_eq!(truncated.len(), 12);
        assert!(truncated[11].contains("--max-unread-size"));
        assert!(read_late(usize::MAX, 100).await[5].contains("--max-reply-memory"));
    }

    #[tokio::test]
    async fn a_panic_ends_the_stream_with_an_error() {
        let items = stream::iter([Some("first"), None]).map(|item| item.unwrap().to_owned());
        let items = read_ahead(
            items,
            String::len,
            100,
            MemoryBudget::new(100, false).empty_reservation(Default::default()),
            |error| vec![error.message],
        );
        assert_eq!(
            items.collect::<Vec<_>>().await,
            ["first".to_owned(), Error::panicked().message]
        );
    }
}
