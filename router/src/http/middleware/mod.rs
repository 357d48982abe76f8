//! The middleware around the handlers. Every request passes through `drain`, `trace` and `cors`, in
//! that order. Its route's group then applies `panic`, `access` and `query`.

pub mod access;
pub mod cors;
pub mod drain;
pub mod panic;
pub mod query;
pub mod trace;
mod web_page;
