//! Turns a handler's panic into an error, so that the client gets a response.

use futures_util::FutureExt;
use lorabay_types::{Error, Result};
use std::panic::AssertUnwindSafe;

pub async fn catch<T>(handler: impl Future<Output = T>) -> Result<T> {
    AssertUnwindSafe(handler).catch_unwind().await.map_err(|_| Error::panicked())
}
