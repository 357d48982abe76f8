//! Receives uploads, and removes their files when they are no longer needed.
//!
//! Each version has a directory in the store, which the shard reads like any other adapter's. It
//! becomes a version only when the name's record lists it. Directories have random names and not
//! content hashes, so no two versions or tenants share one.

mod cleanup;
mod download;
mod incoming;
mod quota;
#[cfg(test)]
mod tests;

pub(crate) use cleanup::DoubtfulVersion;
pub use cleanup::VersionHold;
pub use incoming::IncomingUpload;

use incoming::OpenUploadBytes;
use lorabay_types::TenantId;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// The flags of `lorabay serve` that limit uploads.
#[derive(Clone, Copy)]
pub struct UploadLimits {
    pub max_versions: Option<usize>,
    pub max_adapter_size: u64,
    pub max_adapter_config_size: u64,
}

/// This replica's settings and state for uploads.
pub struct Uploads {
    pub(crate) limits: UploadLimits,
    /// The files that the shard may read. Every adapter has the first, or else the GGUF file.
    files: Arc<[String]>,
    open_uploads: Mutex<HashMap<TenantId, Arc<OpenUploadBytes>>>,
    doubtful_versions: Mutex<Vec<DoubtfulVersion>>,
}

impl Uploads {
    /// `files` are the files that the shard may read of an adapter.
    pub fn new(limits: UploadLimits, files: &[String]) -> Self {
        Self {
            limits,
            files: files.iter().filter(|name| !name.ends_with('/')).cloned().collect(),
            open_uploads: Mutex::default(),
            doubtful_versions: Mutex::default(),
        }
    }
}
