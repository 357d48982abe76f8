//! Drains a request body that no handler has read. Otherwise the connection would close under a
//! client that is still sending, or that means to use it again.

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use futures_util::{StreamExt, TryStreamExt, stream};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn drain_on_drop(request: Request) -> Request {
    request.map(|body| {
        if body.is_end_stream() {
            return body;
        }
        let unread = UnreadBody { chunks: Some(body.into_data_stream()) };
        Body::from_stream(stream::unfold(unread, async |mut unread| {
            let Some(chunk) = unread.chunks.as_mut()?.next().await else {
                unread.chunks = None;
                return None;
            };
            Some((chunk, unread))
        }))
    })
}

/// The unread part of a body, which is drained in the background when this is dropped.
struct UnreadBody {
    /// This is `None` once the body has ended.
    chunks: Option<BodyDataStream>,
}

impl Drop for UnreadBody {
    fn drop(&mut self) {
        if let Some(chunks) = self.chunks.take() {
            tokio::spawn(tokio::time::timeout(TIMEOUT, chunks.try_for_each(async |_| Ok(()))));
        }
    }
}
