//! Reads to its end a body that no handler wants. Otherwise the connection would close under a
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
        Body::from_stream(stream::unfold(Rest(Some(body.into_data_stream())), async |mut rest| {
            let chunk = rest.0.as_mut()?.next().await;
            rest.0.take_if(|_| chunk.is_none());
            Some((chunk?, rest))
        }))
    })
}

struct Rest(Option<BodyDataStream>);

impl Drop for Rest {
    fn drop(&mut self) {
        if let Some(chunks) = self.0.take() {
            tokio::spawn(tokio::time::timeout(TIMEOUT, chunks.try_for_each(async |_| Ok(()))));
        }
    }
}
