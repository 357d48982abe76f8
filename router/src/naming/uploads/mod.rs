//! The files of uploads: a folder for each version, in the registry or else in a temporary place.

mod folder;
mod incoming;

pub use folder::Folder;
pub use incoming::Incoming;

use super::record::Name;
use super::registry::{Registry, Stored, stem};
use crate::mount::Mount;
use crate::tenant::TenantId;
use incoming::Traffic;
use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;
use tracing::info;

/// For one file call. Syncing a large file takes long.
const TIMEOUT: Duration = Duration::from_secs(600);

/// A private folder that lasts until the server stops.
pub trait Scratch: Send + Sync {
    /// Makes it at the first call.
    fn path(&self) -> io::Result<PathBuf>;
}

/// Flags of `lorabay serve`.
#[derive(Clone, Copy)]
pub struct UploadLimits {
    pub max_versions: usize,
    pub max_adapter_size: u64,
    pub max_adapter_config_size: u64,
}

pub struct Uploads {
    pub limits: UploadLimits,
    /// Those that the shard may read. Every adapter has the first.
    files: Arc<[String]>,
    /// Without a registry, it is made for the first upload.
    root: OnceLock<PathBuf>,
    scratch: Option<Arc<dyn Scratch>>,
    /// By their versions' ids.
    in_use: Mutex<HashMap<u64, Weak<Folder>>>,
    traffic: Mutex<HashMap<TenantId, Arc<Traffic>>>,
}

impl Uploads {
    pub fn new(
        registry: Option<&Path>,
        scratch: &Arc<dyn Scratch>,
        limits: UploadLimits,
        files: &[String],
    ) -> io::Result<Self> {
        let root = OnceLock::new();
        if let Some(registry) = registry {
            let folder = std::path::absolute(registry.join("uploads"))?;
            // A replica may have no right to write. An upload tries again, and reports it.
            _ = fs::create_dir(root.get_or_init(|| folder));
        }
        Ok(Self {
            limits,
            files: files.iter().filter(|name| !name.ends_with('/')).cloned().collect(),
            root,
            scratch: registry.is_none().then(|| scratch.clone()),
            in_use: Mutex::default(),
            traffic: Mutex::default(),
        })
    }

    /// It leads to the record, so that a sweep can tell whether that has the version.
    pub fn path(&self, name: &Name, id: u64) -> PathBuf {
        self.root.get().cloned().unwrap_or_default().join(format!("{}-{id}", stem(name)))
    }

    pub fn folder(&self, name: &Name, id: u64) -> Arc<Folder> {
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let folder = Arc::new(Folder::new(self.path(name, id)));
            in_use.retain(|_, other| other.strong_count() > 0);
            in_use.insert(id, Arc::downgrade(&folder));
            folder
        })
    }

    /// Removes the folders that no record has and no server is writing.
    pub async fn sweep(&self, registry: Registry) {
        let Some(root) = self.root.get().cloned() else { return };
        let sweep = move || {
            for entry in fs::read_dir(root).into_iter().flatten().flatten() {
                let path = entry.path();
                // Asked again under the lock, as its upload may have ended in between.
                if is_orphan(&path, &registry)
                    && let Ok(lock) = folder::lock_file(&path)
                    && lock.try_lock().is_ok()
                    && is_orphan(&path, &registry)
                {
                    info!("Removing {path:?}, which is no stored version");
                    folder::remove(&path);
                }
            }
        };
        Mount::new(TIMEOUT).run(sweep).await;
    }
}

/// Not while its record cannot be read, nor if it is not named as an upload is.
fn is_orphan(folder: &Path, registry: &Registry) -> bool {
    let parts = folder.file_name().and_then(|name| name.to_str()?.split_once('-'));
    let Some((stem, Ok(id))) = parts.map(|(stem, id)| (stem, id.parse())) else { return false };
    if stem.len() != 64 || !stem.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return false;
    }
    match registry.read_by_stem(stem) {
        Ok(Stored::Nothing) => true,
        Ok(Stored::Record(record)) => record.history.is_none_or(|history| !history.has(id)),
        Ok(Stored::Damaged(_)) | Err(_) => false,
    }
}
