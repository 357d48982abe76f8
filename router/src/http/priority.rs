//! Reads the header with which a gateway sets a request's priority, over HTTP or gRPC.

use axum::http::HeaderMap;
use lorabay_types::{Priority, Result, require};

/// vLLM's header. It overrides the body's `priority`.
const PRIORITY_HEADER: &str = "x-vllm-priority";

pub fn header_priority(headers: &HeaderMap) -> Result<Option<Priority>> {
    let Some(value) = headers.get(PRIORITY_HEADER) else { return Ok(None) };
    let number = value.to_str().ok().and_then(|text| text.parse().ok());
    require!(number.is_some(), "the header X-Vllm-Priority must be a whole number");
    Ok(number.map(Priority))
}
