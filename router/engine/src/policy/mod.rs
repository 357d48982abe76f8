//! Decides who may call the server, and how many requests each caller may have open.

mod access;
mod concurrency;
mod key;
mod tenants;

pub use access::{AccessControl, Credentials, Role};
pub use concurrency::{ConcurrencyLimiter, ConcurrencyPermit};
pub use tenants::Tenants;
