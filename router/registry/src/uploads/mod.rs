//! Stores the files of uploads, in one directory for each version.
//!
//! The router writes such a directory, and the shard reads it like any other. It becomes a version
//! only when the name's record lists it. Until then it holds a marker file, and the sweep at start
//! removes only directories that have one. Directories have random names and not content hashes, so
//! no two versions or tenants share one, and removing one needs no reference count across replicas.
//! A lease on a version also keeps its directory.

mod download;
mod incoming;
mod version_dir;

pub use download::VersionFile;
pub use incoming::IncomingUpload;
pub use version_dir::VersionDir;

use crate::config::RegistryConfig;
use crate::permissions;
use crate::record::{AdapterName, AdapterRecord};
use incoming::OpenUploadBytes;
use lorabay_types::{BlockingPool, TenantId};
use std::collections::{HashMap, HashSet};
use std::fs;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

/// The timeout of one file call. Syncing a large file takes long.
const TIMEOUT: Duration = Duration::from_secs(600);

/// The flags of `lorabay serve` that limit uploads.
#[derive(Clone, Copy)]
pub struct UploadLimits {
    pub max_versions: Option<usize>,
    pub max_adapter_size: u64,
    pub max_adapter_config_size: u64,
}

pub struct UploadStore {
    pub(crate) limits: UploadLimits,
    /// The files that the shard may read. Every adapter has the first, or else the GGUF file.
    files: Arc<[String]>,
    pub(crate) config: RegistryConfig,
    /// The directories in use, by their versions' ids.
    in_use: Mutex<HashMap<u64, Weak<VersionDir>>>,
    open_uploads: Mutex<HashMap<TenantId, Arc<OpenUploadBytes>>>,
}

impl UploadStore {
    /// `files` are the files that the shard may read of an adapter.
    pub fn new(config: RegistryConfig, limits: UploadLimits, files: &[String]) -> Self {
        Self {
            limits,
            files: files.iter().filter(|name| !name.ends_with('/')).cloned().collect(),
            config,
            in_use: Mutex::default(),
            open_uploads: Mutex::default(),
        }
    }

    /// Returns the one handle that all users of a version's directory share.
    pub(crate) fn version_dir(&self, name: &AdapterName, version_id: u64) -> Arc<VersionDir> {
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(dir) = in_use.get(&version_id).and_then(Weak::upgrade) {
            return dir;
        }
        let dir = Arc::new(VersionDir::new(self.config.version_path(name, version_id)));
        in_use.retain(|_, handle| handle.strong_count() > 0);
        in_use.insert(version_id, Arc::downgrade(&dir));
        dir
    }

    /// Removes what a crash has left of unfinished uploads and of deleted versions. Only
    /// directories with a marker go: one that merely has no record may belong to a record that is
    /// damaged or not yet restored. One that `records` list stays, even if a backup has brought
    /// back its marker.
    pub(crate) async fn sweep(&self, records: &[Arc<AdapterRecord>]) {
        let mut listed = HashSet::new();
        for record in records {
            for version in record.versions() {
                listed.insert(self.config.version_path(&record.name, version.id));
            }
        }
        let root = self.config.uploads_path();
        let sweep = move || {
            permissions::make_private(&root);
            for entry in fs::read_dir(root).into_iter().flatten().flatten() {
                if !listed.contains(&entry.path()) {
                    version_dir::sweep(&entry.path());
                }
            }
        };
        BlockingPool::new(TIMEOUT).run(sweep).await;
    }
}
