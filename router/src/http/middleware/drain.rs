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
        Body::from_stream(stream::unfold(
            UnreadBody(Some(body.into_data_stream())),
            async |mut unread| {
                let chunk = unread.0.as_mut()?.next().await;
                unread.0.take_if(|_| chunk.is_none());
                Some((chunk?, unread))
            },
        ))
    })
}

/// The unread part of a body, which is drained in the background when this is dropped.
struct UnreadBody(Option<BodyDataStream>);

impl Drop for UnreadBody {
    fn drop(&mut self) {
        if let Some(chunks) = self.0.take() {
            tokio::spawn(tokio::time::timeout(TIMEOUT, chunks.try_for_each(async |_| Ok(()))));
        }
    }
}
