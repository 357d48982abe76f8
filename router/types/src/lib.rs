//! The types that all crates of the router share: errors, tenants, drafts and the shard's protocol.

mod blocking_pool;
mod draft;
mod error;
pub mod fair;
mod grpc_status;
mod tenant;
mod util;

/// The messages and the client of `proto/shard.proto`.
pub mod proto {
    #![allow(clippy::all)]
    tonic::include_proto!("lorabay");
}

pub use blocking_pool::BlockingPool;
pub use draft::{Draft, DraftToken, SpeculativeConfig};
pub use error::{Error, ErrorKind, Result};
pub use fair::{Priority, Requester, TenantShare, Work};
pub use tenant::{Caller, Tenant, TenantId, Viewer};
pub use util::{is_gguf, unix_time, without_bom};
