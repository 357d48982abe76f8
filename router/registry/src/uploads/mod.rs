//! The files of uploads: a directory in the registry for each version.

mod incoming;
mod version_dir;

pub use incoming::IncomingUpload;
pub use version_dir::VersionDir;

use crate::permissions;
use crate::record::AdapterName;
use crate::store::stem;
use incoming::Traffic;
use lorabay_types::{BlockingPool, TenantId};
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

/// For one file call. Syncing a large file takes long.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Flags of `lorabay serve`.
#[derive(Clone, Copy)]
pub struct UploadLimits {
    pub max_versions: Option<usize>,
    pub max_adapter_size: u64,
    pub max_adapter_config_size: u64,
}

pub struct UploadStore {
    pub limits: UploadLimits,
    /// Those that the shard may read. Every adapter has the first.
    files: Arc<[String]>,
    root: PathBuf,
    /// By their versions' ids.
    in_use: Mutex<HashMap<u64, Weak<VersionDir>>>,
    traffic: Mutex<HashMap<TenantId, Arc<Traffic>>>,
}

impl UploadStore {
    pub fn new(root: PathBuf, limits: UploadLimits, files: &[String]) -> Self {
        Self {
            limits,
            files: files.iter().filter(|name| !name.ends_with('/')).cloned().collect(),
            root,
            in_use: Mutex::default(),
            traffic: Mutex::default(),
        }
    }

    /// It begins like the name of the record, so that an operator can tell whose it is.
    pub fn path(&self, name: &AdapterName, id: u64) -> PathBuf {
        self.root.join(format!("{}-{id}", stem(name)))
    }

    pub fn version_dir(&self, name: &AdapterName, id: u64) -> Arc<VersionDir> {
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let folder = Arc::new(VersionDir::new(self.path(name, id)));
            in_use.retain(|_, other| other.strong_count() > 0);
            in_use.insert(id, Arc::downgrade(&folder));
            folder
        })
    }

    /// Removes what a crash has left of unfinished uploads and of deleted versions. A directory
    /// that no record lists is not enough for that, since its record may be damaged or not yet
    /// restored. One that is `listed` stays, even if a backup has brought back its marker.
    pub async fn sweep(&self, listed: HashSet<PathBuf>) {
        let root = self.root.clone();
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
