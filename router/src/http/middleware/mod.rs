//! What happens to a request before and after its handler. From the outside in, that is `drain`,
//! `trace` and `cors` for every request, and then `panic`, `access` and `query` by the rules of the
//! route's group.

pub mod access;
pub mod cors;
pub mod drain;
pub mod panic;
pub mod query;
pub mod trace;
mod web_page;
